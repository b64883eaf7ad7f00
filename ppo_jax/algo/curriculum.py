"""Decides when a curriculum moves to its next lesson. `envs/curriculum.py` draws the params.

Short episodes end first. So whether an episode counts is settled as it begins, and a count waits for its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import metrics
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import EpisodeState, TrainState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.config.curriculum import PROGRESS, check_lessons
from ppo_jax.config.schema import Config
from ppo_jax.envs import episode_rules
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import PREFIX, SUCCESS, Reductions
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, Collectives

_STRAGGLERS = 0.01  # the share of a count that is not waited for, or one episode would hold up a wide batch


class CurriculumState(NamedTuple):
    """The current lesson, and the episodes that count towards its end."""

    lesson: jax.Array  # int32
    # By measured behavior, bool [agents]: whether the episode of the agent's env began in this lesson.
    began_in_lesson: dict[str, jax.Array]
    window: jax.Array  # [2]: the episodes since the rule was last checked, and the sum of their measure
    # The rest is None without `fair_lessons`, where every episode of the lesson counts as it ends.
    is_open: jax.Array | None  # bool: an episode that begins now joins the count
    awaited: dict[str, jax.Array] | None  # as `began_in_lesson`: the agent's running episode is in the count
    last_mean: jax.Array | None  # of the last complete count, which was compared with a threshold; else NaN


class LessonRule(NamedTuple):
    """Ends a lesson once `sign` times its measure reaches `sign` times the threshold."""

    behavior: str | None  # None to measure the run's progress
    measure: str  # its key in the logs
    sign: float
    threshold: float
    min_episodes: int


class _Count(NamedTuple):
    """One behavior's part of the count, after a rollout."""

    totals: dict[str, jax.Array]  # by measure, `[2]`: the counted episodes that it ended, and their sum
    num_awaited: jax.Array  # on all devices
    began_in_lesson: jax.Array  # these two as in `CurriculumState`
    awaited: jax.Array


@dataclass(frozen=True)
class Curriculum(IterationHook):
    """Tells the envs which lesson to play, and checks the lesson's rule after each rollout."""

    name = "curriculum"
    metric_names = ("lesson", "lesson_mean")

    rules: Sequence[LessonRule]  # for each lesson but the last
    collectives: Collectives
    reductions: Mapping[str, Reductions]  # by behavior, of the env's metrics in `EpisodeState`
    is_fair: bool
    step_limit: int  # an episode that has lasted so long is no longer awaited

    @classmethod
    def from_config(cls, config: Config, env: EnvInfo, collectives: Collectives) -> "Curriculum":
        """Reads the `curriculum` section of a resolved config, and checks it against the env."""
        measures = {name: metrics.sum_names(names) for name, names in env.traced_metrics.items()}
        if not env.traceable:  # whose metrics are not known until they appear
            wanted = [lesson.until.measure for lesson in config.curriculum if lesson.until]
            possible = [PREFIX + name for name in (SUCCESS, *config.env.metrics)]
            possible += [measure for measure in wanted if measure.startswith(PREFIX)]
            measures = {name: [*names, *possible] for name, names in measures.items()}
        check_lessons(config.curriculum, measures)
        rules = []
        for until in (lesson.until for lesson in config.curriculum if lesson.until):
            sign, threshold = (1, until.at_least) if until.at_most is None else (-1, until.at_most)
            assert threshold is not None and config.env.num_envs
            if until.measure == PROGRESS:
                rules.append(LessonRule(None, PROGRESS, sign, threshold, 0))
                continue
            name = until.behavior or next(iter(measures))
            each = 1 if config.fair_lessons else 2
            episodes = until.min_episodes or max(100, each * config.env.num_envs * env.agents[name])
            rules.append(LessonRule(name, until.measure, sign, threshold, min(episodes, 2**24)))
        limit = episode_rules.step_limit(env.max_episode_steps, env.declared_limit)
        return cls(rules, collectives, env.traced_metrics, config.fair_lessons, limit)

    def init(self, state: TrainState) -> CurriculumState:
        measured = {rule.behavior for rule in self.rules if rule.behavior}
        began_in_lesson = {}
        for name in measured:  # a staggered first episode belongs to no lesson
            sums = state.episodes[name]
            began_in_lesson[name] = jnp.full(len(sums.discounted_return), sums.is_staggered is None)
        awaited = jax.tree.map(jnp.zeros_like, began_in_lesson)
        count = (jnp.ones((), bool), awaited, jnp.float32(jnp.nan)) if self.is_fair else (None, None, None)
        return CurriculumState(jnp.zeros((), jnp.int32), began_in_lesson, jnp.zeros(2), *count)

    def env_axes(self) -> CurriculumState:
        return CurriculumState(
            lesson=REPLICATED,
            began_in_lesson=FIRST_AXIS,
            window=REPLICATED,
            is_open=REPLICATED,
            awaited=FIRST_AXIS,
            last_mean=REPLICATED,
        )

    def env_params(self, hook_state: CurriculumState | None) -> Mapping[str, Any]:
        return {LESSON: 0 if hook_state is None else hook_state.lesson}

    def end_iteration(
        self,
        hook_state: CurriculumState,
        state: TrainState,
        rollouts: Mapping[str, Rollout],
        traced: TracedInputs,
    ) -> tuple[CurriculumState, dict[str, jax.Array]]:
        """Adds the rollout's episodes to the count, and checks the rule if that is complete."""
        stats = {"lesson": hook_state.lesson, "lesson_mean": jnp.float32(jnp.nan)}
        if not self.rules:
            return hook_state, stats
        counts = {
            name: self._count(name, hook_state, state.episodes[name], rollouts[name])
            for name in hook_state.began_in_lesson
        }

        # The lesson is traced, so every rule is checked, and the current one's result is picked.
        progress = traced.progress(state.iteration + 1)
        checks = [_check(rule, hook_state.window, counts, progress) for rule in self.rules]
        # The last lesson has no rule.
        checks.append((jnp.zeros(2), jnp.bool(True), jnp.float32(jnp.nan), jnp.bool(False)))
        window, is_open, mean, advances = (jnp.stack(x)[hook_state.lesson] for x in zip(*checks, strict=True))
        began_in_lesson = {name: x.began_in_lesson & ~advances for name, x in counts.items()}
        hook_state = hook_state._replace(
            lesson=hook_state.lesson + advances, began_in_lesson=began_in_lesson, window=window
        )
        if hook_state.last_mean is not None:
            stats["lesson_mean"] = mean = jnp.where(jnp.isnan(mean), hook_state.last_mean, mean)
            awaited = {name: x.awaited & ~advances for name, x in counts.items()}
            hook_state = hook_state._replace(is_open=is_open, awaited=awaited, last_mean=mean)
        return hook_state, stats

    def _count(self, name: str, before: CurriculumState, sums: EpisodeState, rollout: Rollout) -> _Count:
        """Returns what a behavior's rollout adds to the count, given the `sums` from before it."""
        began_before = before.began_in_lesson[name]
        nobody = jnp.zeros_like(began_before)
        if game := rollout.episodes:  # whose episodes the host follows
            return _Count(game.counted, game.awaited * self.is_fair, began_before, nobody)
        trajectory = rollout.as_scored()
        ended = trajectory.ended
        env_done = ended if trajectory.env_done is None else trajectory.env_done
        counted = began_before | (env_done.cumsum(0) > env_done)  # a restart came before this step
        if before.awaited is not None and before.is_open is not None:
            is_new = (sums.running[1] == 0) | (ended.cumsum(0) > ended)  # it began in this rollout
            counted &= jnp.where(is_new, before.is_open, before.awaited[name])
        totals, steps = self._totals(sums, trajectory, counted, self.reductions[name])
        is_running = (steps > 0) & (steps < float(self.step_limit))
        awaited = counted[-1] & is_running if self.is_fair else nobody
        num_awaited = self.collectives.psum(awaited.sum(dtype=jnp.float32))
        return _Count(totals, num_awaited, began_before | env_done.any(0), awaited)

    def _totals(
        self, sums: EpisodeState, trajectory: Trajectory, counted: jax.Array, reductions: Reductions
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Returns `_Count.totals`, and the steps so far of each agent's running episode."""
        sums, _ = metrics.update_episode_stats(
            sums._replace(ended=jnp.zeros_like(sums.ended)),
            trajectory,
            jnp.zeros(()),
            self.collectives,
            counted=counted,
            reductions=reductions,
        )
        totals = {
            measure: sums.ended[jnp.array([0, index])]
            for index, measure in enumerate(metrics.sum_names(reductions), start=1)
        }
        # A host env's metric comes reduced, at its episode's last step. It is NaN if the episode has none.
        for name in sorted(trajectory.metrics.keys() - reductions.keys()):
            values = trajectory.metrics[name]
            has_value = counted & trajectory.ended & ~jnp.isnan(values)
            has_value = has_value if trajectory.faulted is None else has_value & ~trajectory.faulted
            total = jnp.stack([has_value.sum(dtype=jnp.float32), jnp.where(has_value, values, 0.0).sum()])
            totals[PREFIX + name] = self.collectives.psum(total)
        return totals, sums.running[1]


def with_new_count(hook_states: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's hook states with an empty count, for a run that has lost episodes it awaited."""
    old: CurriculumState | None = hook_states.get(Curriculum.name)
    if old is None or old.is_open is None:
        return dict(hook_states)
    new = jax.tree.map(np.zeros_like, old)._replace(
        lesson=old.lesson,
        began_in_lesson=old.began_in_lesson,
        is_open=np.ones((), bool),
        last_mean=old.last_mean,
    )
    return {**hook_states, Curriculum.name: new}


def _check(
    rule: LessonRule, window: jax.Array, counts: Mapping[str, _Count], progress: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Adds a rollout to the window.

    Returns that, whether the count is open, its mean (NaN if incomplete), and whether the rule is met.
    """
    if rule.behavior is None:
        return jnp.zeros(2), jnp.bool(True), jnp.float32(jnp.nan), progress >= rule.threshold
    count = counts[rule.behavior]
    episodes, total = window = window + count.totals[rule.measure]
    begun = episodes + count.num_awaited
    is_complete = (episodes >= rule.min_episodes) & (count.num_awaited <= _STRAGGLERS * begun)
    mean = jnp.where(is_complete, total / episodes, jnp.nan)
    is_met = rule.sign * (mean - rule.threshold) >= 0
    return jnp.where(is_complete, 0.0, window), is_complete | (begun < rule.min_episodes), mean, is_met
