"""These tests export every network with every observation and action space, and compare it with jax."""

import io

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.export.interface import model_inputs, model_outputs
from ppo_jax.export.lowering.convert import NoiseSpec, lower
from ppo_jax.export.runtime import Session
from ppo_jax.policy.policy import Policy
from tests.export.lowering.test_convert import PORTABLE
from tests.policy.cases import (
    ACTIONS,
    NETWORKS,
    OBSERVATIONS,
    assert_allowed,
    quickly,
    random_mask,
    random_obs,
    random_weights,
)

ROWS = 16
GRID = [
    (obs, list(ACTIONS)[(i + j) % len(ACTIONS)], network, i % 2 == 0)
    for i, obs in enumerate(OBSERVATIONS)
    for j, network in enumerate(NETWORKS)
]


@pytest.mark.parametrize(("obs", "action", "network", "masks"), GRID)
def test_the_model_is_the_policy(obs, action, network, masks):
    obs_space, action_space, rng = OBSERVATIONS[obs], ACTIONS[action], np.random.default_rng(0)
    spec = spaces.BehaviorSpec(obs_space, action_space, masks and bool(spaces.branches(action_space)))
    policy = Policy(spec, NetworkConfig(**NETWORKS[network]), normalize_obs=True)
    weights, file = random_weights(policy, rng), io.BytesIO()
    noise = {
        "uniform": NoiseSpec("uniform", sum(policy.actions.branches)),
        "normal": NoiseSpec("normal", policy.actions.size),
    }
    lower(lambda *args: model_outputs(policy, *args), weights, model_inputs(policy), noise).write(
        file, weights
    )
    model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert {node.op_type for node in model.graph.node} <= set(PORTABLE.split())

    observations, memory = (
        random_obs(obs_space, rng, ROWS),
        np.float32(rng.uniform(-1, 1, (ROWS, policy.memory_size))),
    )
    mask = random_mask(action_space, rng, ROWS) if spec.masked else None
    actual = Session(file.getvalue()).run(observations | {"action_mask": mask, "memory": memory})

    @quickly
    def act(weights, observations, mask, memory):
        inference = policy.infer(weights, observations, mask, memory)
        outputs = policy.actions.to_env(inference.distribution.mode()) | {"value": inference.value}
        return outputs | ({"next_memory": inference.memory} if policy.memory_size else {})

    for name, expected in jax.device_get(act(weights, observations, mask, memory)).items():
        assert actual[name].shape == expected.shape
        assert_allclose(actual[name], expected, atol=1e-5, rtol=1e-5, err_msg=name)
    for name in ("action", "sampled_action"):
        assert_allowed(action_space, actual, name, mask)
