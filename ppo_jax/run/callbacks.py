"""The public Callback class, and the Result of a run."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ppo_jax.config.schema import Config
from ppo_jax.run.scoring import Score

Status = Literal["finished", "stopped", "time_limit", "interrupted", "failed"]
CALLBACK_PREFIX = "callback/"  # of the key in the logs of a metric that a callback adds


@dataclass(frozen=True)
class Result:
    """Says how a run ended. `Trainer.run()` returns it.

    Attributes:
        status: `finished` when the budget is spent or an evaluation's stopping rule is met; `stopped` by
            `stop_at_step`, `Trainer.stop()` or a callback; `time_limit`. `run()` raises for `interrupted` (by
            a signal) and `failed`, but `Callback.on_end` sees them, and `train_together` returns the latter.
        step: Env steps in the newest checkpoint.
        run_dir: The run's directory.
        model: The newest ONNX model, or None if training never began.
        episode_return: The last mean return logged in training, if an episode has ended. With several
            behaviors, the mean of theirs.
        score: The mean of `test`. Without that, the `eval.metric` of the last evaluation, if there was one.
        test: The score of `model` in episodes that chose nothing. A finished run has one.
        best_step, best_test: The step of the best checkpoint, and its score in such episodes.
        advanced: Whether this start has saved anything new. If a time limit left no room for that, a rerun
            with the same limit will not either.
    """

    status: Status
    step: int
    run_dir: Path
    model: Path | None
    episode_return: float | None
    score: float | None = None
    test: Score | None = None
    best_step: int | None = None
    best_test: Score | None = None
    advanced: bool = False


class CallbackAction(enum.Enum):
    """What a callback may return to the trainer. None means that training goes on."""

    STOP = "stop"


STOP = CallbackAction.STOP


class Callback:
    """Receives a run's events. Override any method, and pass it to `Trainer(callbacks=[...])`.

    The methods are called on the thread that called `run()`, a moment after the event, and training waits
    for a slow one. Return `pj.STOP` to save, export and stop; a rerun continues from there.
    """

    def on_start(self, run_dir: Path, config: Config, step: int) -> CallbackAction | None:
        """Is called when training starts, or resumes at `step`, with the resolved settings."""
        return None

    def add_metrics(self, row: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Returns numbers to add to a row of metrics.jsonl before it is logged, each as `callback/<name>`."""
        return None

    def add_evaluation_metrics(self, row: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Returns numbers to add to a row of eval.jsonl in the same way. `eval.metric` may name one."""
        return None

    def on_metrics(self, row: Mapping[str, Any]) -> CallbackAction | None:
        """Is called after a row was added to metrics.jsonl."""
        return None

    def on_evaluation(self, row: Mapping[str, Any]) -> CallbackAction | None:
        """Is called after a row was added to eval.jsonl."""
        return None

    def on_checkpoint(self, step: int, path: Path) -> CallbackAction | None:
        """Is called after a checkpoint was committed."""
        return None

    def on_export(self, step: int, path: Path) -> CallbackAction | None:
        """Is called after a model was verified and published."""
        return None

    def on_end(self, result: Result) -> None:
        """Is called when training has ended, for any reason, and all that can be saved is saved."""
