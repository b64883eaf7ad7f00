"""These tests compare `env.frame_stack` with frames that are stacked by hand."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

from ppo_jax.algo.imitation import CloningLoss, Demos
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, read_columns
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly, random_obs, random_weights

SPACE = Dict(
    camera=Box(0, 255, (2, 18, 18), np.uint8),
    gear=Discrete(3, start=2**25),
    secret=Box(-3, 3, (4,)),
    speed=Box(-3, 3, (2,)),
)


def test_the_networks_see_the_latest_frames_under_the_latest_statistics():
    config = NetworkConfig(critic_only=["secret"])
    policy = Policy(BehaviorSpec(SPACE, Discrete(2), False), config, True, frame_stack=3)
    assert policy.memory_size == 1 + 2 * (2 * 18 * 18 + 1 + 2)  # nothing of the secret

    @quickly
    def step(moments, obs, memory):
        return policy.features(moments, obs, memory), policy.next_memory(obs, memory, memory)

    episode, memory = random_obs(SPACE, np.random.default_rng(0), 4), policy.initial_memory(1)
    for t, seen in enumerate([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]):
        moments = {"obs.speed": Moments(1.0, np.full(2, t, np.float32), np.full(2, 4, np.float32))}
        features, memory = step(moments, {name: x[t : t + 1] for name, x in episode.items()}, memory)
        vectors = np.hstack([np.eye(3)[episode["obs.gear"] - 2**25], (episode["obs.speed"] - t) / 2])
        one_hot = read_columns(features, policy.featurize.columns(3)[VECTOR])
        assert_allclose(one_hot[0], vectors[seen].ravel(), atol=1e-6)
        channels = np.concatenate(episode["obs.camera"][seen]).transpose(1, 2, 0)
        assert_array_equal(features.separate["obs.camera"][0], channels, strict=True)
        assert_array_equal(features.separate["obs.secret"][0], episode["obs.secret"][t])


def test_cloning_stacks_frames_within_each_demonstrated_episode():
    spec = BehaviorSpec(Box(-9, 9, (1,)), Discrete(2), False)
    policy = Policy(spec, NetworkConfig(hidden=[]), False, frame_stack=3)
    weights = random_weights(policy, np.random.default_rng(0))
    head, obs = weights.params["actor_head"], np.float32([[1], [2], [3], [4], [5]])
    action, ended = policy.actions.from_env({"action": np.ones(5, int)}), np.array([0, 0, 1, 0, 1], bool)
    loss = quickly(lambda demos: CloningLoss(policy, 1, 2, True)(weights, None, demos, jax.random.key(0)))
    for row, frames in enumerate([[1, 1, 1], [1, 1, 2], [1, 2, 3], [4, 4, 4], [4, 4, 5]]):
        odds = np.exp(frames @ head["kernel"] + head["bias"])
        actual = loss(Demos({"obs": obs}, None, action, ended, np.int32([row])))
        assert actual == pytest.approx(-np.log(odds[1] / odds.sum()), abs=1e-5)
