"""The contents of mirror.json, which lists what a mirror holds. docs/mirror.md explains each key."""

import re
from typing import Self

import pydantic

from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.run.record import RunRecord, Stored

DRAFT = ".partial"  # ends the name of a file that is being uploaded


class MirroredCheckpoint(Stored, frozen=True):
    step: int
    folder: str
    files: list[str]


class Manifest(Stored, frozen=True):
    format: int
    checkpoints: list[MirroredCheckpoint]
    logs: dict[str, list[str]]  # the parts of each log
    models: dict[str, str]  # the hash of each model, by its name
    run: RunRecord
    updated: int

    @pydantic.model_validator(mode="after")
    def _can_be_downloaded(self) -> Self:
        """Refuses a name that would leave the run's directory, whoever wrote it."""
        for name in self.listed_names():
            if not is_ours(name) or re.search(r"(^|/)\.\.(/|$)|//|[\\:]", name):
                raise ValueError(f"it lists {name!r}, which is no file of a run")
        if missing := {METRICS, EVALUATIONS} - self.logs.keys():
            raise ValueError(f"the key logs.{min(missing)} is missing")
        return self

    def listed_names(self) -> set[str]:
        names = {f"{entry.folder}/{name}" for entry in self.checkpoints for name in entry.files}
        return names | set(self.models) | {part for parts in self.logs.values() for part in parts}

    @property
    def newest_step(self) -> int:
        """The step of the newest checkpoint, or 0 if there is none."""
        return max((entry.step for entry in self.checkpoints), default=0)


def is_ours(name: str) -> bool:
    """Returns whether a trainer writes files of such a name, and so may delete this one."""
    return bool(re.fullmatch(rf"(checkpoints|exports|logs)/.+|policy[^/]*\.onnx|\.\w+\{DRAFT}", name))
