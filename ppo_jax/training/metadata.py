"""What run.json and checkpoint.json say of how a run is made."""

import importlib.metadata
import platform
import uuid
from typing import Any

import jax

from ppo_jax.config.values import dotted
from ppo_jax.demos import dataset
from ppo_jax.run import changes, index
from ppo_jax.training.build import Assembly
from ppo_jax.training.request import RunRequest
from ppo_jax.training.resume import ResumePlan
from ppo_jax.utils import devices
from ppo_jax.version import __version__

_NUMERIC = ("jax", "jaxlib", "flax", "optax")  # another version of these may round differently
_OTHERS = ("orbax-checkpoint", "onnx", "gymnasium")
_MAY_DIFFER = "Its state is restored exactly, but from here on it may differ from an unbroken run."


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in (*_NUMERIC, *_OTHERS)}
    return {"ppo_jax": __version__, "python": platform.python_version(), **found}


def history(plan: ResumePlan) -> dict[str, Any]:
    """The record that the run, or the checkpoint that it branches from, already has."""
    return plan.record if plan.kept else dict(plan.start.record) if plan.start else {}


def making(request: RunRequest, plan: ResumePlan, assembly: Assembly) -> dict[str, Any]:
    """The part that a run's record and its checkpoints' share."""
    config, before = assembly.config, history(plan)
    return {
        "format": index.FORMAT,
        "versions": versions(),
        "device": devices.describe(),
        "device_count": assembly.mesh.collectives.count,
        "process_count": jax.process_count(),
        "platform": jax.default_backend(),
        **assembly.code_path(),
        "env": {
            "env_id": request.env.label(config),
            "env_kwargs": config.env.kwargs,
            **assembly.world.facts(),
        },
        "env_code": request.env.code_digest(config),
        "demos": dataset.digest(config),
        "agents": dict(assembly.world.splitter.agents),
        "behaviors": {name: spec.to_json() for name, spec in assembly.world.splitter.specs.items()},
        "preset": changes.preset_of(request.config) or before.get("preset"),
        "given": sorted({*before.get("given", ()), *dotted(changes.given_settings(request.config))}),
        "settings": config.model_dump(),
    }


def carried_over(plan: ResumePlan) -> dict[str, Any]:
    """The same for a run that has nothing left to do, which needs no env."""
    own = ("step", "iteration", "score", "standing", "elapsed_seconds")
    return {key: value for key, value in history(plan).items() if key not in own} | {
        "settings": plan.config.model_dump()
    }


def starting(plan: ResumePlan, trains: bool) -> dict[str, Any]:
    """The run's own part, as it starts."""
    step = plan.start.step if plan.start else 0
    restarts = [
        restart for restart in plan.record.get("restarts", ()) if restart["step"] <= step and plan.start
    ]
    if plan.start and trains and all(restart["step"] != step for restart in restarts):
        restarts.append({"step": step, "elapsed_seconds": plan.start.record["elapsed_seconds"]})
    made = [{"step": step, "key": c.key, "old": c.old, "new": c.new} for c in plan.changes]
    return {
        "run_id": plan.record.get("run_id") or uuid.uuid4().hex[:12],
        "status": "running",
        "error": None,
        "step": step,
        "origin": plan.origin,
        "restarts": restarts,
        "changes": [*plan.record.get("changes", ()), *made],
    }


def _other_cores(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Returns a warning if the number of CPU cores has changed, and the run's rounding depends on it."""
    native = now["kernels"] == "native"
    if not before["platform"] == now["platform"] == "cpu" or (native and now["settings"]["deterministic"]):
        return None
    if before["device"].replace("cores", "core") == now["device"].replace("cores", "core"):
        return None
    hint = " A run with deterministic=true is the same on any number of cores." if native else ""
    return f"The run was saved on {before['device']}, and is now on {now['device']}. {_MAY_DIFFER}{hint}"


def drift(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Warnings about what, beside the settings, differs from when the run was last trained."""
    if not before:
        return []
    found = [
        f"{name} {before['versions'].get(name)} (now {now['versions'][name]})"
        for name in ("ppo_jax", *_NUMERIC)
        if before["versions"].get(name) != now["versions"][name]
    ]
    found += [
        f"{key} {before[key]} (now {now[key]})"
        for key in ("platform", "device_count", "kernels")
        if before[key] != now[key]
    ]
    builds = before.get("kernel_build"), now["kernel_build"]
    if all(builds) and builds[0] != builds[1]:
        found.append("kernel_build {} (now {})".format(*builds))
    warnings = [f"The run was saved with {', '.join(found)}. {_MAY_DIFFER}"] if found else []
    if other_cores := _other_cores(before, now):
        warnings.append(other_cores)
    if before["env_code"] != now["env_code"]:
        warnings.append(f"The code of {now['env']['env_id']} has changed since the run was saved.")
    if before.get("demos") != now["demos"]:
        warnings.append("The demonstrations have changed since the run was saved.")
    return warnings
