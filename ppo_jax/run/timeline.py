"""Converts between env steps and iterations, and says when a run is over.

It does not import jax.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ppo_jax.config.schema import Config
from ppo_jax.run.index import Checkpoint


@dataclass(frozen=True)
class Timeline:
    """Converts between iterations and env steps.

    Steps are counted on the host, since an int32 on the device ends at 2.1 billion.
    """

    batch: int  # env steps in one iteration
    offset: int  # 0 unless the batch size was changed on the way

    @classmethod
    def of(cls, config: Config, start: Checkpoint | None) -> "Timeline":
        """Returns the timeline of a resolved config, for a run that continues from `start` if it is given."""
        assert config.env.num_envs and config.ppo.rollout_steps
        batch = config.env.num_envs * config.ppo.rollout_steps
        return cls(batch, start.step - start.record.iteration * batch if start else 0)

    def step(self, iteration: int) -> int:
        """Returns the number of env steps after `iteration` iterations."""
        return self.offset + iteration * self.batch

    def reaching(self, step: int) -> int:
        """Returns the first iteration by whose end `step` is reached."""
        return -((self.offset - step) // self.batch)

    def next_multiple(self, iteration: int, every: int) -> int:
        """Returns the first later iteration that reaches a new multiple of `every` steps."""
        return self.reaching((self.step(iteration) // every + 1) * every)


def final_step(config: Config, behaviors: Iterable[str]) -> int:
    """Returns the step at which a run has spent its budget. `behaviors` are those that its env has shown.

    That is `total_steps`, unless every one that learns has a lower budget of its own.
    """
    learners = [settings for settings in map(config.behavior, behaviors) if not settings.frozen]
    budgets = [settings.total_steps or config.total_steps for settings in learners]
    return min(max(budgets, default=config.total_steps), config.total_steps)


def why_finished(config: Config, checkpoint: Checkpoint) -> str | None:
    """Returns a clause that says why training ends at `checkpoint` with these settings, or None."""
    record = checkpoint.record
    if record.owes_evaluation(config.eval):
        return None
    if record.step >= config.total_steps:
        return f"it has reached total_steps={config.total_steps:,}"
    if record.step >= final_step(config, record.behaviors):
        budgets = ", ".join(
            f"behaviors.{name}.total_steps={config.behavior(name).total_steps:,}"
            for name in record.behaviors
            if not config.behavior(name).frozen
        )
        return f"every behavior that learns has spent its budget ({budgets})"
    return record.standing_under(config.eval).stop_reason(config.eval)
