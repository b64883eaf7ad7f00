"""Copies of one env have seeded episodes that can be restored, and training needs only `HostEnv` of them."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_equal

from ppo_jax.envs.adapters.copies import episode_log
from ppo_jax.envs.host.base import HostEnv, episode_seed
from ppo_jax.envs.host.buffers import ALL, AgentBuffers, BufferLayout
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.spaces import BehaviorSpec
from tests.envs import opening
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


class Ladders(HostEnv):
    """The same env as one numpy batch. Its state is its own arrays, so it needs no replay."""

    spec = BehaviorSpec(Ladder.observation_space, Ladder.action_space)
    info = EnvInfo("Ladders", {"agent": Roster(spec, 1)}, TIME_LIMIT, can_copy=True)

    def launch(self, num_envs, host=0, num_hosts=1):
        self.num_envs, self.agents = num_envs, AgentBuffers(BufferLayout(self.spec, num_envs))
        self.buffers, self.rungs = {"agent": self.agents}, self.agents.obs["obs"][:, 0]
        self.seeds, self.steps = np.zeros((2, num_envs), int)
        self.agents.decides[:] = True
        return self

    def _reset(self, seed):
        self.seeds = episode_seed(seed, np.arange(self.num_envs) - self.num_envs)
        self.restart(np.ones(self.num_envs, bool))

    def restart(self, envs):
        self.agents.clear_outcome(envs)
        self._start_next_episode(envs)

    def _start_next_episode(self, envs):
        self.seeds[envs] = episode_seed(self.seeds[envs], self.num_envs)
        self.rungs[envs], self.steps[envs] = self.seeds[envs] % 3, 0

    def _step(self):
        self.rungs += self.agents.actions["action"]
        self.steps += 1
        self.agents.final_obs["obs"][:, 0] = self.rungs
        self.agents.write_outcome(ALL, self.rungs, self.rungs == GOAL, self.steps == TIME_LIMIT)
        self._start_next_episode(self.agents.done)

    def copy(self, num_envs):
        return type(self)().launch(num_envs)

    def close(self):
        pass

    def state_dict(self):
        return {name: getattr(self, name).copy() for name in ("rungs", "seeds", "steps")}

    def load_state_dict(self, saved, seed):
        for name, array in saved.items():
            getattr(self, name)[:] = array
        return np.ones(self.num_envs, bool)


class StatelessLadders(Ladders):
    state_dict, load_state_dict = HostEnv.state_dict, HostEnv.load_state_dict


def copies(num_envs, workers=0, **hosts):
    return opening.for_training(num_envs, **LADDER | {"workers": workers}, **hosts).thing


@pytest.fixture(params=["numpy", "copies", "workers"])
def make_env(request):
    def make():
        return (
            Ladders().launch(2) if request.param == "numpy" else copies(2, 2 * (request.param == "workers"))
        )

    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(make()))


def rungs(env):
    return env.buffers["agent"].obs["obs"][:, 0].tolist()


def step(env, actions):
    buffers = opening.step(env, actions)
    return rungs(env), buffers.reward.tolist(), buffers.terminated.tolist(), buffers.truncated.tolist()


def test_episodes_end_in_either_way_and_the_next_seed_follows_in_the_same_step(make_env):
    env = make_env()
    env.reset(2)
    assert rungs(env) == [2, 0]  # seeds 2 and 3
    assert step(env, [1, 1]) == ([3, 1], [3, 1], [0, 0], [0, 0])
    assert step(env, [1, 1]) == ([1, 2], [4, 2], [1, 0], [0, 0])  # seed 4 follows 2
    assert step(env, [0, 1]) == step(env, [0, 0]) == ([1, 3], [1, 3], [0, 0], [0, 0])
    assert step(env, [0, 0]) == ([1, 2], [1, 3], [0, 0], [0, 1])  # seed 5 follows 3
    assert env.buffers["agent"].final_obs["obs"][1] == 3
    env.reset(2**31 - 1)
    assert rungs(env) == [1, 0] and not env.buffers["agent"].truncated.any()  # the second seed wraps to 0


def test_a_restart_or_a_pause_leaves_the_other_envs_alone(make_env):
    env = make_env()
    env.reset(0)
    env.pause(np.array([True, False]))
    assert step(env, [1, 1])[0][1] == 2
    env.restart(np.array([True, False]))
    assert (rungs(env), env.buffers["agent"].reward.tolist()) == ([2, 2], [0, 2])
    assert step(env, [1, 1])[0] == [3, 3]


def test_a_state_dict_restores_the_episodes_however_far_the_env_has_gone_on(make_env):
    env, restored = make_env(), make_env()
    actions = np.random.default_rng(0).integers(2, size=(900, 2))  # more than the log has room for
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
    with contextlib.closing(env.copy(1)) as other:
        other.reset(2)
        assert [step(other, 1)[0] for _ in range(2)] == [[3], [0]]  # seed 3 follows 2
    assert step(env, [1, 1])[0] == [1, 2]


def test_the_copies_of_several_hosts_play_and_save_as_one():
    whole, halves = copies(4), [copies(2, host=host, num_hosts=2) for host in (0, 1)]
    for env in (whole, *halves):
        env.reset(3)
    for actions in np.random.default_rng(0).integers(2, size=(13, 4)):
        assert step(whole, actions)[0] == step(halves[0], actions[:2])[0] + step(halves[1], actions[2:])[0]
    merged = whole.merge_state_dicts([half.state_dict() for half in halves])
    for env, expected in [(copies(4), whole), (copies(2, host=1, num_hosts=2), halves[1])]:
        assert env.load_state_dict(merged, seed=99).all() and rungs(env) == rungs(expected)


def test_copies_start_afresh_from_another_kind_of_state_and_do_not_replay_too_long_an_episode(monkeypatch):
    env = copies(2)
    assert env.load_state_dict({"steps": np.array([1, 1])}, seed=2) is None and rungs(env) == [2, 0]
    monkeypatch.setattr(episode_log, "MAX_STEPS", 2)
    for _ in range(3):
        step(env, [1, 0])
    assert copies(2).load_state_dict(env.state_dict(), seed=2).tolist() == [True, False]


SETTINGS = {
    "total_steps": 4 * small.BATCH,
    "env": LADDER,
    "network": {"memory": {"size": 4, "sequence_length": 4}},
    "eval": {"every_steps": 2 * small.BATCH, "episodes": 11},
}


def train_with(monkeypatch, batch, run, **options):
    monkeypatch.setattr("ppo_jax.envs.opener.ManyCopies", lambda *_, **__: batch())
    return small.train(run, SETTINGS, **options)


def test_another_implementation_trains_evaluates_and_resumes_as_the_copies_do(tmp_path, monkeypatch):
    small.train(copied := tmp_path / "copied", SETTINGS)
    train_with(monkeypatch, Ladders, in_numpy := tmp_path / "in_numpy", stop_at_step=small.BATCH)
    train_with(monkeypatch, Ladders, in_numpy)
    for log in ("metrics.jsonl", "eval.jsonl"):
        assert small.rows(in_numpy, log) == small.rows(copied, log) != []
    state = small.state(in_numpy)
    assert "env.rungs" in state
    del state["env.rungs"]
    assert_equal(state, {name: small.state(copied)[name] for name in state})


def test_an_env_that_cannot_be_saved_resumes_with_new_episodes(tmp_path, monkeypatch, capsys):
    train_with(monkeypatch, StatelessLadders, tmp_path, stop_at_step=small.BATCH)
    assert train_with(monkeypatch, StatelessLadders, tmp_path).status == "finished"
    assert "starts new ones" in capsys.readouterr().out and len(small.rows(tmp_path)) == 4
