"""The contents of mirror.json, which lists what a mirror holds. docs/mirror.md explains each key."""

import re
from typing import Self

import pydantic

from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.run.record import JsonObject, RunRecord, Stored

DRAFT = ".partial"  # ends the name of a file that is being uploaded
_RUN_FILE = re.compile(r"(checkpoints|exports|logs)/.+|policy[^/]*\.onnx")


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
    sent: JsonObject | None = None  # what W&B has of the logs; None if an earlier release wrote the mirror

    @pydantic.model_validator(mode="after")
    def _can_be_downloaded(self) -> Self:
        """Refuses a name that would leave the run's directory, whoever wrote it."""
        for name in self.listed_names():
            if not _RUN_FILE.fullmatch(name) or re.search(r"(^|/)\.\.(/|$)|//|[\\:]", name):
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
