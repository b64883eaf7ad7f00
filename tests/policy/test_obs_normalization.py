"""These tests check `network.obs_normalization`: leaves that are not normalized, or share statistics."""

import io

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.export import statistics
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.policy import normalizer
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import Featurizer
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly, random_weights

OBJECTS = Box(-9, 9, (3, 2))
NESTED = Dict(
    body=Dict(gait=Discrete(2), joints=Box(-1, 1, (4,)), objects=OBJECTS),
    camera=Box(0, 255, (20, 20, 3), np.uint8),
)
BODY = {"body.joints": (4,), "body.objects": (3, 2)}


class Pooling(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.relu(nn.Dense(8)(obs)).max(1)


@pytest.mark.parametrize(
    ("setting", "normalize", "shapes"),
    [
        ({}, True, BODY),
        ({"body": None}, True, BODY),
        ({"body.joints": False}, True, {"body.objects": (3, 2)}),
        ({"body.objects": [0], "body": False}, True, {"body.objects": (1, 2)}),
        ({"body": [-1]}, True, {"body.joints": (1,), "body.objects": (3, 1)}),
        ({"body.joints": True}, False, {"body.joints": (4,)}),
        ({"camera": True}, True, BODY | {"camera": (1, 1, 3)}),
        ({"camera": [2]}, False, {"camera": (1, 1, 1)}),
    ],
)
def test_each_leaf_gets_the_statistics_that_it_asks_for(setting, normalize, shapes):
    featurizer = Featurizer(NESTED, NetworkConfig(obs_normalization=setting), normalize)
    moments = jax.eval_shape(featurizer.empty_moments)
    assert {name.removeprefix("obs."): m.mean.shape for name, m in moments.items()} == shapes


@pytest.mark.parametrize(
    ("space", "setting", "message"),
    [
        (NESTED, {"cameras": False}, "has no 'cameras'. Did you mean camera"),
        (OBJECTS, {"objects": [0]}, "has no 'objects'.*obs"),
        (OBJECTS, {"obs": [2]}, r"obs has shape \(3, 2\), so it has no axis 2"),
        (NESTED, {"body": {"joints": False}}, "as one dotted key"),
        (NESTED, {"body.gait": True}, "only a Box can be normalized"),
        (OBJECTS, {"obs": 0}, r"obs_normalization.obs=0 is not valid: write true, false, or the axes"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(space, setting, message):
    with pytest.raises(pj.UsageError, match=message):
        Featurizer(space, NetworkConfig(obs_normalization=setting), True)


def test_with_shared_statistics_pooling_ignores_the_order_of_objects_in_both_profiles():
    network = {"hidden": [], "encoder": f"{__name__}:Pooling", "obs_normalization": {"obs": [0]}}
    config = pj.Config(network=network, export={"profile": "unity"})
    exporter = OnnxExporter("agent", BehaviorSpec(OBJECTS, Box(-9, 9, (1,))), config)
    rng = np.random.default_rng(0)
    obs, counted = np.sort(rng.standard_normal((64, 3, 2), np.float32), 1), np.arange(64) % 3 > 0
    moments = quickly(normalizer.update)(exporter.policy.featurize.empty_moments()["obs"], obs, counted)
    assert_allclose(moments.mean, obs[counted].mean((0, 1))[None], atol=1e-6)
    assert_allclose(moments.var, obs[counted].var((0, 1))[None], rtol=1e-5)

    weights = random_weights(exporter.policy, rng)._replace(obs_moments={"obs": moments})
    default, unity = io.BytesIO(), io.BytesIO()
    exporter._template.write(default, weights)
    exporter._engine_model("unity").template.write(unity, weights)
    actions = Session(default.getvalue()).run({"obs": obs})["action"]
    assert actions.std() > 0.1
    for run in (
        Session(default.getvalue()).run,
        lambda inputs: exporter._engine_model("unity").run(Session(unity.getvalue()).run, inputs),
    ):
        assert_allclose(run({"obs": obs[:, ::-1]})["action"], actions, atol=1e-5)


def test_the_models_statistics_repeat_shared_moments_for_each_feature():
    obs = {"a": np.ones((4, 3, 2)), "b": np.ones((4, 1))}
    moments = {"a": (np.float32([[1, 2]]), np.float32([[9, 16]]))}
    described = statistics.describe(obs, obs, np.ones(4, bool), (), moments)
    assert described["normalizer_mean"] == [1, 2, 1, 2, 1, 2, 0]
    assert described["normalizer_std"] == [3, 4, 3, 4, 3, 4, 0]


def test_the_fused_kernels_get_a_column_for_each_feature():
    network = NetworkConfig(hidden=[4], obs_normalization={"a": [0], "b": False})
    policy = Policy(BehaviorSpec(Dict(a=OBJECTS, b=Box(-1, 1, (1,))), Discrete(2)), network, True)
    moments = normalizer.Moments(np.float32(9), np.float32([[1, 2]]), np.float32([[4, 16]]))
    weights = random_weights(policy, np.random.default_rng(0))._replace(obs_moments={"obs.a": moments})
    columns = quickly(FusedBackend(policy, interpret=True).acting_weights)(weights).normalizer
    assert_allclose(columns[:, :7], [[1, 2] * 3 + [0], [0.5, 0.25] * 3 + [1], [10] * 6 + [np.inf]], rtol=1e-6)
