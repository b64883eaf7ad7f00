"""Every shipped env and Gymnasium's classic ones name their actions, on each path to the viewer."""

import contextlib
import importlib.util

import gymnasium
import numpy as np
import pytest

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import action_names
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.spaces import AGENT, BehaviorSpec
from ppo_jax.utils.imports import resolve
from ppo_jax.watch.readout import Readout

SHIPPED = ["chase.py:Chase", "connect_four.py:ConnectFour", "corridor.py:Corridor", "docking.py:Docking"]
SHIPPED += ["forager.py:Forager", "maze.py:Maze", "recall.py:Recall"]


def latest(task):
    return max(x for x in gymnasium.registry if x.startswith(f"{task}-v"))


def test_every_shipped_env_has_names_that_fit():
    for env in [*BUILT_IN.values(), *(resolve(f"envs/{name}", "env.id") for name in SHIPPED)]:
        assert env.action_names, env
        for name, group in getattr(env, "behaviors", {AGENT: env}).items():
            spec = BehaviorSpec(group.observation_space, group.action_space)
            assert not Readout(spec, name, env.action_names).note, env


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_classic_env_of_gymnasium_has_names():
    families = "classic_control", "toy_text", *["box2d"] * bool(importlib.util.find_spec("Box2D"))
    ids = [x for x, spec in gymnasium.registry.items() if any(f in str(spec.entry_point) for f in families)]
    assert len(ids) >= 12 and [x for x in ids if not action_names.of_env(gymnasium.make(x))] == []


@pytest.mark.parametrize(
    ("task", "start", "name", "end"),
    [
        *[("FrozenLake", 9, *move) for move in (("left", 8), ("right", 10), ("up", 5), ("down", 13))],
        *[("CliffWalking", 13, *move) for move in (("left", 12), ("right", 14), ("up", 1), ("down", 25))],
        *[("Taxi", 241, *move) for move in (("west", 221), ("east", 261), ("north", 141), ("south", 341))],
    ],
)
def test_a_move_goes_where_its_name_says(task, start, name, end):
    env = gymnasium.make(latest(task), **{"is_slippery": False} if task == "FrozenLake" else {})
    env.reset(seed=0)
    env.unwrapped.s = start
    assert env.step(action_names.of_env(env).index(name))[0] == end


def test_a_wrapper_that_may_reorder_choices_takes_the_names_away():
    env = gymnasium.make("CartPole-v1")
    assert action_names.of_env(gymnasium.wrappers.TransformAction(env, lambda a: 1 - a, None)) is None
    assert action_names.of_env(gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))) == ("torque",)


@pytest.mark.parametrize(
    ("env_id", "package", "names"),
    [
        ("gymnasium:CartPole-v1", "gymnasium", ("left", "right")),
        ("gymnasium-vector:CartPole-v1", "gymnasium", ("left", "right")),
        ("envpool:CartPole-v1", "envpool", ("left", "right")),
        ("envs/torch_reach.py:Reach", "torch", ("x velocity", "y velocity")),
    ],
)
def test_the_names_reach_the_viewer(env_id, package, names):
    pytest.importorskip(package)
    with contextlib.closing(open_env(EnvConfig(id=env_id), ForPlaying(0))) as env:
        assert env.info.action_names == names


@pytest.mark.parametrize(
    ("env_id", "kwargs", "choice", "name"),
    [
        ("pettingzoo.classic.tictactoe_v3:env", {}, 1, "a2"),
        ("pettingzoo.classic.connect_four_v3:env", {}, 5, "column 6"),
        ("pettingzoo.classic.go_v6:env", {"board_size": 5}, 8, "b2"),
    ],
)
def test_a_move_of_pettingzoo_changes_the_picture_inside_its_area(env_id, kwargs, choice, name):
    with contextlib.closing(open_env(EnvConfig(id=env_id, kwargs=kwargs), ForPlaying(renders=True))) as env:
        env.reset(0)
        before = env.render().copy()
        next(iter(env.buffers.values())).actions["action"][:] = choice
        env.step()
        y, x = (np.argwhere((env.render() != before).any(2)) / before.shape[:2]).T
    left, top, right, bottom = env.info.action_areas[choice]
    assert left <= x.min() < x.max() <= right and top <= y.min() < y.max() <= bottom
    assert env.info.action_names[choice] == name and not env.info.shows_secrets
