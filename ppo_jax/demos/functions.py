"""This module lets a Python function play an env: the user's own, or the one that reads the keyboard."""

import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import UsageError, suggest
from ppo_jax.inference.actors import ActionFunction, FunctionActor, Players, random_actor
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.spaces import AGENT
from ppo_jax.utils import imports


def recorded_behavior(env: EpisodeEnv, behavior: str | None) -> str:
    """Returns the behavior that `--behavior` names, or the env's only one."""
    if not (agent_spec := env.splitter.agent_spec):
        return AGENT
    name = behavior or (next(iter(agent_spec)) if len(agent_spec) == 1 else "")
    if name not in agent_spec:
        raise UsageError(f"--behavior must name whom to record. {suggest(name, agent_spec)}")
    return name


def function_players(
    env: EpisodeEnv, behavior: str, choose_action: ActionFunction, seed: int, two_sided: bool = False
) -> Players:
    """Returns players in which a function has `behavior`, and the other behaviors act at random.

    Args:
        two_sided: If the behavior has two agents, the function has one of them and a random actor the other.
    """
    specs = env.splitter.specs
    actors = {name: random_actor(spec, seed) for name, spec in specs.items()}
    opponent = actors[behavior] if two_sided and env.splitter.agents[behavior] == 2 else None
    return Players(actors | {behavior: FunctionActor(specs[behavior], choose_action)}, behavior, opponent)


def load_function(address: str, action_space: gymnasium.Space) -> ActionFunction:
    """Imports `file.py:name` or `pkg.mod:name`, and returns it with its actions checked against the space."""
    name, function = address.rpartition(":")[2], imports.resolve(address, "PLAYER", inspect.isfunction)
    if not callable(function):
        raise UsageError(f"{address} is {type(function).__name__}, which cannot be called. Name a function.")
    takes_mask = "action_mask" in inspect.signature(function).parameters

    def choose_action(obs: Any, mask: np.ndarray | None) -> Any:
        try:
            action = function(obs, action_mask=mask) if takes_mask else function(obs)
        except Exception as error:
            raise UsageError(imports.explain(name, error)) from error
        return checked_action(action_space, action, f"{name} returned")

    return choose_action


def checked_action(space: gymnasium.Space, action: Any, origin: str) -> Any:
    """Returns a user's action in the space's dtypes. Continuous values are clipped, as a policy's are.

    Args:
        origin: Begins the error for an action outside the space, as in "expert returned".
    """
    try:
        raw_leaves = spaces.flatten(space, action, "action")
        leaves = {
            name: _checked_leaf(leaf, raw_leaves[name])
            for name, leaf in spaces.leaves(space, "action").items()
        }
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{origin} {action!r:.200}, which is not in {space}.") from None
    return spaces.unflatten(space, leaves, "action")


def _checked_leaf(leaf: spaces.Leaf, raw: Any) -> np.ndarray:
    numbers = np.asarray(raw, float).reshape(leaf.shape or ())
    if np.isnan(numbers).any():
        raise ValueError
    if isinstance(leaf, Box):
        return np.clip(numbers, leaf.low, leaf.high).astype(leaf.dtype)
    choices = numbers.astype(leaf.dtype)
    if (choices != numbers).any() or not leaf.contains(choices[()]):
        raise ValueError
    return choices
