"""Stacks the latest observations. The earlier ones are kept in the policy's memory."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.policy import entities
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.preprocessing import Features, Featurizer, flattened, scale_bytes

Leaves = Mapping[str, jax.Array]


class FrameStack:
    """Gives the networks the last `count` observations, oldest first.

    Its history is the last `size` columns of the memory: a 1 once the episode has had a step, and then each
    leaf's earlier frames. They are raw, so all frames are normalized by today's statistics. Until there are
    enough, the episode's first frame is repeated. What only the critic sees is not stacked, since the memory
    is part of the model.
    """

    def __init__(self, featurize: Featurizer, count: int) -> None:
        self.count, self._featurize = count, featurize
        self._leaves = {name: x for name, x in featurize.leaves.items() if name not in featurize.critic_only}
        self.size = 1 + (count - 1) * sum(math.prod(leaf.shape or ()) for leaf in self._leaves.values())

    def frames(self, obs: Leaves, memory: jax.Array) -> dict[str, jax.Array]:
        """Returns each stacked leaf as `[batch, count, ...]`."""
        frames = {}
        for name, rows in self._rows(obs, memory).items():
            leaf, dtype = self._leaves[name], obs[name].dtype
            if name in self._featurize.uint8_images and dtype == jnp.uint8:
                rows = jnp.round(rows * 255).astype(dtype)
            rows = rows.reshape(rows.shape[0], self.count, rows.shape[1] // self.count)
            if not isinstance(leaf, Box):
                rows = rows.astype(jnp.int32) + spaces.choices(leaf)[1]
            frames[name] = rows.reshape(rows.shape[0], self.count, *(leaf.shape or ()))
        return frames

    def next_history(self, obs: Leaves, memory: jax.Array) -> jax.Array:
        """Returns the history after a step, `[batch, size]`."""
        kept = [rows[:, rows.shape[1] // self.count :] for rows in self._rows(obs, memory).values()]
        return jnp.concatenate([jnp.ones((memory.shape[0], 1)), *kept], 1)

    def features(self, moments: Mapping[str, Moments], obs: Leaves, frames: Leaves) -> Features:
        """Returns the features of all `frames` together. `obs` is read for the leaves that are not stacked.

        An image gets more channels, a list of objects more slots, and the vector more columns. Any other leaf
        gets an axis of frames.
        """
        latest = self._featurize(moments, obs)
        stacked = jax.vmap(lambda frame: self._featurize(moments, {**obs, **frame}), 1, 1)(frames)
        separate = dict(latest.separate)
        for name in separate.keys() & self._leaves.keys():
            x = stacked.separate[name]
            if name in self._featurize.images:
                x = jnp.moveaxis(x, 1, 3).reshape(x.shape[0], *x.shape[2:4], self.count * x.shape[4])
            elif name in self._featurize.entities:
                x = entities.as_one_list(x)
            separate[name] = x
        return Features(flattened(stacked.vector) if latest.vector.shape[1] else latest.vector, separate)

    def _rows(self, obs: Leaves, memory: jax.Array) -> dict[str, jax.Array]:
        """Returns all frames of each leaf as the history stores them: float32 `[batch, count * elements]`."""
        column = memory.shape[1] - self.size + 1
        has_started, rows = memory[:, column - 1 : column] > 0.5, {}
        for name, leaf in self._leaves.items():
            x = flattened(obs[name])
            if name in self._featurize.uint8_images:  # from 0 to 1, which is how Unity gives them
                x = scale_bytes(x)
            elif not isinstance(leaf, Box):  # counted from 0, so that float32 holds them exactly
                x = x - spaces.choices(leaf)[1]
            x, end = x.astype(jnp.float32), column + (self.count - 1) * x.shape[1]
            repeated = jnp.concatenate([x] * (self.count - 1), 1)
            rows[name] = jnp.concatenate([jnp.where(has_started, memory[:, column:end], repeated), x], 1)
            column = end
        return rows
