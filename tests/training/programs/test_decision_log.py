"""GAE sees each agent's own decisions, however the agents take turns."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax.algo.advantages import gae
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.programs.host.decision_log import DecisionLog
from ppo_jax.training.programs.host.group_log import GroupLog

SPEC = BehaviorSpec(Box(-99, 99, (1,)), Discrete(2))
NO_RETURNS = Moments(*np.zeros(3))


def new_log(shape, sequence_length=None):
    memory = sequence_length and {"size": 1, "sequence_length": sequence_length}
    return DecisionLog(Policy(SPEC, NetworkConfig(memory=memory), False), shape, 3, 0.5)


def tell(log, slot, kind, value, reward):
    """An observation is its own value, and so is the memory after the decision on it."""
    buffers = AgentBuffers(BufferLayout(SPEC, 3))
    buffers.obs["obs"][slot] = buffers.final_obs["obs"][slot] = value
    buffers.reward[slot] = reward
    buffers.report["decides" if kind == "asks" else kind][slot] = True
    buffers.terminated |= buffers.faulted
    log.add(buffers, np.flatnonzero(buffers.decides))
    log.memory[buffers.decides] = value


def advantages(log):
    """Returns each transition's advantage by its observation, for a gamma and a lambda of 1/2."""
    rollout = log.take_rollout(NO_RETURNS)
    steps, value = rollout.trajectory, rollout.trajectory.observation.obs["obs"][..., 0]
    final = rollout[1].obs["obs"][..., 0]
    next_value = np.where(steps.truncated, final, np.roll(value, -1, 0))
    result = np.asarray(gae(steps.reward, value, next_value, steps.terminated, steps.truncated, 0.5, 0.5))
    active = steps.observation.active
    return dict(zip(value[active].tolist(), result[active].tolist(), strict=True))


def test_known_advantages_of_agents_that_wait_join_and_leave():
    log = new_log((8, 1))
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


def test_running_returns_follow_each_agent_across_rollouts():
    log = new_log((4, 1))
    for slot, reward in [(0, 0), (1, 0), (0, 1), (1, 2), (0, 1), (1, -4)]:
        tell(log, slot, "asks", 0, reward)
    assert log.take_rollout(NO_RETURNS).running_returns.ravel().tolist() == [1, 1.5, 2, 1 - 4]
    for slot, kind in [(0, "terminated"), (0, "asks"), (0, "asks"), (1, "faulted")]:
        tell(log, slot, kind, 0, 1)
    rollout = log.take_rollout(NO_RETURNS)
    assert rollout.running_returns.ravel().tolist()[:2] == [1.75, 1]
    assert np.isnan(rollout.trajectory.reward.ravel()).tolist() == [0, 0, 1, 0]


def test_a_huge_reward_is_limited_in_the_running_returns_alone():
    log = new_log((64, 1))
    for step in range(65):
        tell(log, 0, "asks", 0, -1e9 if step == 1 else 1)
    rollout = log.take_rollout(NO_RETURNS)
    assert rollout.trajectory.reward[0] == -1e9 and rollout.running_returns[:2, 0].tolist() == [-30, -14]


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["asks"] * 4 + ["terminated", "truncated"])), max_size=40
    ),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([(4, 1), (4, 3)]),
)
def test_each_transition_is_taken_once_in_a_full_rollout_and_with_its_own_memory(events, length, shape):
    log = new_log(shape, length)
    waiting, expected, seen, memories = {}, {}, {}, {}

    def take():
        rollout = log.take_rollout(NO_RETURNS)
        steps, value = rollout.trajectory, rollout.trajectory.observation.obs["obs"][..., 0]
        active = steps.observation.active
        following = np.where(steps.truncated, rollout[1].obs["obs"][..., 0], np.roll(value, -1, 0))
        assert (steps.ended | ~active)[-1].all()
        for t, column in zip(*np.nonzero(active), strict=True):
            place = t, column
            assert value[place] not in seen and steps.memory[place][0] == memories[value[place]]
            seen[value[place]] = steps.reward[place], None if steps.terminated[place] else following[place]
            if t % length:  # where the update computes the memory, from the row before
                assert steps.memory[place][0] == (0 if steps.ended[t - 1, column] else value[t - 1, column])
        return active

    for number, (slot, kind) in enumerate(events, start=1):
        memories[number] = waiting.get(slot, 0)
        if slot in waiting:
            expected[waiting.pop(slot)] = -number, None if kind == "terminated" else number
        if kind == "asks":
            waiting[slot] = number
        tell(log, slot, kind, number, -number)
        if log.is_full() and number % 3:  # so that some rollouts are taken late, with more than they can hold
            assert take().all()
    while take().any():
        pass
    assert seen.items() <= expected.items() and len(expected) - len(seen) <= 3 * (length - 1)


def report(log, *entries):
    """An entry is a slot, what it does, its observation and its group's reward. 0 and 1 are a group."""
    buffers = AgentBuffers(BufferLayout(SPEC, 3))
    buffers.group[:] = 4, 4, 9
    for slot, kind, value, reward in entries:
        (buffers.obs if kind == "asks" else buffers.final_obs)["obs"][slot] = value
        buffers.report["decides" if kind == "asks" else kind][slot] = True
        buffers.reward[slot] += reward
        buffers.group_reward[slot] += reward
    log.add(buffers, np.flatnonzero(buffers.decides))


def groups(log):
    """Returns by each transition's observation: whom it saw before and after, and its two rewards."""
    rollout = log.take_rollout(NO_RETURNS)
    (before, after, _, reward, _, heirs), steps = rollout.groups, rollout.trajectory
    seen = [np.where(x.present, x.obs["obs"][..., 0], 0)[:, 0].tolist() for x in (before, after)]
    numbers = steps.observation.obs["obs"].ravel()
    for row in np.flatnonzero(steps.terminated):  # the group goes on from the one who is seen after it
        assert seen[1][row][1] == (numbers[heirs[row, 0]] if heirs[row, 0] >= 0 else 0)
    rows = zip(*seen, steps.reward[:, 0].tolist(), reward[:, 0].tolist(), strict=True)
    return {row[0][0]: (row[0][1], *row[1:]) for row in rows if row[0][0]}


def test_members_that_decide_at_different_times_see_each_other_and_are_paid_after_leaving():
    log = DecisionLog(Policy(SPEC, NetworkConfig(), False), (9, 1), 3, 0.5, GroupLog(room=2, max_slots=3))
    report(log, (0, "asks", 1, 0), (1, "asks", 11, 0), (2, "asks", 21, 0))
    report(log, (0, "asks", 2, 1), (2, "asks", 22, 50))
    assert groups(log) == {1: (11, [2, 11], 1, 1), 21: (0, [22, 0], 50, 50)}
    report(log, (0, "terminated", 3, 2))  # the group has earned 3 so far
    report(log, (1, "asks", 12, 7))  # and now 7
    report(log, (0, "asks", 4, 0))  # one joins
    # Their episode is cut short, and the next begins in the same report.
    report(log, (0, "truncated", 5, 1), (1, "truncated", 13, 1), (0, "asks", 6, 0), (1, "asks", 14, 0))
    report(log, (0, "terminated", 7, 3), (1, "terminated", 15, 3), (1, "asks", 16, 0))
    assert groups(log) == {
        2: (11, [0, 12], 6, 6),
        11: (1, [12, 0], 7, 7),
        4: (12, [5, 13], 1, 1),
        12: (0, [13, 5], 1, 1),
        6: (14, [0, 0], 3, 3),
        14: (6, [0, 0], 3, 3),
    }
