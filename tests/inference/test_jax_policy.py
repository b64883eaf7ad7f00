"""These tests load a policy as a jax function, and compare it with its model in onnxruntime."""

import io
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.inference.jax_policy import JaxPolicy
from ppo_jax.run import checkpoints
from tests.policy.cases import ACTIONS, assert_allowed, random_mask, random_obs, random_weights
from tests.training import small

ROWS = 8
SEEN = Dict(body=Box(-3, 3, (2,)), lamp=Discrete(3, start=1), grey=Box(0, 255, (2,), np.uint8))
ONE_OBS = {"body": [0.5, -1], "lamp": 2, "grey": np.uint8([0, 255])}
ALLOWED = np.ones(8, bool)


@pytest.fixture(scope="module")
def hybrid():
    """A recurrent, masked policy with nested spaces and a part that only the critic sees, and its model."""
    spec = spaces.BehaviorSpec(Dict({**SEEN, "secret": Box(-1, 1, (2,))}), ACTIONS["hybrid"], masked=True)
    network = {"hidden": [8], "memory": {"cell": "lstm", "size": 3}, "critic_only": ["secret"]}
    exporter, file = OnnxExporter("agent", spec, pj.Config(network=network)), io.BytesIO()
    weights = random_weights(exporter.policy, np.random.default_rng(0))
    exporter._template.write(file, weights)
    return JaxPolicy(exporter.policy, weights, step=0), Session(file.getvalue())


@pytest.fixture(scope="module")
def cartpole(halfway):
    return pj.load_jax_policy(halfway)


def test_episodes_under_jit_and_vmap_agree_with_the_model(hybrid):
    (policy, model), rng = hybrid, np.random.default_rng(1)
    apply = jax.jit(jax.vmap(policy.apply, (None, 0, 0, 0, 0)))
    memory, model_memory = jnp.tile(policy.initial_memory, (ROWS, 1)), np.zeros((ROWS, 6))
    for step in range(4):
        obs, mask = random_obs(SEEN, rng, ROWS), random_mask(policy.action_space, rng, ROWS)
        keys = jax.random.split(jax.random.key(step), ROWS)
        outputs = jax.device_get(apply(policy.params, spaces.unflatten(SEEN, obs, "obs"), mask, memory, keys))
        expected = model.run(obs | {"action_mask": mask, "memory": model_memory})
        assert outputs.keys() == expected.keys()
        for name, values in expected.items():
            assert outputs[name].shape == values.shape
            if not name.startswith("sampled"):
                assert_allclose(outputs[name], values, atol=1e-5, err_msg=name)
        assert_allowed(policy.action_space, outputs, "sampled_action", mask)
        memory, model_memory = outputs["next_memory"], expected["next_memory"]

    first = policy.apply(policy.params, ONE_OBS, ALLOWED)
    batch = {f"obs.{key}": [value] for key, value in ONE_OBS.items()}
    expected = model.run(batch | {"action_mask": [ALLOWED], "memory": np.zeros((1, 6))})
    assert first.keys() == {name for name in expected if not name.startswith("sampled")}
    assert_allclose(first["next_memory"], expected["next_memory"][0], atol=1e-5)


def test_samples_follow_the_key_and_the_distribution(hybrid):
    policy, keys = hybrid[0], jax.random.split(jax.random.key(0), 4000)
    draw = jax.jit(jax.vmap(lambda key: policy.apply(policy.params, ONE_OBS, ALLOWED, key=key)))
    outputs = jax.device_get(draw(keys))
    assert_array_equal(draw(keys)["sampled_action.move"], outputs["sampled_action.move"])
    shares = np.bincount(outputs["sampled_action.use.0"] - 2, minlength=4) / len(keys)
    assert_allclose(shares, outputs["action_probs"][0, :4], atol=0.03)
    noise = (outputs["sampled_action.move"] - outputs["action_mean"]) / outputs["action_std"]
    assert_allclose((noise > 0).mean(0), 0.5, atol=0.03)


def test_gradients_are_the_models_slopes_and_spare_the_normalizers(cartpole, halfway):
    model, obs = pj.load_policy(halfway), np.float32([0.02, -0.1, 0.03, 0.2])
    for name, expected in model.outputs(obs).items():
        if not name.startswith("sampled"):
            assert_allclose(cartpole.apply(cartpole.params, obs)[name], expected, rtol=1e-5, atol=1e-5)

    def push_right(params, obs):
        return cartpole.apply(params, obs)["action_probs"][1]

    by_params, by_obs = jax.jit(jax.grad(push_right, (0, 1)))(cartpole.params, obs)
    above, below = (model.outputs(obs + step * np.eye(4))["action_probs"][:, 1] for step in (1e-3, -1e-3))
    assert_allclose(by_obs, (above - below) / 2e-3, atol=2e-3)
    # For two choices, the slope of a probability in its own logit is p * (1 - p).
    slope = np.prod(model.outputs(obs)["action_probs"])
    assert_allclose(by_params.pop("params")["actor_head"]["bias"], [-slope, slope], atol=1e-5)
    assert not np.concatenate([np.ravel(x) for x in jax.tree.leaves(by_params)]).any()


def test_a_mask_holds_also_if_training_had_none(cartpole):
    masked = jax.vmap(lambda mask: cartpole.apply(cartpole.params, np.zeros(4), mask))(np.eye(2, dtype=bool))
    assert_array_equal(masked["action"], [0, 1])


def test_a_step_a_checkpoint_and_a_mirror_are_sources(run, tmp_path):
    oldest, newest = small.steps(run)[0], small.steps(run)[-1]
    small.train(run, {"checkpoint": {"mirror": str(tmp_path / "mirror")}}, stop_at_step=1)
    alone = shutil.copytree(run / f"checkpoints/{oldest}", tmp_path / "alone")
    for source, step in (([run, oldest], oldest), ([alone], oldest), ([f"file://{tmp_path}/mirror"], newest)):
        policy, state = pj.load_jax_policy(*source), small.state(run, step)
        (bias,) = (x for name, x in state.items() if name.endswith("weights.params.actor_head.bias"))
        assert policy.step == step
        assert_array_equal(policy.params["params"]["actor_head"]["bias"], bias)


def test_a_checkpoint_that_is_pruned_while_it_loads_is_chosen_again(run, monkeypatch):
    (*_, older, newest), read = small.steps(run), checkpoints.read

    def prune_and_read(checkpoint):
        shutil.rmtree(run / f"checkpoints/{newest}", ignore_errors=True)
        return read(checkpoint)

    monkeypatch.setattr(checkpoints, "read", prune_and_read)
    assert pj.load_jax_policy(run).step == older


@pytest.mark.parametrize(
    ("inside", "options", "message"),
    [
        ("policy.onnx", {}, "is a model, and JAX needs a checkpoint"),
        ("checkpoints/latest", {"step": 1}, "is one checkpoint"),
        ("absent", {}, "does not exist"),
        ("", {"step": 1}, "has no checkpoint 1"),
        ("", {"behavior": "agnet"}, "Did you mean agent"),
    ],
)
def test_a_wrong_source_is_named(halfway, inside, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.load_jax_policy(halfway / inside, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": ONE_OBS}, "first argument of apply is the parameters"),
        ({"obs": {"body": [0, 0], "lamp": 1}}, "lacks obs.grey"),
        ({"obs": ONE_OBS | {"body": np.zeros((5, 2))}}, r"has shape \(5, 2\).*use jax.vmap"),
        ({"obs": ONE_OBS | {"grey": [0.5, 1.0]}}, "whole numbers"),
        ({"action_mask": None}, "trained with action masks"),
        ({"action_mask": ALLOWED * -1e9}, "action.mask (with the value|is float32)"),
        ({"memory": np.zeros(3)}, r"memory has shape \(3,\)"),
    ],
)
def test_a_wrong_argument_is_named_with_and_without_jit(hybrid, changes, message):
    policy = hybrid[0]
    arguments = {"params": policy.params, "obs": ONE_OBS, "action_mask": ALLOWED}
    for apply in (policy.apply, jax.jit(policy.apply)):
        with pytest.raises(pj.UsageError, match=message):
            apply(**arguments | changes)
