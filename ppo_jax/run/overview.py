"""Summarizes a run from its directory, for `ppo-jax status`. It does not import jax."""

import dataclasses
import time
from typing import Any

from ppo_jax.errors import UsageError
from ppo_jax.run import index, recovery
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import METRICS, last_return, rows_backwards
from ppo_jax.run.mirror.manifest import Manifest
from ppo_jax.run.mirror.upload import HEARTBEAT_SECONDS
from ppo_jax.run.mirror.url import holds_credential
from ppo_jax.run.timeline import final_step, why_finished

_SILENT_SECONDS = 10 * HEARTBEAT_SECONDS  # after which a mirror's trainer counts as gone


def overview(run: RunDirectory, manifest: Manifest | None = None) -> dict[str, Any]:
    """Returns the report that `ppo-jax status --json` prints. `manifest` is given for a mirror's copy."""
    is_running, refusal = run.in_use(), None
    url = run.config().checkpoint.mirror  # an earlier release may have stored one with a token
    mirror: dict[str, object] = {
        "url": "a URL with a credential" if url and holds_credential(url) else url,
        "complete": run.record.mirror_complete,
    }
    if manifest:
        age = max(round(time.time() - manifest.updated), 0)
        is_running = run.record.status == "running" and age < _SILENT_SECONDS
        mirror |= {"complete": run.record.status != "running", "seconds_since_update": age}
    try:
        kept, damaged = recovery.verify_checkpoints(run)
    except UsageError as error:
        kept, damaged, refusal = [], {}, f"be refused: {str(error).rstrip('.')}"
    # Beside a live trainer, a checkpoint that was pruned while it was being read looks damaged.
    damaged = {step: cause for step, cause in damaged.items() if (run.checkpoint_folder / str(step)).exists()}
    last_row = next(rows_backwards(run.path / METRICS), {})
    entries = [_describe_checkpoint(run, checkpoint, kept) for checkpoint in kept]
    entries += [
        {"step": step, "score": None, "test": None, "marks": ["damaged"], "models": []} for step in damaged
    ]
    status = run.record.status
    if is_running and not manifest:
        refusal = "be refused, since a trainer is at work here"
    return {
        "run_dir": str(run.path),
        "env": run.record.env["env_id"],
        "status": "killed" if status == "running" and not is_running else status,
        "step": last_row["step"] if is_running and last_row else kept[-1].step if kept else 0,
        "total_steps": final_step(run.config(), run.record.behaviors),
        "restarts": len(run.record.restarts),
        "device": f"{run.record.device}, {run.record.kernels} kernels",
        "episode_return": last_return(rows_backwards(run.path / METRICS)),
        "behaviors": list(run.record.behaviors),
        "score": (kept[-1].objective if kept else run.record.objective)._asdict(),
        "lesson": last_row.get("lesson"),
        "env_faults": last_row.get("env_faults", 0),
        "error": run.record.error,
        "mirror": mirror if mirror["url"] else None,
        "checkpoints": sorted(entries, key=lambda entry: entry["step"]),
        "rerun": refusal or _describe_rerun(run, kept, damaged, entries),
    }


def _describe_checkpoint(run: RunDirectory, checkpoint: Checkpoint, kept: list[Checkpoint]) -> dict[str, Any]:
    models = [run.model(behavior, checkpoint.step) for behavior in run.record.behaviors]
    marks = {"latest": kept[-1], "best": index.best(kept)}
    test = checkpoint.record.test
    # A confirmed score that lost is not shown: beside the best's test, its luck could pass for the better.
    untested = None if checkpoint.record.standing.leaders else checkpoint.score
    return {
        "step": checkpoint.step,
        "score": test.mean if test else untested,
        "test": test and dataclasses.asdict(test),
        "marks": [mark for mark, marked in marks.items() if marked is checkpoint],
        "models": [model.relative_to(run.path).as_posix() for model in models if model.exists()],
    }


def _describe_rerun(
    run: RunDirectory, kept: list[Checkpoint], damaged: dict[int, str], entries: list[Any]
) -> str:
    """Returns the rest of the sentence "A rerun would ..."."""
    actions = [f"set aside the damaged checkpoint {step}" for step in damaged]
    actions += [
        f"export step {entry['step']}"
        for entry in entries
        if entry["step"] not in damaged and not entry["models"]
    ]
    if kept and kept[-1].record.owes_evaluation(run.config().eval):
        actions.append(f"make up the evaluation of step {kept[-1].step:,}")
    if not kept:
        actions.append("start from the beginning")
    elif reason := why_finished(run.config(), kept[-1]):
        actions.append(f"train no further, since {reason}")
    else:
        actions.append(f"continue from step {kept[-1].step:,}, unless its task has changed")
    return ", then ".join(actions)
