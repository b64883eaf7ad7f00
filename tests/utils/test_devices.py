"""What is set up and advised for a GPU, with mocks of nvidia-smi and of jax's devices."""

import importlib.util
from types import SimpleNamespace

import jax
import pytest

from ppo_jax.utils import devices


@pytest.fixture
def settings(monkeypatch):
    """jax's settings as in a new process, in a dict that the rest of jax does not read."""
    values = {"jax_platforms": None, "jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setattr(jax, "config", SimpleNamespace(values=values, update=values.__setitem__))
    return values


@pytest.fixture
def warning_for(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def warning(name, driver, capability, plugins=()):
        answer = f"echo '{capability}'" if capability else "exit 2"
        (tool := tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\ncase $1 in *=name,driver_version) echo '{name}, {driver}';; *) {answer};; esac\n"
        )
        tool.chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda module: module in plugins)
            return devices.unused_gpu()

    return warning


@pytest.mark.parametrize(
    ("name", "driver", "capability", "plugins", "advice"),
    [
        ("NVIDIA H100", "580.65.06", "9.0", [], "'ppo-jax[cuda]'"),
        ("NVIDIA B200", "590.44", "10.0", [], "'ppo-jax[cuda]'"),
        ("Tesla T4", "580.65.06", "7.5", [], "'ppo-jax[cuda]'"),
        ("NVIDIA H100", "575.57.08", "9.0", [], "'ppo-jax[cuda12]'"),
        ("Tesla V100", "580.65.06", "7.0", [], "'ppo-jax[cuda12]'"),
        ("NVIDIA A100", "535.104.05", "8.0", ["jax_cuda13_plugin"], "its cuda12 extra in a new venv"),
        ("NVIDIA A100", "580.65.06", "8.0", ["jax_cuda12_plugin"], "cuda12 extra fits it"),
        ("NVIDIA A100", "470.82.01", None, [], "Update the driver"),
        ("GeForce 940M", "535.104.05", "5.0", [], "is 5.0, and jax needs at least 5.2"),
        ("NVIDIA A100", "580.65.06", "[N/A]", [], "otherwise its cuda12 extra"),
    ],
)
def test_an_unused_gpu_gets_advice_that_fits_it(warning_for, name, driver, capability, plugins, advice):
    warning = warning_for(name, driver, capability, plugins)
    assert f"({name}, driver {driver}), but jax cannot use it" in warning and advice in warning


def test_a_missing_or_hidden_gpu_gets_no_warning(warning_for, monkeypatch):
    assert devices.unused_gpu() is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warning_for("NVIDIA H100", "580.65.06", "9.0") is None


@pytest.mark.parametrize(
    ("backend", "processes", "cached"),
    [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True), ("cpu", 2, True)],
)
def test_gpus_in_several_processes_get_no_compile_cache(
    settings, tmp_path, monkeypatch, backend, processes, cached
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    devices.prepare()
    assert settings["jax_compilation_cache_dir"] == (str(tmp_path / "ppo_jax/xla") if cached else None)
