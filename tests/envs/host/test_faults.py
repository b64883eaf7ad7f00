"""A fault of a host env costs the episode that it is in, in every adapter, and too many of them stop it."""

import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

import ppo_jax as pj
from ppo_jax.envs.faults import EnvFailed, FaultRate
from ppo_jax.envs.host import base, history
from tests.envs import opening
from tests.envs.test_contract import COUNTING

CAUSES = {"obs": r"obs\[0\] = nan", "reward": "reward that is NaN", "raise": "The solver has diverged"}
WALKER = "tests/envs/host/walker.py:Walker"
OF_WHOLE_BATCH = ("NextStep", "SameStep", "Disabled", "processes", "vec-env", "torch")


@pytest.mark.filterwarnings("ignore:.*ERROR")  # AsyncVectorEnv's
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (kind, fault)
        for kind in COUNTING
        for fault in (["raise"] if kind in ("workers", "processes") else CAUSES)
        if kind != "jax"
    ],
)
def test_each_adapter_loses_one_episode_and_plays_on(kind, fault, capsys):
    with COUNTING[kind](fault=fault, faulty_seed=0) as env:
        env.survive_faults(0.1)
        stats = opening.random_play(env, 8)
        batch = len(env.buffers["agent"]) // env.buffers["agent"].layout.agents
        lost = batch if fault == "raise" and kind in OF_WHOLE_BATCH else 1
        assert (env.faults.episodes, stats.faulted) == (lost, lost)
        assert (stats.returns.tolist(), stats.lengths.tolist()) == ([6] * (8 - lost), [3] * (8 - lost))
        assert stats.metrics["is_success"].tolist() == [1] * (8 - lost)
        first = env.faults.first
    said = capsys.readouterr().err
    assert said.count("That episode is cut short") == 1 and first.cause.strip()[:-1] in said
    for given_fault in (fault, None) if kind not in ("workers", "processes") else ():
        with COUNTING[kind](fault=given_fault, faulty_seed=0) as env:
            if given_fault:
                with pytest.raises(pj.TrainingError, match=CAUSES[fault]):
                    env.replay(first.replay)
            else:
                env.replay(first.replay)


def test_a_jax_env_that_is_played_leaves_out_its_faulty_episodes():
    with COUNTING["jax"](fault="obs") as env:
        env.survive_faults(1)
        stats = opening.random_play(env, 2)
    assert (stats.faulted, len(stats.returns)) == (2, 0)


def walkers(size, faults, max_rate=0.5, kwargs=(), **settings):
    kwargs = {"faults": faults, **dict(kwargs)}
    opened = opening.for_training(size, id=WALKER, kwargs=kwargs, **{"workers": 0} | settings)
    opened.thing.survive_faults(max_rate)
    return opened


def report(buffers, rows=slice(None)):
    return {name: array[rows].copy() for name, array in buffers.report.items()}


@pytest.mark.parametrize("fault", ["nan", "raise", "hang"])
def test_the_faulty_step_is_void_and_the_next_seed_follows(fault, capsys):
    with walkers(2, {"100/2": fault}, timeout_seconds=0.3) as env:
        env.reset(100)
        opening.step(env, 1)
        buffers = opening.step(env, 2)
        assert buffers.obs["obs"].tolist() == [[102, 0], [101, 3]] and buffers.reward.tolist() == [0, 1]
        assert buffers.faulted.tolist() == buffers.terminated.tolist() == buffers.done.tolist() == [1, 0]
        assert opening.step(env, 1).obs["obs"].tolist() == [[102, 1], [101, 4]]
        assert not (buffers.faulted.any() or buffers.done.any())
        assert env.faults.first.replay["action"].tolist() == [1, 2]
    assert "copy 0 for training, at step 2 of the episode of reset(seed=100)" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["nan", "raise"])
def test_a_fault_in_a_reset_keeps_the_episode_before_it(fault):
    with walkers(1, {"100/0": fault, "102/0": fault, "103/0": fault}) as env:
        env.reset(100)
        assert env.buffers["agent"].obs["obs"].tolist() == [[101, 0]] and not env.buffers["agent"].done.any()
        for _ in range(5):
            buffers = opening.step(env, 1)
        assert buffers.truncated[0] and buffers.reward[0] == 1 and not buffers.faulted[0]
        assert (buffers.final_obs["obs"].tolist(), buffers.obs["obs"].tolist()) == ([[101, 5]], [[104, 0]])
        assert env.faults.episodes == 3


def test_a_last_observation_that_is_nan_is_a_fault_of_its_own_episode():
    with walkers(1, {"100/5": "nan"}) as env:
        env.reset(100)
        for _ in range(5):
            buffers = opening.step(env, 1)
        assert buffers.faulted[0] and not buffers.truncated[0] and buffers.obs["obs"].tolist() == [[101, 0]]


def play_in_halves(env, actions):
    """Yields each step's reports, while the halves take turns as in training."""
    buffers, shown = env.buffers["agent"], [{} for _ in actions]
    for t in range(len(actions) + 1):
        for half, rows in enumerate(env.halves):
            if t:
                env.finish_half(half)
                shown[t - 1][half] = report(buffers, rows)
            if t < len(actions):
                buffers.actions["action"][rows] = actions[t, rows]
                env.start_half(half)
    return shown


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_dead_or_hung_worker_costs_only_the_episode_at_fault(overlaps):
    """So the result is that of exceptions in the trainer's process, whichever envs share a worker."""
    places = {"101/3": "die", "102/4": "nan", "103/4": "hang" if overlaps else "die", "104/0": "die"}
    in_process = {place: "nan" if fault == "nan" else "raise" for place, fault in places.items()}
    actions = np.random.default_rng(0).integers(3, size=(12, 4))
    with walkers(4, in_process) as env, walkers(4, places, workers=1, timeout_seconds=1) as in_worker:
        env.reset(100), in_worker.reset(100)
        if overlaps:
            expected = [
                {half: report(buffers, rows) for half, rows in enumerate(in_worker.halves)}
                for buffers in (opening.step(env, action) for action in actions)
            ]
            assert_equal(play_in_halves(in_worker, actions), expected)
        else:
            for action in actions:
                assert_equal(report(opening.step(in_worker, action)), report(opening.step(env, action)))
        assert_equal(in_worker.state_dict(), env.state_dict())
        assert in_worker.faults.episodes == env.faults.episodes == 4
        assert "died, with exit status 139" in in_worker.faults.first.cause


def test_a_worker_that_is_killed_while_idle_loses_the_episodes_that_cannot_be_replayed():
    with walkers(3, {}, kwargs={"wanders": True}, workers=1) as env:
        env.reset(100)
        os.kill(int(opening.step(env, 0).obs["obs"][0, 1]), signal.SIGKILL)
        buffers = opening.step(env, 0)
        assert buffers.faulted.all() and buffers.obs["obs"][:, 0].tolist() == [103, 104, 105]
        assert not opening.step(env, 0).faulted.any() and "signal 9" in env.faults.first.cause


def test_an_env_that_fails_from_the_start_is_refused_at_once():
    with pytest.raises(pj.TrainingError, match="each time since it was made"):
        walkers(2, {"*/1": "raise"})


def test_too_many_faults_stop_it_with_the_cause():
    with walkers(2, {"*/3": "raise"}, max_rate=0.1) as env:
        env.reset(0)
        with pytest.raises(
            EnvFailed, match=r"(?s)solver has diverged.*\d+ of the last \d+ episodes.* is 0.1"
        ):
            for _ in range(40):
                opening.step(env, 0)


def test_an_env_that_cannot_start_again_stops():
    with walkers(1, {f"{seed}/0": "raise" for seed in range(101, 200)}, max_rate=1) as env:
        env.reset(100)
        with pytest.raises(EnvFailed, match="could not be started again in 10 tries"):
            for _ in range(5):
                opening.step(env, 0)


def test_a_rate_of_0_stops_at_the_first():
    with walkers(1, {"100/1": "nan"}, max_rate=0) as env, pytest.raises(EnvFailed) as raised:
        env.reset(100)
        opening.step(env, 2)
    assert raised.value.fault.replay["action"].tolist() == [2]


def test_a_mistake_in_the_env_is_no_fault():
    with COUNTING["copies"](fault="mask", faulty_seed=7) as env:
        env.survive_faults(1)
        env.reset(7)
        with pytest.raises(pj.TrainingError, match="allows no action"):
            opening.step(env, 1), opening.step(env, 1)


class Batch(gymnasium.vector.VectorEnv):
    """Env 0 is NaN from its second step until its episode ends, at step `length`. No reset is partial."""

    single_observation_space, single_action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)
    metadata, num_envs = {"autoreset_mode": "SameStep"}, 2

    def __init__(self, length):
        self.length, self.resets = length, 0

    def reset(self, *, seed=None, options=None):
        self.t, self.resets = 0, self.resets + 1
        return np.zeros((2, 1), np.float32), {}

    def step(self, actions):
        self.t += 1
        obs = np.float32([[np.nan if 2 <= self.t < self.length else self.t], [self.t]])
        return obs, np.ones(2), np.array([self.t == self.length, False]), np.zeros(2, bool), {}


def test_an_env_that_cannot_be_reset_alone_waits_for_its_episode_to_end():
    with opening.for_training(env=Batch(4)) as env:
        env.survive_faults(0.5)
        env.reset(0)
        steps = [report(opening.step(env, 0)) for _ in range(5)]
    assert [step["faulted"].tolist() for step in steps] == [[0, 0], [1, 0], [1, 0], [1, 0], [0, 0]]
    assert [step["obs"].ravel().tolist() for step in steps] == [[1, 1], [0, 2], [0, 3], [4, 4], [5, 5]]
    assert [step["decides"][0] for step in steps] == [1, 0, 0, 1, 1] and env.faults.episodes == 1


def test_if_it_never_ends_the_batch_is_reset(monkeypatch):
    monkeypatch.setattr(base, "_WAIT_STEPS", 3)
    monkeypatch.setattr(history, "MAX_BYTES", 8)
    with opening.for_training(env=(batch := Batch(99))) as env:
        env.survive_faults(0.5)
        env.reset(0)
        resets = batch.resets
        for _ in range(7):
            buffers = opening.step(env, 0)
        assert batch.resets == resets + 1 and buffers.faulted.all() and buffers.decides.all()
        assert not opening.step(env, 0).faulted.any() and env.faults.first.replay == {}


def episodes_until_stop(share, limit, running, seed, most=20_000):
    rate = FaultRate(limit)
    for count, has_faulted in enumerate(np.random.default_rng(seed).random(most) < share, 1):
        if not has_faulted:
            rate.add_sound(1)
        elif rate.add(1, 1, running):
            return count
    return None


@given(st.integers(0, 2**32), st.sampled_from([1, 16]))
def test_a_broken_env_is_found_within_a_few_episodes(seed, running):
    assert episodes_until_stop(1, 0.1, running, seed) <= 20
    assert episodes_until_stop(0.5, 0.1, running, seed) <= 200


def test_a_share_is_told_from_the_limit_on_both_sides():
    assert episodes_until_stop(0.05, 0.1, 1, seed=0) is None
    assert episodes_until_stop(0.03, 0.02, 1, seed=0) is not None


def test_one_fault_of_a_whole_batch_is_survived_and_a_late_breakdown_is_found():
    rate = FaultRate(0.1)
    assert rate.add(4096, 1, running=4096) is None
    rate.add_sound(10**7)
    assert [bool(rate.add(16, 1, running=16)) for _ in range(10)][-1]
