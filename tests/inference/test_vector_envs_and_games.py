"""Every command that plays a model, in vector envs and in the stand-in game."""

import contextlib
import functools
import itertools
import json
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageSequence

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.__main__ import main
from ppo_jax.envs import episode_rules
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.inference.env_config import env_settings
from ppo_jax.inference.players import model_players
from ppo_jax.watch.agents import Agent
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.recording import RecordingSession
from ppo_jax.watch.server import Controls
from tests.conftest import vector_run
from tests.inference import walks
from tests.training.features import reported

WALKS = walks.__file__
MODES = pytest.mark.parametrize("mode", ["NextStep", "SameStep"])


@pytest.fixture(scope="module")
def pole_run(shared_folder):
    return vector_run(shared_folder / "poles", "gymnasium-vector:CartPole-v1")


@pytest.fixture(scope="module")
def camera_run(trained, unity_run):
    """Two teams that see an image, and a second behavior that comes late."""
    words = ["env.kwargs.arguments=[--camera, --teams, --late, 5, --agents, 4]", "env.kwargs.graphics=true"]
    words += ["total_steps=1024", "ppo.rollout_steps=128", "network.hidden=[8]", "eval.behavior=Seeker"]
    words += ["ppo.critic=own"]  # a group critic's CNN is slow where XLA does not optimize
    return trained("camera", f"env.id=unity:{unity_run.with_name('Seek.x86_64')}", *words)


def game(*arguments):
    return f"env.kwargs.arguments={json.dumps(arguments)}"


def recorded(folder, *words):
    """Returns the episodes that `record` saves."""
    assert main(["record", *map(str, words), f"-o{folder}/demos.npz"]) == 0
    demos = dict(np.load(folder / "demos.npz"))
    ends = np.flatnonzero(demos["ended"]) + 1
    return [{name: x[a:b] for name, x in demos.items()} for a, b in zip([0, *ends], ends, strict=False)]


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    return capsys.readouterr().err


def frames(path):
    return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open(path))]


@MODES
@pytest.mark.parametrize(("env", "lengths"), [("walks", [2, 3, 4, 5, 2]), ("three_walks", [2, 3, 4, 2, 3])])
def test_a_vector_env_is_scored_by_the_episodes_that_begin_first(walk_run, capsys, mode, env, lengths):
    words = ["--env", f"{WALKS}:{env}", f"env.kwargs.mode={mode}", "--episodes", 5]
    report = reported(capsys, "evaluate", walk_run, *words)
    assert report["episode_return"] == np.mean(np.square(lengths))
    assert (report["episode_length"], report["seed"]) == (np.mean(lengths), 1_000_000)


@MODES
def test_a_vector_envs_episode_that_never_ends_is_cut_and_counts(walk_run, capsys, monkeypatch, mode):
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 20)
    words = [f"env.kwargs.mode={mode}", "env.kwargs.endless=1", "--episodes", 3]
    report = reported(capsys, "evaluate", walk_run, *words)
    assert (report["episode_return"], report["episodes_cut"]) == ((2 * 2 + 20 * 3 + 4 * 4) / 3, 1)


@MODES
@pytest.mark.parametrize(("env", "lengths"), [("walks", [2] * 5), ("three_walks", [2, 3, 4, 2, 3])])
@pytest.mark.parametrize("by_model", [True, False])
def test_a_vector_env_is_recorded_in_order(walk_run, tmp_path, mode, env, lengths, by_model):
    words = ["--env", f"{WALKS}:{env}", f"env.kwargs.mode={mode}", "--episodes", 5]
    episodes = recorded(tmp_path, walk_run if by_model else f"{WALKS}:alternate", *words, "--no-sample")
    player = functools.partial(pj.load_policy(walk_run), sample=False) if by_model else walks.alternate
    for episode, length in zip(episodes, lengths, strict=True):
        assert episode["obs"].tolist() == [[t, length] for t in range(length)]
        assert episode["reward"].tolist() == [length] * length
        assert episode["action"].tolist() == [player(obs) for obs in episode["obs"]]


@pytest.mark.parametrize(("mode", "shades"), [("NextStep", [0, 40, 80]), ("SameStep", [0, 40])])
@pytest.mark.parametrize("env", ["walks", "three_walks"])
def test_a_video_of_a_vector_env_never_shows_the_next_episode(walk_run, tmp_path, capsys, env, mode, shades):
    words = ["--env", f"{WALKS}:{env}", f"env.kwargs.mode={mode}", "--video", tmp_path / "a.gif"]
    reported(capsys, "evaluate", walk_run, *words)
    assert [frame[0, 0, 0] for frame in frames(tmp_path / "a.gif")] == shades


def test_all_commands_play_the_same_episodes_of_a_librarys_vector_env(pole_run, tmp_path, capsys):
    flags = ["--episodes", 3, "--seed", 4, "--no-sample"]
    report = reported(capsys, "evaluate", pole_run, *flags, "--compare", "--video", tmp_path / "a.gif")
    returns = [episode["reward"].sum() for episode in recorded(tmp_path, pole_run, *flags)]
    compared = report["compare"]
    means = [report["episode_return"], compared["model_return"], compared["checkpoint_return"]]
    assert_allclose(means, np.mean(returns))
    gif = Image.open(tmp_path / "a.gif")  # which joins frames that are the same
    assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 20 * (returns[0] + 1)


def test_three_models_play_a_vector_env_side_by_side(walk_run, tmp_path, capsys):
    reported(capsys, "evaluate", walk_run, "--video", tmp_path / "a.gif", "--side-by-side", "--episodes", 1)
    assert [frame[0, [0, 304, 608], 0].tolist() for frame in frames(tmp_path / "a.gif")] == [
        [shade] * 3 for shade in (0, 40, 80)
    ]


def test_what_an_env_lacks_is_named(walk_run, unity_run, tmp_path, capsys):
    video = ["--video", tmp_path / "a.gif"]
    undrawn = ["--env", f"{WALKS}:undrawn_walks"]
    assert "render_mode" in refusal(capsys, "evaluate", walk_run, *undrawn, *video)
    assert "its agents see no image" in refusal(capsys, "evaluate", unity_run, *video)
    assert "has neither" in refusal(capsys, "evaluate", walk_run, "--against", "random")
    assert "on one team" in refusal(capsys, "evaluate", unity_run, "--against", "random", "--episodes", 2)
    assert "exists once" in refusal(
        capsys, "evaluate", walk_run, "env.exclusive=true", *video, "--side-by-side"
    )
    assert not video[1].exists()


def with_wrong_value(run, folder, when):
    """Returns a run's model with a value that is 1 too high where an input's column is past a number."""
    name, column, number = when
    model = onnx.load(path := shutil.copytree(run, folder / "run") / "policy.onnx")
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["right_value" if x == "value" else x for x in names]
    node = onnx.helper.make_node
    model.graph.node.extend(
        [
            node("Constant", [], ["wrong_column"], value_int=column),
            node("Constant", [], ["wrong_from"], value_float=number),
            node("Gather", [name, "wrong_column"], ["wrong_feature"], axis=1),
            node("Abs", ["wrong_feature"], ["wrong_size"]),
            node("Greater", ["wrong_size", "wrong_from"], ["is_wrong"]),
            node("Cast", ["is_wrong"], ["wrong_by"], to=onnx.TensorProto.FLOAT),
            node("Add", ["right_value", "wrong_by"], ["value"]),
        ]
    )
    onnx.save(model, path)
    return path


def first_difference(capsys, *words):
    capsys.readouterr()
    assert main(["evaluate", *map(str, words), "--compare", "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["compare"]["first_difference"]
    assert "its value is off by" in first["cause"]
    return first["episode"], first["step"]


@MODES
@pytest.mark.parametrize(("when", "place"), [(("obs", 0, 2.5), (2, 3)), (("obs", 1, 2.5), (1, 0))])
def test_compare_names_a_wrong_models_step_in_a_vector_env(walk_run, tmp_path, capsys, mode, when, place):
    words = ["--env", f"{WALKS}:three_walks", f"env.kwargs.mode={mode}", "--episodes", 3]
    assert first_difference(capsys, with_wrong_value(walk_run, tmp_path, when), *words) == place


def test_compare_names_a_wrong_models_step_in_a_game(unity_run, tmp_path, capsys):
    """An agent starts at 0, and has moved by its second decision."""
    model = with_wrong_value(unity_run, tmp_path, ("obs.1", 1, 0.0))
    words = ["--env", f"unity:{unity_run.with_name('Seek.x86_64')}", "--episodes", 3]
    assert first_difference(capsys, model, *words) == (0, 1)


def test_a_games_recorded_rewards_add_up_to_its_returns(unity_run, tmp_path, capsys):
    flags = [game("--agents", "5"), "--episodes", 12, "--seed", 3, "--no-sample"]
    returns = [episode["reward"].sum() for episode in recorded(tmp_path, unity_run, *flags)]
    report = reported(capsys, "evaluate", unity_run, *flags, "--compare")
    assert len(returns) == 12 and report["compare"]["first_difference"] is None
    means = [report["episode_return"], *(report["compare"][f"{x}_return"] for x in ("model", "checkpoint"))]
    assert_allclose(means, np.mean(returns), 1e-5)


def test_a_function_is_recorded_in_a_game_with_the_rewards_between_its_decisions(unity_run, tmp_path):
    build = f"unity:{unity_run.with_name('Seek.x86_64')}"
    episodes = recorded(tmp_path, f"{WALKS}:seek", "--env", build, game("--agents", "3"), "--episodes", 9)
    assert len(episodes) == 9
    for episode in episodes:
        # It walks 0.1 a tick to within 0.15 of the target. Each tick costs 0.02, but the last pays 1.
        distance, position = episode["obs.1"][0]
        ticks = np.ceil((abs(distance) - 0.15) / 0.1)
        assert position == 0 and episode["reward"].sum() == pytest.approx(1 - 0.02 * (ticks - 1))


def test_a_games_episodes_that_do_not_end_in_time_are_cut_and_count(unity_run, capsys, monkeypatch):
    """At time scale 1 nobody arrives, and each tick costs 0.02."""
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 5)
    words = [game("--frame-dependent", "--together", "--agents", "3"), "--episodes", 3]
    report = reported(capsys, "evaluate", unity_run, *words)
    assert (report["episodes_cut"], report["episode_length"]) == (3, 5)
    assert report["episode_return"] == pytest.approx(-0.1)


def test_a_model_beats_a_random_team_and_shares_the_games_with_itself(unity_run, capsys):
    words = ["evaluate", unity_run, game("--teams"), "--episodes", 60, "--against"]
    at_random, mirrored = reported(capsys, *words, "random"), reported(capsys, *words, "latest")
    assert at_random["wins"] >= 54 and at_random["wins"] + at_random["draws"] + at_random["losses"] == 60
    assert mirrored["against"] == "latest" and mirrored["wins"] >= 15 and mirrored["losses"] >= 15


def test_against_plays_a_behavior_that_comes_late(camera_run, capsys):
    step = f"step {pj.load_policy(camera_run, behavior='Seeker').step:,}"
    for against, player in (([], step), (["--against", "random"], "random")):
        report = reported(capsys, "evaluate", camera_run, "--episodes", 30, *against)
        assert [x["player"] for x in report["behaviors"].values()] == [step, player]


@pytest.mark.parametrize(
    ("flags", "width"), [([], 300), (["--behavior", "Late_Comer"], 300), (["--side-by-side"], 908)]
)
def test_a_video_of_a_game_shows_what_the_agent_sees(camera_run, tmp_path, capsys, flags, width):
    """The camera shows the episode's cue as red, green or blue."""
    words = ["--episodes", 1, "--seed", 2, *flags]
    reported(capsys, "evaluate", camera_run, *words, "--video", tmp_path / "a.gif")
    (episode,) = recorded(tmp_path, camera_run, *words[:4], "--behavior", flags[1] if flags[1:] else "Seeker")
    seen = episode["obs.0"][0].transpose(1, 2, 0)
    assert sorted(seen[0, 0]) == [0, 0, 255]
    enlarged = seen.repeat(300 // len(seen), 0).repeat(300 // len(seen), 1)
    for frame in frames(tmp_path / "a.gif"):
        assert frame.shape[1] == width
        np.testing.assert_allclose(frame[:300, :300], enlarged, atol=4)  # a GIF's palette rounds


@pytest.mark.parametrize("agents", ["1", "6"])
def test_the_viewer_follows_whole_episodes_of_a_game(unity_run, agents):
    policy = pj.load_policy(unity_run)
    settings = env_settings(unity_run, policy, None, [game("--agents", agents)])
    with contextlib.closing(open_env(settings, ForPlaying())) as env:
        panel = Panel(env, 0, model_players(env.info, unity_run, policy, 0), 0)
        starts = []
        for _ in range(100):
            if (slot := panel.runner.deciding_slot()) is not None and not panel.describe()["episode_step"]:
                starts.append(panel.runner.buffers.obs["obs.1"][slot, 1])
            panel.step()
    assert len(starts) >= 8 and not any(starts)  # an agent begins at 0


def test_a_chosen_slot_of_a_game_keeps_its_numbers_until_its_agent_ends(unity_run):
    policy = pj.load_policy(unity_run)
    name, settings = (
        policy.metadata["behavior"],
        env_settings(unity_run, policy, None, [game("--agents", "6")]),
    )
    with contextlib.closing(open_env(settings, ForPlaying())) as env:
        panel = Panel(env, 0, model_players(env.info, unity_run, policy, 0), 0)
        while panel.describe()["agents"][0]["count"] < 3:
            panel.step()
        panel.show_agent(Agent(name, 2))
        value, earned, endings = panel.describe()["value"], panel.describe()["shown"]["return"], 0
        for _ in range(60):
            panel.step()
            buffers, seat = env.buffers[name], panel.describe()
            earned += buffers.score[2]
            if buffers.done[2]:
                value, earned, endings = None, 0, endings + 1
            if buffers.decides[2]:
                obs = {path: leaf[2] for path, leaf in buffers.obs.items()}
                obs = spaces.unflatten(policy.observation_space, obs, "obs")
                value = policy.outputs(obs, buffers.mask[2])["value"]
            assert seat["shown"]["slot"] == 2 and (seat["shown"]["state"] == "absent") == (value is None)
            if value is not None:
                assert (seat["value"], seat["shown"]["return"]) == pytest.approx((value, earned), abs=1e-4)
    assert endings >= 2


def test_the_keyboard_gives_no_agent_of_a_game_a_forbidden_action(unity_run, tmp_path):
    """The game exits if one gets any."""
    keys = {str(key): {"continuous": [1], "discrete": [key]} for key in range(3)}
    presses = itertools.cycle(keys)
    with contextlib.closing(
        open_env(env_settings(unity_run, pj.load_policy(unity_run), None), ForPlaying())
    ) as env:
        session = RecordingSession(env, None, keys, tmp_path / "demos.npz", 0)

        def press():
            session.inbox.post(Controls(keys=[next(presses)], speed=64.0))
            return bool(session.state(scenes=False))

        session.run(press, episodes=2)
    demos = np.load(tmp_path / "demos.npz")
    assert demos["ended"].sum() == 2 and (demos["action.continuous"] == 1).all()


def test_diagnose_compares_the_observations_of_a_vector_env_and_of_a_game(pole_run, unity_run, capsys):
    def causes(*words):
        capsys.readouterr()
        main(["diagnose", *map(str, words), "--episodes", "4", "--json"])
        return [(x["cause"], *x["features"]) for x in json.loads(capsys.readouterr().out)["findings"]]

    assert causes(pole_run) == causes(unity_run, game("--agents", "24")) == []
    assert causes(pole_run, f"env.wrappers=['{WALKS}:in_degrees']") == [("units", "obs[2]")]
