"""Verifies the default and Unity models of stacked frames, squashing, crowds and a user's module."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import ppo_jax as pj
from ppo_jax.export.exporter import VERIFIED_ROWS, OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import ACTIONS, OBSERVATIONS, random_obs, random_weights

RESIDUAL = f"{Path(__file__).parents[2]}/examples/residual.py:Residual"
CASES = {
    "built in": (
        OBSERVATIONS["nested"],
        {"hidden": [4], "critic_hidden": [], "memory": {"size": 3}, "critic_only": ["secret"]},
    ),
    "crowd": (
        Dict(objects=Box(-3, 3, (4, 2)), target=Discrete(3)),
        {"hidden": [4], "shared": True, "entities": ["objects"], "goal": ["target"]},
    ),
    "module": (Box(-3, 3, (2, 3)), {"module": RESIDUAL, "module_kwargs": {"width": 8}}),
}


def test_no_bit_of_a_model_depends_on_the_order_of_a_list():
    config = pj.Config(network={"hidden": [4], "entities": ["objects"]})
    spec = BehaviorSpec(Dict(objects=Box(-3, 3, (12, 3))), Box(-1, 1, (2,)), False)
    exporter, rng = OnnxExporter("agent", spec, config), np.random.default_rng(0)
    exporter._template.write(file := io.BytesIO(), random_weights(exporter.policy, rng))
    model = Session(file.getvalue())
    # Whole numbers, whose plain sums would often tie.
    objects = np.float32(rng.integers(-3, 4, (32, 12, 3)) * (rng.random((32, 12, 1)) < 0.8))
    first, second = (model.run({"obs.objects": x}) for x in (objects, objects[:, rng.permutation(12)]))
    for name in ("action_mean", "value"):
        assert np.ptp(first[name]) > 0
        np.testing.assert_array_equal(first[name], second[name])


@pytest.mark.parametrize("case", CASES)
def test_both_models_are_the_policy(case):
    space, network = CASES[case]
    network = network | {"squash": True, "state_dependent_std": True}
    config = pj.Config(env={"frame_stack": 3}, network=network, export={"profile": "unity"})
    exporter = OnnxExporter("agent", BehaviorSpec(space, ACTIONS["hybrid"], False), config)
    rng, policy = np.random.default_rng(0), exporter.policy
    weights = random_weights(policy, rng)

    def session(template):
        template.write(file := io.BytesIO(), weights)
        return Session(file.getvalue()).run

    def observations():
        obs = random_obs(space, rng, VERIFIED_ROWS)
        for name in policy.featurize.entities:
            obs[name] *= rng.random((*obs[name].shape[:2], 1)) < 0.3
        return {name: obs[name] for name in policy.actor_inputs}

    first = observations() | {"memory": np.zeros((VERIFIED_ROWS, policy.memory_size), np.float32)}
    memory = np.array(exporter.reference(weights, first)["next_memory"])
    memory[::2] = 0  # these rows start an episode
    unity = functools.partial(
        exporter._engine_model("unity").run, session(exporter._engine_model("unity").template)
    )
    for run in (session(exporter._template), unity):
        assert exporter.check(run, weights, observations() | {"memory": memory}) < 1e-5
