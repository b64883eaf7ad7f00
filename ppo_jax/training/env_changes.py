"""Chooses the directory of a command that gives none.

The default name follows the settings and the env's file. Tasks that differ in anything else share that name,
and all but the first add -2, -3 and so on.
"""

import dataclasses
import glob
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ppo_jax.run import changes, directory
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.record import RunRecord
from ppo_jax.training import parents, task_changes
from ppo_jax.training.request import RunRequest

UNKNOWN = "is finished, and nothing can show for certain that its task was this one"


def locate(request: RunRequest) -> RunRequest:
    """Returns the request with the default directory of its own task."""
    if not request.default_name:
        return request
    path, note = choose(request.run_dir, lambda path: [(request, path)])
    return dataclasses.replace(request, run_dir=path, notes=(note,) if note else ())


def choose(
    first: Path, runs_in: Callable[[Path], Sequence[tuple[RunRequest, Path]]]
) -> tuple[Path, str | None]:
    """Returns the first folder that a command may go on in. Failing that, a vacant one, and why.

    Args:
        runs_in: Gives the command's runs, and their directories if it used that folder.
    """
    numbered = {
        int(match[1]): path
        for path in first.parent.glob(f"{glob.escape(first.name)}-*")
        if (match := re.fullmatch(r"-([0-9]+)", path.name.removeprefix(first.name)))
    }
    taken, note = set(), None
    for folder in (first, *(numbered[number] for number in sorted(numbered))):
        runs = [
            (request, RunDirectory.open(path)) for request, path in runs_in(folder) if directory.is_run(path)
        ]
        if runs and not (note := _why_not(folder, runs)):
            return folder, None
        taken |= {folder} if runs else set()
    names = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([first], names) if path not in taken), note


def _why_not(folder: Path, runs: Sequence[tuple[RunRequest, RunDirectory]]) -> str | None:
    is_over = all(_is_over(run.record) for _, run in runs)
    verdicts = (judge(request, run.record, is_over) for request, run in runs)
    is_certain = True
    for verdict in verdicts:
        if verdict.changes:
            hint = "" if is_over else f" To continue that run, add --run-dir {folder} --allow-changes"
            return f"This is a new run, since the task is not that of {folder} ({verdict.changes[0]}).{hint}"
        is_certain &= verdict.is_certain
    if is_over and not is_certain:
        return f"This is a new run, since {folder} {UNKNOWN}. To keep that run, add --run-dir {folder}"
    return None


def _is_over(record: RunRecord) -> bool:
    """A rerun of a finished run may still have its mirror to complete."""
    return record.status == "finished" and (
        record.mirror_complete or not record.settings["checkpoint"].get("mirror")
    )


def judge(request: RunRequest, record: RunRecord, is_over: bool) -> task_changes.Verdict:
    """Compares a run's task with the request's. One that `is_over` is of use only if that can be certain."""
    same_preset = changes.preset_of(request.config) == record.preset
    config, _ = changes.continue_config(changes.anchored(record.config()), request.config, same_preset)
    builds = not is_over or bool(record.task.program)
    verdict = task_changes.find_changes(request.env, config, record, request.run_dir, builds)
    other_parents, are_unchanged = parents.compare(request, record)
    return verdict._replace(
        changes=other_parents + verdict.changes, is_certain=verdict.is_certain and are_unchanged
    )
