"""Decides when a curriculum moves to its next lesson. `envs/curriculum.py` draws the params."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo import metrics
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import EpisodeState, TrainState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.config.curriculum import PROGRESS, check_lessons
from ppo_jax.config.schema import Config
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import PREFIX, SUCCESS, Reductions
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, Collectives


class CurriculumState(NamedTuple):
    """The current lesson, and the episodes that count towards its end."""

    lesson: jax.Array  # int32
    # By measured behavior, bool [agents]: whether the episode of the agent's env began in this lesson.
    began_in_lesson: dict[str, jax.Array]
    window: jax.Array  # [2]: the episodes since the rule was last checked, and the sum of their measure


class LessonRule(NamedTuple):
    """Ends a lesson once `sign` times its measure reaches `sign` times the threshold."""

    behavior: str | None  # None to measure the run's progress
    measure: str  # its key in the logs
    sign: float
    threshold: float
    min_episodes: int


@dataclass(frozen=True)
class Curriculum(IterationHook):
    """Tells the envs which lesson to play, and checks the lesson's rule after each rollout."""

    name = "curriculum"
    metric_names = ("lesson",)

    rules: Sequence[LessonRule]  # for each lesson but the last
    collectives: Collectives
    reductions: Mapping[str, Reductions]  # by behavior, of the env's metrics in `EpisodeState`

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
            # Short episodes end first, so a few would be no fair sample of what all the envs are playing.
            episodes = until.min_episodes or max(100, 2 * config.env.num_envs * env.agents[name])
            rules.append(LessonRule(name, until.measure, sign, threshold, min(episodes, 2**24)))
        return cls(rules, collectives, env.traced_metrics)

    def init(self, state: TrainState) -> CurriculumState:
        measured = {rule.behavior for rule in self.rules if rule.behavior}
        began_in_lesson = {name: jnp.ones(len(state.agents[name].memory), bool) for name in measured}
        return CurriculumState(jnp.zeros((), jnp.int32), began_in_lesson, jnp.zeros(2))

    def env_axes(self) -> CurriculumState:
        return CurriculumState(lesson=REPLICATED, began_in_lesson=FIRST_AXIS, window=REPLICATED)

    def env_params(self, hook_state: CurriculumState | None) -> Mapping[str, Any]:
        return {LESSON: 0 if hook_state is None else hook_state.lesson}

    def end_iteration(
        self,
        hook_state: CurriculumState,
        state: TrainState,
        rollouts: Mapping[str, Rollout],
        traced: TracedInputs,
    ) -> tuple[CurriculumState, dict[str, jax.Array]]:
        """Checks the rule on the episodes since its last check, as soon as there are enough."""
        stats = {"lesson": hook_state.lesson}
        if not self.rules:
            return hook_state, stats
        began_in_lesson, totals = {}, {}
        for name, began_before in hook_state.began_in_lesson.items():
            if episodes := rollouts[name].episodes:
                began_in_lesson[name], totals[name] = began_before, episodes.in_lesson
                continue
            trajectory = rollouts[name].as_scored()
            env_done = trajectory.ended if trajectory.env_done is None else trajectory.env_done
            counted = began_before | (env_done.cumsum(0) > env_done)  # a restart came before this step
            began_in_lesson[name] = began_before | env_done.any(0)
            totals[name] = self._totals(state.episodes[name], trajectory, counted, self.reductions[name])

        # The lesson is traced, so every rule is checked, and the current one's result is picked.
        progress = traced.progress(state.iteration + 1)
        windows, passed = zip(
            *(_check(rule, hook_state.window, totals, progress) for rule in self.rules), strict=True
        )
        advances = jnp.stack([*passed, False])[hook_state.lesson]
        began_in_lesson = {name: began & ~advances for name, began in began_in_lesson.items()}
        window = jnp.stack([*windows, jnp.zeros(2)])[hook_state.lesson]
        return CurriculumState(hook_state.lesson + advances, began_in_lesson, window), stats

    def _totals(
        self, sums: EpisodeState, trajectory: Trajectory, counted: jax.Array, reductions: Reductions
    ) -> dict[str, jax.Array]:
        """Returns for each measure `[2]`: the counted episodes that a rollout ended, and their sum."""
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
        return totals


def _check(
    rule: LessonRule, window: jax.Array, totals: Mapping[str, Mapping[str, jax.Array]], progress: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds a rollout's episodes to the window. Returns the new window, and whether the rule is met."""
    if rule.behavior is None:
        return jnp.zeros(2), progress >= rule.threshold
    episodes, total = window = window + totals[rule.behavior][rule.measure]
    is_full = episodes >= rule.min_episodes
    return jnp.where(is_full, 0.0, window), is_full & (rule.sign * (total / episodes - rule.threshold) >= 0)
