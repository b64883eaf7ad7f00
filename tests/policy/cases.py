"""This module lists the spaces and networks that the tests cover, and makes random values for them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ppo_jax import spaces

OBSERVATIONS = {
    "vector": Box(-np.inf, np.inf, (3,)),
    "scalar": Box(0, 9, (), np.float64),
    "matrix": Box(-5, 5, (2, 3), np.int64),
    "discrete": Discrete(4, start=-2),
    "multi_discrete": MultiDiscrete([[2, 2], [3, 4]], start=[[0, 0], [1, -1]]),
    "multi_binary": MultiBinary([2, 3]),
    "picture": Box(0, 255, (36, 40, 3), np.uint8),
    "frames": Box(0, 255, (2, 1, 18, 18), np.uint8),
    "planes": Box(0, 1, (6, 6, 2), bool),
    "nested": Dict(
        {
            "camera": Box(0, 255, (2, 18, 18), np.uint8),
            "body": Tuple([Box(-3, 3, (2,)), Discrete(3, start=1)]),
            "secret": Dict({"goal": Box(-1, 1, ()), "flags": MultiBinary(2)}),
        }
    ),
}

ACTIONS = {
    "choice": Discrete(3, start=-1),
    "branches": MultiDiscrete([[2, 3], [3, 2]], start=[[0, 5], [0, 0]]),
    "switches": MultiBinary(3),
    "number": Box(2, 5, ()),
    "unbounded": Box(np.float32([[-np.inf, 0], [-1, -np.inf]]), np.float32([[np.inf, np.inf], [1, -2]])),
    "hybrid": Dict({"move": Box(-2, 2, (2,)), "use": Tuple([Discrete(4, start=2), MultiBinary(2)])}),
}


class Attention(nn.Module):
    """Attention is a user's encoder, which attends over the leaves of any observation."""

    width: int = 4

    @nn.compact
    def __call__(self, obs):
        leaves = [x.reshape(x.shape[0], -1) for x in jax.tree.leaves(obs)]
        tokens = jnp.stack([nn.Dense(self.width)(x) / x.shape[1] for x in leaves], 1)
        return nn.MultiHeadDotProductAttention(2)(tokens).mean(1)


NETWORKS = {
    "mlp": {"hidden": [8]},
    "layer_norm": {"hidden": [8, 8], "layer_norm": True, "activation": "elu", "shared": True},
    "gru": {"hidden": [8], "memory": {"cell": "gru", "size": 5, "sequence_length": 4}},
    "lstm": {"hidden": [], "shared": True, "memory": {"cell": "lstm", "size": 5, "sequence_length": 4}},
    "encoder": {"hidden": [8], "encoder": f"{__name__}:Attention", "encoder_kwargs": {"width": 6}},
}


def random_obs(space, rng, *batch):
    """Returns random leaves by name, in the dtypes that they have on the device."""
    obs = {}
    for name, leaf in spaces.leaves(space, "obs").items():
        if isinstance(leaf, Box):
            low, high = np.clip([leaf.low, leaf.high], -3.0, 255.0)
            values = rng.uniform(low, high + (leaf.dtype.kind != "f"), (*batch, *leaf.shape))
        else:
            counts, starts = (x.reshape(leaf.shape) for x in spaces.choices(leaf))
            values = starts + rng.integers(0, counts, (*batch, *leaf.shape))
        obs[name] = (values if leaf.dtype.kind == "f" else np.floor(values)).astype(spaces.dtype_of(leaf))
    return obs


def random_mask(action_space, rng, batch):
    """Returns a mask that allows about half of the choices, and at least one in each branch."""
    draws = [rng.random((batch, size)) for size in spaces.branches(action_space)]
    return np.concatenate([draw >= np.minimum(0.5, draw.max(1, keepdims=True)) for draw in draws], 1)


def assert_allowed(action_space, outputs, name, mask):
    """Asserts that each of a model's actions lies in the space, as Gymnasium sees it, and is not masked."""
    column = 0
    for path, leaf in spaces.leaves(action_space, name).items():
        assert all(leaf.contains(np.asarray(row)) for row in outputs[path])
        if mask is not None and not isinstance(leaf, Box):
            chosen = outputs[path].reshape(len(mask), -1).T
            for values, count, start in zip(chosen, *spaces.choices(leaf), strict=True):
                assert mask[np.arange(len(mask)), column + values - start].all()
                column += count


def random_weights(policy, rng):
    """Returns weights whose biases and statistics matter, unlike initial ones. They need no compile."""

    def fill(x):
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 4
        return (rng.standard_normal(x.shape) / np.sqrt(fan_in)).astype(x.dtype)

    weights = jax.tree.map(fill, jax.eval_shape(lambda: policy.init(jax.random.key(0))))
    moments = {name: m._replace(var=np.abs(m.var) + 500) for name, m in weights.obs_moments.items()}
    return weights._replace(obs_moments=moments, return_moments=jax.tree.map(np.abs, weights.return_moments))


def quickly(fn):
    """Jits a function without optimization, for code that runs once, where compiling is most of the time."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
