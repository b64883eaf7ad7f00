"""`ppo-jax import-config`, from a file's text to a loaded Config."""

import math
import textwrap
from pathlib import Path

import gymnasium
import pytest
import yaml

from ppo_jax import load_config
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.resolve import resolve
from ppo_jax.import_config import main

TUNED = """\
Base-v0: &base
  normalize: true
  n_envs: 6
  n_timesteps: !!float 3e5
  policy: 'MlpPolicy'
  n_steps: 100
  batch_size: 50
  n_epochs: 7
  gamma: 0.97
  gae_lambda: 0.85
  ent_coef: 2e-3
  vf_coef: 0.4
  max_grad_norm: 2
  target_kl: 0.03
  learning_rate: !!float 1e-3
  clip_range: lin_0.3

FrozenLake-v1:
  <<: *base
  learning_rate: lin_3e-4  # replaces the anchor's
  policy_kwargs: "dict(log_std_init=-1.5,
                       activation_fn=th.nn.ReLU,
                       net_arch=dict(pi=[48, 24], vf=[48, 24]),
                       )"
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(text, *arguments):
        Path("zoo.yml").write_text(text)
        return main(["zoo.yml", *arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def convert(run):
    """The settings and the notes for an entry's lines."""

    def convert(lines, name="FrozenLake-v1"):
        status, out, err = run(f"{name}:\n  n_timesteps: 1000\n{textwrap.indent(lines, '  ')}", name)
        assert status == 0, err
        return yaml.safe_load(out), err

    return convert


def test_a_tuned_entry_loads_with_every_value_carried_over(run):
    assert run(TUNED, "FrozenLake-v1", "-o", "lake.yaml") == (0, "Wrote lake.yaml.\n", "")
    config = load_config("lake.yaml")
    assert (config.total_steps, config.env.id, config.env.num_envs) == (300_000, "gymnasium:FrozenLake-v1", 6)
    network = config.network
    assert (network.hidden, network.activation, network.log_std_init) == ([48, 24], "relu", -1.5)
    assert config.ppo.model_dump(exclude_unset=True) == {
        "rollout_steps": 100,
        "epochs": 7,
        "minibatches": 12,
        "learning_rate": 3e-4,
        "learning_rate_schedule": "linear",
        "clip": 0.3,
        "clip_schedule": "linear",
        "gamma": 0.97,
        "gae_lambda": 0.85,
        "entropy_coef": 0.002,
        "value_coef": 0.4,
        "max_grad_norm": 2,
        "target_kl": 0.03,
        "normalize_advantage": True,
        "normalize_obs": True,
        "normalize_reward": True,
    }


def test_what_is_left_out_gets_their_default_and_not_ours(convert):
    settings, notes = convert("")
    assert not notes
    assert settings["env"]["num_envs"] == 1
    wanted = {"hidden": [64, 64], "activation": "tanh", "shared": False, "cnn": "none", "log_std_init": 0}
    assert settings["network"] == wanted
    wanted = {
        "rollout_steps": 2048,
        "minibatches": 32,
        "epochs": 10,
        "entropy_coef": 0,
        "learning_rate": 3e-4,
    }
    wanted |= {"learning_rate_schedule": "constant", "normalize_obs": False, "normalize_reward": False}
    assert wanted.items() <= settings["ppo"].items()


STACK = {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 3, "padding_type": "zero"}}
CASES = [
    ("normalize: \"{'norm_obs': False}\"", "ppo", {"normalize_obs": False, "normalize_reward": True}, ""),
    ("normalize: dict(norm_reward=False, clip_obs=10.0)", "ppo", {"normalize_reward": False}, ""),
    ("normalize: {clip_obs: 5}", "ppo", {"normalize_obs": True}, "normalize.clip_obs=5: left out"),
    ("n_steps: 8\nbatch_size: 256", "ppo", {"minibatches": 1}, ""),
    ("n_steps: 1000\nbatch_size: 64", "ppo", {"minibatches": 20}, "batch_size=64: replaced by 50"),
    ("use_sde: True\nsde_sample_freq: 4", "ppo", {"noise_correlation": 0.75}, "use_sde=true: replaced"),
    ("use_sde: True", "ppo", {"noise_correlation": 0.99}, "use_sde=true: replaced"),
    ("clip_range_vf: 0.2", "ppo", {"value_clip": 0.2}, "the larger of"),
    ("clip_range_vf: -1", "ppo", {"value_clip": None}, ""),
    ("policy_kwargs: dict(squash_output=True)", "network", {"squash": True}, ""),
    ("n_step: 5", "ppo", {"rollout_steps": 2048}, "n_step=5: left out"),
    ("policy: CnnPolicy", "network", {"cnn": "nature", "hidden": [], "shared": True}, ""),
    ("policy: my.Policy", "network", {"cnn": "auto"}, "policy='my.Policy': replaced"),
    ("policy_kwargs: {net_arch: [8], activation_fn: nn.SiLU}", "network", {"activation": "swish"}, ""),
    ("policy_kwargs: dict(net_arch=[dict(pi=[8], vf=[8])])", "network", {"hidden": [8]}, ""),
    ("policy_kwargs: dict(net_arch=[4, dict(pi=[8], vf=[8])])", "network", {"hidden": [4, 8]}, "own copy"),
    (
        "policy_kwargs: dict(net_arch=dict(pi=[8], vf=[16]))",
        "network",
        {"hidden": [8], "critic_hidden": [16]},
        "",
    ),
    ("policy_kwargs: dict(activation_fn=nn.GELU)", "network", {"activation": "swish"}, "nn.GELU: replaced"),
    ("policy_kwargs: dict(ortho_init=False)", "network", {}, "policy_kwargs.ortho_init=false: left out"),
    ("policy: MultiInputPolicy", "network", {"cnn": "auto"}, "a CNN of their own"),
    ("env_wrapper: gymnasium.wrappers.FlattenObservation", "env", {}, ""),
    ("env_wrapper: gymnasium.wrappers.transform_observation.FlattenObservation", "env", {}, ""),
    ("env_wrapper: gymnasium.wrappers.resize_observation.ResizeObservation", "env", {}, "does not have it"),
    ("env_wrapper: gymnasium.wrappers.FrameStack", "env", {}, "does not have it"),
    ("env_wrapper: gym.wrappers.TimeLimit", "env", {}, "does not have it"),
    ("env_kwargs: {wind: 3}", "env", {"kwargs": {"wind": 3}}, ""),
    ("env_wrapper: a.b.C\nframe_stack: 3", "env", {"wrappers": ["a.b:C", STACK]}, ""),
    ("env_wrapper: [a.B: {skip: 2}, a.C]", "env", {"wrappers": [{"a:B": {"skip": 2}}, "a:C"]}, ""),
]


@pytest.mark.parametrize(("lines", "section", "wanted", "note"), CASES, ids=[case[0] for case in CASES])
def test_a_setting_is_carried_over_or_noted(convert, lines, section, wanted, note):
    settings, notes = convert(lines)
    assert {key: settings[section].get(key) for key in wanted} == wanted
    assert note in notes and notes.count("\n") == bool(note)


def test_a_recurrent_entry_gives_sizes_that_fit_together(run):
    text = (
        "A-v0: {policy: MlpLstmPolicy, n_envs: 3, batch_size: 96, policy_kwargs: dict(lstm_hidden_size=40)}"
    )
    status, _, notes = run(text, "A-v0", "-o", "a.yaml")
    assert status == 0 and "gradients flow back through 32 steps" in notes
    config = load_config("a.yaml")
    memory = config.network.memory
    assert (memory.cell, memory.size, memory.sequence_length) == ("lstm", 40, 32)
    ppo = resolve(config, EnvTraits(False, 0, None), {"agent": memory.sequence_length}).ppo
    assert (ppo.rollout_steps, ppo.minibatches) == (128, 4)


def test_a_built_in_env_is_used_unless_the_entry_changes_it(convert):
    assert convert("", "CartPole-v1")[0]["env"]["id"] == "CartPole-v1"
    assert convert("frame_stack: 2", "CartPole-v1")[0]["env"]["id"] == "gymnasium:CartPole-v1"
    assert "gymnasium:package:ID" in convert("", "Elsewhere-v0")[1]


def test_the_atari_entry_names_no_env_and_is_not_preprocessed_twice(convert):
    wrapper = "stable_baselines3.common.atari_wrappers.AtariWrapper"
    settings, notes = convert(f"env_wrapper: [{wrapper}: {{noop_max: 5}}]\nframe_stack: 4", "atari")
    assert settings["env"] == {"num_envs": 1}
    assert "train with env.id=" in notes and "AtariWrapper.noop_max=5: left out" in notes


def test_what_atari_loses_is_noted_and_its_rewards_are_scaled(convert):
    wrapper = "stable_baselines3.common.atari_wrappers.AtariWrapper"
    settings, notes = convert(f"env_wrapper: {wrapper}\nframe_stack: 4", "atari")
    assert (settings["ppo"]["normalize_reward"], settings["ppo"]["normalize_obs"]) == (True, False)
    assert settings["eval"] == {"sample": True}
    assert all(word in notes for word in ("FIRE", "clip_reward=true: replaced", "life_loss=true: left out"))

    options = "{clip_reward: false, terminal_on_life_loss: false, frame_skip: 4}"
    settings, notes = convert(f"env_wrapper: [{wrapper}: {options}]\nframe_stack: 4", "atari")
    assert not settings["ppo"]["normalize_reward"] and "AtariWrapper." not in notes


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        ("Reacher-v2", "gymnasium:Reacher-v4"),  # still registered, with an entry point that raises
        ("LunarLander-v2", "gymnasium:LunarLander-v3"),  # no longer registered
        ("Pendulum-v0", "Pendulum-v1"),
    ],
)
def test_a_retired_id_becomes_the_next_version(convert, monkeypatch, name, env_id):
    monkeypatch.setattr("ppo_jax.importers.rl_zoo.convert.action_scales", lambda env_id: [])
    settings, notes = convert("", name)
    assert settings["env"]["id"] == env_id and f"{name} is retired" in notes


def test_an_old_id_that_still_works_is_kept(convert):
    settings, notes = convert("", "CartPole-v0")
    assert settings["env"]["id"] == "gymnasium:CartPole-v0" and not notes


@pytest.mark.parametrize(("lines", "their_std"), [("", 1), ("policy_kwargs: dict(log_std_init=-2)", 0.1353)])
def test_the_initial_noise_is_the_same_in_the_envs_units(convert, lines, their_std):
    settings, notes = convert(lines, "Pendulum-v1")  # whose bounds are -2 and 2
    assert 2 * math.exp(settings["network"]["log_std_init"]) == pytest.approx(their_std, rel=1e-3)
    assert "half the action's range" in notes


def test_log_std_init_says_when_it_cannot_be_exact(convert, monkeypatch):
    assert "log_std_init" not in convert("", "MountainCarContinuous-v0")[1]  # whose bounds are -1 and 1
    assert "subtract ln(k)" in convert("env_wrapper: a.Rescale", "MountainCarContinuous-v0")[1]
    settings, notes = convert("policy_kwargs: dict(log_std_init=-1)", "Elsewhere-v0")
    assert settings["network"]["log_std_init"] == -1 and "subtract ln((high - low) / 2)" in notes

    def uninstalled(spec):
        raise gymnasium.error.DependencyNotInstalled

    monkeypatch.setattr(gymnasium, "make", uninstalled)
    assert "action space is not known" in convert("", "Humanoid-v5")[1]
    monkeypatch.setattr("ppo_jax.importers.rl_zoo.convert.action_scales", lambda env_id: [1.0, 4.0])
    settings, notes = convert("", "Humanoid-v5")
    assert settings["network"]["log_std_init"] == -0.693 and "on average" in notes


def test_an_entry_of_another_algorithm_is_named(convert):
    assert "tuned for another algorithm" in convert("buffer_size: 1000")[1]


@pytest.mark.parametrize("name", ["Ball", "behaviors"])
def test_an_ml_agents_config_is_named(run, name):
    status, out, err = run("behaviors: {Ball: {trainer_type: ppo, max_steps: 5}}", name)
    assert (status, out) == (2, "") and "ML-Agents" in err and "converted whole" in err


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("policy_kwargs: \"open('ran', 'w')\"", 2),
        ("policy_kwargs: \"dict(**open('ran', 'w'))\"", 2),
        ("policy_kwargs: \"dict(log_std_init=open('ran', 'w'))\"", 2),
        ("policy_kwargs: \"dict(activation_fn=open('ran', 'w'))\"", 0),
        ("normalize: \"dict(epsilon=open('ran', 'w'))\"", 0),
        ("callback: !!python/object/apply:builtins.open [ran, w]", 2),
    ],
)
def test_nothing_in_the_file_is_run(run, line, status):
    found, _, err = run(f"A-v0:\n  {line}", "A-v0")
    assert found == status and "open" in err
    assert not Path("ran").exists()


def test_text_in_a_note_stays_in_its_comment(run):
    run('A-v0: {"x\\nseed: 7": "y\\u2028seed: 7"}', "A-v0", "-o", "a.yaml")
    assert "# - x" in Path("a.yaml").read_text()
    assert load_config("a.yaml").seed == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gamma: 1.5", "gamma cannot be converted"),
        ("ent_coef: '0,01'", "ent_coef cannot be converted"),
        ("learning_rate: exp_3e-4", "or lin_3e-4"),
        ("clip_range: lin_nan", "clip_range cannot be converted"),
        ("n_steps: 0", "at least 1"),
        ("n_steps: 1e12", "past the limit"),
        ("n_envs: true", "whole number"),
        ("normalize: 1", "dict(name=value"),
        ("policy_kwargs: dict(net_arch=[64", "Check its brackets"),
        ("policy_kwargs: dict(net_arch=[64] * 2)", "Write it as [64, 64]"),
        ("policy_kwargs: '" + "-" * 1900 + "1'", "policy_kwargs is"),
        ("policy_kwargs: '" + "1" * 3000 + "'", "over 2,000 characters"),
        ("env_wrapper: [Bare]", "package.module.Name"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_value_is_refused_with_its_line(run, line, words):
    status, out, err = run(f"A-v0:\n  policy: MlpPolicy\n  {line}", "A-v0")
    assert (status, out) == (2, "")
    assert "zoo.yml, line 3: " in err and words in err


def test_a_wrong_file_or_entry_is_refused(run, capsys):
    assert "Did you mean FrozenLake-v1?" in run(TUNED, "FrozenLake-v0")[2]
    assert "has no RL Zoo entries" in run("env: {id: A}\nppo: {gamma: 0.9}", "ppo")[2]
    assert "has no RL Zoo entries" in run("total_steps: 5\nenv: {id: A}", "env")[2]
    assert main(["zoo.py", "A"]) == main(["absent.yml", "A"]) == 2
    assert "never runs" in capsys.readouterr().err


def test_an_existing_file_is_never_overwritten(run):
    status, _, err = run(TUNED, "Base-v0", "-o", "zoo.yml")
    assert status == 2 and "exists already" in err
    assert Path("zoo.yml").read_text() == TUNED
