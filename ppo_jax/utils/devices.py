"""Describes the device that jax trains on, and the settings that suit it."""

import contextlib
import functools
import importlib.util
import os
import platform
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import psutil
import threadpoolctl

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.utils.cache import folder as cache_folder
from ppo_jax.utils.process import usable_cores

_State = TypeVar("_State")
_Tree = TypeVar("_Tree")

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_SMALL_STEP = 400  # traced operations; unrolling a larger env step costs minutes of compiling
_FEW_ENVS = 16
# Each of these stops XLA from cutting one operation up by the number of cores, which changes its rounding.
_SAME_ON_ANY_CORES = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
}


class _Cuda(NamedTuple):
    """One of jax's builds for NVIDIA GPUs, with the oldest driver and GPU that it supports."""

    extra: str
    plugin: str
    min_driver: int
    min_capability: float


_CUDA_13 = _Cuda("cuda", "jax_cuda13_plugin", min_driver=580, min_capability=7.5)
_CUDA_12 = _Cuda("cuda12", "jax_cuda12_plugin", min_driver=525, min_capability=5.2)


def prepare() -> None:
    """Sets jax up for training, wherever the user has not. It works best before jax's first use."""
    if jax.dtypes.canonicalize_dtype(float) != jnp.float32:
        raise UsageError(
            "jax is in 64-bit mode, and training is 32-bit. Unset JAX_ENABLE_X64 (jax_enable_x64)."
        )
    if not any(name in os.environ for name in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    settings = jax.config.values
    if (platforms := settings["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # models are verified there
    wants_cache = settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]
    if wants_cache and not _autotunes_with_other_processes() and (cache := cache_folder("xla")):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        warnings.filterwarnings("ignore", "Error (read|writ)ing persistent compilation cache entry")


def uses_own_cache() -> bool:
    """Returns whether `prepare` has chosen the compile cache, and not the user."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    return chosen is not None and chosen == str(cache_folder("xla"))


def _autotunes_with_other_processes() -> bool:
    """Returns whether XLA splits its autotuning among processes, so that all must compile or none.

    Only process 0 writes jax's compile cache. On a rerun it would find its program there, and the processes
    that do not see its disk would wait for its share of the autotuning.
    """
    return jax.distributed.is_initialized() and jax.process_count() > 1 and is_gpu()


def use_cpu() -> None:
    """Confines jax to the CPU, so that a command beside a trainer leaves its accelerator alone."""
    jax.config.update("jax_platforms", "cpu")


def is_gpu() -> bool:
    return jax.default_backend() == "gpu"


def rarely(condition: jax.Array, rare: Callable[[], _Tree], usual: _Tree) -> _Tree:
    """Returns `rare()`, which must be little work, if `condition` holds, and else `usual`.

    A CPU skips that work. A GPU always does it, because to branch it would have to wait for the host.
    """
    if is_gpu():
        return jax.tree.map(functools.partial(jnp.where, condition), rare(), usual)
    return jax.lax.cond(condition, rare, lambda: usual)


def describe() -> str:
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return f"{device.platform} ({device.device_kind})"
    cores = usable_cores()
    return f"cpu ({platform.machine()}, {cores} core{'s' * (cores != 1)})"


def unused_gpu() -> str | None:
    """Returns a warning if the machine has an NVIDIA GPU that jax does not use and was not told to ignore."""
    hidden = (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or jax.config.values["jax_platforms"] == "cpu"
    )
    if jax.default_backend() != "cpu" or hidden:
        return None
    name, _, driver = _query_gpu("name,driver_version").rpartition(", ")
    if not name:
        return None
    return (
        f"This machine has a GPU ({name}, driver {driver}), but jax cannot use it, so training runs on the "
        f"CPU. {_cuda_advice(driver, _query_gpu('compute_cap'))} Set JAX_PLATFORMS=cpu to silence this."
    )


def _query_gpu(fields: str) -> str:
    """Returns nvidia-smi's values of `fields` for the first GPU, or "" if it has no answer."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    return answer.partition("\n")[0].strip()


def _cuda_advice(driver: str, capability: str) -> str:
    """Returns what to install for a driver version and a compute capability, as nvidia-smi prints them."""
    try:
        driver_major = int(driver.partition(".")[0])
        if driver_major < _CUDA_12.min_driver:  # such a driver may not report the capability
            return f"jax needs a driver from {_CUDA_12.min_driver} on. Update the driver."
        fitting = [
            cuda
            for cuda in (_CUDA_13, _CUDA_12)
            if driver_major >= cuda.min_driver and float(capability) >= cuda.min_capability
        ]
    except ValueError:
        return (
            f"Install ppo-jax's cuda extra for a driver from {_CUDA_13.min_driver} on and a compute "
            f"capability from {_CUDA_13.min_capability} on, and otherwise its cuda12 extra."
        )
    if not fitting:
        return f"Its compute capability is {capability}, and jax needs at least {_CUDA_12.min_capability}."
    installed = [cuda for cuda in (_CUDA_13, _CUDA_12) if importlib.util.find_spec(cuda.plugin)]
    if not installed:
        return f"Run `pip install 'ppo-jax[{fitting[0].extra}]'`."
    if installed[0] not in fitting:
        return (
            f"The installed {installed[0].extra} extra does not fit this GPU and driver. "
            f"Install ppo-jax with its {fitting[0].extra} extra in a new venv."
        )
    return (
        f"The installed {installed[0].extra} extra fits it. To see why jax does not use it, run "
        "`JAX_PLATFORMS=cuda python -c 'import jax; jax.devices()'`."
    )


def memory_limit() -> int:
    """Returns the bytes that the training device can hold, beside the program itself."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    process, total = psutil.Process(), psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's own limit; "max" where it has none
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    used = process.memory_info()
    limit = total - used.rss
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:  # `ulimit -v`
        limit = min(limit, cap - used.vms)
    return max(limit, 0)


def compute_dtype(config: Config) -> Any:
    """Returns the dtype that the networks' hidden layers are multiplied in. bfloat16 halves a CPU's speed."""
    if config.precision != "auto":
        return jnp.dtype(config.precision)
    device = jax.local_devices()[0]
    has_bfloat16 = device.platform == "tpu" or (
        device.platform == "gpu" and str(getattr(device, "compute_capability", "")).split(".")[0] not in "567"
    )
    return jnp.dtype(jnp.bfloat16 if has_bfloat16 else jnp.float32)


def unroll(config: Config, step_operations: int, native: bool = False) -> int:
    """Returns the steps in a trip of the rollout's loops.

    A trip costs a GPU a launch from the host. On a CPU its cost shows only with native kernels and few envs.
    """
    if config.unroll or step_operations > _SMALL_STEP:
        return config.unroll or 1
    if jax.default_backend() != "cpu":
        return 8
    return 2 if native and (config.env.num_envs or 0) <= _FEW_ENVS else 1


def quick_compile(level: int) -> dict[str, Any]:
    """Returns options with which XLA compiles for a CPU about three times sooner, at this LLVM level."""
    options: dict[str, Any] = {"xla_backend_optimization_level": level}
    if jax.__version_info__ < (0, 11):  # later versions have only the new emitters
        options["xla_cpu_use_fusion_emitters"] = False
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def initialized(config: Config, init: Callable[[], _State]) -> _State:
    """Runs the compiled function that makes a run's first state.

    Orthogonal weights come from LAPACK, whose rounding follows its threads. So a deterministic run gets one.
    """
    if not config.deterministic:
        return init()
    importlib.import_module("scipy.linalg")  # whose LAPACK jax calls; only a loaded library can be limited
    with threadpoolctl.threadpool_limits(1, "blas"):
        return jax.block_until_ready(init())


def compiler_options(config: Config, native: bool = False, step_operations: int = 0) -> dict[str, Any]:
    """Returns XLA's options for the programs of a run.

    Args:
        native: Whether native kernels compute all networks. XLA is then left with the env and some sums.
    """
    if not native:
        return {"xla_gpu_deterministic_ops": True} if is_gpu() and config.deterministic else {}
    options = quick_compile(1) if step_operations <= _SMALL_STEP else {}
    return options | (_SAME_ON_ANY_CORES if config.deterministic else {})
