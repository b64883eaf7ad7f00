"""Decides what an evaluation plays, how its models act, and which score may rank or describe them.

Choosing the highest of many noisy scores chooses luck too. So an evaluation plays up to three rounds:

1. `first`: a few episodes, for the log. With `eval.sample: auto` they are played in both ways of acting.
2. `confirm`: more episodes, for a checkpoint that may be the best. Only the score on both rounds ranks it.
   In self-play, games against the pool take its place: see `champion.py`.
3. `test`: other episodes again, for one that is handed over. They choose nothing, so their score is reported.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.metrics import PREFIX
from ppo_jax.run.callbacks import CALLBACK_PREFIX
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import Row
from ppo_jax.run.scoring import EarlyStopping, Objective, Round, Score
from ppo_jax.training import rows
from ppo_jax.utils import intervals

Evaluation = Mapping[str, EpisodeStats]  # by behavior
Sampled = frozenset[str]  # the behaviors whose actions are sampled
Play = Callable[[Round, Sampled], Evaluation]


class Verdict(NamedTuple):
    """What an evaluation has found.

    Attributes:
        played: The first round, in the way of acting that was chosen.
        sampled: That way.
        figures: Its row in the log.
        sample: By behavior, whether its model is to sample. It is empty unless `eval.sample` is auto.
        score: What ranks the checkpoint. None if it is out of the running.
        standing: The run's, after it. None if only the logged row can give the score, and so the standing.
        is_provisional: Too few episodes of training have ended to tell `score` from luck.
        test, behavior_tests: The reported score, and each behavior's own.
        faulted: How many of its own episodes have ended in a fault of the env.
    """

    played: Evaluation
    sampled: Sampled
    figures: Row
    sample: dict[str, bool]
    score: float | None = None
    standing: EarlyStopping | None = None
    is_provisional: bool = False
    test: Score | None = None
    behavior_tests: Mapping[str, Score] = {}
    faulted: int = 0


def first_ways(config: Config, behaviors: Collection[str], start: Checkpoint | None) -> dict[str, bool]:
    """Returns by behavior whether its models sample, until an evaluation says otherwise.

    It is empty while that is unknown, and for a run of 0.1.0, whose models go on acting as they did.
    """
    setting = config.eval.sample
    if start and start.config().eval.sample == setting and (setting == "auto" or not start.record.sample):
        return start.record.sample
    return {} if setting == "auto" else dict.fromkeys(behaviors, bool(setting))


class Judge:
    """Plays the rounds of one evaluation.

    Args:
        play: Plays a round with the weights that are to be judged.
        standing: The run's, before this evaluation.
    """

    def __init__(self, config: Config, behaviors: Sequence[str], play: Play, standing: EarlyStopping) -> None:
        self._settings, self._standing, self._play_anew = config.eval, standing, play
        self._played: dict[tuple[Round, Sampled], Evaluation] = {}
        self._behaviors, self._scored = behaviors, rows.scored_behaviors(config, behaviors)
        self._objective, self._places = Objective.of(config.eval), max(config.checkpoint.keep_best, 1)
        self._is_auto = config.eval.sample == "auto"
        self._confirms = bool(config.eval.confirm_episodes)
        self._has_episode_scores = not config.eval.metric.startswith(CALLBACK_PREFIX)

    def in_own_episodes(self, is_last: bool) -> Verdict:
        """Judges in an env in which evaluations play episodes of their own."""
        settings, standing = self._settings, self._standing
        if not (self._confirms and self._has_episode_scores):
            decide = self._wins_in_all if self._confirms and is_last else self._wins_at_first
            return self._with_faults(self._verdict(self._choose(decide)))
        first = self._estimate(self._play("first", self._choose(self._leads_at_first)))
        score = None
        if first and (is_last or standing.is_within_reach(first.mean, first.error, settings, self._places)):
            sampled = self._choose(self._wins_in_all)
            score = _mean(self._estimate(self._both_rounds(sampled)))
        else:
            sampled = self._choose(self._wins_at_first)
        first_score = _mean(self._estimate(self._play("first", sampled)))
        after = standing.after_confirming(first_score, score, settings, self._places)
        verdict = self._verdict(sampled)._replace(score=score, standing=after)
        return self._with_faults(self._tested(verdict, self._is_handed_over(verdict, is_last)))

    def by_pool(self, challenge: Callable[[Sampled], tuple[float | None, Row]], is_last: bool) -> Verdict:
        """Judges by `Champion.challenge`. The first round and the test are played as in any other run."""
        settings, sampled = self._settings, self._choose(self._wins_in_all)
        (score, figures), verdict = challenge(sampled), self._verdict(sampled)
        after = self._standing.after_confirming(score, score, settings, self._places)
        verdict = verdict._replace(figures=verdict.figures | figures, score=score, standing=after)
        return self._with_faults(self._tested(verdict, self._is_handed_over(verdict, is_last)))

    def _is_handed_over(self, verdict: Verdict, is_last: bool) -> bool:
        has_met_a_rule = verdict.standing and verdict.standing.stop_reason(self._settings)
        return bool(
            is_last or has_met_a_rule or self._standing.admits(verdict.score, self._settings, self._places)
        )

    def by_training(self, rating: float | None = None) -> Verdict:
        """Judges by episodes of training, which are sampled. Half of them confirm, and the others test.

        Args:
            rating: In self-play, what ranks the checkpoint instead.
        """
        settings, sampled = self._settings, frozenset(self._behaviors)
        verdict = self._verdict(sampled, has_tried_both=False)
        if not (self._confirms and self._has_episode_scores):
            return verdict
        first, confirming = self._estimate(verdict.played), self._play("confirm", sampled)
        fewest = min(len(confirming[name].returns) for name in self._scored)
        score = _mean(self._estimate(confirming)) if rating is None else rating
        if fewest < (settings.confirm_episodes or 0):
            score = _mean(first) if score is None else score
            verdict = verdict._replace(
                score=score, standing=self._standing.waiting(score), is_provisional=True
            )
        elif score is None:  # as for a game's statistic, which belongs to no episode
            return verdict
        else:
            verdict = verdict._replace(score=score, standing=self._standing.after(score, settings))
        return self._tested(verdict, is_wanted=True)

    def _play(self, which: Round, sampled: Sampled) -> Evaluation:
        if (which, sampled) not in self._played:
            self._played[which, sampled] = self._play_anew(which, sampled)
        return self._played[which, sampled]

    def _with_faults(self, verdict: Verdict) -> Verdict:
        """Counts the episodes that any round has left out."""
        rounds = self._played.values()
        counts = {name: sum(x[name].faulted or 0 for x in rounds) for name in self._behaviors}
        figures = rows.prefixed({name: {"episodes_faulted": count} for name, count in counts.items()})
        return verdict._replace(figures=verdict.figures | figures, faulted=max(counts.values()))

    def _verdict(self, sampled: Sampled, has_tried_both: bool = True) -> Verdict:
        played = self._play("first", sampled)
        ways = {name: name in sampled for name in self._behaviors} if self._is_auto else {}
        added: dict[str, Row] = {name: {"sampled": int(way)} for name, way in ways.items()}
        for place, name in enumerate(ways if has_tried_both else ()):
            others = sampled.union(self._behaviors[place:])  # as they acted when this one's way was chosen
            for key, way in {"sampled_return": others, "most_likely_return": others - {name}}.items():
                added[name][key] = self._play("first", way)[name].summary()["episode_return"]
        return Verdict(played, sampled, rows.evaluation_row(played) | rows.prefixed(added), ways)

    def _tested(self, verdict: Verdict, is_wanted: bool) -> Verdict:
        """Adds the confirmed score to the row, and if `is_wanted` the test."""
        if verdict.score is not None and not verdict.is_provisional:
            verdict.figures["confirmed_score"] = verdict.score
        if not is_wanted:
            return verdict
        sampled = verdict.sampled
        played = self._play("test", sampled)
        own = {name: self._estimate(played, [name]) for name in self._behaviors}
        tests = {name: x.as_score(name in sampled) for name, x in own.items() if x}
        whole = self._estimate(played)
        test = whole.as_score(not sampled.isdisjoint(self._scored)) if whole else None
        by_behavior = {name: _figures(tests.get(name)) for name in self._behaviors}
        figures = verdict.figures | rows.prefixed(by_behavior) | _figures(test)
        return verdict._replace(figures=figures, test=test, behavior_tests=tests)

    # The way of acting.

    def _choose(self, keeps_sampling: Callable[[str, Sampled], bool]) -> Sampled:
        """Starts from sampling, as in training, and lets one behavior after another give it up."""
        sampled = frozenset(self._behaviors if self._settings.sample else ())
        for name in self._behaviors if self._is_auto else ():
            sampled = sampled if keeps_sampling(name, sampled) else sampled - {name}
        return sampled

    def _leads_at_first(self, name: str, sampled: Sampled) -> bool:
        return self._gains(name, sampled, functools.partial(self._play, "first")).sum() > 0

    def _wins_at_first(self, name: str, sampled: Sampled) -> bool:
        return _is_beyond_luck(self._gains(name, sampled, functools.partial(self._play, "first")))

    def _wins_in_all(self, name: str, sampled: Sampled) -> bool:
        return self._wins_at_first(name, sampled) or (
            self._leads_at_first(name, sampled)
            and _is_beyond_luck(self._gains(name, sampled, self._both_rounds))
        )

    def _gains(self, name: str, sampled: Sampled, play: Callable[[Sampled], Evaluation]) -> np.ndarray:
        """Returns what a behavior gains by sampling, in each episode: in the score, or else in its return."""
        ways = play(sampled)[name], play(sampled - {name})[name]
        has_score = name in self._scored and all(len(_values(x, self._objective.metric)) for x in ways)
        objective = self._objective if has_score else Objective()
        drawn, likeliest = (_values(x, objective.metric) for x in ways)
        count = min(len(drawn), len(likeliest))  # a fault shifts the pairs, which costs only precision
        return objective.merit(1.0) * (drawn[:count] - likeliest[:count])

    # Scores.

    def _both_rounds(self, sampled: Sampled) -> Evaluation:
        first = self._play("first", sampled)
        if (self._settings.confirm_episodes or 0) <= (self._settings.episodes or 0):
            return first
        return {name: first[name].joined(x) for name, x in self._play("confirm", sampled).items()}

    def _estimate(self, played: Evaluation, behaviors: Collection[str] = ()) -> "_Estimate | None":
        """Returns the mean of those behaviors that have the metric. By default, of all that are scored."""
        metric = self._objective.metric
        names = [
            name
            for name in behaviors or self._scored
            if not metric.startswith(PREFIX) or metric.removeprefix(PREFIX) in played[name].metrics
        ]
        return _Estimate.of([_values(played[name], metric) for name in names])


class _Estimate(NamedTuple):
    """A mean over episodes, with its standard error."""

    mean: float
    error: float
    episodes: int
    is_rate: bool  # every episode gave 0 or 1

    @classmethod
    def of(cls, by_behavior: Sequence[np.ndarray]) -> "_Estimate | None":
        """Returns the mean of the behaviors' means, or None unless each has a finite one."""
        if not (by_behavior and all(len(x) and np.isfinite(x).all() for x in by_behavior)):
            return None
        if len({len(x) for x in by_behavior}) == 1:  # they shared their episodes, and so their luck
            by_behavior = [np.mean(by_behavior, axis=0)]
        return cls(
            float(np.mean([x.mean() for x in by_behavior])),
            float(np.mean([intervals.standard_error(x) for x in by_behavior])),  # the most that it can be
            min(map(len, by_behavior)),
            len(by_behavior) == 1 and bool(np.isin(by_behavior[0], (0, 1)).all()),
        )

    def as_score(self, sampled: bool) -> Score:
        interval = None
        if self.is_rate:
            interval = intervals.wilson_interval(self.mean, self.episodes)
        elif math.isfinite(self.error):
            reach = intervals.student_t(self.episodes) * self.error
            interval = self.mean - reach, self.mean + reach
        return Score(self.mean, interval, self.episodes, sampled)


def _values(stats: EpisodeStats, metric: str) -> np.ndarray:
    """Returns a number for each episode, whose mean is the metric."""
    returns = np.asarray(stats.returns, np.float64)
    if metric == "episode_return_std":  # each episode's share in it, to first order
        std = returns.std() if len(returns) else 0.0
        return ((returns - returns.mean()) ** 2 / std + std) / 2 if std else 0 * returns
    known = {"episode_return": returns, "episode_length": stats.lengths}
    known |= {PREFIX + name: values for name, values in stats.metrics.items()}
    return np.asarray(known.get(metric, ()), np.float64)


def _is_beyond_luck(gains: np.ndarray) -> bool:
    reach = intervals.confidence_half_width(gains)
    return reach is not None and gains.mean() > reach


def _mean(estimate: _Estimate | None) -> float | None:
    return estimate.mean if estimate else None


def _figures(test: Score | None) -> Row:
    if not test:
        return {}
    low, high = test.interval or (None, None)
    return {"test_score": test.mean, "test_low": low, "test_high": high, "test_episodes": test.episodes}
