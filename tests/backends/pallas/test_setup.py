"""The `kernels` setting, on devices that are faked."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary

from ppo_jax.algo.backend import Backend
from ppo_jax.backends import select, self_check
from ppo_jax.backends.base import Workload
from ppo_jax.backends.pallas import gradient, muon, scan, scan_check, timing, triton
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.pallas.mlp import describe
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.config.schema import PPOConfig
from ppo_jax.errors import UsageError

PPO = PPOConfig(rollout_steps=8, minibatches=2, shuffle_block=4)
WIDE = [256, 256]
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5e")
A100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA A100", compute_capability="8.0")
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
AMD = SimpleNamespace(platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942")


@pytest.fixture
def pick(monkeypatch, make_policy):
    """Chooses on a faked device, whose kernels are interpreted whatever it is."""
    launch = triton.launch
    monkeypatch.setattr(triton, "is_available", lambda: True)
    monkeypatch.setattr(triton, "launch", lambda *args, **options: launch(*args[:-1], True, **options))

    def pick(device, setting="auto", previous=None, optimizer="adam", **network):
        monkeypatch.setattr(select, "_device", lambda: device)
        policy = make_policy(**{"hidden": [8], "activation": "relu", "shared": True} | network)
        workload = Workload(PPO.model_copy(update={"optimizer": optimizer}), 8, previous=previous)
        backend, remark = select.select_backend(policy, setting, workload)
        return backend.name, remark

    return pick


@pytest.fixture
def timed(monkeypatch):
    """Skips the checks, and makes the timing give what a test puts in the list: fused, and then XLA."""
    seconds = []

    def iteration_seconds(backends, workload):
        assert [backend.name for backend in backends] == ["fused", "xla"]
        assert seconds, "nothing should have been timed"
        return seconds

    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    monkeypatch.setattr(scan_check, "require_same_scans", lambda *_: None)
    monkeypatch.setattr(timing, "iteration_seconds", iteration_seconds)
    return seconds


@pytest.mark.parametrize(("device", "setting"), [(CPU, "xla"), (TPU, "auto"), (A100, "xla")])
def test_xla_without_a_word(pick, device, setting):
    assert pick(device, setting) == ("xla", None)


def test_auto_takes_kernels_that_pass_the_check(pick):
    assert pick(A100) == ("fused", None)


def test_the_check_covers_the_weight_of_absent_agents(pick, monkeypatch):
    loss = gradient.Gradient._loss
    monkeypatch.setattr(gradient.Gradient, "_loss", lambda *args: loss(*args[:-1], 0 * args[-1] + 1))
    name, remark = pick(A100)
    assert name == "xla" and "differed from float32 autodiff's" in remark


def test_fused_on_a_cpu_says_that_it_is_slow(pick, timed):
    name, remark = pick(CPU, "fused")
    assert name == "fused" and "slow and only for checking" in remark


@pytest.mark.parametrize(
    ("device", "network", "reason"),
    [
        (T4, {}, "Ampere on, and the device is Tesla T4"),
        (AMD, {}, "NVIDIA GPU"),
        (A100, {"layer_norm": True}, "network.layer_norm is set"),
        (A100, {"memory": {"size": 8}}, "network.memory is set"),
        (A100, {"obs": Box(0, 255, (10, 10, 1), np.uint8), "cnn": "small"}, "an image"),
        (A100, {"actions": "box", "squash": True}, "network.squash is set"),
        (A100, {"critic_hidden": [8, 8], "shared": False}, "equal depth"),
        (A100, {"critic_hidden": [257], "shared": False}, "257 units in a layer of network.critic_hidden"),
        (A100, {"hidden": []}, "0 layers"),
        (A100, {"hidden": [8] * 4}, "4 layers"),
        (A100, {"hidden": [257]}, "257 units"),
        (A100, {"hidden": [256] * 3}, "132,096 weights"),
        (A100, {"obs": 257}, "257 observation features"),
        (A100, {"actions": Discrete(64)}, "65 outputs"),
        (A100, {"actions": MultiBinary(17)}, "17 discrete action branches"),
    ],
)
def test_auto_says_why_not_and_fused_refuses(pick, device, network, reason):
    name, remark = pick(device, **network)
    assert name == "xla" and reason in remark
    with pytest.raises(UsageError, match=f"{reason}.*kernels=auto"):
        pick(device, "fused", **network)


def test_fused_on_a_tpu_is_refused(pick):
    with pytest.raises(UsageError, match="TPU v5e"):
        pick(TPU, "fused")


def test_a_jax_without_the_back_end(pick, monkeypatch):
    monkeypatch.setattr(triton, "is_available", lambda: False)
    name, remark = pick(A100)
    assert name == "xla" and "Triton back end" in remark


def test_kernels_that_do_not_compile(pick, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Shared memory size limit exceeded.\nA long dump.")

    monkeypatch.setattr(triton, "launch", launch)
    name, remark = pick(A100)
    assert name == "xla" and remark.endswith("(RuntimeError: Shared memory size limit exceeded).")


def test_a_kernel_that_forgets_the_entropy_bonus(pick, monkeypatch):
    loss = gradient.actor_loss
    monkeypatch.setattr(
        gradient, "actor_loss", lambda *args: loss(*args[:-1], args[-1]._replace(entropy_coef=0.0))
    )
    name, remark = pick(A100)
    assert name == "xla" and "gradient of actor_head" in remark


def test_the_check_covers_muon_in_a_run_that_has_it(pick, monkeypatch):
    monkeypatch.setattr(scan_check, "require_same_scans", lambda *_: None)
    assert pick(A100, optimizer="muon") == ("fused", None)
    monkeypatch.setattr(muon, "RMS", 1.2 * muon.RMS)
    name, remark = pick(A100, optimizer="muon")
    assert name == "xla" and "parameter update differed" in remark


def test_a_scan_that_ignores_its_direction(pick, monkeypatch):
    scan_steps = scan.scan_steps
    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    monkeypatch.setattr(scan, "scan_steps", lambda *args: scan_steps(*args[:3], False, True))
    name, remark = pick(A100)
    assert name == "xla" and "sums over a rollout's steps differed" in remark


def test_auto_takes_the_streamed_form_only_if_it_beats_xla(pick, timed):
    timed[:] = 0.010, 0.011
    assert pick(A100, hidden=WIDE) == ("fused", None)
    timed[:] = 0.0125, 0.011
    name, remark = pick(A100, hidden=WIDE)
    assert name == "xla" and "them 12.50 ms, and XLA 11.00 ms" in remark


@pytest.mark.parametrize(
    "case", [{}, {"hidden": WIDE, "setting": "fused"}, {"hidden": WIDE, "previous": "fused"}], ids=str
)
def test_the_resident_form_and_a_choice_already_made_are_not_timed(pick, timed, case):
    assert pick(A100, **case) == ("fused", None)


def test_several_processes_time_nothing(pick, timed, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    name, remark = pick(A100, hidden=WIDE)
    assert name == "xla" and "several processes" in remark
    assert pick(A100, "fused", hidden=WIDE) == pick(A100) == ("fused", None)


def test_a_timing_is_the_best_of_alternating_turns(make_policy):
    policy = make_policy(hidden=[8], shared=True)
    backends = [FusedBackend(policy, Tuning(streamed=True), interpret=True), Backend(policy)]
    turns = [(9, 4), (5, 7), (6, 3), (8, 8), (7, 5)]
    readings = itertools.accumulate(step for turn in turns for seconds in turn for step in (100, seconds))
    assert timing.iteration_seconds(backends, Workload(PPO, 8), readings.__next__) == [5, 3]


def test_weights_are_held_only_where_shared_memory_allows(make_policy):
    def streamed(capability, **network):
        return Tuning.of(describe(make_policy(**network)), capability).streamed

    assert not streamed("8.6") and not streamed("9.0", obs=50)
    assert streamed("8.6", obs=50) and streamed("9.0", hidden=[256, 256])


def test_choosing_xla_does_not_import_pallas():
    code = "import sys, ppo_jax.backends.select; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
