"""One distribution for every action space: categorical branches beside a diagonal Gaussian."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

MASKED_LOGIT = -1e9  # finite, so that a masked choice adds 0 and not NaN to the entropy
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Action(NamedTuple):
    """An action in the policy's own terms. Either part may have width 0."""

    discrete: jax.Array  # int32 [batch, branches], counted from 0
    continuous: jax.Array  # [batch, size]; -1 and 1 are the bounds, and it is not clipped


class Noise(NamedTuple):
    """The randomness of one draw, made apart from it so that a rollout's is made in bulk."""

    gumbel: jax.Array  # [batch, sum of branches]
    normal: jax.Array  # [batch, size]


def gumbel_from_uniform(uniform: jax.Array) -> jax.Array:
    """Always finite, so that no draw can lift a masked choice above an allowed one."""
    return -jnp.log(-jnp.log(jnp.clip(uniform, 1e-20, 1 - 2.0**-24)))


def _join(parts: Sequence[jax.Array], batch: int, dtype: type) -> jax.Array:
    """Lays arrays `[batch, ...]` end to end."""
    if not parts:
        return jnp.zeros((batch, 0), dtype)
    return jnp.concatenate([part.reshape(batch, math.prod(part.shape[1:])) for part in parts], 1)


class Distribution:
    """The policy's distribution over actions, for a batch.

    Args:
        branches: The number of choices in each discrete branch.
        head: `[batch, sum of branches + size]`, the logits and then the means.
        log_std: `[size]`.
        mask: bool `[batch, sum of branches]`, True where a choice is allowed.
    """

    def __init__(
        self, branches: Sequence[int], head: jax.Array, log_std: jax.Array, mask: jax.Array | None = None
    ) -> None:
        # Neighbouring branches of one size are handled as one array, so MultiBinary(100) is one softmax.
        self._runs = [(len(list(run)), size) for size, run in itertools.groupby(branches)]
        self._batch = head.shape[0]
        logits = head[:, : sum(branches)]
        self._logits = self._by_run(logits if mask is None else jnp.where(mask, logits, MASKED_LOGIT))
        self._log_probs = [jax.nn.log_softmax(run) for run in self._logits]
        self.mean = head[:, sum(branches) :]
        self.log_std = log_std

    def _by_run(self, flat: jax.Array) -> list[jax.Array]:
        """`[batch, sum of branches]` as one `[batch, branches, choices]` array per run."""
        ends = itertools.accumulate(count * size for count, size in self._runs)
        return [
            flat[:, end - count * size : end].reshape(self._batch, count, size)
            for end, (count, size) in zip(ends, self._runs, strict=True)
        ]

    def _best(self, scores: Sequence[jax.Array]) -> jax.Array:
        return _join([run.argmax(-1) for run in scores], self._batch, jnp.int32)

    def mode(self) -> Action:
        return Action(self._best(self._logits), self.mean)

    def sample(self, noise: Noise) -> Action:
        noisy = [run + gumbel for run, gumbel in zip(self._logits, self._by_run(noise.gumbel), strict=True)]
        return Action(self._best(noisy), self.mean + jnp.exp(self.log_std) * noise.normal)

    def probs(self) -> jax.Array:
        """`[batch, sum of branches]`."""
        return _join([jax.nn.softmax(run) for run in self._logits], self._batch, jnp.float32)

    def log_prob(self, action: Action) -> jax.Array:
        """`[batch]`."""
        z = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        total = (-0.5 * z * z - self.log_std - _HALF_LOG_TWO_PI).sum(-1)
        first = 0
        for (count, size), log_probs in zip(self._runs, self._log_probs, strict=True):
            chosen = action.discrete[:, first : first + count, None] == jnp.arange(size)
            total += jnp.where(chosen, log_probs, 0.0).sum((1, 2))
            first += count
        return total

    def entropy(self) -> jax.Array:
        """`[batch]`."""
        total = jnp.full(self._batch, (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum())
        for log_probs in self._log_probs:
            total -= (jnp.exp(log_probs) * log_probs).sum((1, 2))
        return total
