"""The one distribution for all action spaces: categoricals beside a diagonal Gaussian."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MASKED_LOGIT = -1e9  # finite, so that a masked choice adds 0 and not NaN to the entropy
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# The trapezoid rule for a mean over a standard normal. It converges very quickly for smooth functions.
_NODES = np.linspace(-4.5, 4.5, 21, dtype=np.float32)
_NODE_WEIGHTS = np.exp(-0.5 * _NODES**2) / np.exp(-0.5 * _NODES**2).sum()


class Action(NamedTuple):
    """A batch of actions in the policy's flat form. Either part may have width 0."""

    discrete: jax.Array  # int32 [batch, branches], counted from 0
    continuous: jax.Array  # [batch, size], before the clip or the tanh that brings it within -1 and 1


class Noise(NamedTuple):
    """The randomness for sampling a batch of actions.

    It is drawn separately from the sampling, so that the noise of a whole rollout can be drawn at once.
    """

    gumbel: jax.Array  # [batch, sum of branches]
    normal: jax.Array  # [batch, size]


def gumbel_from_uniform(uniform: jax.Array) -> jax.Array:
    """Returns Gumbel noise that is always finite, so that no draw can select a masked choice."""
    return -jnp.log(-jnp.log(jnp.clip(uniform, 1e-20, 1 - 2.0**-24)))


def _log_tanh_slope(x: jax.Array) -> jax.Array:
    """Returns `log(1 - tanh(x) ** 2)`, in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - jnp.logaddexp(x, -x))


def _concatenate(parts: Sequence[jax.Array], batch: int, dtype: type) -> jax.Array:
    """Flattens arrays `[batch, ...]`, of which there may be none, and concatenates them."""
    if not parts:
        return jnp.zeros((batch, 0), dtype)
    return jnp.concatenate([part.reshape(batch, math.prod(part.shape[1:])) for part in parts], 1)


class Distribution:
    """The policy's distribution over actions, for a batch of observations.

    Args:
        branches: The number of choices in each discrete branch.
        head: `[batch, sum of branches + size]`, the logits and then the means.
        log_std: `[size]` or `[batch, size]`.
        mask: bool `[batch, sum of branches]`, True where a choice is allowed.
        squash: Whether `log_prob` and `entropy` are those of the continuous action's tanh. An `Action` still
            holds the Gaussian's own sample, which a saturated tanh could not give back.
    """

    def __init__(
        self,
        branches: Sequence[int],
        head: jax.Array,
        log_std: jax.Array,
        mask: jax.Array | None = None,
        squash: bool = False,
    ) -> None:
        # Adjacent branches of equal size form a group, held as one array, so MultiBinary(100) is one softmax.
        self._groups = [(len(list(group)), size) for size, group in itertools.groupby(branches)]
        self.head, self._batch = head, head.shape[0]
        logits = head[:, : sum(branches)]
        self._logits = self._split_by_group(logits if mask is None else jnp.where(mask, logits, MASKED_LOGIT))
        self._log_probs = [jax.nn.log_softmax(group) for group in self._logits]
        self.mean = head[:, sum(branches) :]
        self.log_std = log_std
        self._squash = squash

    def _split_by_group(self, flat: jax.Array) -> list[jax.Array]:
        """Splits `[batch, sum of branches]` into one `[batch, branches, choices]` array for each group."""
        ends = itertools.accumulate(count * size for count, size in self._groups)
        return [
            flat[:, end - count * size : end].reshape(self._batch, count, size)
            for end, (count, size) in zip(ends, self._groups, strict=True)
        ]

    def _argmax(self, scores: Sequence[jax.Array]) -> jax.Array:
        return _concatenate([group.argmax(-1) for group in scores], self._batch, jnp.int32)

    def mode(self) -> Action:
        """Returns the most likely discrete choices, and the Gaussian's mean."""
        return Action(self._argmax(self._logits), self.mean)

    def sample(self, noise: Noise) -> Action:
        """Returns the action that this noise selects. Discrete choices use the Gumbel-max trick."""
        noisy = [
            group + gumbel
            for group, gumbel in zip(self._logits, self._split_by_group(noise.gumbel), strict=True)
        ]
        return Action(self._argmax(noisy), self.mean + jnp.exp(self.log_std) * noise.normal)

    def probs(self) -> jax.Array:
        """Returns the probability of every discrete choice, `[batch, sum of branches]`."""
        return _concatenate([jax.nn.softmax(group) for group in self._logits], self._batch, jnp.float32)

    def log_prob(self, action: Action) -> jax.Array:
        """Returns the joint log probability of all parts of the action, `[batch]`."""
        z = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        total = (-0.5 * z * z - self.log_std - HALF_LOG_TWO_PI).sum(-1)
        if self._squash:
            total -= _log_tanh_slope(action.continuous).sum(-1)
        first = 0
        for (count, size), log_probs in zip(self._groups, self._log_probs, strict=True):
            chosen = action.discrete[:, first : first + count, None] == jnp.arange(size)
            total += jnp.where(chosen, log_probs, 0.0).sum((1, 2))
            first += count
        return total

    def entropy(self) -> jax.Array:
        """Returns the entropy summed over all parts of the action, `[batch]`."""
        total = jnp.full(self._batch, (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum(-1))
        if self._squash:  # this term has no closed form
            points = self.mean + jnp.exp(self.log_std) * _NODES[:, None, None]
            total += (_NODE_WEIGHTS[:, None, None] * _log_tanh_slope(points)).sum((0, 2))
        for log_probs in self._log_probs:
            total -= (jnp.exp(log_probs) * log_probs).sum((1, 2))
        return total

    def kl_divergence(self, other: "Distribution") -> jax.Array:
        """Returns KL(self || other), `[batch]`. A tanh that both apply does not change it."""
        z, log_ratio = (self.mean - other.mean) * jnp.exp(-other.log_std), self.log_std - other.log_std
        total = (0.5 * (z * z + jnp.exp(2 * log_ratio) - 1) - log_ratio).sum(-1)
        for ours, theirs in zip(self._log_probs, other._log_probs, strict=True):
            total += (jnp.exp(ours) * (ours - theirs)).sum((1, 2))
        return total
