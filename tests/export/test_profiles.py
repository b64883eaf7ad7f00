"""These tests verify the newer networks, and discrete observations, in each profile and size of model."""

import functools
import io

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import ppo_jax as pj
from ppo_jax.export.exporter import VERIFIED_ROWS, OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.export.variant import FULL, Variant
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import random_obs, random_weights

CHOICES = Dict(
    cell=Discrete(4, start=-2),
    grid=MultiDiscrete([[2, 2], [3, 4]], start=[[0, 0], [1, -1]]),
    place=Box(-3, 3, (2,)),
    secret=MultiDiscrete([3, 2], start=[5, 0]),
)
# The space, the network, the frames that are stacked, and what Godot lacks.
CASES = {
    # Pooling pads an odd side at both ends, and an even one at its end alone.
    "resnet": (Box(0, 255, (9, 6, 3), np.uint8), {"cnn": "resnet", "shared": True}, 1, "no images"),
    "mingru": (Box(-3, 3, (2,)), {"memory": {"cell": "mingru", "size": 3}}, 1, "no memory"),
    "choices": (CHOICES, {}, 1, "no observations other than floats"),
    "stacked choices": (CHOICES, {"critic_only": ["secret"]}, 3, "no memory"),
}


def exporter_of(case, profile="default", variant=FULL):
    space, network, frames, _ = CASES[case]
    config = pj.Config(
        env={"frame_stack": frames}, network={"hidden": [4]} | network, export={"profile": profile}
    )
    return OnnxExporter("agent", BehaviorSpec(space, Discrete(3)), config, variant)


def weights_and_inputs(exporter):
    """The memory is that after one step, or at the start of an episode."""
    policy, rng = exporter.policy, np.random.default_rng(0)
    weights = random_weights(policy, rng)

    def observe():
        obs = random_obs(policy.spec.observation_space, rng, VERIFIED_ROWS)
        return {name: obs[name] for name in policy.actor_inputs}

    if not policy.memory_size:
        return weights, observe()
    blank = np.zeros((VERIFIED_ROWS, policy.memory_size), np.float32)
    memory = np.array(exporter.reference(weights, observe() | {"memory": blank})["next_memory"])
    memory[::2] = 0
    return weights, observe() | {"memory": memory}


def model_of(template, weights):
    template.write(file := io.BytesIO(), weights)
    return Session(file.getvalue()).run


@pytest.mark.parametrize("case", CASES)
def test_the_default_and_unity_models_are_the_policy(case):
    exporter = exporter_of(case, "unity")
    (weights, inputs), unity = weights_and_inputs(exporter), exporter._engine_model("unity")
    exporter.check(model_of(exporter._template, weights), weights, inputs)
    exporter.check(functools.partial(unity.run, model_of(unity.template, weights)), weights, inputs)


@pytest.mark.parametrize("case", CASES)
def test_a_lean_int8_model_is_near_the_policy(case):
    exporter = exporter_of(case, variant=Variant(lean=True, weights="int8"))
    weights, inputs = weights_and_inputs(exporter)
    run = model_of(exporter._template, stored := exporter.stored_weights(weights))
    exporter.check_rounded(run, weights, stored, inputs)
    if case == "mingru":
        actor, critic = np.split(run(inputs)["next_memory"], 2, 1)
        assert actor.all() and not critic.any()


@pytest.mark.parametrize("case", CASES)
def test_godot_says_what_it_lacks(case):
    with pytest.raises(pj.UsageError, match=f"{CASES[case][-1]}.*Use the default profile"):
        exporter_of(case, "godot")


def test_godot_takes_a_policy_whose_critic_alone_sees_choices():
    space = Dict(place=CHOICES["place"], secret=CHOICES["secret"])
    config = pj.Config(network={"hidden": [4], "critic_only": ["secret"]}, export={"profile": "godot"})
    exporter = OnnxExporter("agent", BehaviorSpec(space, Discrete(3)), config)
    (weights, inputs), godot = weights_and_inputs(exporter), exporter._engine_model("godot")
    exporter.check(functools.partial(godot.run, model_of(godot.template, weights)), weights, inputs)
