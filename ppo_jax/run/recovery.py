"""Bringing a run directory into a state to continue from. The caller holds its lock."""

import itertools

from ppo_jax.errors import UsageError
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.utils import files
from ppo_jax.utils.console import warn


def survey(run: RunDirectory) -> tuple[list[Checkpoint], dict[int, str]]:
    """The sound checkpoints, and by step what is wrong with the others. Changes nothing.

    Refuses a run that has trained but has no checkpoint left, since starting over would overwrite it.
    """
    sound, damaged = [], {}
    for folder in index.step_folders(run.checkpoint_folder):
        try:
            sound.append(Checkpoint.open(folder))
        except index.Damaged as error:
            damaged[int(folder.name)] = str(error)
    models = itertools.chain(run.path.glob("policy*.onnx"), run.path.glob("exports/*/*.onnx"))
    if not sound and (damaged or any(models)):
        cause = " ".join(damaged.values()) or f"{run.path} has models, but its checkpoints are gone."
        raise UsageError(
            f"{cause} There is no checkpoint to continue from, and nothing was changed. "
            "Restore one from a backup, or start again with another --run-dir."
        )
    return sound, damaged


def clean_up(run: RunDirectory, damaged: dict[int, str]) -> None:
    """Deletes what a kill left half written, and sets damaged checkpoints aside with their models."""
    model_folders = [run.model_folder(behavior) for behavior in run.record["behaviors"]]
    for folder in (run.path, run.checkpoint_folder, *model_folders):
        folder.mkdir(parents=True, exist_ok=True)
        files.sweep(folder)
    for step, cause in damaged.items():
        places = (run.path / "damaged" / (f"{step}-{n}" if n else str(step)) for n in itertools.count())
        aside = next(place for place in places if not place.exists())
        aside.parent.mkdir(exist_ok=True)
        (run.checkpoint_folder / str(step)).rename(aside)
        for behavior in run.record["behaviors"]:
            if (model := run.model(behavior, step)).exists():
                model.rename(aside.with_name(f"{aside.name}-{behavior}.onnx"))
        warn(f"{cause} It was moved to {aside}.")


def branch(source: Checkpoint, run: RunDirectory, keep_best: int) -> list[Checkpoint]:
    """Gives a new run the history of `source`: that checkpoint, the curve, and the best before it."""
    parent, earlier = source.path.absolute().parent.parent, []
    for log in (METRICS, EVALUATIONS):
        if (parent / log).is_file():
            files.copy(parent / log, run.path / log)
    if is_run(parent):
        older = [c for c in RunDirectory(parent, {}).checkpoints(verify=True) if c.step < source.step]
        earlier = index.ranked(older)[:keep_best]
    # The source goes first: once there is any checkpoint, a rerun continues from the newest.
    for checkpoint in (source, *earlier):
        files.copy(checkpoint.path, run.checkpoint_folder / str(checkpoint.step))
    return run.checkpoints(verify=True)
