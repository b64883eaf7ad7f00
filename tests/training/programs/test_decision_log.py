"""These tests check that GAE sees each agent's own decisions, however the agents take turns."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax.algo.advantages import gae
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.envs.batched.base import Decisions, Endings
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.programs.decision_log import DecisionLog

POLICY = Policy(BehaviorSpec(Box(-99, 99, (1,)), Discrete(2)), NetworkConfig(), False)
MEMORY = np.zeros((3, 0), np.float32)


def tell(log, slot, kind, value, reward):
    """An observation is its own value."""
    slots, obs, rewards = np.array([slot]), {"obs": np.float32([[value]])}, np.array([reward], float)
    if kind == "asks":
        log.decide(Decisions(slots, obs, None, rewards), MEMORY, 0.5)
    else:
        log.end(Endings(slots, obs, rewards, np.array([kind == "truncated"])), MEMORY, 0.5)


def advantages(log):
    """Returns each transition's advantage by its observation, for a gamma and a lambda of 1/2."""
    rollout = log.take_rollout()[0]
    steps, value = rollout.trajectory, rollout.trajectory.observation.obs["obs"][..., 0]
    final = rollout[1].obs["obs"][..., 0]
    next_value = np.where(steps.truncated, final, np.roll(value, -1, 0))
    result = np.asarray(gae(steps.reward, value, next_value, steps.terminated, steps.truncated, 0.5, 0.5))
    active = steps.observation.active
    return dict(zip(value[active].tolist(), result[active].tolist(), strict=True))


def test_known_advantages_of_agents_that_wait_join_and_leave():
    log = DecisionLog(POLICY, (8, 1), 1, 3, clips_rewards=False)
    events = [
        (0, "asks", 1, 9),  # a reward before the first decision counts for nothing
        (1, "asks", 10, 0),
        (0, "asks", 2, 1),
        (0, "terminated", 77, 4),
        (0, "asks", 20, 0),  # another agent, in the slot that came free
        (1, "asks", 12, 3),
        (2, "terminated", 0, 5),  # it never decided
        (1, "truncated", 16, 2),
    ]
    for event in events:
        tell(log, *event)
    # The errors are 1 + 2/2 - 1 = 1 and 4 - 2 = 2; and 3 + 12/2 - 10 = -1 and 2 + 16/2 - 12 = -2.
    assert advantages(log) == {1: 1.5, 2: 2, 10: -1.5, 12: -2}
    tell(log, 0, "asks", 30, 7)
    assert advantages(log) == {20: 7 + 15 - 20}  # its decision waited through the update


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["asks"] * 4 + ["terminated", "truncated"])), max_size=40
    ),
    st.sampled_from([1, 2, 4]),
)
def test_no_transition_is_lost_or_joined_to_another_agents(events, alignment):
    log = DecisionLog(POLICY, (4, 4), alignment, 3, clips_rewards=False)
    waiting, expected, seen = {}, {}, {}

    def take():
        rollout = log.take_rollout()[0]
        steps, value = rollout.trajectory, rollout.trajectory.observation.obs["obs"][..., 0]
        following = np.where(steps.truncated, rollout[1].obs["obs"][..., 0], np.roll(value, -1, 0))
        assert (steps.ended | ~steps.observation.active)[-1].all()
        for place in zip(*np.nonzero(steps.observation.active), strict=True):
            assert value[place] not in seen
            seen[value[place]] = steps.reward[place], None if steps.terminated[place] else following[place]

    for number, (slot, kind) in enumerate(events, start=1):
        if slot in waiting:
            expected[waiting.pop(slot)] = -number, None if kind == "terminated" else number
        if kind == "asks":
            waiting[slot] = number
        tell(log, slot, kind, number, -number)
        if log.is_full():
            take()
    take()
    assert seen == expected


def test_clipping_keeps_the_sign():
    log = DecisionLog(POLICY, (2, 1), 1, 3, clips_rewards=True)
    for event in [(0, "asks", 0, 0), (0, "terminated", 0, -30)]:
        tell(log, *event)
    assert advantages(log) == {0: pytest.approx(-1)}
