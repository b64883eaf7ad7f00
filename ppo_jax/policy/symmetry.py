"""Finds the elements of an observation that a user's network treats alike, and pools their statistics.

An encoder that pools over objects ignores their order. Its model does so only if each place in the list is
normalized in the same way. Nothing tells where the objects lie, so the network is tried: from an input whose
elements are all equal, each in turn is moved. Those that change the output in the same way are alike.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.policy.normalizer import Moments

if TYPE_CHECKING:
    from ppo_jax.policy.policy import Params, Policy

MAX_STATISTICS = 8192  # of a leaf that is tried, since each takes a forward pass for each trial

# Each has the raw value of all elements, their normalized value, the move, and the gain of random weights.
# A mask may hide all objects in some, and a sum over many may saturate the layers above it in others.
_TRIALS = np.array([[1, 1, 2, 1], [0, -1, -2, 1], [1, 0.6, -2, 0.1], [0, -0.4, 3, 0.3]], np.float32)
_ROUNDING = 1e-5  # of the outputs' size
_MIN_EFFECT = 20  # in units of that. An element with less is alike to none.


class Symmetry:
    """The groups of alike elements among a policy's normalizer statistics. Creating it tries the network."""

    def __init__(self, policy: "Policy") -> None:
        moments = jax.eval_shape(policy.featurize.empty_moments)
        self._shapes = {name: x.mean.shape for name, x in moments.items() if x.mean.size <= MAX_STATISTICS}
        self._size = sum(map(math.prod, self._shapes.values()))
        first = np.arange(self._size)  # for each element, the first of its group
        if self._size > 1:
            first = _first_alike(self._effects(policy))
        self._first, self._members = first, np.bincount(first)[first].astype(np.float32)

    def pool(self, moments: Mapping[str, Moments]) -> dict[str, Moments]:
        """Returns the moments with those of each group replaced by the moments of all its samples."""
        if (self._members == 1).all():
            return dict(moments)

        def group_mean(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x, self._first, self._size)[self._first] / self._members

        mean = jnp.concatenate([moments[name].mean.ravel() for name in self._shapes])
        var = jnp.concatenate([moments[name].var.ravel() for name in self._shapes])
        shared_mean = mean[self._first] + group_mean(mean - mean[self._first])  # exact if all are equal
        means, variances = map(self._by_leaf, (shared_mean, group_mean(var + jnp.square(mean - shared_mean))))
        pooled = {name: moments[name]._replace(mean=means[name], var=variances[name]) for name in means}
        return {**moments, **pooled}

    def _by_leaf(self, flat: jax.Array) -> dict[str, jax.Array]:
        parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in self._shapes.values()])[:-1])
        return {name: x.reshape(shape) for (name, shape), x in zip(self._shapes.items(), parts, strict=True)}

    def _effects(self, policy: "Policy") -> list[np.ndarray]:
        """Returns how each element changes the actor's outputs and the value, as `[elements, numbers]`."""
        rng = np.random.default_rng(0)
        projection = rng.standard_normal((policy.actions.head_size, 2), np.float32)
        projection /= math.sqrt(len(projection))

        def outputs(params: "Params", trial: jax.Array, element: jax.Array) -> jax.Array:
            raw, level, move, _ = trial
            obs = {name: _filled(leaf, raw) for name, leaf in policy.featurize.leaves.items()}
            means = self._by_leaf(raw - level - move * (jnp.arange(self._size) == element))
            moments = {
                name: x._replace(mean=means.get(name, x.mean), var=x.var + 1)
                for name, x in policy.featurize.empty_moments().items()
            }
            memory = policy.initial_memory(1)
            found = policy.forward(params, policy.features(moments, obs, memory), memory)
            return jnp.append(found.head[0] @ projection, found.value)

        def all_outputs(params: "Params", trial: jax.Array) -> jax.Array:
            """The first row is from the input with no element moved."""
            elements = jnp.arange(-1, self._size)
            return jax.lax.map(lambda element: outputs(params, trial, element), elements)

        shapes = jax.eval_shape(lambda: policy.init(jax.random.key(0))).params
        params = [jax.tree.map(lambda x, gain=gain: gain * _random(x, rng), shapes) for gain in _TRIALS[:, 3]]
        # Compiled ahead, it gives numbers even while the update is being traced. A GPU rounds too coarsely.
        cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        run = jax.jit(all_outputs, in_shardings=cpu, out_shardings=cpu).lower(shapes, _TRIALS[0]).compile()
        found = np.stack([np.asarray(run(*arguments)) for arguments in zip(params, _TRIALS, strict=True)], 1)
        found = np.nan_to_num(found, posinf=0, neginf=0)  # [1 + elements, trials, outputs]
        effects = (found[1:] - found[0]) / (_ROUNDING * np.abs(found).max((0, 2), initial=1e-20)[:, None])
        return [x.reshape(self._size, -1) for x in np.split(effects, [2], 2)]


def _filled(leaf: spaces.Leaf, value: jax.Array) -> jax.Array:
    """Returns one observation in which each element is `value`, or its choice of that number."""
    if not isinstance(leaf, Box):
        counts, starts = spaces.choices(leaf)
        value = (starts + value.astype(int) % counts).reshape(leaf.shape or ())
    return jnp.full((1, *(leaf.shape or ())), value, spaces.dtype_of(leaf))


def _random(shape: jax.ShapeDtypeStruct, rng: np.random.Generator) -> np.ndarray:
    """Returns a parameter with no symmetry of its own, which an initial one of zeros would have."""
    if len(shape.shape) < 2:
        return np.asarray(rng.uniform(0.1, 1, shape.shape), shape.dtype)
    return (rng.standard_normal(shape.shape) / math.sqrt(math.prod(shape.shape[:-1]))).astype(shape.dtype)


def _first_alike(effects: list[np.ndarray]) -> np.ndarray:
    """Returns for each element the first that it is alike to, in any of the `effects`."""
    first = np.arange(len(effects[0]))
    for effect in effects:
        left = np.flatnonzero(np.abs(effect).max(1) > _MIN_EFFECT)
        while len(left):
            is_alike = np.abs(effect[left] - effect[left[0]]).max(1) <= 1
            if is_alike.sum() > 1:
                first[np.isin(first, first[left[is_alike]])] = first[left[is_alike]].min()
            left = left[~is_alike]
    return first
