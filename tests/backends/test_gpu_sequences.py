"""The form that recurrent layers take on a GPU computes what the plain loop does. Here both run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy import sequences
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import devices
from tests.policy.cases import random_obs, random_weights

SPACE = Dict(seen=Box(-3, 3, (2,)), secret=Discrete(3))
ENDED = np.array([[0, 0, 1], [1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0]], bool)


def gradient_case(cell, dtype=jnp.float32, **network):
    """Returns a function that gives the gradients of a sum of all outputs and the outputs, and its inputs."""
    config = NetworkConfig(hidden=[4], memory={"cell": cell, "size": 3}, **network)
    policy, rng = Policy(BehaviorSpec(SPACE, Discrete(2)), config, True, dtype), np.random.default_rng(0)
    weights, obs = random_weights(policy, rng), random_obs(SPACE, rng, ENDED.size)

    def loss(params, memory):
        outputs = policy.forward(params, policy.featurize(weights.obs_moments, obs), memory, ENDED)
        return sum(jnp.sin(x).sum() for x in outputs), outputs

    memory = rng.standard_normal((ENDED.shape[1], policy.memory_size), np.float32)
    return jax.grad(loss, (0, 1), has_aux=True), (weights.params, memory)


@pytest.mark.parametrize(
    ("cell", "network"), [("gru", {}), ("lstm", {"critic_only": ["secret"]}), ("mingru", {})]
)
def test_outputs_and_gradients_are_those_of_the_plain_loop(cell, network, monkeypatch):
    gradient, inputs = gradient_case(cell, **network)
    expected = jax.jit(lambda *inputs: gradient(*inputs))(*inputs)
    monkeypatch.setattr(devices, "is_gpu", lambda: True)
    monkeypatch.setattr(sequences, "_MAX_UNROLL", 2)  # two trips, and a step left over
    actual = jax.jit(lambda *inputs: gradient(*inputs))(*inputs)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)


def test_a_step_of_both_memories_takes_one_product_each_way_and_no_loop(monkeypatch):
    gradient, inputs = gradient_case("gru", jnp.bfloat16)
    monkeypatch.setattr(devices, "is_gpu", lambda: True)
    scans = [eqn for eqn in jax.make_jaxpr(gradient)(*inputs).eqns if eqn.primitive.name == "scan"]
    assert [str(scan.params["jaxpr"]).count("dot_general") for scan in scans] == [1, 1]
    assert all(scan.params["unroll"] >= len(ENDED) for scan in scans)
