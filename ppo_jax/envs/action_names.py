"""Finds what an env's actions are called and where they lie in its picture, for the viewer.

An env may say so itself. For the classic tasks of Gymnasium and of PettingZoo it is listed here.
"""

import math
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.host import wrappers

Area = tuple[float, float, float, float]  # left, top, right and bottom, as shares of a picture's size

_CHOICES = {
    "Acrobot": ("clockwise", "coast", "counterclockwise"),
    "Blackjack": ("stick", "hit"),
    "CarRacing": ("nothing", "right", "left", "gas", "brake"),
    "CartPole": ("left", "right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "FrozenLake": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("left", "coast", "right"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}
_CONTINUOUS = {
    "BipedalWalker": ("hip 1", "knee 1", "hip 2", "knee 2"),
    "CarRacing": ("steering", "gas", "brake"),
    "LunarLander": ("main engine", "side engines"),
    "MountainCar": ("throttle",),
    "Pendulum": ("torque",),
}
_TASK = re.compile(r"(?:envpool:)?(\w+?)(?:Continuous|Hardcore|Slippery|8x8)?-v\d+")
# PettingZoo's card games, whose pictures show every hand.
_CARD_GAMES = {
    "gin_rummy": None,
    "hanabi": None,
    "leduc_holdem": ("call", "raise", "fold", "check"),
    "texas_holdem": ("call", "raise", "fold", "check"),
    "texas_holdem_no_limit": ("fold", "check or call", "raise half the pot", "raise the pot", "all in"),
}


class Labels(NamedTuple):
    """The attributes of an env that the viewer reads, as in `EnvInfo`."""

    action_names: object = None
    action_areas: object = None
    shows_secrets: bool = False


def point_names(rows: int, columns: int) -> np.ndarray:
    """Returns the names of a board's cells, `[rows, columns]` from the top left. a1 is the bottom left."""
    return np.array([[f"{x}{rows - row}" for x in string.ascii_lowercase[:columns]] for row in range(rows)])


def column_names(count: int) -> list[str]:
    return [f"column {column + 1}" for column in range(count)]


def of_task(env_id: str | None, space: gymnasium.Space) -> tuple[str, ...] | None:
    """Returns the names for an id such as `Taxi-v4`, if the action space is that task's own."""
    task = match[1] if (match := _TASK.fullmatch(env_id or "")) else ""
    if task in _CHOICES and space == Discrete(len(_CHOICES[task])):
        return _CHOICES[task]
    if task in _CONTINUOUS and isinstance(space, Box) and space.shape == (len(_CONTINUOUS[task]),):
        return _CONTINUOUS[task]
    return None


def labels_of(env: gymnasium.Env) -> Labels:
    """Returns those of a Gymnasium env, which may stand for one of PettingZoo."""
    if (game := getattr(env.unwrapped, "pettingzoo_env", None)) is None:
        return Labels(of_env(env))
    known = _of_classic_game(game)._asdict()
    given: dict[str, Any] = {x: getattr(game, x, getattr(game.unwrapped, x, known[x])) for x in known}
    return Labels(**given)


def _of_classic_game(game: Any) -> Labels:
    name = re.sub(r"_v\d+$", "", str(getattr(game, "metadata", {}).get("name")))
    is_original = type(game.unwrapped).__module__.startswith("pettingzoo.classic.")
    if not is_original:  # another of that name may be drawn otherwise
        return Labels(shows_secrets=name in _CARD_GAMES)
    if name == "connect_four":  # its frame takes 4 of the picture's 99 parts on either side
        edges = [(4 + 13 * column) / 99 for column in range(8)]
        return Labels(column_names(7), [(edges[i], 0.0, edges[i + 1], 1.0) for i in range(7)])
    if name not in ("tictactoe", "go"):
        return Labels(_CARD_GAMES.get(name), shows_secrets=name in _CARD_GAMES)
    # Their actions run down the picture's columns, and Go's last is a pass.
    size, passes = math.isqrt(game.action_space(game.possible_agents[0]).n), name == "go"
    areas = [(x / size, y / size, (x + 1) / size, (y + 1) / size) for x, y in np.ndindex(size, size)]
    return Labels(point_names(size, size).T.ravel().tolist() + ["pass"] * passes, [*areas, *[None] * passes])


def of_env(env: gymnasium.Env) -> object:
    if env.has_wrapper_attr("action_names"):
        return env.get_wrapper_attr("action_names")
    if env.has_wrapper_attr("get_action_meanings"):
        return env.get_wrapper_attr("get_action_meanings")()
    return _unless_reordered(env, getattr(env.unwrapped.spec, "id", None), env.action_space)


def of_vector_env(
    env: object, first_inner: Callable[[str], object], env_id: str | None, space: gymnasium.Space
) -> object:
    """Returns the names for one env of a batch. `first_inner` gives an attribute of the first, or None."""
    for layer in wrappers.layers(env):
        if "action_names" in dir(layer):  # a wrapper may pass any other look-up on, or warn of it
            return layer.action_names
    if (names := first_inner("action_names")) is not None:
        return names
    spec = getattr(env, "spec", None) or first_inner("spec")
    return _unless_reordered(env, getattr(spec, "id", env_id), space)


def _unless_reordered(env: object, env_id: str | None, space: gymnasium.Space) -> tuple[str, ...] | None:
    """A wrapper of discrete actions may give them other meanings. One of continuous ones only scales."""
    kinds = gymnasium.ActionWrapper | gymnasium.vector.VectorActionWrapper
    is_wrapped = any(isinstance(layer, kinds) for layer in wrappers.layers(env))
    return None if is_wrapped and isinstance(space, Discrete) else of_task(env_id, space)
