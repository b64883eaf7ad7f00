"""A large discrete observation takes little memory, and a space that cannot fit is refused with the limit."""

import io
import re
import sys

import jax
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.runtime import Session
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import memory
from ppo_jax.utils import devices
from tests.policy.cases import random_obs, random_weights

SMALL = Discrete(2)


def test_the_gradient_for_a_large_discrete_observation_makes_no_one_hot_batch():
    policy = Policy(BehaviorSpec(Discrete(60_000), SMALL), pj.Config().network, True)

    def loss(params):
        return policy.forward(params, policy.blank_features(4096), policy.initial_memory(4096)).value.sum()

    params = jax.eval_shape(policy.init, jax.random.key(0)).params
    assert "4096,60000" not in (traced := str(jax.make_jaxpr(jax.grad(loss))(params))) and "4096,64" in traced


def test_looking_up_rows_gives_what_one_hot_vectors_would_in_the_policy_and_its_model():
    space = Tuple([Box(-1, 1, (2,)), MultiDiscrete([1500, 1500], start=[5, 0]), Discrete(3), Discrete(64)])
    config = pj.Config(network={"hidden": [4]}, ppo={"normalize_obs": False})
    exporter, rng = OnnxExporter("agent", BehaviorSpec(space, SMALL), config), np.random.default_rng(0)
    weights, obs = random_weights(exporter.policy, rng), random_obs(space, rng, 256)
    obs["obs.1"][:2] = [[4, 1500], [1504, 0]]  # outside the space, and at its ends
    chosen = [obs["obs.1"][:, 0] - 5, obs["obs.1"][:, 1], obs["obs.2"], obs["obs.3"]]
    one_hots = [x[:, None] == np.arange(n) for x, n in zip(chosen, (1500, 1500, 3, 64), strict=True)]
    layer, head = weights.params["critic"]["dense_0"], weights.params["critic_head"]
    hidden = np.tanh(np.hstack([obs["obs.0"], *one_hots]) @ layer["kernel"] + layer["bias"])
    weights = weights._replace(return_moments=jax.tree.map(np.zeros_like, weights.return_moments))
    exporter._template.write(file := io.BytesIO(), weights)
    for outputs in (exporter.reference(weights, obs), Session(file.getvalue()).run(obs)):
        assert_allclose(outputs["value"], (hidden @ head["kernel"] + head["bias"])[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda n: BehaviorSpec(SMALL, Discrete(n)), "action space has 300,000 choices"),
        (lambda n: BehaviorSpec(SMALL, Box(-1, 1, (n,))), "action space has 300,000"),
        (lambda n: BehaviorSpec(Box(-1, 1, (n,)), SMALL), "observation space has 300,000 values"),
    ],
)
def test_the_refusal_of_a_space_states_the_size_that_passes(spec, message, monkeypatch):
    def check(size):
        config = pj.Config(env={"num_envs": 16}, ppo={"rollout_steps": 256})
        memory.check_estimate(config, EnvInfo("Big", {"agent": Roster(spec(size), 1)}), 1)

    monkeypatch.setattr(devices, "memory_limit", lambda: 2**30)
    with pytest.raises(pj.UsageError, match=f"the device has 1.0 GiB. The {message}") as refusal:
        check(300_000)
    limit = int(re.search(r"rollout is ([\d,]+)\.", str(refusal.value))[1].replace(",", ""))
    check(limit)
    with pytest.raises(pj.UsageError):
        check(limit + 3)


@pytest.mark.parametrize("space", [Discrete(2**20 + 1), MultiDiscrete([2**30] * 4), MultiBinary(2**20)])
def test_an_action_space_has_a_limit_on_any_machine(space):
    with pytest.raises(pj.UsageError, match="the limit is 1,048,576"):
        ActionLayout(space)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_cap_on_the_address_space_counts(monkeypatch):
    cap = psutil.Process().memory_info().vms + 2**28
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (cap, cap))
    assert devices.memory_limit() == pytest.approx(2**28, rel=0.3)
