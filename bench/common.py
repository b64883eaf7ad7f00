"""What the benchmarks share: fresh processes, the machine's description, and reports."""

import concurrent.futures
import contextlib
import importlib.metadata
import json
import multiprocessing
import platform
import resource
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

RESULTS = Path("bench/results")


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """So that it has its own peak memory and compiled code, and the accelerator to itself."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_memory() -> dict[str, float | None]:
    """This process's, in MiB."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    stats = sys.modules["jax"].local_devices()[0].memory_stats() if "jax" in sys.modules else None
    return {
        "host_mib": round(host),
        "device_mib": round(stats["peak_bytes_in_use"] / 2**20) if stats else None,
    }


def _machine() -> dict[str, Any]:
    from ppo_jax.utils import devices

    devices.prepare()
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {"python": platform.python_version()}
    for name in ("jax", "flax", "rejax", "gymnax", "stable-baselines3", "torch"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {"device": devices.describe(), "processor": processor, "versions": versions}


def machine() -> dict[str, Any]:
    return in_fresh_process(_machine)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """In Markdown, to read here or paste into the docs."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write_json(path: Path, report: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    print(f"Wrote {path}")
