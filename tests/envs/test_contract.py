"""Holds every adapter to the contract of `HostEnv`. A new adapter adds itself to `COUNTING` or `OTHERS`."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

import ppo_jax as pj
from bench import unity_game
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.host.random import RandomPlay
from ppo_jax.envs.opener import ForPlaying, open_env
from tests.envs import opening
from tests.envs.adapters import counting
from tests.envs.adapters.godot_editor import editor


def trained(name, kwargs=(), **settings):
    def opened(**more):
        return opening.for_training(id=f"{counting.__file__}:{name}", kwargs=dict(kwargs) | more, **settings)

    return opened


def played(name):
    return lambda **kwargs: opening.for_playing(2, id=f"{counting.__file__}:{name}", kwargs=kwargs)


# Each opens a form of `Counting`, given its arguments.
COUNTING = {
    "copies": trained("Counting", workers=0),
    "workers": trained("Counting", workers=2),
    "exclusive": trained("Counting", exclusive=True),
    "played": played("Counting"),
    "pettingzoo": trained("ParallelCounting", workers=0),
    "played-pettingzoo": played("ParallelCounting"),
    "jax": played("JaxCounting"),
    **{mode: trained("vector", {"mode": mode}, num_envs=2) for mode in ("NextStep", "SameStep", "Disabled")},
    "processes": trained("vector", {"processes": True}, num_envs=1),
    "vec-env": trained("vec_env", num_envs=2),
    "torch": trained("tensors", num_envs=2),
}


@contextlib.contextmanager
def godot(folder):
    steps = itertools.count(1)
    spaces = {
        "observation_space": {"obs": {"size": [1]}},
        "action_space": {"go": {"size": 2, "action_type": "continuous"}},
    }

    def answer(message):
        if message["type"] == "env_info":
            return {"type": "env_info", "n_agents": 2, **spaces}
        t = next(steps)
        outcome = {"reward": [1, 1], "done": [t % 3 == 0, t % 5 == 0]}
        return {"type": message["type"].replace("action", "step"), "obs": [{"obs": [t]}] * 2, **outcome}

    with editor(answer) as (env, _):
        yield env


OTHERS = {
    "unity": lambda folder: opening.for_playing(
        id=f"unity:{unity_game.write_build(folder)}", kwargs={"arguments": ["--teams", "--late", 9]}
    ),
    "godot": godot,
    "envpool": lambda _: opening.for_playing(2, id="envpool:CartPole-v1"),
    "ale": lambda _: opening.for_playing(
        2, id="ale-vector:Breakout", kwargs={"max_num_frames_per_episode": 200}
    ),
    "gymnasium-vector": lambda _: opening.for_playing(
        2, id="gymnasium-vector:Pendulum-v1", kwargs={"max_episode_steps": 9}
    ),
}


def first_slot(env, steps):
    """Returns what happens to slot 0, which always takes action 1."""
    env.reset(0)
    buffers, events = env.buffers["agent"], []
    for _ in range(steps):
        if buffers.decides[0]:
            events.append((buffers.obs["obs"][0].argmax(), buffers.mask[0].tolist()))
        had_decided = buffers.decides[0]
        opening.step(env, 1)
        if had_decided:
            events.append(buffers.reward[0])
        if buffers.done[0]:
            last = buffers.final_obs["obs"][0].argmax() if buffers.truncated[0] else None
            (metrics,) = [x.values for x in env.episode_metrics if (x.row, x.agent) == (0, 0)]
            events.append((bool(buffers.terminated[0]), last, metrics))
    return events


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("kind", COUNTING)
def test_each_gives_the_known_transitions_masks_and_metrics(kind, terminates):
    ending = terminates, None if terminates else 1, {"is_success": terminates}
    episode = [(0, [1, 1, 0]), 1, (1, [0, 1, 1]), 2, (2, [1, 1, 1]), 3, ending]
    with COUNTING[kind](terminates=terminates) as env:
        assert env.info.specs["agent"].masked
        for _ in range(2):  # a reset drops the episode that is under way
            assert first_slot(env, 10)[:14] == episode * 2
        stats = opening.random_play(env, 5)
    assert (stats.returns.tolist(), stats.lengths.tolist()) == ([6] * 5, [3] * 5)
    assert stats.metrics["is_success"].tolist() == [terminates] * 5


@pytest.mark.parametrize(
    ("fault", "message"),
    [("obs", r"obs\[0\] = nan"), ("reward", "reward that is NaN"), ("mask", "allows no action")],
)
@pytest.mark.parametrize("kind", [kind for kind in COUNTING if kind not in ("workers", "processes")])
def test_each_names_a_value_that_does_not_fit(kind, fault, message):
    with pytest.raises((pj.TrainingError, pj.UsageError), match=message), COUNTING[kind](fault=fault) as env:
        first_slot(env, 2)


@pytest.mark.parametrize("kind", [*COUNTING, *OTHERS])
def test_each_keeps_the_rules_of_the_buffers(kind, tmp_path):
    with COUNTING[kind]() if kind in COUNTING else OTHERS[kind](tmp_path) as env:
        play, in_episode, endings = RandomPlay(env, 0), {}, 0
        for buffers in env.buffers.values():
            assert not (buffers.reward.any() or buffers.done.any() or buffers.terminated.any())
        for _ in range(80):
            for name, buffers in env.buffers.items():
                in_episode.setdefault(name, set()).update(np.flatnonzero(buffers.decides).tolist())
            play.step()
            assert env.buffers.keys() == env.info.behaviors.keys()
            for name, buffers in env.buffers.items():
                assert buffers.layout.spec == env.info.specs[name] and len(buffers) <= env.max_slots(name)
                assert not (buffers.terminated & buffers.truncated).any()
                ended = set(np.flatnonzero(buffers.terminated | buffers.truncated).tolist())
                assert ended <= in_episode.get(name, set())
                in_episode[name] = in_episode.get(name, set()) - ended
                endings += buffers.done.sum()
                assert env.info.has_own_score or (buffers.score == buffers.reward).all()
                is_always_there = env.info.lockstep and not env.info.has_absent_agents
                assert buffers.decides.all() or not is_always_there
        assert endings
        for buffers in env.buffers.values():
            for actions in (x for x in buffers.actions.values() if x.dtype.kind == "f"):
                actions[:] = np.nan
                with pytest.raises(pj.TrainingError, match="not stepped, since the policy gave"):
                    env.step()
        env.close()  # and once more on the way out


@pytest.mark.parametrize("kind", ["copies", "pettingzoo", "NextStep", "vec-env"])
def test_a_copy_shares_nothing(kind):
    with COUNTING[kind]() as env, contextlib.closing(env.copy(1)) as copy:
        assert env.info.can_copy
        env.reset(0)
        opening.step(env, 1)
        assert first_slot(copy, 2)[-1] == 2
        assert opening.step(env, 1).reward[0] == 2


@pytest.mark.parametrize("kind", ["envpool", "ale", "gymnasium-vector"])
def test_a_seed_gives_the_same_episodes_again(kind, tmp_path):
    with OTHERS[kind](tmp_path) as env:

        def seen(seed):
            play = RandomPlay(env, seed)
            return [play.step() or env.buffers["agent"].report_words.tobytes() for _ in range(20)]

        assert seen(1) == seen(1) != seen(2)


def test_an_exclusive_env_is_drawn_and_still_made_once():
    class Drawn(counting.Robot):
        metadata = {"render_modes": ["rgb_array"]}

        def render(self):
            return np.full((2, 2, 3), self._t, np.uint8)

    counting.Robot.made = 0
    settings = EnvConfig(id="tests.envs.adapters.counting:Drawn", exclusive=True)
    with (
        mock.patch.object(counting, "Drawn", Drawn, create=True),
        contextlib.closing(open_env(settings, ForPlaying(renders=True))) as env,
    ):
        env.reset(0)
        opening.step(env, 1)
        assert env.info.can_render and (env.render() == 1).all() and counting.Robot.made == 1
