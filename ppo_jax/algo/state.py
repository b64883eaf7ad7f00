"""All state of a run, as arrays. Field names are part of the checkpoint format."""

from typing import Any, NamedTuple

import jax
import optax

from ppo_jax.algo.obs_samples import ObsSamples
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.policy import Weights


class LearnerState(NamedTuple):
    weights: Weights
    adam: optax.ScaleByAdamState  # over the parameters as one flat vector
    rate_factor: jax.Array  # [], what the adaptive schedule has made of the learning rate


class AgentState(NamedTuple):
    """What a behavior's agents carry from one rollout into the next."""

    observation: Observation
    memory: jax.Array  # [agents, memory size]
    noise: jax.Array  # [agents, continuous size], the last exploration noise


class EpisodeState(NamedTuple):
    discounted_return: jax.Array  # [agents], for the reward scale
    running: jax.Array  # [sums, agents], of the episodes under way
    ended: jax.Array  # [1 + sums]: how many episodes ended since the last logged row, and their sums


class LessonState(NamedTuple):
    index: jax.Array  # type: ignore[assignment]  # int32
    fresh: dict[str, jax.Array]  # by measured behavior, bool [agents]: its env's episode began in this lesson
    window: jax.Array  # [2]: the episodes since the last judgement, and the sum of their measure


class Games(NamedTuple):
    """The game under way in each env, `[envs]`."""

    side: jax.Array  # bool: the learner plays the second half of the agents
    latest: jax.Array  # bool: it plays the other half too
    rated: jax.Array  # bool: one snapshot has played all of it
    lead: jax.Array  # its side's rewards so far, less the other's


class OpponentPool(NamedTuple):
    pool: Weights  # [size, ...]
    ratings: jax.Array  # [size]
    rating: jax.Array  # the learner's
    games: Games


class TrainState(NamedTuple):
    learners: dict[str, LearnerState]  # by behavior, as are the next three
    agents: dict[str, AgentState]
    episodes: dict[str, EpisodeState]
    obs_samples: dict[str, ObsSamples]
    env: Any
    key: jax.Array  # never changes: each iteration folds its own number in
    iteration: jax.Array  # int32; env steps would overflow it, so the host derives those
    lesson: LessonState | None = None
    opponents: OpponentPool | None = None


def env_axes(state: TrainState) -> TrainState:
    """For each part of the state, the axis that follows the envs, or -1 for one that all envs share."""
    axes: Any = TrainState(-1, 0, dict.fromkeys(state.episodes, EpisodeState(0, 1, -1)), -1, 0, -1, -1)  # type: ignore[arg-type]
    return axes._replace(
        lesson=state.lesson and LessonState(-1, 0, -1),  # type: ignore[arg-type]
        opponents=state.opponents and OpponentPool(-1, -1, -1, 0),  # type: ignore[arg-type]
    )
