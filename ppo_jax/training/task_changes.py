"""Finds how the task of a command differs from that of a stored run, and describes it for a new record."""

import contextlib
from typing import NamedTuple

from ppo_jax.config.schema import Config
from ppo_jax.demos import dataset
from ppo_jax.envs.identity.compare import compare
from ppo_jax.envs.identity.examiner import examiner_of
from ppo_jax.envs.identity.task import Task
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.source import EnvSource, code_digest
from ppo_jax.errors import UsageError
from ppo_jax.run.changes import Change
from ppo_jax.run.record import Record
from ppo_jax.spaces import BehaviorSpec

_MAX_NAMED = 6
_OTHERWISE = "If it is another task, give another --run-dir."


class AnotherTask(UsageError):
    """Refuses to continue a run in a task that is not its own."""

    @classmethod
    def of(cls, changes: list[Change], where: object) -> "AnotherTask":
        return cls(
            "\n  ".join([f"The task is not the one that {where} was trained in:", *map(str, changes)])
            + "\nPass --allow-changes to continue in it, or give another --run-dir for a new run."
        )


class Verdict(NamedTuple):
    """Whether a task is that of a stored run. It `is_certain` if it is known to be, in every part."""

    changes: list[Change]
    warnings: list[str]
    is_certain: bool


def find_changes(
    source: EnvSource, config: Config, record: Record, where: object, builds: bool = True
) -> Verdict:
    """Compares a task with a stored one. Its env is built only if the files do not already differ.

    Args:
        builds: False to go by what is known without building the env.
    """
    examiner, stored = examiner_of(source, config), record.task
    changes = _in_older_digests(source, config, stored)
    with contextlib.suppress(UsageError):  # a file that is missing is reported if it is needed
        if (demos := dataset.digest(config)) and record.demos and demos != record.demos:
            changes.append(Change("the demonstrations", record.demos[:16], demos[:16]))
    comparison = compare(stored, examiner.found(stored.written))
    if builds and stored.can_be_tried and not (changes or comparison.changes or examiner.trial):
        examiner.try_out()
        comparison = compare(stored, examiner.found(stored.written))
    if comparison.changes and examiner.trial and not changes:
        examiner.confirm()
        comparison = compare(stored, examiner.found(stored.written))
    changes += [Change(*difference) for difference in comparison.changes]
    changes += _in_spaces(record, examiner.info) if examiner.info else []

    label = source.label(config)
    warnings = [
        f"{label} differs from the env of {where} in {Change(*doubt)}. Another version of numpy or Gymnasium "
        f"may be the cause. {_OTHERWISE}"
        for doubt in comparison.doubts
    ]
    if builds and stored.can_be_tried and not (changes or examiner.trial or examiner.is_stock):
        warnings.append(f"{label} could not be built and tried, so it was not compared with {where}.")
    if stored.files is None and not comparison.is_certain:
        warnings.append(f"{where} was saved before runs stored all the files of their task. {_OTHERWISE}")
    return Verdict(changes[:_MAX_NAMED], warnings, comparison.is_certain and not changes)


def current_task(source: EnvSource, config: Config, stored: Task, is_same: bool) -> Task:
    """Returns what a run is to store. Unless `is_same`, it has had another task before, or none."""
    found = examiner_of(source, config).found(stored.written)
    unread = compare(stored, found).unread if is_same else {}
    files = dict(sorted((unread | (found.task.files or {})).items()))
    return found.task.model_copy(update={"files": files, "parents": stored.parents})


def _in_older_digests(source: EnvSource, config: Config, stored: Task) -> list[Change]:
    changes = []
    for key, digest in stored.older_digests.items():
        with contextlib.suppress(UsageError):
            if key == "env":
                name, now = source.label(config), source.code_digest(config)
            else:
                encoder = config.for_behavior(key.removeprefix("encoder of "))[0].encoder
                name, now = f"the {key}", encoder and code_digest(encoder)
            if now and now != digest:
                changes.append(Change(f"the code of {name}", digest[:16], now[:16]))
    return changes


def _in_spaces(record: Record, env: EnvInfo) -> list[Change]:
    if env.lockstep and env.agents != record.agents:  # a game's behaviors appear one by one
        return [Change("the agents", record.agents, env.agents)]
    return [
        Change(f"the {space.replace('_', ' ')} of {name}", f"{old!s:.100}", f"{new!s:.100}")
        for name, spec in env.specs.items()
        if name in record.behaviors
        for space in ("observation_space", "action_space")
        if (old := getattr(BehaviorSpec.from_json(record.behaviors[name]), space))
        != (new := getattr(spec, space))
    ]
