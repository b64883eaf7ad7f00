import subprocess
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.config.schema import ImitationConfig, NetworkConfig
from ppo_jax.demos import dataset, files, functions
from ppo_jax.demos.keyboard import Keyboard
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.training import small
from tests.training.features import reported, trained_twice
from tests.watch.conftest import browser, page  # noqa: F401
from tests.watch.serving import ending


class Dial(pj.Env):
    """Pays nothing, so that all which is learned comes from the demonstrations."""

    observation_space = Box(0, 1, (1,))
    action_space = gym.spaces.Dict({"knob": Box(10, 20, (1,)), "gear": Discrete(3, start=1)})
    max_episode_steps = 5

    def reset(self, key, params):
        return (), pj.TimeStep(np.zeros(1, np.float32), action_mask=np.ones(3, bool))

    def step(self, key, state, action, params):
        return self.reset(key, params)


def dial_demos(path, **changes):
    """Gear 3 where it is allowed, and else gear 1. Without the masks, that would look like an even choice."""
    mask = np.tile([[1, 1, 1], [1, 1, 0]], (10, 1))
    arrays = {
        "obs": np.zeros((20, 1)),
        "action.knob": np.full((20, 1), 17.0),
        "action.gear": 1 + 2 * mask[:, 2],
    }
    np.savez(path, **arrays | {"action_mask": mask} | changes)
    return str(path)


def test_a_warm_start_then_a_decaying_loss_with_masks_resumes_exactly(tmp_path):
    imitation = {
        "demos": dial_demos(tmp_path / "d.npz"),
        "warm_start": 300,
        "coef": 0.5,
        "decay_steps": 4 * small.BATCH,
    }
    settings = {"imitation": imitation, "total_steps": 6 * small.BATCH, "ppo": {"normalize_advantage": False}}
    run = trained_twice(tmp_path, settings, Dial(), stop=1)
    assert [row["cloning_coef"] for row in small.rows(run)] == [1, 1, 0.25, 0.125, 0, 0]
    assert small.state(run)["learners.agent.adam.count"] == 300 + 6 * 4
    outputs = pj.load_policy(run).outputs([[0], [0]], [[1, 1, 1], [1, 1, 0]])
    assert outputs["action_probs"][0, 2] > 0.9 and outputs["action_probs"][1, 0] > 0.9
    assert_allclose(outputs["action.knob"], 17, atol=0.3)
    assert outputs["action_std"].min() > 0.5  # some noise is left to explore with


def test_cloning_alone_learns_to_remember_from_a_recorded_function(tmp_path, capsys):
    file, run = tmp_path / "d.npz", tmp_path / "run"
    assert main(["record", "tests/known_envs.py:recaller", "--env", "envs/recall.yaml", f"-o{file}"]) == 0
    assert "100 episodes" in capsys.readouterr().out and np.load(file)["reward"].sum() == 100
    assert np.load(file)["terminated"].sum() == 100
    words = [
        f"imitation.demos={file}",
        "imitation.only=true",
        "total_steps=2e4",
        "ppo.learning_rate=0.005",
        "eval.enabled=false",
    ]
    assert main(["train", "envs/recall.yaml", *words, "--run-dir", str(run)]) == 0
    assert reported(capsys, "evaluate", run)["episode_return"] == 1
    assert main(["record", str(run), f"-o{file}"]) == 2  # it is never overwritten


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((20, 3))}, r"shape \(3,\) in .*, and \(1,\) in the env"),
        ({"obs": np.zeros((21, 1))}, "21 of obs for 20 actions"),
        ({"obs": np.full((20, 1), np.nan)}, r"obs\[0\] = nan"),
        ({"action_mask": np.full((20, 3), 0.5)}, "Step 0 of .* action mask with the value 0.5"),
        ({"dones": np.arange(20)}, "Step 2 of .* dones = 2"),
        ({"action.gear": np.zeros(20)}, "Step 0 of .* action.gear = 0.0, outside"),
        ({"action.gear": np.full(20, 3)}, "step 1 of .* mask forbids"),
        ({"obs": np.array([{}] * 20)}, "not arrays of numbers"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused(tmp_path, changes, message):
    with pytest.raises(pj.UsageError, match=message):
        small.train(
            tmp_path / "run", {"imitation": {"demos": dial_demos(tmp_path / "d.npz", **changes)}}, Dial()
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_datasets_are_read_by_id_and_by_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            observations=np.arange(n + 1, dtype=np.float32)[:, None],
            actions=np.ones(n, int),
            rewards=[1.0] * n,
            terminations=[False] * (n - 1) + [n == 2],
            truncations=[False] * (n - 1) + [n == 3],
        )
        for n in (2, 3)
    ]
    minari.create_dataset_from_buffers(
        "ours-v0", buffers, observation_space=Box(0, 9, (1,)), action_space=Discrete(2)
    )
    for source in ("minari:ours-v0", str(tmp_path / "ours-v0")):
        found = files.read(source)
        assert (found["obs"][:, 0].tolist(), found["ended"].tolist()) == ([0, 1, 0, 1, 2], [0, 1, 0, 0, 1])
        assert found["truncated"].tolist() == [0, 0, 0, 0, 1]
    with pytest.raises(pj.UsageError, match="minari download absent-v0"):
        files.read("minari:absent-v0")

    metadata = tmp_path / "ours-v0/data/metadata.json"
    metadata.write_text(metadata.read_text().replace('"hdf5"', '"arrow"'))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(pj.UsageError, match=r"needs another package.*minari\[arrow\]"):
        files.read("minari:ours-v0")


def test_frames_in_0_to_1_are_refused(tmp_path):
    policy = Policy(
        BehaviorSpec(Box(0, 255, (2,), np.uint8), Box(-1, 1, (1,))), NetworkConfig(hidden=[4]), True
    )
    path, frames = str(tmp_path / "d.npz"), np.array([[0, 255], [1, 0.25]])
    np.savez(path, obs=frames, action=[[0], [0]])
    with pytest.raises(pj.UsageError, match=r"Step 1 of .* has obs\[1\] = 0.25.*0..255"):
        dataset.load(policy, ImitationConfig(demos=[path]), None)
    np.savez(path, obs=frames.round(), action=[[0], [1]])
    _, demos = dataset.load(policy, ImitationConfig(demos=[path, path]), None)
    assert demos.obs["obs"].tolist() == [[0, 255], [1, 0]] * 2


def loaded(path, obs, action, time_limit=None, clip_actions=False, **flags):
    policy = Policy(BehaviorSpec(Box(-1, 1, ()), Box(-np.pi, np.pi, ())), NetworkConfig(), True)
    np.savez(path / "d.npz", obs=obs, action=action, **flags)
    settings = ImitationConfig(demos=[str(path / "d.npz")] * 2, clip_actions=clip_actions)
    return dataset.load(policy, settings, None, time_limit)[1]


def test_actions_past_their_bounds_are_refused_unless_they_are_rounded_or_to_be_clipped(tmp_path, capsys):
    with pytest.raises(pj.UsageError, match=r"Step 1 of .* action = 90, outside .* 2 of 3 steps.*units"):
        loaded(tmp_path, [0] * 3, [0, 90, -180])
    for demos in (loaded(tmp_path, [0, 0], [3.142, -3.142]), loaded(tmp_path, [0, 0], [9, -9], None, True)):
        assert demos.action.continuous.ravel().tolist() == [1, -1] * 2
    assert not capsys.readouterr().err
    assert loaded(tmp_path, [1.5], [0]).obs["obs"].tolist() == [1.5] * 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert "obs = 1.5" in warning


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"ended": [0, 1, 0, 0, 1]}, [0, 1, 0, 0, 1]),
        ({"ended": [0, 1, 0, 0, 1], "time_limit": 3}, [0, 1, 0, 0, 0]),
        ({"dones": [0, 1, 0, 0, 0]}, [0, 1, 0, 0, 0]),
        ({"episode_starts": [1, 0, 1, 0, 0]}, [0, 1, 0, 0, 1]),
        ({"dones": [0, 1, 0, 0, 1], "timeouts": [0, 1, 0, 0, 0]}, [0, 0, 0, 0, 1]),
        ({"ended": [0, 1, 0, 0, 1], "terminated": [0, 1, 0, 0, 0]}, [0, 1, 0, 0, 0]),
    ],
)
def test_an_end_is_a_termination_unless_the_file_or_the_time_limit_says_otherwise(
    tmp_path, flags, terminated
):
    assert loaded(tmp_path, [0] * 5, [0] * 5, **flags).terminated.tolist() == terminated * 2


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (Dial.action_space, {"knob": 15, "gear": 4}, "action.gear = 4, outside"),
        (Dial.action_space, {"knob": np.inf, "gear": 1}, r"action.knob\[0\] = inf"),
        (Dial.action_space, {"knob": 15}, "which is not in Dict"),
        (Box(-1, 1, (1,)), 45, r"action\[0\] = 45, outside.*units"),
        (Discrete(2), None, "action = None, which is not a number"),
        (Box(0, 9, (1,), np.int32), 2.5, r"\[2.5\].*whole numbers"),
        (Box(0, 9, (2, 3)), np.ones((3, 2)), r"of shape \(3, 2\). Give \(2, 3\)"),
    ],
)
def test_a_functions_action_that_does_not_fit_is_named(space, action, message):
    with pytest.raises(pj.UsageError, match=f"expert returned .*{message}"):
        functions.checked_action(space, action, "expert returned", set())


def test_a_functions_action_is_clipped_with_one_warning(capsys):
    warned = set()
    for knob in (21, 22):
        action = functions.checked_action(Dial.action_space, {"knob": knob, "gear": 2.0}, "it gave", warned)
        assert Dial.action_space.contains(action) and (action["knob"], action["gear"]) == (20, 2)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "action.knob[0] = 21" in warning


def test_keys_steer_wait_and_obey_masks():
    steering, choosing = Keyboard(MultiDiscrete([5, 5]), None), Keyboard(Discrete(3), None)
    assert steering.action(["ArrowRight", "ArrowDown"], None).tolist() == [4, 0]
    assert steering.action([], None).tolist() == [2, 2]
    assert (choosing.action([], None), choosing.action(["2"], None)) == (None, 1)
    assert choosing.action(["2"], np.array([1, 0, 1], bool)) is None
    assert choosing.action([], np.array([0, 0, 1], bool)) == 2


def test_key_presses_in_the_page_are_recorded(tmp_path, page):  # noqa: F811
    words = [
        "record",
        "keyboard",
        "--env=envs/corridor.py:Corridor",
        "--episodes=1",
        "--port=0",
        f"-o{tmp_path}/d.npz",
    ]
    with ending(
        subprocess.Popen([sys.executable, "-m", "ppo_jax", *words], stdout=subprocess.PIPE, text=True)
    ) as recorder:
        page.goto(recorder.stdout.readline().split()[-1])
        expect(page.locator("#message")).to_contain_text("ArrowRight: 1")
        page.keyboard.down("ArrowRight")
        assert recorder.wait(60) == 0
    recorded = np.load(tmp_path / "d.npz")
    assert set(recorded["action"]) == {1} and recorded["reward"][-1] == 1
    assert_allclose(np.diff(recorded["obs"][:, 0]), 0.1, atol=1e-5)
