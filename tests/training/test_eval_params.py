"""Evaluations draw their params from `eval.params`, and training does not."""

import json

import gymnasium as gym
import jax.numpy as jnp
import pytest

import ppo_jax as pj
from ppo_jax.__main__ import main
from tests.training import small


class Prize(pj.Env):
    """It pays `prize` and `extra` for its one step."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    default_params = {"prize": 1.0, "extra": 0.0}

    def reset(self, key, params):
        return jnp.zeros(1), pj.TimeStep(obs=jnp.zeros(1))

    def step(self, key, state, action, params):
        return state, pj.TimeStep(obs=state, reward=params["prize"] + params["extra"], terminated=True)


class HostPrize(gym.Env):
    observation_space, action_space = Prize.observation_space, Prize.action_space

    def reset(self, *, seed=None, options=None):
        self.params = Prize.default_params | options
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, self.params["prize"] + self.params["extra"], True, False, {}


@pytest.mark.parametrize("name", ["Prize", "HostPrize"])
def test_training_and_evaluate_draw_the_same_params(name, tmp_path, capsys):
    def evaluate(*words):
        capsys.readouterr()
        assert main(["evaluate", str(tmp_path), "--json", "--episodes", "200", "--seed", "0", *words]) == 0
        return json.loads(capsys.readouterr().out)["episode_return"]

    settings = {
        "total_steps": small.BATCH,
        "env": {"id": f"{__file__}:{name}", "params": {"extra": 10}, "workers": 0},
        "curriculum": [{"params": {"prize": 2}}],
        "eval": {"params": {"prize": {"uniform": [100, 200]}}, "episodes": 200},
    }
    result, (row,) = small.train(tmp_path, settings), small.rows(tmp_path, "eval.jsonl")
    assert result.episode_return == 12 and result.score == pytest.approx(160, abs=7)
    assert row["episode_return_std"] == pytest.approx(100 / 12**0.5, rel=0.15)
    assert evaluate() == pytest.approx(row["episode_return"])
    assert evaluate("eval.params=null") == 11 and evaluate("env.params.prize=5") == 15
    assert evaluate("eval.params.prize={choice: [7]}") == 17
