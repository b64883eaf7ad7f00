"""This module describes how a run is made, for run.json and checkpoint.json, and compares it on resume."""

import importlib.metadata
import platform
import uuid
from typing import Any

import jax

from ppo_jax.config.values import dotted
from ppo_jax.demos import dataset
from ppo_jax.run import changes, index
from ppo_jax.training import env_changes
from ppo_jax.training.programs.base import TrainingSetup
from ppo_jax.training.request import RunRequest
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.run_setup import RunSetup
from ppo_jax.utils import devices
from ppo_jax.utils.json import infinity_as_text
from ppo_jax.version import __version__

_NUMERIC = ("jax", "jaxlib", "flax", "optax")  # another version of these may round differently
_OTHERS = ("orbax-checkpoint", "onnx", "gymnasium")
_MAY_DIFFER = "Its state is restored exactly, but from here on it may differ from an unbroken run."


def previous_record(plan: ResumePlan) -> dict[str, Any]:
    """Returns the record that the run, or the checkpoint that it branches from, already has."""
    return plan.record if plan.kept else dict(plan.start.record) if plan.start else {}


def describe(request: RunRequest, plan: ResumePlan, setup: TrainingSetup, run: RunSetup) -> dict[str, Any]:
    """Returns the entries that run.json and each checkpoint.json have in common."""
    config, splitter, before = run.config, run.env.splitter, previous_record(plan)
    backends = [learner.backend for learner in setup.ppo.learners.values()]
    precisions = {backend.precision for backend in backends}
    packages = {name: importlib.metadata.version(name) for name in (*_NUMERIC, *_OTHERS)}
    return {
        "format": index.FORMAT,
        "versions": {"ppo_jax": __version__, "python": platform.python_version(), **packages},
        "device": devices.describe(),
        "device_count": setup.mesh.collectives.count,
        "process_count": jax.process_count(),
        "platform": jax.default_backend(),
        "kernels": "+".join(sorted({backend.name for backend in backends})),
        "backends": setup.backend_names(),
        "kernel_build": next((backend.build for backend in backends if backend.build), None),
        "precision": precisions.pop() if len(precisions) == 1 else devices.compute_dtype(config).name,
        "unroll": setup.ppo.unroll,
        "env": infinity_as_text(
            {"env_id": request.env.label(config), "env_kwargs": config.env.kwargs, **run.env.metadata}
        ),
        "env_code": request.env.code_digest(config),
        "env_identity": None if "env_batched" in run.env.metadata else request.env.identity(config),
        "encoder_code": env_changes.encoder_code(config, splitter.specs),
        "demos": dataset.digest(config),
        "agents": dict(splitter.agents),
        "behaviors": {name: spec.to_json() for name, spec in splitter.specs.items()},
        "preset": changes.preset_of(request.config) or before.get("preset"),
        "given": sorted({*before.get("given", ()), *dotted(changes.explicit_settings(request.config))}),
        "settings": config.model_dump(),
    }


def carried_over(plan: ResumePlan) -> dict[str, Any]:
    """Returns the entries of `describe` for a run that has nothing left to do, without building its env."""
    of_one_checkpoint = ("step", "iteration", "score", "standing", "elapsed_seconds", "evaluation_due")
    return {key: value for key, value in previous_record(plan).items() if key not in of_one_checkpoint} | {
        "settings": plan.config.model_dump()
    }


def at_start(plan: ResumePlan, trains: bool) -> dict[str, Any]:
    """Returns the entries that only run.json has, as a run starts."""
    step = plan.start.step if plan.start else 0
    restarts = [
        restart for restart in plan.record.get("restarts", ()) if restart["step"] <= step and plan.start
    ]
    if plan.start and trains and all(restart["step"] != step for restart in restarts):
        restarts.append({"step": step, "elapsed_seconds": plan.start.record["elapsed_seconds"]})
    new_changes = [{"step": step, "key": c.key, "old": c.old, "new": c.new} for c in plan.changes]
    return {
        "run_id": plan.record.get("run_id") or uuid.uuid4().hex[:12],
        "start_id": uuid.uuid4().hex[:12],
        "mirror_complete": False,
        "status": "running",
        "error": None,
        "step": step,
        "origin": plan.origin,
        "restarts": restarts,
        "changes": [*plan.record.get("changes", ()), *new_changes],
    }


def _other_cores(before: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Returns a warning if the number of CPU cores has changed, and the run's rounding depends on it."""
    native = current["kernels"] == "native"
    if not before["platform"] == current["platform"] == "cpu" or (
        native and current["settings"]["deterministic"]
    ):
        return None
    if before["device"].replace("cores", "core") == current["device"].replace("cores", "core"):
        return None
    hint = " A run with deterministic=true is the same on any number of cores." if native else ""
    return f"The run was saved on {before['device']}, and is now on {current['device']}. {_MAY_DIFFER}{hint}"


def drift_warnings(before: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Returns warnings about what, beside the settings, differs from when the run was last trained."""
    if not before:
        return []
    differences = [
        f"{name} {before['versions'].get(name)} (now {current['versions'][name]})"
        for name in ("ppo_jax", *_NUMERIC)
        if before["versions"].get(name) != current["versions"][name]
    ]
    differences += [
        f"{key} {before[key]} (now {current[key]})"
        for key in ("platform", "device_count", "kernels")
        if before[key] != current[key]
    ]
    builds = before.get("kernel_build"), current["kernel_build"]
    if all(builds) and builds[0] != builds[1]:
        differences.append("kernel_build {} (now {})".format(*builds))
    warnings = [f"The run was saved with {', '.join(differences)}. {_MAY_DIFFER}"] if differences else []
    if other_cores := _other_cores(before, current):
        warnings.append(other_cores)
    return warnings
