"""What an evaluation's score measures, and the rules that finish a run by it."""

from dataclasses import dataclass
from typing import NamedTuple

from ppo_jax.config.schema import EvalConfig


class Objective(NamedTuple):
    """What a score measures, and which way is better. Only scores of one compare."""

    metric: str = "episode_return"
    minimize: bool = False

    @classmethod
    def of(cls, settings: EvalConfig) -> "Objective":
        return cls(settings.metric, settings.minimize)

    def merit(self, score: float) -> float:
        """Returns the score with the sign that makes higher better."""
        return -score if self.minimize else score

    def __str__(self) -> str:
        return "return" if self.metric == "episode_return" else self.metric


@dataclass(frozen=True)
class EarlyStopping:
    """The state of `eval.stop_at_return` and `eval.patience`. Each checkpoint holds it, as `standing`."""

    last: float | None = None  # the latest score
    high: float | None = None  # the last score that was an improvement
    stale: int = 0  # evaluations since then

    def after(self, score: float | None, settings: EvalConfig) -> "EarlyStopping":
        """Returns the state after one more evaluation."""
        merit = Objective.of(settings).merit
        if score is not None and (self.high is None or merit(score) > merit(self.high) + settings.min_delta):
            return EarlyStopping(score, score, 0)
        return EarlyStopping(score, self.high, self.stale + 1)

    def stop_reason(self, settings: EvalConfig) -> str | None:
        """Returns a clause that says why training should stop, or None if it should go on."""
        target, objective = settings.stop_at_return, Objective.of(settings)
        if (
            target is not None
            and self.last is not None
            and objective.merit(self.last) >= objective.merit(target)
        ):
            return f"its evaluation {objective} of {self.last:.4g} reached eval.stop_at_return={target:g}"
        if settings.patience is not None and self.stale >= settings.patience:
            return (
                f"its evaluation {objective} has not improved for eval.patience={settings.patience} "
                f"evaluations"
            )
        return None
