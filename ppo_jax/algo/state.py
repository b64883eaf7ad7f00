"""The whole state of a run, as arrays, and the random keys that derive from it.

A checkpoint stores each array under its path in `TrainState`. Before renaming a field, see `STORED_NAMES` in
`run/named_arrays.py`.
"""

import zlib
from typing import Any, NamedTuple

import jax
import optax

from ppo_jax.algo.obs_samples import ObsSamples
from ppo_jax.algo.warm_up import Growth
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Params, Weights

# Stored runs continue these streams, so the list never changes. A new stream needs only a new name.
_NUMBERED_STREAMS = ("init", "noise", "env", "shuffle", "self_play")


class GroupCriticState(NamedTuple):
    """What a behavior's group critic has learned. No model holds it."""

    params: Params
    opt_state: optax.OptState
    state_moments: Moments  # of the env's state
    record: jax.Array  # [2, 2], of its value and of its baseline: see `GroupCritic._trust`


class AnnotatorState(NamedTuple):
    """What an `Annotator` keeps from one iteration to the next, as any pytrees."""

    shared: Any = None
    by_agent: Any = None  # `[agents, ...]`, and zeros at the start of an episode


class LearnerState(NamedTuple):
    """What one behavior has learned, and the state of its optimizer."""

    weights: Weights
    opt_state: optax.OptState
    rate_factor: jax.Array  # [], an adaptive schedule's factor on the learning rate
    group_critic: GroupCriticState | None = None
    growth: Growth | None = None  # in a run that started from trained weights
    annotators: dict[str, AnnotatorState] = {}  # by name


class AgentState(NamedTuple):
    """What a behavior's agents carry from one rollout into the next."""

    observation: Observation
    memory: jax.Array  # [agents, memory size]
    noise: jax.Array  # [agents, continuous size], the last exploration noise


class HeldDecision(NamedTuple):
    """Each player's latest decision in a turn-based env, `[agents, ...]`, with what has come of it so far."""

    observation: Observation  # which is not `active` if there is none
    memory: jax.Array
    action: Action
    log_prob: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    is_open: jax.Array  # rewards still reach it


class EpisodeState(NamedTuple):
    """Sums over a behavior's episodes, in the order of `metrics.sum_names`."""

    discounted_return: jax.Array  # [agents], for the reward normalizer
    running: jax.Array  # [sums, agents], of the episodes under way
    ended: jax.Array  # [1 + sums]: how many episodes ended since the last logged row, and their sums
    # With `ppo.stagger`, bool [agents]: the env is in its first episode, which is never counted.
    is_staggered: jax.Array | None = None


class TrainState(NamedTuple):
    """Everything that the next iteration depends on, apart from the settings."""

    learners: dict[str, LearnerState]  # by behavior, as are the next three
    agents: dict[str, AgentState]
    episodes: dict[str, EpisodeState]
    obs_samples: dict[str, ObsSamples]
    env: Any  # None for host envs, which keep their own
    key: jax.Array  # never changes: see `stream_key`
    iteration: jax.Array  # int32; env steps would overflow it, so the host derives those
    hook_states: dict[str, Any]  # the state of each `IterationHook`, by its name
    held: dict[str, HeldDecision] = {}  # for each behavior that takes turns

    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights for name, learner in self.learners.items()}

    def with_weights(self, weights: dict[str, Weights], growth: dict[str, Growth]) -> "TrainState":
        """Returns the state with trained weights for some of the behaviors."""
        replaced = {x: self.learners[x]._replace(weights=weights[x], growth=growth[x]) for x in weights}
        return self._replace(learners=self.learners | replaced)


def stream_key(state: TrainState, stream: str, behavior_index: int = 0) -> jax.Array:
    """Returns this iteration's key for one use of random numbers. Adding a stream shifts no other."""
    key = jax.random.fold_in(state.key, state.iteration)
    if stream in _NUMBERED_STREAMS:
        number = len(_NUMBERED_STREAMS) * behavior_index + _NUMBERED_STREAMS.index(stream)
        return jax.random.fold_in(key, number)
    number = 2**30 + zlib.crc32(stream.encode()) % 2**30  # above those of the numbered streams
    return jax.random.fold_in(jax.random.fold_in(key, number), behavior_index)
