"""This module converts between env steps and iterations, and says when a run is over.

It does not import jax.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppo_jax.config.schema import Config, EvalConfig
from ppo_jax.run.index import Checkpoint, Objective


@dataclass(frozen=True)
class Timeline:
    """A Timeline converts between iterations and env steps.

    Steps are counted on the host, since an int32 on the device ends at 2.1 billion.
    """

    batch: int  # env steps in one iteration
    offset: int  # 0 unless the batch size was changed on the way

    @classmethod
    def of(cls, config: Config, start: Checkpoint | None) -> "Timeline":
        """Returns the timeline of a resolved config, for a run that continues from `start` if it is given."""
        assert config.env.num_envs and config.ppo.rollout_steps
        batch = config.env.num_envs * config.ppo.rollout_steps
        return cls(batch, start.step - start.record["iteration"] * batch if start else 0)

    def step(self, iteration: int) -> int:
        """Returns the number of env steps after `iteration` iterations."""
        return self.offset + iteration * self.batch

    def reaching(self, step: int) -> int:
        """Returns the first iteration by whose end `step` is reached."""
        return -((self.offset - step) // self.batch)

    def next_multiple(self, iteration: int, every: int) -> int:
        """Returns the first later iteration that reaches a new multiple of `every` steps."""
        return self.reaching((self.step(iteration) // every + 1) * every)


class EarlyStopping(NamedTuple):
    """EarlyStopping is the state of the rules `eval.stop_at_return` and `eval.patience`.

    It is saved in each checkpoint, with its field names as keys, so that the rules hold across restarts.
    """

    last: float | None = None  # the latest score
    high: float | None = None  # the last score that was an improvement
    stale: int = 0  # evaluations since then

    @classmethod
    def of(cls, record: Mapping[str, Any], settings: EvalConfig) -> "EarlyStopping":
        """Returns the state that a checkpoint's record holds, or a new one if the objective has changed."""
        return cls(**record["standing"]) if Objective.of_record(record) == Objective.of(settings) else cls()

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


def why_finished(config: Config, checkpoint: Checkpoint) -> str | None:
    """Returns a clause that says why training ends at `checkpoint` with these settings, or None."""
    if checkpoint.evaluation_is_due and config.eval.enabled:
        return None
    if checkpoint.step >= config.total_steps:
        return f"it has reached total_steps={config.total_steps:,}"
    return EarlyStopping.of(checkpoint.record, config.eval).stop_reason(config.eval)
