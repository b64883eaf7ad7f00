"""Finds the names of an env's actions, for the viewer: its own, or those of a classic task of Gymnasium."""

import re
from collections.abc import Callable

import gymnasium
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.host import wrappers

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


def of_task(env_id: str | None, space: gymnasium.Space) -> tuple[str, ...] | None:
    """Returns the names for an id such as `Taxi-v4`, if the action space is that task's own."""
    task = match[1] if (match := _TASK.fullmatch(env_id or "")) else ""
    if task in _CHOICES and space == Discrete(len(_CHOICES[task])):
        return _CHOICES[task]
    if task in _CONTINUOUS and isinstance(space, Box) and space.shape == (len(_CONTINUOUS[task]),):
        return _CONTINUOUS[task]
    return None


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
