"""A user's network that ignores the order of objects gives a policy that ignores it too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly
from tests.training import small


def embed(objects):
    return nn.relu(nn.Dense(8)(objects))


ENCODERS = {
    "max": lambda x: embed(x).max(-2).reshape(len(x), -1),
    "sum": lambda x: embed(x).sum(1),
    "columns": lambda x: embed(x.swapaxes(1, 2)).mean(1),
    "flat": lambda x: jnp.hstack([x[:, :1], embed(x[:, 1:5].reshape(-1, 2, 2)).max(1)]),
    "keys": lambda x: embed(jnp.stack([x["a"], x["b"]], 1)).max(1),
    "masked": lambda x: (embed(x["objects"]) * x["seen"][..., None]).sum(1),
    "ordered": lambda x: nn.Dense(4, kernel_init=nn.initializers.zeros)(x.reshape(len(x), -1)),
}


class Encoder(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, obs):
        return ENCODERS[self.kind](obs)


class Pointer(nn.Module):
    """Chooses an object, so that only its value is the same in any order."""

    @nn.compact
    def __call__(self, obs, size):
        return nn.Dense(1)(embed(obs))[..., 0], nn.Dense(1)(embed(obs).mean(1))[:, 0]


def box(*shape):
    return Box(-9, 9, shape)


def encoder(kind, **others):
    return {"encoder": f"{__name__}:Encoder", "encoder_kwargs": {"kind": kind}, **others}


@pytest.mark.parametrize(
    ("space", "network", "frames", "groups"),
    [
        (box(3, 2), encoder("max", memory={}), 2, [0, 1] * 3),
        (box(300, 3), encoder("sum"), 1, [0, 1, 2] * 300),
        (box(2, 3), encoder("columns"), 1, [0, 0, 0, 1, 1, 1]),
        (box(7), encoder("flat"), 1, [0, 1, 2, 1, 2, 3, 4]),  # the last two are not read
        (Dict(a=box(2), b=box(2)), encoder("keys"), 1, [0, 1, 0, 1]),
        (Dict(objects=box(3, 2), seen=MultiBinary(3)), encoder("masked"), 1, [0, 1] * 3),
        (box(3, 2), {"module": f"{__name__}:Pointer"}, 1, [0, 1] * 3),
        (box(300, 3), encoder("ordered"), 1, range(900)),
        (box(3, 2), encoder("max", keep_symmetry=False), 1, range(6)),
    ],
)
def test_alike_elements_get_the_moments_of_all_their_samples(space, network, frames, groups):
    policy = Policy(BehaviorSpec(space, Discrete(3)), NetworkConfig(**network), True, frame_stack=frames)
    groups, rng = np.array(groups), np.random.default_rng(0)
    samples = rng.normal(rng.normal(size=len(groups)), size=(16, len(groups))).astype(np.float32)
    boxes = {name: x for name, x in spaces.leaves(space, "obs").items() if isinstance(x, Box)}
    moments = {
        name: Moments(16.0, *(x.reshape(leaf.shape) for x in (part.mean(0), part.var(0))))
        for (name, leaf), part in zip(boxes.items(), np.split(samples, len(boxes), 1), strict=True)
    }
    pooled = jax.device_get(quickly(policy.keep_symmetry)(moments))
    for field in ("mean", "var"):
        expected = [getattr(samples[:, groups == group], field)() for group in groups]
        assert_allclose(np.ravel([getattr(x, field) for x in pooled.values()]), expected, atol=1e-5)


class NearestFirst(pj.Env):
    """Each place in its list of objects has another mean."""

    observation_space, action_space = box(3, 1), Discrete(2)

    def reset(self, key, params):
        return (), pj.TimeStep(jax.random.uniform(key, (3, 1)) + jnp.arange(3.0)[:, None])

    def step(self, key, state, action, params):
        return self.reset(key, params)


def test_the_model_of_a_run_ignores_the_order_by_default(tmp_path):
    settings = {"network": encoder("sum"), "kernels": "xla", "eval": {"enabled": False}}
    model = pj.load_policy(small.train(tmp_path, settings, NearestFirst(), stop_at_step=1).model)
    objects = np.random.default_rng(0).uniform(0, 3, (32, 3, 1))
    values = model.outputs(objects)["value"]
    assert np.ptp(values) > 1e-3 * np.abs(values).max() > 0
    assert_allclose(model.outputs(objects[:, ::-1])["value"], values, rtol=1e-5)
