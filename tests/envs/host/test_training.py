"""These tests take Gymnasium envs through the whole trainer."""

import importlib.util
import json

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

import ppo_jax as pj
from ppo_jax import check
from ppo_jax.envs.host import masks
from tests import gymnasium_envs
from tests.training import small
from tests.training.small import BATCH


def env(id, **settings):
    return {"env": {"id": id, "max_episode_steps": None, "workers": 0, **settings}, "total_steps": 8 * BATCH}


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.mark.parametrize(
    "name",
    [
        "gymnasium:CartPole-v1",
        pytest.param("LunarLander-v3", marks=needs("Box2D")),
        pytest.param("Hopper-v5", marks=needs("mujoco")),
    ],
)
def test_resume_is_exact_and_workers_change_nothing(tmp_path, name, capsys):
    small.train(whole := tmp_path / "whole", env(name, max_episode_steps=70))
    small.train(parts := tmp_path / "parts", env(name, max_episode_steps=70), stop_at_step=3 * BATCH)
    small.train(parts, env(name, max_episode_steps=70, workers=2))
    small.assert_same(parts, whole)
    assert "step in 2 workers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("terminates", "values"), [(True, [2.75, 3.5, 3]), (False, [10 / 3, 14 / 3, 16 / 3])]
)
def test_values_are_true_for_either_ending(tmp_path, terminates, values):
    settings = {"total_steps": 100 * BATCH, "ppo": {"gamma": 0.5, "epochs": 4}, "eval": {"enabled": False}}
    settings |= {"env": {"max_episode_steps": None}, "checkpoint": {"every_steps": None}}
    result = small.train(tmp_path, settings, lambda: gymnasium_envs.Chain(terminates))
    np.testing.assert_allclose(
        pj.load_policy(result.model).outputs([[0], [1], [2]])["value"], values, atol=0.05
    )
    assert {(row["episode_return"], row["episode_length"]) for row in small.rows(tmp_path)} == {(6, 3)}


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raises", 0, r"(?s)gymnasium_envs.py.*KeyError: 'sprocket'"),
        ("raises", 2, r"(?s)gymnasium_envs.py.*KeyError: 'sprocket'"),
        ("hangs", 0, r"(?s)gymnasium_envs.py.*time.sleep"),
        ("hangs", 2, r"(?s)gymnasium_envs.py"),
        ("dies", 2, r"status 3"),
    ],
)
def test_a_fault_that_stops_the_run_leaves_its_traceback_a_saved_run_and_no_process(
    tmp_path, fault, workers, message
):
    before = set(psutil.Process().children())
    settings = env(
        "tests/gymnasium_envs.py:Faulty",
        kwargs={"fault": fault},
        workers=workers,
        timeout_seconds=1,
        max_fault_rate=0,
    )
    with pytest.raises(pj.TrainingError, match=message):
        small.train(tmp_path, settings | {"eval": {"enabled": False}})
    assert small.steps(tmp_path) == [3 * BATCH] and (tmp_path / "policy.onnx").exists()
    assert set(psutil.Process().children()) <= before and (tmp_path / "fault.npz").exists()


def test_an_env_that_ignores_its_seed_starts_new_episodes_and_says_so(tmp_path, capsys):
    settings = env("tests/gymnasium_envs.py:Unseeded", max_episode_steps=50)
    small.train(tmp_path, settings, stop_at_step=3 * BATCH)
    assert small.train(tmp_path, settings).status == "finished"
    assert "did not bring 8 of the 8 envs back" in capsys.readouterr().err
    assert len(small.rows(tmp_path)) == 8


@pytest.mark.parametrize(
    ("name", "message"), [("Unseeded", "not deterministic given its seed"), ("Chain", "no problems")]
)
def test_check_says_whether_an_env_is_deterministic_given_its_seed(name, message, capsys):
    assert check.main([f"tests/gymnasium_envs.py:{name}", "--steps", "50"]) == 0
    assert message in capsys.readouterr().out


def test_a_masked_action_is_never_taken(taxi_run):
    # Each of 30 steps costs 1, and a pickup or drop-off that the mask forbids would cost 10.
    returns = [row["episode_return"] for row in small.rows(taxi_run) if row["episodes"]]
    assert returns and min(returns) >= -30.001


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(3), np.int8([1, 0, 1]), [1, 0, 1]),
        (MultiDiscrete([2, 3]), (np.int8([1, 0]), np.int8([0, 1, 1])), [1, 0, 0, 1, 1]),
        (MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (Dict(a=Discrete(2), b=Discrete(2)), {"b": [0, 1], "a": [1, 1]}, [1, 1, 0, 1]),
    ],
)
def test_masks_in_gymnasiums_own_forms(space, mask, flat):
    assert masks.flattened(space, mask).tolist() == flat


def test_a_model_records_its_wrappers(tmp_path):
    wrappers = [{"gymnasium.wrappers:FrameStackObservation": {"stack_size": 3}}]
    policy = pj.load_policy(small.train(tmp_path, env("gymnasium:CartPole-v1", wrappers=wrappers)).model)
    assert json.loads(policy.metadata["env_wrappers"]) == wrappers and policy.inputs["obs"] == (3, 4)


def test_a_toy_text_env_learns_from_its_id_alone(tmp_path):
    config = pj.Config(env={"id": "FrozenLake-v1"}, total_steps=1e5)
    policy, lake, wins = (
        pj.load_policy(pj.Trainer(None, config, tmp_path).run().model),
        gymnasium.make("FrozenLake-v1"),
        0,
    )
    for seed in range(100):
        obs, ended = lake.reset(seed=seed)[0], [False]
        while not any(ended):
            obs, reward, *ended, _ = lake.step(int(policy(obs)))
        wins += reward
    assert wins > 40  # random play wins once or twice, and the best policy 74 times
