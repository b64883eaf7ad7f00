"""Reads the JSON files that the demo recorder of Godot RL Agents writes."""

import json
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays

MAX_BYTES = 2**28  # parsed, a file takes about ten times its size
FLAT_ACTION = "action.*"  # all leaves of the action side by side, in the order of the space


def read_godot_demos(path: Path) -> Arrays:
    """Returns a file's steps. It holds a list of episodes, each its observations and its actions.

    An episode's last observation has no action, and is left out.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(
                f"{path} is past the limit of {MAX_BYTES:,} bytes. Record several smaller files."
            )
        episodes = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole JSON: {error}. Copy or record it again.") from None
    if not isinstance(episodes, list) or not all(map(_is_episode, episodes)):
        raise UsageError(
            f"{path} is not what Godot's demo recorder writes: a list of episodes, each [observations, "
            "actions], with one more observation than actions. Save other demonstrations as .npz."
        )
    try:
        obs = np.array([row for observations, _ in episodes for row in observations[:-1]])
        action = np.array([row for _, actions in episodes for row in actions])
    except ValueError:
        raise UsageError(f"The steps of {path} differ in size. Record it again, with one agent.") from None
    ended = [step == len(actions) - 1 for _, actions in episodes for step in range(len(actions))]
    return {"obs": obs, FLAT_ACTION: action, "ended": np.array(ended, bool)}


def _is_episode(episode: object) -> bool:
    match episode:
        case [list() as observations, list() as actions]:
            return len(observations) == len(actions) + 1
    return False
