"""States the rules by which whole episodes are played, for everything that plays them.

The compiled `algo.evaluate.Evaluator` and `inference.episodes.EpisodeRunner` both follow them, so that
episode i of seed s is the same in training's evaluations, `evaluate`, a video, a recording and the viewer.
For a host env, the rule for seeds is `host.base.episode_seed`. Functions take numpy's arrays and jax's.
"""

from __future__ import annotations  # worker processes import this, and must not wait for jax

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from ppo_jax.envs.behaviors import Transition
from ppo_jax.envs.host import wrappers

if TYPE_CHECKING:
    import jax

MAX_EPISODE_STEPS = 10_000  # where an env has no time limit of its own


def episode_key(seed: Any, episode: Any, step: Any) -> jax.Array:
    """Returns a JAX env's key for step number `step` of an episode, where step 0 is the reset.

    It does not depend on how many episodes are played, nor on which are played side by side.
    """
    import jax

    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), episode)


def step_limit(max_episode_steps: int | None, declared_limit: int | None = None) -> int:
    """Returns the step at which an episode is cut. An env with a time limit is left to apply it."""
    return 2**31 - 1 if max_episode_steps else declared_limit or MAX_EPISODE_STEPS


def cut_warning() -> str:
    """Returns what to tell the user when an episode reaches the `step_limit` of an env with no time limit."""
    return (
        f"An episode was cut after {MAX_EPISODE_STEPS:,} steps, since the env has no known time limit, and "
        "its return counts only those. To play longer episodes, set env.max_episode_steps."
    )


def declared_limit(env: Any) -> int | None:
    """Returns a limit that only an attribute of an env or a vector env gives, if it outlasts the cut."""
    limit = wrappers.limit_attribute(env) or wrappers.ask_first_env(env, wrappers.limit_attribute) or 0
    return int(limit) if MAX_EPISODE_STEPS < limit < 2**31 else None


def with_declared_limit(env: gymnasium.Env) -> gymnasium.Env:
    """Returns a host env in a `TimeLimit` at its `declared_limit`, which it may never apply itself."""
    limit = declared_limit(env)
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def episode_ended(transition: Transition, num_envs: int) -> Any:
    """Returns in which envs the episode ended, bool `[envs]`, from any one behavior's transition."""
    if transition.env_done is None:
        return transition.terminated | transition.truncated
    return transition.env_done.reshape(num_envs, -1)[:, 0]


def clears_memory(transition: Transition) -> Any:
    """Returns which agents take their next step with no memory, bool `[agents]`.

    They are those whose episode has ended, and those that were absent, so that whoever joins starts afresh.
    """
    ended = transition.terminated | transition.truncated
    return ended if transition.acted is None else ended | ~transition.acted


def other_side(side: Any, agents_per_env: int) -> Any:
    """Returns which agents of a two-sided behavior the opponent plays, bool `[envs * agents_per_env]`.

    Args:
        side: `[envs]`, true where the scored side is the second half of the agents.
    """
    return ((np.arange(agents_per_env) >= agents_per_env // 2) != side[:, None]).ravel()


def opponent_agents(episodes: Any, agents_per_env: int) -> Any:
    """Returns the `other_side` in these episodes: the second half in even ones, and the first in odd ones."""
    return other_side(episodes % 2 == 1, agents_per_env)
