"""This benchmark compiles the training program for NVIDIA GPUs without one, and counts its launches.

It needs XLA's GPU compiler beside jax, and no driver. docs/gpu.md says how to install that.

    python -m bench.gpu_compile
    python -m bench.gpu_compile --gpus h100 --workloads standard --kernels fused network.activation=elu
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import xla_bridge

from bench import common
from bench.workloads import WORKLOADS, Workload
from ppo_jax.algo.backend import Backend
from ppo_jax.backends.base import Unusable
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.backends.pallas.tuning import Tuning
from ppo_jax.config.load import load_config
from ppo_jax.config.values import dotted, merged
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.opener import ForTraining, open_env
from ppo_jax.errors import UsageError
from ppo_jax.training.build import build_training
from ppo_jax.training.plan import RunPlan
from ppo_jax.utils import devices


class Gpu(NamedTuple):
    """A Gpu is what the compiler is told of a device."""

    name: str
    capability: str
    multiprocessors: int
    threads: int  # that a multiprocessor holds
    shared_kib: int  # the most shared memory that one block of threads may have
    memory_gb: int


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", "8.0", 108, 2048, 163, 80),
    "4090": Gpu("NVIDIA GeForce RTX 4090", "8.9", 128, 1536, 99, 24),
    "h100": Gpu("NVIDIA H100 80GB HBM3", "9.0", 132, 2048, 227, 80),
    "b200": Gpu("NVIDIA B200", "10.0", 148, 2048, 227, 180),
    "pro6000": Gpu("NVIDIA RTX PRO 6000", "12.0", 188, 1536, 99, 96),
}

# The fused kernels take neither images nor memory, so these are compiled only with kernels=xla.
XLA_WORKLOADS = {
    "image": merged(
        Workload(256, 64, hidden=(), env="bench.pixel_cartpole:PixelCartPole").settings(),
        {"network": {"cnn": "nature", "shared": True}},
    ),
    "recurrent": merged(WORKLOADS["standard"].settings(), {"network": {"memory": {"cell": "gru"}}}),
}
SETTINGS = {name: workload.settings() for name, workload in WORKLOADS.items()} | XLA_WORKLOADS

_LAUNCHED = {"fusion", "fusion-start", "custom-call", "copy", "sort", "async-start"}  # of HLO's operations


class Figures(NamedTuple):
    """Figures are what the compiler reports of one program."""

    launches: int
    shared_bytes: int  # of the kernel that takes the most
    peak_bytes: int  # of device memory: arguments, results and temporary buffers


def count_launches(hlo: str) -> int:
    """Returns the kernels and copies that one call of an optimized HLO module launches.

    A loop's body counts once for each trip, and once if the trips are not known. A conditional counts as its
    longest branch.
    """
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            lines = computations["ENTRY" if header[1] else header[2]] = []
        else:
            lines.append(line)

    def in_computation(name: str) -> int:
        return sum(map(in_instruction, computations[name]))

    def in_instruction(line: str) -> int:
        if not (instruction := re.search(r" = .*? ([a-z][a-z-]*)\(", line)):
            return 0
        if instruction[1] not in ("while", "conditional", "call"):
            return int(instruction[1] in _LAUNCHED)
        called = re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|\S+)", line)
        trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        longest = max(map(in_computation, re.findall(r"%([\w.-]+)", " ".join(called))))
        return longest * (int(trips[1]) if trips else 1)

    return in_computation("ENTRY")


def has_gpu_compiler() -> bool:
    """Returns whether one of jax's CUDA plugins is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _absent_device(gpu: Gpu) -> Any:
    """Returns a device that can be compiled for, and not run on."""
    major, minor = map(int, gpu.capability.split("."))
    capability = f"major: {major} minor: {minor}" + " feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    properties = {
        "name": json.dumps(gpu.name),
        "cuda_compute_capability": f"{{ {capability} }}",
        "core_count": gpu.multiprocessors,
        "threads_per_core_limit": gpu.threads,
        "device_memory_size": gpu.memory_gb * 10**9,
        "shared_memory_per_block_optin": gpu.shared_kib * 1024,
        "shared_memory_per_core": (gpu.shared_kib + 1) * 1024,
        # These limits are the same on every GPU from Ampere on.
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        **{f"registers_per_{part}_limit": 2**16 for part in ("core", "block")},
        **{f"thread_dim_limit_{axis}": 64 if axis == "z" else 1024 for axis in "xyz"},
        **{f"block_dim_limit_{axis}": 2**31 - 1 if axis == "x" else 2**16 - 1 for axis in "xyz"},
        **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")},
        # XLA weighs fusions with these. They are about an H100's, and stand for every GPU.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.9,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 10**6,
    }
    listed = " ".join(f"{key}: {value}" for key, value in properties.items())
    target = (
        f'gpu_device_info {{ {listed} }} platform_name: "CUDA" device_description_str: "{gpu.name}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    jax.devices()  # loads the plugins
    # jax's public way to a topology needs a working CUDA driver.
    topology: Any = xla_bridge._topology_factories["cuda"]("", target_config=target, topology="1x1x1")
    return topology._make_compile_only_devices()[0]


def compile_for(gpu: Gpu, function: Callable[..., Any], *arguments: Any) -> Figures:
    """Compiles `function` with its first argument donated. Only the arguments' shapes are read."""
    mesh = jax.sharding.Mesh(np.array([_absent_device(gpu)]), ("device",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    jitted = jax.jit(function, in_shardings=sharding, donate_argnums=0)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), tempfile.TemporaryDirectory() as dump:
        traced = jitted.trace(*jax.eval_shape(lambda *same: same, *arguments))
        options = {"xla_dump_to": dump, "xla_gpu_autotune_level": 0}  # autotuning runs kernels
        compiled: Any = traced.lower(lowering_platforms=("cuda",)).compile(options)
        kernels = "".join(path.read_text() for path in Path(dump).glob("*thunk_sequence*.txt"))
    shared = max(map(int, re.findall(r"(?:shared_memory: |shmem_bytes=)(\d+)", kernels)))
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Figures(count_launches(compiled.as_text()), shared, held + memory.temp_size_in_bytes)


def _as_on_a_gpu() -> AbstractContextManager[Any]:
    """Returns a context in which ppo_jax takes the branches that it takes on a GPU."""
    return mock.patch.object(jax, "default_backend", return_value="gpu")


def measure(gpu: Gpu, workload: str, kernels: str, overrides: Sequence[str]) -> tuple[str, Figures]:
    """Compiles what the trainer would dispatch on this GPU. Also returns the form that the kernels take."""
    devices.use_cpu()
    settings = [f"{key}={json.dumps(value)}" for key, value in dotted(SETTINGS[workload]).items()]
    # The start-up check would run kernels, so the run is built on XLA and given its backends afterwards.
    config = load_config(None, [*settings, "precision=bfloat16", *overrides, "kernels=xla", "devices=1"])
    env = open_env(config.env, ForTraining(config))
    if not isinstance(env, JaxEnv):
        raise UsageError(f"{config.env.id} steps on the host, so no one program trains it. Name a JAX env.")
    with _as_on_a_gpu():
        unroll = devices.unroll(config, env.info.step_operations)
    setup = build_training(env, RunPlan(config.model_copy(update={"unroll": unroll})))
    learners, forms = {}, set()
    for name, learner in setup.ppo.learners.items():
        policy = learner.policy
        backend, form = Backend(policy), "xla"
        if kernels == "fused":
            tuning = Tuning.of(FusedBackend(policy).mlp, gpu.capability)
            backend, form = FusedBackend(policy, tuning), "streamed" if tuning.streamed else "resident"
        learners[name] = dataclasses.replace(learner, backend=backend)
        forms.add(form)
    ppo = dataclasses.replace(setup.ppo, learners=learners)
    state = jax.eval_shape(
        functools.partial(ppo.init_with_envs, env.for_training), np.uint32(0), setup.traced
    )
    advance = functools.partial(ppo.advance, env.for_training)
    with _as_on_a_gpu():
        return "+".join(sorted(forms)), compile_for(gpu, advance, state, setup.traced, np.int32(1))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, choices, default in (
        ("--gpus", list(GPUS), list(GPUS)),
        ("--workloads", list(SETTINGS), ["standard", "wide", *XLA_WORKLOADS]),
        ("--kernels", ["fused", "xla"], ["fused", "xla"]),
    ):

        def names(text: str, choices: list[str] = choices) -> list[str]:
            if unknown := [name for name in text.split(",") if name not in choices]:
                raise argparse.ArgumentTypeError(
                    f"there is no {unknown[0]!r}. Choose from {','.join(choices)}"
                )
            return text.split(",")

        parser.add_argument(flag, type=names, default=default, help=f"any of {','.join(choices)}")
    parser.add_argument("--max-launches", type=int, help="exit with status 1 if a program has more")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, as for training")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not has_gpu_compiler():
        parser.error(
            "XLA's GPU compiler is not installed. "
            f"Run: pip install jax-cuda13-plugin=={jax.__version__} nvidia-cuda-nvcc nvidia-nvvm"
        )
    programs = [
        (workload, kernels)
        for workload, kernels in itertools.product(args.workloads, args.kernels)
        if kernels == "xla" or workload not in XLA_WORKLOADS
    ]
    if left_out := [name for name in args.workloads if name not in dict(programs)]:
        parser.error(
            f"the fused kernels cannot run {left_out[0]}. Add xla to --kernels, or leave that workload out."
        )
    header = ["workload", "GPU", "kernels", "launches", "shared memory", "peak memory"]
    print(f"jax {jax.__version__}. A count of launches is not a speed.\n\n{common.table(header, [])}")
    failures = []
    for (workload, kernels), key in itertools.product(programs, args.gpus):
        gpu, case = GPUS[key], f"{workload} with kernels={kernels} for the {key}"
        try:
            form, figures = common.in_fresh_process(measure, gpu, workload, kernels, args.overrides)
        except UsageError as error:
            parser.error(str(error))
        except (Unusable, RuntimeError) as error:  # XLA's errors are of the second kind
            failures.append(f"{case} does not compile: {str(error).splitlines()[0]}")
            continue
        shared = f"{figures.shared_bytes / 1024:.0f} of {gpu.shared_kib} KiB"
        peak = f"{figures.peak_bytes / 2**20:,.0f} MiB"
        print(f"| `{workload}` | {key} | {form} | {figures.launches:,} | {shared} | {peak} |", flush=True)
        if figures.shared_bytes > 1024 * gpu.shared_kib:
            failures.append(f"{case} needs more shared memory than there is: {shared}.")
        if args.max_launches is not None and figures.launches > args.max_launches:
            failures.append(f"{case} has {figures.launches} launches, and the limit is {args.max_launches}.")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
