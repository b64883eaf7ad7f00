"""Hooks into a running trainer."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.run.result import Result


class Verdict(enum.Enum):
    STOP = "stop"


STOP = Verdict.STOP


class Callback:
    """Override any of these, and pass an instance to `Trainer(callbacks=[...])`.

    All are called on the thread that called `run()`, a moment after the event, and training waits
    for a slow one. Return `pj.STOP` to save, export and stop; a rerun continues from there.
    """

    def on_start(self, run_dir: Path, config: Config, step: int) -> Verdict | None:
        """Training starts, or resumes at `step`, with these resolved settings."""
        return None

    def on_metrics(self, row: Mapping[str, Any]) -> Verdict | None:
        """A row was added to metrics.jsonl."""
        return None

    def on_evaluation(self, row: Mapping[str, Any]) -> Verdict | None:
        """A row was added to eval.jsonl."""
        return None

    def on_checkpoint(self, step: int, path: Path) -> Verdict | None:
        """A checkpoint was committed."""
        return None

    def on_export(self, step: int, path: Path) -> Verdict | None:
        """A model was verified and published."""
        return None

    def on_end(self, result: Result) -> None:
        """Training ended, for any reason, and all is saved that can be."""
