"""These tests convert configs of ML-Agents, and compare with values worked out by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from ppo_jax import import_config
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.resolve import resolve
from ppo_jax.envs.adapters.unity.options import UnityOptions
from ppo_jax.importers.ml_agents.convert import convert

FILE = """
default_settings:
  hyperparameters: {batch_size: 100, buffer_size: 1050, learning_rate_schedule: constant}
  max_steps: 1.0e6
behaviors:
  My Runner:
    network_settings: {normalize: true, memory: {memory_size: 64, sequence_length: 10}}
    reward_signals: {extrinsic: {gamma: 0.9}, curiosity: {strength: 0.1, gamma: 0.8}}
    self_play: {window: 5, swap_steps: 7, patience: 7}
  Chaser:
    max_steps: 250000
    behavioral_cloning: {demo_path: chase.demo, strength: 0.5}
env_settings: {env_path: Game.x86_64, num_envs: 2, seed: 3}
environment_parameters:
  gravity: 9
  mass: {sampler_type: gaussian, sampler_parameters: {mean: 2, st_dev: 0.5}}
  wall:
    curriculum:
      - {value: 1, completion_criteria: {measure: progress, behavior: Chaser, threshold: 0.4}}
      - {value: {sampler_type: uniform, sampler_parameters: {min_value: 2, max_value: 4}}}
"""


def test_a_whole_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.yaml").write_text(FILE)
    assert import_config.main(["in.yaml", "-o", "out.yaml"]) == 0
    config, notes = pj.load_config("out.yaml"), capsys.readouterr().err
    network, ppo = config.for_behavior("My_Runner")
    assert (config.env.id, config.env.params, config.seed) == (
        f"unity:{tmp_path}/Game.x86_64",
        {"gravity": 9},
        3,
    )
    assert (ppo.rollout_steps, ppo.minibatches, ppo.gamma, ppo.clip_schedule) == (500, 10, 0.9, "constant")
    assert (network.memory.size, network.hidden, ppo.normalize_obs) == (32, [128, 128], True)
    assert (
        config.for_behavior("Chaser")[0].memory is None and config.behavior("Chaser").total_steps == 250_000
    )
    assert config.imitation_for("Chaser").demos == [f"{tmp_path}/chase.demo"] and not config.imitation.demos
    assert (config.rewards["curiosity"]["behavior"], config.self_play.behavior) == ("My_Runner",) * 2
    first, last = config.curriculum
    assert (first.until.at_least, first.params) == (0.1, {"mass": {"normal": [2, 0.5]}, "wall": 1})
    assert last.params["wall"] == {"uniform": [2, 4]}
    for note in (
        "patience=7: left out",
        "curiosity.gamma=0.8",
        "chase.demo': not found",
        "x86_64': not found",
    ):
        assert note in notes


def test_poca_with_self_play_between_two_behaviors_drops_nothing():
    pool = {"save_steps": 300, "window": 4, "initial_elo": 1000.0}
    side = {"trainer_type": "poca", "time_horizon": 20, "hyperparameters": {"buffer_size": 2048}}
    behaviors = {
        "Goal Keeper": side | {"self_play": pool | {"swap_steps": 100}},
        "Kicker": side | {"self_play": pool | {"swap_steps": 400}},
    }
    behaviors["Kicker"]["network_settings"] = {"goal_conditioning_type": "none"}
    imported = convert({"behaviors": behaviors})
    config, self_play = pj.Config(**imported.settings), imported.settings["self_play"]
    assert not imported.notes and (config.ppo.critic, config.ppo.time_horizon) == ("group", 20)
    assert self_play["sides"] == [["Goal_Keeper"], ["Kicker"]] and self_play["first_rating"] == 1000
    assert (self_play["swap_every_steps"], self_play["side_change_steps"]) == (2048, 1500)
    assert config.behaviors["Kicker"].network == {"goal": []} and "goal" not in imported.settings["network"]

    behaviors["Kicker"]["self_play"]["window"] = 9
    (note,) = convert({"behaviors": behaviors}).notes
    assert "Kicker's own self_play.pool_size=9: left out" in note


def test_values_are_not_clipped_and_checkpoints_come_as_often():
    config = pj.Config(**convert({"behaviors": {"A": {}}}).settings)
    assert (config.ppo.value_clip, config.checkpoint.every_steps) == (None, 500_000)
    even = {"even_checkpoints": True, "max_steps": 900, "keep_checkpoints": 3}
    assert convert({"behaviors": {"A": even}}).settings["checkpoint"]["every_steps"] == 300


@pytest.mark.parametrize(
    ("defaults", "game_reward", "schedule"),
    [
        (None, 0, "constant"),
        ({"max_steps": 9000}, 1, "linear"),
        (
            {"reward_signals": {"rnd": {}}, "hyperparameters": {"learning_rate_schedule": "constant"}},
            0,
            "constant",
        ),
    ],
)
def test_a_behavior_inherits_what_default_settings_implies(defaults, game_reward, schedule):
    behavior = {
        "reward_signals": {"curiosity": {"encoding_size": 7}},
        "hyperparameters": {"learning_rate_schedule": "constant"},
    }
    config = pj.Config(**convert({"default_settings": defaults, "behaviors": {"A": behavior}}).settings)
    assert config.rewards.get("extrinsic", {"strength": 1})["strength"] == game_reward
    assert config.for_behavior("A")[1].entropy_schedule == schedule
    assert config.rewards["curiosity"]["hidden"] == [7, 7]


@pytest.mark.parametrize(
    ("written", "build"),
    [
        ("Game", "Game.x86_64"),
        ("Game.exe", "Game.x86_64"),
        ("Game v1.2", "Game v1.2.x86"),
        ("Game", "Game.app/Contents"),
        ("Game", "Game/Play.exe"),
        ("run.sh", "run.sh"),
    ],
)
def test_a_build_is_found_without_its_extension(tmp_path, monkeypatch, written, build):
    monkeypatch.chdir(tmp_path)
    for name in (build, "Game/UnityCrashHandler64.exe"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    settings, notes = convert({"env_settings": {"env_path": written}})
    assert settings["env"]["id"] == f"unity:{tmp_path / build.removesuffix('/Contents')}" and not notes


@pytest.mark.parametrize(
    ("path", "written", "ran_at"), [("Game", 200, 200), (None, 200, 100), (None, 0.5, 1)]
)
def test_the_time_scale_is_the_one_that_unity_ran_at(path, written, ran_at):
    settings, notes = convert(
        {"env_settings": {"env_path": path}, "engine_settings": {"time_scale": written}}
    )
    assert UnityOptions(**settings["env"]["kwargs"]).time_scale == ran_at
    assert any("time_scale" in note for note in notes) == (written != ran_at)


def test_lessons_that_end_on_reward_advance_together_and_say_so():
    def course(*thresholds):
        lessons = [{"value": x, "completion_criteria": {"behavior": "A", "threshold": x}} for x in thresholds]
        return {"curriculum": [*lessons, {"value": 9}]}

    settings, notes = convert(
        {"behaviors": {"A": {}}, "environment_parameters": {"a": course(1), "b": course(2, 3)}}
    )
    assert [(x["params"], x.get("until")) for x in settings["curriculum"]] == [
        ({"a": 1, "b": 2}, {"at_least": 2}),
        ({"a": 9, "b": 3}, {"at_least": 3}),
        ({"a": 9, "b": 9}, None),
    ]
    assert notes[0].startswith("a: its lessons now advance with those of b")


@given(st.integers(1, 5000), st.integers(1, 10**5), st.sampled_from([None, 3, 64]), st.integers(1, 9))
def test_the_sizes_always_fit_together(batch_size, buffer_size, length, num_envs):
    trainer = {
        "hyperparameters": {"batch_size": batch_size, "buffer_size": buffer_size},
        "network_settings": {"memory": length and {"sequence_length": length}},
    }
    config = pj.Config(
        **convert({"behaviors": {"A": trainer}, "env_settings": {"num_envs": num_envs}}).settings
    )
    ppo = resolve(
        config, EnvTraits(True, 0, None, num_envs=num_envs, agents_per_game=1), {"A": length or 1}
    ).ppo
    assert ppo.rollout_steps * num_envs % (ppo.minibatches * (length or 1)) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "behaviors:\n  A:\n    hyperparameters:\n      beta: much\n",
            "line 4: behaviors.A.hyperparameters.beta",
        ),
        ("behaviors: {A: {}}\nenv_settings: {num_envs: 65}\n", "line 2: env_settings.num_envs"),
        ("default:\n  trainer: ppo\n", "upgrade_config"),
    ],
)
def test_a_bad_file_is_named(tmp_path, capsys, text, message):
    (path := tmp_path / "in.yaml").write_text(text)
    assert import_config.main([str(path)]) == 2 and message in capsys.readouterr().err
