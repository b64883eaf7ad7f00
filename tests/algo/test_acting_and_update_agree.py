"""The update sees the steps just as the policy saw them when it acted, however the loops are unrolled."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import ppo_jax as pj
from ppo_jax.config.values import merged
from tests.training import small

EPISODE = 7  # which divides neither a sequence nor a rollout
OBSERVATIONS = Box(1, 2, (3,))  # without 0, so that what an absent agent is shown would change its memory


def in_play(t):
    """Runner 0 leaves after three steps, runner 1 joins after two, and runner 2 stays throughout."""
    return [t < 3, t >= 2, t >= 0]


class Relay(pj.MultiAgentEnv):
    """A Relay has agents that join and leave, with random observations and masks."""

    behaviors = {"runner": pj.Behavior(OBSERVATIONS, Discrete(3), 3)}
    max_episode_steps = EPISODE

    def reset(self, key, params):
        return jnp.int32(0), self.report(key, 0, 0.0)

    def step(self, key, t, action, params):
        return t + 1, self.report(key, t + 1, 1.0 * action["runner"])

    def report(self, key, t, reward):
        obs = 1 + jax.random.uniform(key, (3, 3))
        mask = obs > obs.min(1, keepdims=True)
        return {"runner": pj.TimeStep(obs, reward, active=jnp.array(in_play(t)), action_mask=mask)}


class HostRelay(ParallelEnv):
    """A HostRelay is the same for PettingZoo."""

    metadata = {"name": "relay"}
    possible_agents = ["runner_0", "runner_1", "runner_2"]

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), -1, []
        obs, *_, infos = self.step({})
        return obs, infos

    def step(self, actions):
        self.t += 1
        playing = [agent for agent, plays in zip(self.possible_agents, in_play(self.t), strict=True) if plays]
        obs = {agent: 1 + self.rng.random(3, np.float32) for agent in sorted({*self.agents, *playing})}
        self.agents = playing if self.t < EPISODE else []
        rewards = {agent: float(action) for agent, action in actions.items()}
        left = {agent: agent not in playing for agent in obs}
        infos = {agent: {"action_mask": x > x.min()} for agent, x in obs.items()}
        return obs, rewards, left, dict.fromkeys(obs, self.t == EPISODE), infos


def rows(run, env, /, **changes):
    settings = {
        "total_steps": 3 * 64,
        "env": {"id": f"{__file__}:{env}", "num_envs": 4, "max_episode_steps": None, "workers": 0},
        "ppo": {"rollout_steps": 16},
        "eval": {"enabled": False},
    }
    small.train(run, merged(settings, changes))
    return small.rows(run)


@pytest.mark.parametrize("env", ["Relay", "HostRelay"])
@pytest.mark.parametrize("cell", [None, "gru", "lstm"])
def test_at_learning_rate_0_the_update_reproduces_the_acting_log_probabilities(tmp_path, env, cell):
    # With so narrow a clip, `clip_fraction` is the share of log probabilities that differ by over 1e-5.
    ppo = {"learning_rate": 0, "clip": 1e-5, "normalize_obs": False}
    memory = cell and {"cell": cell, "size": 8, "sequence_length": 8}
    logged = rows(tmp_path, env, ppo=ppo, network={"memory": memory})
    assert [row["clip_fraction"] for row in logged] == [0, 0, 0]
    assert all(row["entropy"] == pytest.approx(np.log(2), abs=0.01) for row in logged)  # one choice is masked


RESIDUAL = {"module": f"{Path(__file__).parents[2]}/examples/residual.py:Residual", "hidden": [64, 64]}
SQUASHED = {"squash": True, "state_dependent_std": True, "memory": {"size": 4, "sequence_length": 8}}


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ({"id": f"{__file__}:Relay"}, {"critic_hidden": [4, 4]}),
        ({"id": f"{__file__}:HostRelay"}, RESIDUAL),
        ({"id": "Pendulum-v1", "max_episode_steps": EPISODE}, SQUASHED),
    ],
    ids=["critic_hidden", "module", "squash"],
)
def test_so_it_does_with_stacked_frames_and_the_other_options(tmp_path, env, network):
    ppo = {"learning_rate": 0, "clip": 1e-5, "normalize_obs": False, "value_clip": 0.2}
    settings = {"env": env | {"frame_stack": 3}, "ppo": ppo, "network": network}
    assert [row["clip_fraction"] for row in rows(tmp_path, "Relay", **settings)] == [0, 0, 0]


@pytest.mark.parametrize("env", ["Relay", "HostRelay"])
def test_unrolled_loops_give_the_same_training(tmp_path, env):
    network = {"memory": {"size": 4, "sequence_length": 4}}
    plain, unrolled = (rows(tmp_path / str(n), env, unroll=n, network=network) for n in (1, 3))
    for row, expected in zip(unrolled, plain, strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert small.record(tmp_path / "3")["unroll"] == 3  # which divides none of the loops' lengths
