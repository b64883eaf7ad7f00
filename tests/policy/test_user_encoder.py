"""These tests check what a user's encoder receives, and that an unusable one is refused."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly, random_obs, random_weights

SOURCE = """
import flax.linen as nn
import jax.numpy as jnp

class Picks(nn.Module):
    row: int
    def __call__(self, obs):
        return jnp.hstack([obs["eye"][:, self.row, 0], obs["hand.0"], obs["hand.1"][:, 1]])

class Normed(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.BatchNorm(use_running_average=False)(obs)

class Drops(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dropout(0.5, deterministic=False)(obs)

class Unflattened(nn.Module):
    def __call__(self, obs):
        return obs

class Broken(nn.Module):
    def __call__(self, obs):
        return obs.nothing

def function(obs):
    return obs
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoders") / "mine.py"
    path.write_text(SOURCE)
    return path


def test_an_encoder_gets_each_leaf_as_floats_by_key(file):
    space = Dict(eye=Box(0, 255, (3, 20, 20), np.uint8), hand=Tuple([Discrete(2), Box(-1, 1, (2, 2))]))
    config = NetworkConfig(hidden=[], encoder=f"{file}:Picks", encoder_kwargs={"row": 7})
    policy, rng = Policy(BehaviorSpec(space, Discrete(2)), config, False), np.random.default_rng(0)
    weights, obs = random_weights(policy, rng), random_obs(space, rng, 4)
    outputs = quickly(
        lambda params: policy.forward(params, policy.featurize({}, obs), policy.initial_memory(4))
    )
    parts = [obs["obs.eye"][:, :, 7, 0] / 255, np.eye(2)[obs["obs.hand.0"]], obs["obs.hand.1"][:, 1]]
    head = weights.params["actor_head"]
    assert_allclose(outputs(weights.params).head, np.hstack(parts) @ head["kernel"] + head["bias"], atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "kwargs", "message"),
    [
        ("{file}:Normed", {}, "keeps batch_stats.*use LayerNorm"),
        ("{file}:Drops", {}, "draws random numbers"),
        ("{file}:Unflattened", {}, r"must return floats \[batch, width\].*float32\[3, 2, 2\]"),
        ("{file}:Broken", {}, r"mine.py:\d+ \(`return obs.nothing`\): AttributeError"),
        ("{file}:function", {}, "must be a subclass of flax.linen.Module"),
        ("{file}:Pick", {}, "Did you mean Picks?"),
        ("{file}:Picks", {"rows": 1}, "encoder_kwargs.rows is not a field of Picks. Did you mean row?"),
        ("{file}:Picks", {}, "missing 1 required positional argument: 'row'"),
        ("{file}", {}, "must be path/file.py:Name or pkg.mod:Name"),
        ("__main__:Pooling", {}, r"(?s)path/script.py:Pooling.*from script import Pooling"),
        ("absent.py:Name", {}, "network.encoder: the file .*absent.py does not exist"),
        ("absent_package.models:Name", {}, "There is no module absent_package.models"),
    ],
)
def test_an_encoder_that_cannot_serve_is_refused(file, encoder, kwargs, message):
    config = NetworkConfig(encoder=encoder.format(file=file), encoder_kwargs=kwargs)
    with pytest.raises(pj.UsageError, match=message):
        Policy(BehaviorSpec(Box(-1, 1, (2, 2)), Discrete(2)), config, True)


def test_its_path_is_relative_to_the_config_or_on_the_command_line_to_the_working_directory(
    tmp_path, monkeypatch
):
    folder = tmp_path.resolve() / "configs"
    folder.mkdir()
    path = folder / "run.yaml"
    path.write_text("network: {encoder: a.py:A}\nbehaviors: {agent: {network: {encoder: ../b.py:B}}}")
    config = pj.load_config(path)
    assert config.network.encoder == f"{folder / 'a.py'}:A"
    assert config.for_behavior("agent")[0].encoder == f"{folder.parent / 'b.py'}:B"
    monkeypatch.chdir(tmp_path)
    overridden = pj.load_config(path, ["network.encoder=no #1/c.py:C"])
    assert overridden.network.encoder == f"{folder.parent / 'no #1' / 'c.py'}:C"
