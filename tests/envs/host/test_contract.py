"""These tests hold every `HostVectorEnv` to one contract, and show that training needs nothing more of it."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_equal

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.host import episode_log
from ppo_jax.envs.host.base import HostVectorEnv, episode_seed
from ppo_jax.envs.host.buffers import StepBuffers, StepLayouts
from ppo_jax.envs.host.pool import EnvPool, WorkerConfig
from ppo_jax.envs.host.probe import probe
from ppo_jax.spaces import BehaviorSpec
from tests.training import small

GOAL, TIME_LIMIT = 4, 5
LADDER = {"id": f"{__file__}:ladder", "max_episode_steps": None, "workers": 0}


class Ladder(gym.Env):
    """A Ladder starts on rung `seed % 3`, climbs by the action, pays its rung, and terminates at the top."""

    observation_space = Box(0, GOAL, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = seed % 3
        return np.float32([self.rung]), {}

    def step(self, action):
        self.rung += int(action)
        return np.float32([self.rung]), float(self.rung), self.rung == GOAL, False, {}


def ladder():
    return gym.wrappers.TimeLimit(Ladder(), TIME_LIMIT)


class Ladders(HostVectorEnv):
    """Ladders is the same env as one numpy batch. Its state is its own arrays, so it needs no replay."""

    spec = BehaviorSpec(Ladder.observation_space, Ladder.action_space)
    max_episode_steps = TIME_LIMIT

    def __init__(self, num_envs):
        self.num_envs, self.buffers = num_envs, StepBuffers(StepLayouts(self.spec, num_envs))
        self.rungs = self.buffers.obs["obs"][:, 0]
        self.seeds, self.steps = np.zeros((2, num_envs), int)

    def reset(self, seed):
        self.seeds = episode_seed(seed, np.arange(self.num_envs) - self.num_envs)
        self.restart(np.ones(self.num_envs, bool))

    def restart(self, rows):
        self.buffers.reward[rows] = self.buffers.terminated[rows] = self.buffers.truncated[rows] = 0
        self._start_next_episode(rows)

    def _start_next_episode(self, rows):
        self.seeds[rows] = episode_seed(self.seeds[rows], self.num_envs)
        self.rungs[rows], self.steps[rows] = self.seeds[rows] % 3, 0

    def step(self):
        buffers = self.buffers
        self.rungs += buffers.actions["action"]
        self.steps += 1
        buffers.reward[:] = buffers.final_obs["obs"][:, 0] = self.rungs
        buffers.terminated[:] = self.rungs == GOAL
        buffers.truncated[:] = (self.steps == TIME_LIMIT) & ~buffers.terminated
        self._start_next_episode(buffers.terminated | buffers.truncated)

    def make_evaluation_env(self, num_envs):
        return type(self)(num_envs)

    def state_dict(self):
        return {name: getattr(self, name).copy() for name in ("rungs", "seeds", "steps")}

    def load_state_dict(self, saved, seed):
        for name, array in saved.items():
            getattr(self, name)[:] = array
        return np.ones(self.num_envs, bool)


class StatelessLadders(Ladders):
    state_dict, load_state_dict = HostVectorEnv.state_dict, HostVectorEnv.load_state_dict


def pool(num_envs, workers=0, **hosts):
    factory = registry.env_factory(EnvConfig(**LADDER))
    config = WorkerConfig(factory, probe(factory.make(), "ladder", None), workers, None, False)
    return EnvPool(config, num_envs, **hosts)


@pytest.fixture(params=[Ladders, pool, lambda num_envs: pool(num_envs, 2)], ids=["numpy", "pool", "workers"])
def make_env(request):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(request.param(2)))


def rungs(env):
    return env.buffers.obs["obs"][:, 0].tolist()


def step(env, actions):
    buffers = env.buffers
    buffers.actions["action"][:] = actions
    env.step()
    return rungs(env), buffers.reward.tolist(), buffers.terminated.tolist(), buffers.truncated.tolist()


def test_episodes_end_in_either_way_and_the_next_seed_follows_in_the_same_step(make_env):
    env = make_env()
    env.reset(2)
    assert rungs(env) == [2, 0]  # seeds 2 and 3
    assert step(env, [1, 1]) == ([3, 1], [3, 1], [0, 0], [0, 0])
    assert step(env, [1, 1]) == ([1, 2], [4, 2], [1, 0], [0, 0])  # seed 4 follows 2
    assert step(env, [0, 1]) == step(env, [0, 0]) == ([1, 3], [1, 3], [0, 0], [0, 0])
    assert step(env, [0, 0]) == ([1, 2], [1, 3], [0, 0], [0, 1])  # seed 5 follows 3
    assert env.buffers.final_obs["obs"][1] == 3
    env.reset(2**31 - 1)
    assert rungs(env) == [1, 0] and not env.buffers.truncated.any()  # the second seed wraps to 0


def test_a_restart_or_a_pause_leaves_the_other_envs_alone(make_env):
    env = make_env()
    env.reset(0)
    env.pause(np.array([True, False]))
    assert step(env, [1, 1])[0][1] == 2
    env.restart(np.array([True, False]))
    assert (rungs(env), env.buffers.reward.tolist()) == ([2, 2], [0, 2])
    assert step(env, [1, 1])[0] == [3, 3]


def test_a_state_dict_restores_the_episodes_however_far_the_env_has_gone_on(make_env):
    env, restored = make_env(), make_env()
    actions = np.random.default_rng(0).integers(2, size=(900, 2))  # more than the pool's log has room for
    env.reset(7)
    for action in actions[:258]:
        step(env, action)
    saved, saved_rungs = env.state_dict(), rungs(env)
    expected = [step(env, action) for action in actions[258:]]
    assert restored.load_state_dict(saved, seed=99).all() and rungs(restored) == saved_rungs
    assert [step(restored, action) for action in actions[258:]] == expected


def test_an_evaluation_env_shares_nothing(make_env):
    env = make_env()
    env.reset(0)
    with contextlib.closing(env.make_evaluation_env(1)) as other:
        other.reset(2)
        assert [step(other, 1)[0] for _ in range(2)] == [[3], [0]]  # seed 3 follows 2
    assert step(env, [1, 1])[0] == [1, 2]


def test_the_pools_of_several_hosts_play_and_save_as_one():
    whole, halves = pool(4), [pool(2, host=host, num_hosts=2) for host in (0, 1)]
    for env in (whole, *halves):
        env.reset(3)
    for actions in np.random.default_rng(0).integers(2, size=(13, 4)):
        assert step(whole, actions)[0] == step(halves[0], actions[:2])[0] + step(halves[1], actions[2:])[0]
    merged = whole.merge_state_dicts([half.state_dict() for half in halves])
    for env, expected in [(pool(4), whole), (pool(2, host=1, num_hosts=2), halves[1])]:
        assert env.load_state_dict(merged, seed=99).all() and rungs(env) == rungs(expected)


def test_a_pool_starts_afresh_from_another_kind_of_state_and_does_not_replay_too_long_an_episode(monkeypatch):
    env = pool(2)
    assert not env.load_state_dict({"steps": np.array([1, 1])}, seed=2).any() and rungs(env) == [2, 0]
    monkeypatch.setattr(episode_log, "MAX_STEPS", 2)
    for _ in range(3):
        step(env, [1, 0])
    assert pool(2).load_state_dict(env.state_dict(), seed=2).tolist() == [True, False]


SETTINGS = {
    "total_steps": 4 * small.BATCH,
    "env": LADDER,
    "network": {"memory": {"size": 4, "sequence_length": 4}},
    "eval": {"every_steps": 2 * small.BATCH, "episodes": 11},
}


def train_with(monkeypatch, batch, run, **options):
    monkeypatch.setattr("ppo_jax.training.envs.EnvPool", lambda config, num_envs, *_: batch(num_envs))
    return small.train(run, SETTINGS, **options)


def test_another_implementation_trains_evaluates_and_resumes_as_the_pool_does(tmp_path, monkeypatch):
    small.train(pooled := tmp_path / "pooled", SETTINGS)
    train_with(monkeypatch, Ladders, batched := tmp_path / "batched", stop_at_step=small.BATCH)
    train_with(monkeypatch, Ladders, batched)
    for log in ("metrics.jsonl", "eval.jsonl"):
        assert small.rows(batched, log) == small.rows(pooled, log) != []
    state = small.state(batched)
    assert "env.rungs" in state
    del state["env.rungs"]
    assert_equal(state, {name: small.state(pooled)[name] for name in state})


def test_an_env_that_cannot_be_saved_resumes_with_new_episodes(tmp_path, monkeypatch, capsys):
    train_with(monkeypatch, StatelessLadders, tmp_path, stop_at_step=small.BATCH)
    assert train_with(monkeypatch, StatelessLadders, tmp_path).status == "finished"
    assert "8 of the 8 envs" in capsys.readouterr().err and len(small.rows(tmp_path)) == 4
