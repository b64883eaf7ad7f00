"""Keeps a run with its env: a changed task gets a new directory, or a refusal that names it."""

import contextlib
import dataclasses
import glob
import itertools
from collections.abc import Iterable

from ppo_jax.config.schema import Config
from ppo_jax.demos import dataset
from ppo_jax.envs.identity.compare import compare
from ppo_jax.envs.source import code_digest
from ppo_jax.errors import UsageError
from ppo_jax.run import directory
from ppo_jax.run.changes import Change
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.record import Record
from ppo_jax.training.request import RunRequest

_MAX_NAMED = 6
_OTHERWISE = "If it is another task, give another --run-dir."


def find_changes(
    request: RunRequest, config: Config, record: Record, where: object
) -> tuple[list[Change], list[str]]:
    """Returns how the env of `config` differs from the one in `record`, and warnings of what is unsure."""
    stored, label = record.env_identity, request.env.label(config)
    if request.env.is_stock(config):
        return [], []
    if not request.env.can_be_tried(config, record.env):
        codes = record.env_code, request.env.code_digest(config)
        change = Change(f"the code of {label}", *(str(code)[:8] for code in codes))
        return [change] if codes[0] != codes[1] else [], []
    if not (current := request.env.identity(config, record.env)):
        return [], [f"{label} could not be built and tried, so it was not compared with {where}."]
    changes, doubts, is_complete = compare(stored, current) if stored else ([], [], False)
    warnings = []
    if not is_complete and record.env_code != (code := request.env.code_digest(config)):
        changes.append((f"the code of {label}", str(record.env_code)[:8], str(code)[:8]))
    elif not is_complete:
        cause = "on another version of Python" if stored else "by a version of ppo_jax that did not record it"
        warnings.append(
            f"Not all of {label} can be compared with {where}, which was saved {cause}. {_OTHERWISE}"
        )
    if doubts:
        listed = "; ".join(str(Change(*doubt)) for doubt in doubts[:_MAX_NAMED])
        warnings.append(
            f"{label} differs from the env of {where} in {listed}. That may be harmless. {_OTHERWISE}"
        )
    return [Change(*change) for change in changes[:_MAX_NAMED]], warnings


def encoder_code(config: Config, behaviors: Iterable[str]) -> dict[str, str | None]:
    """Returns the hash of the file of each behavior's own encoder."""
    encoders = {name: config.for_behavior(name)[0].encoder for name in behaviors}
    return {
        name: code_digest(x)
        for name, x in encoders.items()
        if x and not x.startswith(("__main__:", "python:"))
    }


def other_file_warnings(config: Config, record: Record) -> list[str]:
    """Returns warnings about the user's files beside the env that differ from those of a stored run."""
    warnings = []
    with contextlib.suppress(UsageError):  # a file that is missing is reported if it is needed
        if record.encoder_code is not None and record.encoder_code != encoder_code(config, record.behaviors):
            warnings.append("The file of network.encoder has changed since the run was saved.")
        if record.demos != dataset.digest(config):
            warnings.append("The demonstrations have changed since the run was saved.")
    return warnings


def refuse_changes(changes: list[Change], where: object) -> None:
    """Raises UsageError if there are any."""
    if changes:
        raise UsageError(
            "\n  ".join([f"The env is not the one that {where} was trained in:", *map(str, changes)])
            + "\nPass --allow-changes to continue in it, or give another --run-dir for a new run."
        )


def locate(request: RunRequest) -> RunRequest:
    """Returns the request with the default directory of its own env.

    The default name follows the settings and the env's file. Envs that differ in anything else share that
    name, and all but the first add -2, -3 and so on.
    """
    if not request.default_name:
        return request
    first, notes = request.run_dir, []
    numbered = sorted(first.parent.glob(f"{glob.escape(first.name)}-[0-9]*"))
    for path in filter(directory.is_run, [first, *numbered]):
        run = RunDirectory.open(path)
        stored = run.config().env.model_copy(update={"id": request.config.env.id})
        config = request.config.model_copy(update={"env": stored})
        changes, _ = find_changes(request, config, run.record, path)
        if not changes:
            return dataclasses.replace(request, run_dir=path)
        notes.append(
            f"This is a new run, since the env is not that of {path} ({changes[0]}). To continue that run, "
            f"add --run-dir {path} --allow-changes"
        )
    names = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    vacant = next(path for path in itertools.chain([first], names) if not directory.is_run(path))
    return dataclasses.replace(request, run_dir=vacant, notes=tuple(notes[-1:]))
