"""Fills in run.json as a run starts and ends, and compares how it is made now with how it was saved."""

import functools
import uuid

import jax
import numpy as np

from ppo_jax.export import verify
from ppo_jax.export.interface import model_outputs
from ppo_jax.run import checkpoints
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import Record, Restart, RunRecord, SettingChange
from ppo_jax.training.plan import RunPlan
from ppo_jax.training.programs.base import TrainingSetup

_NUMERIC = ("jax", "jaxlib", "flax", "optax")  # another version of these may round differently
PACKAGES = (*_NUMERIC, "orbax-checkpoint", "onnx", "gymnasium")  # whose versions a run records
_MAY_DIFFER = "Its state is restored exactly, but from here on it may differ from an unbroken run."


def carried_over(plan: RunPlan) -> Record:
    """Returns the record of a run that has nothing left to do, without building its env."""
    assert plan.previous
    return plan.previous.model_copy(update={"settings": plan.config.model_dump()})


def run_record(plan: RunPlan, record: Record, start_id: str, trains: bool) -> RunRecord:
    """Returns the run.json of a run that starts."""
    stored, step = plan.record, plan.start.step if plan.start else 0
    restarts = [x for x in stored.restarts if x.step <= step] if stored and plan.start else []
    if plan.start and trains and all(restart.step != step for restart in restarts):
        restarts.append(Restart(step=step, elapsed_seconds=plan.start.record.elapsed_seconds))
    changes = [SettingChange(step=step, key=x.key, old=x.old, new=x.new) for x in plan.changes]
    started = RunRecord(
        **record.shared(),
        run_id=stored.run_id if stored else uuid.uuid4().hex[:12],
        start_id=start_id,
        mirror_complete=False,
        status="running",
        error=None,
        step=step,
        origin=plan.origin,
        restarts=restarts,
        changes=stored.changes + changes if stored else changes,
    )
    return RunRecord(**stored.to_json() | started.to_json()) if stored else started


def device_gap(setup: TrainingSetup, precision: str, checkpoint: Checkpoint) -> float | None:
    """Returns how far the policy as it trained is from the float32 one that ships; None if they are one."""
    if jax.default_backend() == "cpu" and precision == "float32":
        return None
    saved, gaps = checkpoints.read(checkpoint), []
    for name, exporter in setup.exporters.items():
        learner = setup.ppo.learners[name]
        arguments = (
            exporter.weights(saved),
            exporter.verification_inputs(saved, checkpoint.record.iteration),
        )
        as_trained = functools.partial(model_outputs, learner.policy, forward=learner.backend.forward)
        actual, expected = jax.jit(as_trained)(*arguments), exporter.reference(*arguments)
        compared = [key for key in ("action_probs", "action_mean") if key in expected]
        gaps += [verify.gap(np.asarray(actual[key]), expected[key]) for key in compared]
    return max(gaps)


def _other_cores(before: Record, current: Record) -> str | None:
    """Returns a warning if the number of CPU cores has changed, and the run's rounding depends on it."""
    native = current.kernels == "native"
    if not before.platform == current.platform == "cpu" or (native and current.settings["deterministic"]):
        return None
    if before.device.replace("cores", "core") == current.device.replace("cores", "core"):
        return None
    hint = " A run with deterministic=true is the same on any number of cores." if native else ""
    return f"The run was saved on {before.device}, and is now on {current.device}. {_MAY_DIFFER}{hint}"


def drift_warnings(before: Record, current: Record) -> list[str]:
    """Returns warnings about what, beside the settings, differs from when the run was last trained."""
    differences = [
        f"{name} {before.versions.get(name)} (now {current.versions[name]})"
        for name in ("ppo_jax", *_NUMERIC)
        if before.versions.get(name) != current.versions[name]
    ]
    differences += [
        f"{key} {getattr(before, key)} (now {getattr(current, key)})"
        for key in ("platform", "device_count", "kernels")
        if getattr(before, key) != getattr(current, key)
    ]
    builds = before.kernel_build, current.kernel_build
    if all(builds) and builds[0] != builds[1]:
        differences.append("kernel_build {} (now {})".format(*builds))
    warnings = [f"The run was saved with {', '.join(differences)}. {_MAY_DIFFER}"] if differences else []
    for name, spec in before.behaviors.items():
        if current.behaviors.get(name, spec)["masked"] and not spec["masked"]:
            warnings.append(
                "The run has ignored the env's action masks so far. They apply from here on, so its later "
                "models have the input action_mask."
            )
    if other_cores := _other_cores(before, current):
        warnings.append(other_cores)
    return warnings
