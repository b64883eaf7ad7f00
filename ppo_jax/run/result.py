"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Status = Literal["finished", "stopped", "time_limit", "interrupted", "failed"]


@dataclass(frozen=True)
class Result:
    """What `Trainer.run()` returns.

    Attributes:
        status: `finished` when the budget is spent or an evaluation's stopping rule is met; `stopped` by
            `stop_at_step`, `Trainer.stop()` or a callback; `time_limit`. `run()` raises for `interrupted` (by
            a signal) and `failed`, but `Callback.on_end` sees them, and `train_together` returns the latter.
        step: Env steps in the newest checkpoint.
        run_dir: The run's directory.
        model: The newest ONNX model, or None if training never began.
        episode_return: The last mean return logged in training, if an episode has ended. With several
            behaviors, the mean of theirs.
        score: The last evaluation's, if there was one.
    """

    status: Status
    step: int
    run_dir: Path
    model: Path | None
    episode_return: float | None
    score: float | None = None
