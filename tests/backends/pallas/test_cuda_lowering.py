"""Lowering for CUDA needs no GPU, and finds every operation that Triton lacks."""

import functools
import re
import warnings

import jax
import numpy as np
import pytest

from ppo_jax.algo.hyperparams import BehaviorSettings, Hyperparams, TracedInputs
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.ppo import PPO
from ppo_jax.backends import self_check
from ppo_jax.backends.base import Workload
from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import EnvConfig, PPOConfig
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import make_env
from ppo_jax.spaces import AGENT

pytestmark = pytest.mark.skipif(not triton.is_available(), reason="this jax has no Triton back end")

NETWORK_KERNELS = {"mlp_act", "mlp_forward", "mlp_gradient", "mlp_reduce", "mlp_adam"}


def kernels_in(text):
    return set(re.findall(r'custom_call @\S*triton.* name = "(\w+)"', text))


def lowered_for_cuda(function, *arguments):
    device = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("network", "block", "muon_kernels"),
    [
        (
            {"actions": "mixed", "masked": True, "hidden": [20, 50, 9], "activation": "relu", "shared": True},
            5,
            {"mlp_muon"},
        ),
        (
            {"obs": 128, "actions": "box", "hidden": [256, 40], "activation": "swish"},
            40,
            {"mlp_muon_gram", "mlp_muon_iterate", "mlp_muon_step"},
        ),
    ],
)
def test_the_kernels_lower_to_valid_triton_with_no_atomics(
    make_policy, network, block, muon_kernels, monkeypatch, capsys
):
    policy, ppo = make_policy(**network), PPOConfig(rollout_steps=64, minibatches=4, shuffle_block=block)
    trial = jax.eval_shape(lambda: make_trial(policy, Workload(ppo, 1000)))
    call = triton.pl.pallas_call
    monkeypatch.setattr(triton.pl, "pallas_call", lambda *args, **kw: call(*args, **kw, debug=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        answers = self_check.answers_of(FusedBackend(policy), stops_early=True, with_muon=True)
        text = lowered_for_cuda(answers, trial)
    assert kernels_in(text) == NETWORK_KERNELS | muon_kernels
    assert [str(warning.message) for warning in caught] == []
    triton_ir = capsys.readouterr().out
    assert "tt.dot" in triton_ir and "tt.atomic" not in triton_ir
    # MLIR quotes the names of operations when it prints a kernel that is not valid.
    assert "tt.func" in triton_ir and '"tt.func"' not in triton_ir


def test_a_whole_dispatch_lowers_with_no_product_left_to_xla(make_policy):
    cartpole = make_env(EnvConfig(id="CartPole-v1"))
    env = EnvBatch(cartpole, params := resolve_params(cartpole, {}))
    ppo = PPOConfig(rollout_steps=64, minibatches=8, shuffle_block=64)
    policy = make_policy()
    algorithm = PPO({AGENT: Learner(policy, FusedBackend(policy), ppo)}, env.splitter.metric_names, 4096, 64)
    traced = TracedInputs({AGENT: BehaviorSettings(Hyperparams.of(ppo))}, params, np.int32(10), np.int32(1))
    state = jax.eval_shape(functools.partial(algorithm.init_with_envs, env), np.uint32(0), traced)
    text = lowered_for_cuda(functools.partial(algorithm.advance, env), state, traced, np.int32(1))
    assert kernels_in(text) == {*NETWORK_KERNELS, "rollout_scan"}
    assert "stablehlo.dot_general" not in text
