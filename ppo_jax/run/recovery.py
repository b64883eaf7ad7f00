"""Prepares a run directory for training to continue. The caller holds the run's lock."""

import itertools

from ppo_jax.errors import UsageError
from ppo_jax.run import history, index
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.utils import files
from ppo_jax.utils.console import warn


def verify_checkpoints(run: RunDirectory) -> tuple[list[Checkpoint], dict[int, str]]:
    """Returns the intact checkpoints, and by step what is wrong with the others. It changes nothing.

    Raises UsageError for a run that has trained but has no checkpoint left, since starting over would
    overwrite it.
    """
    intact, damaged = [], {}
    for folder in index.step_folders(run.checkpoint_folder):
        try:
            intact.append(Checkpoint.open(folder).in_task(run.record.task_id))
        except index.Damaged as error:
            damaged[int(folder.name)] = str(error)
    models = itertools.chain(run.path.glob("policy*.onnx"), run.path.glob("exports/*/*.onnx"))
    if not intact and (damaged or any(models)):
        cause = " ".join(damaged.values()) or f"{run.path} has models, but its checkpoints are gone."
        raise UsageError(
            f"{cause} There is no checkpoint to continue from, and nothing was changed. "
            "Restore one from a backup, or start again with another --run-dir."
        )
    return intact, damaged


def clean_up(run: RunDirectory, damaged: dict[int, str]) -> None:
    """Deletes half-written files, and moves damaged checkpoints and their models to `damaged/`."""
    model_folders = [run.model_folder(behavior) for behavior in run.record.behaviors]
    for folder in (run.path, run.checkpoint_folder, *model_folders):
        folder.mkdir(parents=True, exist_ok=True)
        files.remove_partial_files(folder)
    for step, cause in damaged.items():
        candidates = (run.path / "damaged" / (f"{step}-{n}" if n else str(step)) for n in itertools.count())
        destination = next(place for place in candidates if not place.exists())
        destination.parent.mkdir(exist_ok=True)
        (run.checkpoint_folder / str(step)).rename(destination)
        for behavior in run.record.behaviors:
            if (model := run.model(behavior, step)).exists():
                model.rename(destination.with_name(f"{destination.name}-{behavior}.onnx"))
        warn(f"{cause} It was moved to {destination}.")


def clean_up_history(run: RunDirectory, step: int) -> None:
    """Deletes what a killed trainer left in the history after the `step` of its last checkpoint."""
    for behavior in run.record.behaviors:
        files.remove_partial_files(run.history_folder(behavior))
        for later, path in run.history(behavior).items():
            if later > step:
                path.unlink()


def branch(source: Checkpoint, run: RunDirectory, keep_best: int) -> list[Checkpoint]:
    """Starts a new run from `source`, and returns the new run's checkpoints.

    It copies that checkpoint, its run's logs and history, and the best `keep_best` checkpoints before it.
    """
    parent, earlier = source.path.absolute().parent.parent, []
    for log in (METRICS, EVALUATIONS):
        if (parent / log).is_file():
            files.copy(parent / log, run.path / log)
    if is_run(parent):
        older = [c for c in index.intact(parent / "checkpoints", verify=True) if c.step < source.step]
        earlier = index.ranked(c.in_task(run.record.task_id) for c in older)[:keep_best]
    for behavior in run.record.behaviors:
        folder = run.history_folder(behavior)
        for step, model in history.models_in(parent / folder.relative_to(run.path)).items():
            if step <= source.step:
                folder.mkdir(exist_ok=True)
                files.copy(model, folder / model.name)
    # The source goes first: once there is any checkpoint, a rerun continues from the newest.
    for checkpoint in (source, *earlier):
        files.copy(checkpoint.path, run.checkpoint_folder / str(checkpoint.step))
    return run.checkpoints(verify=True)
