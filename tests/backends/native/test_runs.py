"""Whole runs take the native kernels where they can, and say what they did where they cannot."""

import json
import os
import shutil
import subprocess
import sys

import archspec.cpu
import jax
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax.algo import muon
from ppo_jax.backends.native import backend, build, setup
from ppo_jax.config.values import merged
from tests.training import small
from tests.training.small import BATCH

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not build.supported(), reason="needs a CPU with AVX2, AVX-512 or NEON"
)

BRIEF = {"total_steps": 4 * BATCH, "eval": {"enabled": False}}


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_loaded", {})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "env": {"id": "Pendulum-v1", "max_episode_steps": 21},
            "network": {
                "encoder": "tests.policy.cases:Attention",
                "memory": {"cell": "mingru", "size": 5, "sequence_length": 8},
                "squash": True,
                "state_dependent_std": True,
            },
        },
    ],
    ids=["mlp", "above an encoder"],
)
def test_a_run_learns_as_it_does_on_xla(tmp_path, capsys, settings):
    for kernels in ("auto", "xla"):
        small.train(tmp_path / kernels, BRIEF | settings | {"kernels": kernels})
    said = capsys.readouterr()
    assert "native kernels" in said.out and not said.err
    assert small.record(tmp_path / "auto")["kernel_build"].startswith(build.supported()[0].name)
    for row, expected in zip(small.rows(tmp_path / "auto"), small.rows(tmp_path / "xla"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_with_no_compiler_a_run_uses_xla_says_so_once_and_stays_there(
    nothing_built, tmp_path, monkeypatch, capsys
):
    run = tmp_path / "run"
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(tmp_path))
        bare.delenv("CXX", raising=False)
        with pytest.raises(pj.UsageError, match=r"kernels=native.*C\+\+ compiler.*kernels=auto or xla"):
            small.train(run, BRIEF | {"kernels": "native"})
        small.train(run, BRIEF, stop_at_step=BATCH)
    assert capsys.readouterr().err.count("apt install g++") == 1 and small.record(run)["kernels"] == "xla"

    small.train(run, BRIEF, stop_at_step=2 * BATCH)
    assert (
        "To switch, add kernels=native" in capsys.readouterr().err and small.record(run)["kernels"] == "xla"
    )
    small.train(run, BRIEF | {"kernels": "native"})
    assert "kernels xla (now native)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cpu", "names"),
    [
        ("x86_64_v4", ["avx512", "avx2"]),
        ("zen2", ["avx2"]),
        ("ivybridge", []),
        ("aarch64", ["neon"]),
        ("m1", ["neon"]),
    ],
)
def test_the_instruction_sets_of_a_cpu(monkeypatch, cpu, names):
    monkeypatch.setattr(archspec.cpu, "host", lambda: archspec.cpu.TARGETS[cpu])
    assert [isa.name for isa in build.supported()] == names


def test_a_cached_build_needs_no_compiler_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    isa, cached = build.best_instruction_set(), os.environ["XDG_CACHE_HOME"]
    library = build.load(isa)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = shutil.copytree(f"{cached}/ppo_jax/native", tmp_path / "ppo_jax/native")
    script = (
        "from ppo_jax.backends.native import build; print(build.load(build.best_instruction_set()).build)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == library.build
    for path in folder.iterdir():
        path.write_bytes(b"half a file")
    monkeypatch.setattr(build, "_loaded", {})
    with pytest.raises(build.Unusable, match=r"Delete .*\.so to rebuild them"):
        build.load(isa)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CXX", "no-such-compiler -O1", "CXX names no-such-compiler"),
        ("CXXFLAGS", "-fnonsense", "-fnonsense.*CXXFLAGS"),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_no_file(
    nothing_built, tmp_path, monkeypatch, variable, value, cause
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(build.Unusable, match=cause):
        build.load(build.best_instruction_set())
    assert not list((tmp_path / "cache/ppo_jax/native").iterdir())


@pytest.fixture
def nothing_checked(monkeypatch, tmp_path):
    build.load(build.best_instruction_set())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(setup, "_passed", set())


def test_kernels_that_are_wrong_are_not_taken(nothing_checked, tmp_path, monkeypatch, capsys):
    right = backend._scalars
    monkeypatch.setattr(backend, "_scalars", lambda minibatch: 1.05 * right(minibatch))
    small.train(tmp_path / "run", BRIEF, stop_at_step=BATCH)
    assert "differed from float32 autodiff's" in capsys.readouterr().err
    assert small.record(tmp_path / "run")["kernels"] == "xla"
    assert not list((tmp_path / "cache").rglob("kernel-check-*"))


def test_kernels_whose_muon_is_wrong_are_not_taken(nothing_checked, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(muon, "RMS", 1.05 * muon.RMS)  # in XLA's answer alone
    small.train(tmp_path / "run", merged(BRIEF, {"ppo": {"optimizer": "muon"}}), stop_at_step=BATCH)
    assert "parameter update differed" in capsys.readouterr().err
    assert small.record(tmp_path / "run")["kernels"] == "xla"


def test_a_passed_check_is_remembered_for_its_network_and_optimizer_alone(
    nothing_checked, tmp_path, monkeypatch
):
    checks = []
    monkeypatch.setattr(setup.self_check, "references", lambda *_: lambda seed: ())
    monkeypatch.setattr(setup.self_check, "require_answers", lambda *_, **__: checks.append(None))
    runs = [([8], "adam", 1), ([8], "adam", 1), ([9], "adam", 2), ([9], "muon", 3)]
    for run, (hidden, optimizer, expected) in enumerate(runs):
        setup._passed.clear()  # as in a new process
        settings = merged(BRIEF, {"network": {"hidden": hidden}, "ppo": {"optimizer": optimizer}})
        small.train(tmp_path / str(run), settings, stop_at_step=BATCH)
        assert len(checks) == expected


def test_a_users_module_is_refused_by_name(tmp_path):
    network = {"module": "examples/residual.py:Residual", "hidden": [64, 64]}
    with pytest.raises(pj.UsageError, match=r"network\.module is set"):
        small.train(tmp_path, {"kernels": "native", "network": network})


def test_a_resume_warns_of_another_core_count_or_build(tmp_path, monkeypatch, capsys):
    small.train(tmp_path, BRIEF, stop_at_step=BATCH)
    monkeypatch.setattr("ppo_jax.utils.devices.describe", lambda: "cpu (x86_64, 96 cores)")
    small.train(tmp_path, BRIEF, stop_at_step=2 * BATCH)
    assert "is now on cpu (x86_64, 96 cores). Its state" in capsys.readouterr().err
    monkeypatch.setattr(build, "supported", lambda: [build.INSTRUCTION_SETS[-1]._replace(name="other")])
    small.train(tmp_path, BRIEF)
    warning = capsys.readouterr().err
    assert "(now other-" in warning and "cores" not in warning


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores")
def test_a_deterministic_run_has_the_same_bits_on_any_number_of_cores(tmp_path):
    """It is large enough that the kernels, XLA and LAPACK would cut their work up."""
    settings = merged(
        small.SETTINGS,
        {
            "deterministic": True,
            "total_steps": 2 * 2**16,
            "env": {"num_envs": 2048},
            "network": {"hidden": [256, 256]},
            "checkpoint": {"every_steps": None},
            "eval": {"enabled": False},
        },
    )
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    command = [
        sys.executable,
        "-m",
        "ppo_jax.train",
        tmp_path / "config.yaml",
        "--run-dir",
        tmp_path / "moved",
    ]
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    subprocess.run([*one_core, *command, "--stop-at-step", "1"], check=True, capture_output=True)
    assert "1 core)" in small.record(tmp_path / "moved")["device"]
    seven_threads = os.environ | {"NPROC": "7"}  # XLA takes the size of its pool from this
    assert not subprocess.run(command, env=seven_threads, check=True, capture_output=True).stderr
    pj.Trainer(None, pj.Config(**settings), tmp_path / "unbroken").run()
    np.testing.assert_equal(small.state(tmp_path / "moved"), small.state(tmp_path / "unbroken"))
