"""What an evaluation's score measures, which episodes give it, and the rules that finish a run by it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ppo_jax.config.schema import EvalConfig

Round = Literal["first", "confirm", "test"]  # of an evaluation; `training.selection` explains them


def round_episodes(settings: EvalConfig, which: Round) -> tuple[int, int]:
    """Returns the seed of a round's episodes, and their number.

    Where episode i of a seed starts from seed + i, each round goes on where the one before it ends.
    """
    first, confirmed = settings.episodes or 0, settings.confirm_episodes or 0
    both = max(first, confirmed)
    start, count = {"first": (0, first), "confirm": (first, both - first), "test": (both, confirmed)}[which]
    return (settings.seed + start) % 2**32, count


@dataclass(frozen=True)
class Score:
    """A model's mean `eval.metric` in test episodes, which chose neither it nor its way of acting.

    Attributes:
        interval: The mean's 95% confidence interval. A single episode gives none.
        sampled: Whether the actions were sampled, and not the most likely ones.
    """

    mean: float
    interval: tuple[float, float] | None
    episodes: int
    sampled: bool

    def __str__(self) -> str:
        interval = " (95% interval {:.5g} to {:.5g})".format(*self.interval) if self.interval else ""
        return f"{self.mean:.5g}{interval} in {self.episodes:,} test episode{'s' * (self.episodes != 1)}"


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
    """What evaluations are measured against: for the stopping rules, and for a place among the best.

    Each checkpoint holds it, as `standing`. `places` is the number of best checkpoints that are kept.
    """

    last: float | None = None  # the latest score
    high: float | None = None  # the last score that was an improvement
    stale: int = 0  # evaluations since then
    is_sure: bool = True  # `last` rests on enough episodes to finish the run
    # The best confirmed scores, best first. Each has the worse of itself and its first round's score, which
    # is the mark for later first rounds, so that neither luck nor hard episodes can put it out of reach.
    leaders: tuple[tuple[float, float], ...] = ()

    def after(self, score: float | None, settings: EvalConfig) -> "EarlyStopping":
        """Returns the state after one more evaluation."""
        merit = Objective.of(settings).merit
        if score is not None and (self.high is None or merit(score) > merit(self.high) + settings.min_delta):
            return EarlyStopping(score, score, 0, leaders=self.leaders)
        return EarlyStopping(score, self.high, self.stale + 1, leaders=self.leaders)

    def waiting(self, score: float | None) -> "EarlyStopping":
        """Returns the state with a latest score that counts for no rule."""
        return replace(self, last=score, is_sure=False)

    def is_within_reach(self, first: float, error: float, settings: EvalConfig, places: int) -> bool:
        """Returns whether a first round reaches the target, or is within its standard error of a place."""
        merit, target = Objective.of(settings).merit, settings.stop_at_return
        if len(self.leaders) < places or (target is not None and merit(first) >= merit(target)):
            return True
        return merit(first) + error >= merit(self.leaders[places - 1][1])

    def admits(self, score: float | None, settings: EvalConfig, places: int) -> bool:
        """Returns whether a confirmed score takes a place. In a tie the later one does."""
        merit, leaders = Objective.of(settings).merit, self.leaders
        return score is not None and (len(leaders) < places or merit(score) >= merit(leaders[places - 1][0]))

    def after_confirming(
        self, first: float | None, score: float | None, settings: EvalConfig, places: int
    ) -> "EarlyStopping":
        """Like `after`, given a first round's score, and the confirmed one if it was played further."""
        if first is None or score is None:
            return self.after(None, settings).waiting(first)
        merit = Objective.of(settings).merit
        leaders = [(score, min(first, score, key=merit)), *self.leaders]
        leaders.sort(key=lambda leader: -merit(leader[0]))
        return replace(self.after(score, settings), leaders=tuple(leaders[:places]))

    def stop_reason(self, settings: EvalConfig) -> str | None:
        """Returns a clause that says why training should stop, or None if it should go on."""
        target, objective = settings.stop_at_return, Objective.of(settings)
        if (
            target is not None
            and self.is_sure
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
