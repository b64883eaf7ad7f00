"""All state of a run, as arrays. Field names are part of the checkpoint format."""

from typing import Any, NamedTuple

import jax
import optax

from ppo_jax.algo.witness import Witness
from ppo_jax.envs.vector import Observation
from ppo_jax.policy.policy import Weights


class LearnerState(NamedTuple):
    weights: Weights
    adam: optax.ScaleByAdamState  # over the parameters as one flat vector
    rate_factor: jax.Array  # [], what the adaptive schedule has made of the learning rate


class AgentState(NamedTuple):
    """What a behavior's agents carry from one rollout into the next."""

    seen: Observation
    memory: jax.Array  # [agents, memory size]
    noise: jax.Array  # [agents, continuous size], the last exploration noise


class EpisodeState(NamedTuple):
    discounted_return: jax.Array  # [agents], for the reward scale
    running: jax.Array  # [sums, agents], of the episodes under way
    ended: jax.Array  # [1 + sums]: how many episodes ended since the last logged row, and their sums


class TrainState(NamedTuple):
    learners: dict[str, LearnerState]  # by behavior, as are the next three
    agents: dict[str, AgentState]
    episodes: dict[str, EpisodeState]
    witnesses: dict[str, Witness]
    env: Any
    key: jax.Array  # never changes: each iteration folds its own number in
    iteration: jax.Array  # int32; env steps would overflow it, so the host derives those
