"""Lets a Python function play an env: the user's own, or the one that reads the keyboard."""

import inspect
import math

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError, suggest
from ppo_jax.inference.actors import ActionFunction, FunctionActor, Players, RandomActor
from ppo_jax.utils import imports
from ppo_jax.utils.console import warn
from ppo_jax.utils.space_checks import first_outside, invalid_value, out_of_bounds, past_bounds

_MAX_OVERSHOOT = 4  # times a bound. A controller may saturate, but an action further out is in other units.


def recorded_behavior(env: EnvInfo, behavior: str | None) -> str:
    """Returns the behavior that `--behavior` names, or the env's only one."""
    name = behavior or ""
    if len(env.behaviors) == 1 and not (behavior and env.has_teams):
        (name,) = env.behaviors
    if name not in env.behaviors:
        raise UsageError(f"--behavior must name whom to record. {suggest(name, env.behaviors)}")
    return name


def function_players(
    env: EnvInfo, behavior: str, choose_action: ActionFunction, seed: int, two_sided: bool = False
) -> Players:
    """Returns players in which a function has `behavior`, and the other behaviors act at random.

    Args:
        two_sided: If the behavior has two agents, the function has one of them and a random actor the other.
    """
    specs = env.specs
    actors = {name: RandomActor(spec, seed) for name, spec in specs.items()}
    opponent = actors[behavior] if two_sided and env.agents[behavior] == 2 else None
    return Players(actors | {behavior: FunctionActor(specs[behavior], choose_action)}, behavior, opponent)


def load_function(address: str, action_space: gymnasium.Space) -> ActionFunction:
    """Imports `file.py:name` or `pkg.mod:name`, and returns it with its actions checked against the space."""
    name, function = address.rpartition(":")[2], imports.resolve(address, "PLAYER", inspect.isfunction)
    if not callable(function):
        raise UsageError(f"{address} is {type(function).__name__}, which cannot be called. Name a function.")
    takes_mask = "action_mask" in inspect.signature(function).parameters
    warned: set[str] = set()

    def choose_action(obs: object, mask: np.ndarray | None) -> object:
        try:
            action = function(obs, action_mask=mask) if takes_mask else function(obs)
        except Exception as error:
            raise UsageError(imports.explain(name, error)) from error
        return checked_action(action_space, action, f"{name} returned", warned)

    return choose_action


def checked_action(space: gymnasium.Space, action: object, origin: str, warned: set[str]) -> object:
    """Returns a user's action in the space's dtypes. What overshoots a little is clipped, as a policy's is.

    Args:
        origin: Begins a message about the action, as in "expert returned".
        warned: The leaves that were clipped so far. Each gets one warning, and is added.
    """
    try:
        raw_leaves = {name: np.asarray(x) for name, x in spaces.flatten(space, action, "action").items()}
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{origin} {action!r:.200}, which is not in {space}.") from None
    leaves = {}
    for name, leaf in spaces.leaves(space, "action").items():
        values = _checked_leaf(leaf, raw_leaves[name], name, origin)
        if (far := past_bounds(leaf, values, _MAX_OVERSHOOT)).any():
            raise UsageError(
                f"{origin} {first_outside(far, leaf, values, name)}. Give it in the env's units, or clip it."
            )
        if name not in warned and (problem := out_of_bounds(leaf, values, name)):
            warned.add(name)
            warn(f"{origin} {problem}. Until then such values are clipped.")
        clipped = np.clip(values, leaf.low, leaf.high) if isinstance(leaf, Box) else values
        leaves[name] = clipped.astype(leaf.dtype)
    return spaces.unflatten(space, leaves, "action")


def _checked_leaf(leaf: spaces.Leaf, values: np.ndarray, name: str, origin: str) -> np.ndarray:
    """Returns the values in the leaf's shape. They may come flat, or with other axes of length 1."""
    shape = leaf.shape or ()
    if values.squeeze().shape not in (np.empty(shape).squeeze().shape, (math.prod(shape),)):
        raise UsageError(
            f"{origin} {name} = {values.tolist()!r:.200}, of shape {values.shape}. Give {shape}."
        )
    values = values.reshape(shape)
    if problem := invalid_value(leaf, values, name):
        raise UsageError(f"{origin} {problem}.")
    if np.dtype(leaf.dtype).kind != "f" and (values % 1).any():  # a Box of integers
        raise UsageError(
            f"{origin} {name} = {values.tolist()!r:.200}, and {leaf} holds whole numbers. Round it."
        )
    return values
