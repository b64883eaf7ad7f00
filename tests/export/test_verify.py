"""These tests check that verification allows for float32 rounding, and for nothing else."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.config.values import merged
from ppo_jax.envs.identity.code import module_digest
from ppo_jax.export import rounding, verify
from ppo_jax.export.exporter import VERIFIED_ROWS, OnnxExporter
from ppo_jax.export.interface import output_units
from ppo_jax.export.runtime import Session
from ppo_jax.policy.normalizer import Moments
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from tests.policy.cases import random_weights

ACTIONS = Dict(pick=Discrete(3), push=Box(-np.inf, np.inf, (2,)))
NETWORKS = {
    "mlp": {"hidden": [32, 32], "shared": True},
    "gru": {"hidden": [32, 32], "shared": True, "memory": {"cell": "gru", "size": 32}},
}


@functools.cache
def exporter_of(network):
    spec = spaces.BehaviorSpec(Box(-np.inf, np.inf, (4,)), ACTIONS)
    return OnnxExporter("agent", spec, pj.Config(network=NETWORKS[network]))


def make_case(exporter, gain, seed=0, rows=VERIFIED_ROWS):
    """Returns weights whose matrices are scaled by `gain`, and inputs. Two features barely vary."""
    rng = np.random.default_rng(seed)
    weights = random_weights(exporter.policy, rng)
    mean, std = np.float32([0, 1, 1e4, -300]), np.float32([1, 1e-4, 0.05, 30])
    weights = weights._replace(
        params=jax.tree.map(lambda x: x * np.float32(gain) if x.ndim > 1 else x, weights.params),
        obs_moments={"obs": Moments(np.float32(1e6), mean, std**2)},
    )
    inputs = {"obs": np.float32(mean + std * rng.standard_normal((rows, 4)))}
    if size := exporter.policy.memory_size:
        inputs["memory"] = np.float32(rng.uniform(-1, 1, (rows, size)))
    return weights, inputs


def model_of(exporter, weights):
    file = io.BytesIO()
    exporter._template.write(file, weights)
    return Session(file.getvalue()).run


def check_plainly(exporter, run, weights, inputs):
    units = output_units(exporter.policy, weights)
    return verify.parity_error(run(inputs), exporter.reference(weights, inputs), ACTIONS, None, units)


def with_head(weights, **changes):
    head = weights.params["actor_head"] | changes
    return weights._replace(params=weights.params | {"actor_head": head})


def nudged(weights, sign):
    """Returns weights one float32 away in each matrix, which stand in for a runtime that rounds otherwise."""
    rng = np.random.default_rng(0)

    def nudge(x):
        return np.nextafter(x, np.float32(sign * rng.choice([-np.inf, np.inf], x.shape))) if x.ndim > 1 else x

    return weights._replace(params=jax.tree.map(nudge, weights.params))


def sensitive_case(exporter, gain, seed=0):
    """Returns a case of the rows that the weights' last bits move most, and so do any CPU's roundings."""
    weights, inputs = make_case(exporter, gain, seed, rows=128 * VERIFIED_ROWS)
    up, down = (model_of(exporter, nudged(weights, sign))(inputs)["action_probs"] for sign in (1, -1))
    rows = np.abs(up - down).max(1).argsort()[-VERIFIED_ROWS:]
    return weights, {name: x[rows] for name, x in inputs.items()}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("gain", [20, 1000])
def test_a_right_model_passes_however_large_its_weights(network, gain):
    exporter = exporter_of(network)
    for seed in range(4):
        weights, inputs = sensitive_case(exporter, gain, seed)
        models = [model_of(exporter, x) for x in (weights, nudged(weights, 1), nudged(weights, -1))]
        # The last two are several tolerances apart, so one is past it, however jax rounds on this CPU.
        assert max(exporter.check(model, weights, inputs) for model in models) > verify.TOLERANCE


def test_the_policy_in_float64_passes():
    exporter = exporter_of("mlp")
    weights, inputs = sensitive_case(exporter, 30)
    moments, params = jax.tree.map(np.float64, (weights.obs_moments["obs"], weights.params))
    x = (inputs["obs"] - moments.mean) / np.sqrt(moments.var)
    for layer in params["shared"].values():
        x = np.tanh(x @ layer["kernel"] + layer["bias"])
    head = x @ params["actor_head"]["kernel"] + params["actor_head"]["bias"]
    odds = np.exp(head[:, :3] - head[:, :3].max(1, keepdims=True))
    exact = {"action_probs": odds / odds.sum(1, keepdims=True), "action_mean": head[:, 3:]}

    def run(inputs):
        return model_of(exporter, weights)(inputs) | exact

    with pytest.raises(verify.WrongModel):
        check_plainly(exporter, run, weights, inputs)
    assert exporter.check(run, weights, inputs) > verify.TOLERANCE


def in_float16(weights):
    return with_head(weights, kernel=np.float32(np.float16(weights.params["actor_head"]["kernel"])))


def with_next_mean(weights):
    moments = weights.obs_moments["obs"]
    return weights._replace(obs_moments={"obs": moments._replace(mean=np.nextafter(moments.mean, 0))})


def with_scaled_variance(weights):
    moments = weights.obs_moments["obs"]
    return weights._replace(obs_moments={"obs": moments._replace(var=moments.var * np.float32(1.0002))})


def with_shifted_logit(weights):
    return with_head(weights, bias=weights.params["actor_head"]["bias"] + np.float32([2e-3, 0, 0, 0, 0]))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("spoil", "gain"),
    [
        *[(spoil, 20) for spoil in (in_float16, with_next_mean, with_scaled_variance, with_shifted_logit)],
        (in_float16, 1000),
    ],
)
def test_a_subtly_wrong_model_fails_at_the_same_weights(network, spoil, gain):
    exporter = exporter_of(network)
    weights, inputs = make_case(exporter, gain)
    with pytest.raises(verify.WrongModel, match=r"is off by .* is allowed"):
        exporter.check(model_of(exporter, spoil(weights)), weights, inputs)


def test_a_choice_may_differ_only_where_rounding_could_tip_it():
    exporter = exporter_of("mlp")
    weights, inputs = make_case(exporter, 1)

    def choosing_second(lead):
        """The first logit leads the second by `lead`. Near 4,000, floats are 0.00024 apart."""
        kernel = weights.params["actor_head"]["kernel"].copy()
        kernel[:, 1] = kernel[:, 0]
        tied = with_head(weights, kernel=kernel, bias=np.float32([4000 + lead, 4000, 0, 0, 0]))
        outputs = model_of(exporter, tied)(inputs) | {"action.pick": np.ones(VERIFIED_ROWS, int)}
        return lambda _: outputs, tied, inputs

    with pytest.raises(verify.WrongModel):
        check_plainly(exporter, *choosing_second(0.00025))
    exporter.check(*choosing_second(0.00025))
    with pytest.raises(verify.WrongModel, match="not the policy's most likely one"):
        exporter.check(*choosing_second(0.01))


def test_no_rounding_excuses_a_masked_action_or_nan():
    expected = {"action": np.array([0]), "action_probs": np.float32([[0.5, 0.5, 0]])}
    actual = expected | {"sampled_action": np.array([0])}
    rest = Discrete(3), np.array([[True, True, False]]), {}, [{"action_probs": np.float32([[0, 1, 0]])}]
    with pytest.raises(verify.WrongModel, match="its action is masked"):
        verify.parity_error(actual | {"action": np.array([2])}, expected, *rest)
    with pytest.raises(verify.WrongModel, match="off by nan"):
        verify.parity_error(actual | {"action_probs": np.float32([[np.nan, 0.5, 0]])}, expected, *rest)


def test_a_model_within_the_plain_tolerance_traces_nothing(monkeypatch):
    exporter = exporter_of("mlp")
    weights, inputs = make_case(exporter, 1)
    monkeypatch.delattr(jax, "make_jaxpr")
    assert exporter.check(model_of(exporter, weights), weights, inputs) < verify.TOLERANCE


def test_rounding_reaches_into_loops_and_leaves_exact_results_and_jax_settings_alone():
    def fn(counts, x):
        total, partial = jax.lax.scan(lambda s, v: (s + v, s), jnp.float32(0), x, reverse=True)
        branch = jax.lax.cond(total > 0, lambda: total / 3, lambda: total)
        return jnp.floor((counts * 0.5).sum()), partial, branch

    samples = []
    for sample in rounding.rounded_outputs(fn, np.float32([2, 4]), np.float32([0.1, 0.2, 0.7])):
        assert jax.config.jax_default_device is None
        samples.append(sample)
    floors, partials, branches = map(np.array, zip(*samples, strict=True))
    assert_array_equal(floors, 3)
    assert_allclose(partials, [[0.9, 0.7, 0]] * rounding.SAMPLES, rtol=1e-6)
    assert_allclose(branches, 1 / 3, rtol=2e-6)
    assert np.ptp(partials[:, 0]) > 0


def test_a_checkpoint_with_grown_weights_is_published(halfway, tmp_path, monkeypatch):
    checkpoint = RunDirectory.open(halfway).checkpoint("latest")
    arrays = dict(checkpoints.read(checkpoint))
    # Both logits get the same large term, which leaves their difference to rounding.
    (name,) = (name for name in arrays if name.endswith("weights.params.actor_head.kernel"))
    arrays[name] = arrays[name] + np.float32(3000)
    path, exporter = tmp_path / "grown.onnx", OnnxExporter.from_checkpoint(checkpoint, "agent")
    # On some CPUs onnxruntime rounds exactly as jax does, and the plain tolerance would then suffice.
    monkeypatch.setattr(exporter, "stored_weights", lambda weights: nudged(weights, 1))
    exporter.publish(checkpoint, arrays, path)
    assert float(pj.load_policy(path).metadata["parity_error"]) > verify.TOLERANCE


def test_a_checkpoint_is_not_exported_with_an_edited_encoder(run, tmp_path):
    stored, source = RunDirectory.open(run).checkpoint("latest"), tmp_path / "encoder.py"
    settings = merged(stored.record.settings, {"network": {"encoder": f"{source}:Encoder"}})
    checkpoint = Checkpoint(stored.path, stored.record.model_copy(update={"settings": settings}))

    def export(result, path):
        source.write_text(
            f"import flax.linen as nn\nclass Encoder(nn.Module):\n def __call__(_, x): {result}"
        )
        OnnxExporter.from_checkpoint(checkpoint, "agent").publish(checkpoint, checkpoints.read(stored), path)

    export("return x", tmp_path / "same.onnx")  # as the run was trained
    with pytest.raises(verify.WrongModel, match=r"encoder\.py:Encoder has changed since step"):
        export("return -x", tmp_path / "edited.onnx")
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["same.onnx"]

    RunDirectory.open(run).model("agent", stored.step).unlink()
    source.write_text(source.read_text().replace("-x", "x"))
    task = stored.record.task.model_copy(update={"files": {"encoder.py": module_digest(source)}})
    checkpoint = Checkpoint(stored.path, checkpoint.record.model_copy(update={"task": task}))
    export("return x  # a comment is no edit", tmp_path / "again.onnx")
    with pytest.raises(verify.WrongModel, match=r"encoder\.py has changed since step"):
        export("return -x", tmp_path / "edited.onnx")
