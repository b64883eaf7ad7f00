"""When a lesson ends. `envs.lessons` draws its params."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo import metrics
from ppo_jax.algo.rollout import Trajectory
from ppo_jax.algo.state import EpisodeState, LessonState
from ppo_jax.utils.collectives import Collectives


class Rule(NamedTuple):
    """A lesson ends once `sign` times its measure reaches `sign` times the threshold."""

    behavior: str | None  # None to measure progress
    sum_index: int  # among `episodes.sum_names`
    sign: float
    threshold: float
    min_episodes: int


@dataclass(frozen=True)
class Curriculum:
    rules: Sequence[Rule]  # for each lesson but the last
    collectives: Collectives

    def init(self, agents: Mapping[str, int]) -> LessonState:
        measured = {
            rule.behavior: jnp.ones(agents[rule.behavior], bool) for rule in self.rules if rule.behavior
        }
        return LessonState(jnp.zeros((), jnp.int32), measured, jnp.zeros(2))

    def after(
        self,
        state: LessonState,
        sums: Mapping[str, EpisodeState],
        steps: Mapping[str, Trajectory],
        progress: jax.Array,
    ) -> LessonState:
        """Judges the episodes since the last judgement, as soon as there are enough.

        Args:
            sums: As they were before the rollout.
            progress: The share of the run that is done with this iteration.
        """
        if not self.rules:
            return state
        fresh, totals = {}, {}
        for name, was in state.fresh.items():
            own = steps[name]
            restarted = own.terminated | own.truncated if own.restarted is None else own.restarted
            counted = was | (restarted.cumsum(0) > restarted)  # a restart came before this step
            fresh[name] = was | restarted.any(0)
            tally = sums[name]._replace(ended=jnp.zeros_like(sums[name].ended))
            totals[name] = metrics.update_episode_stats(
                tally, own, jnp.zeros(()), self.collectives, counted=counted
            )[0].ended

        windows, passed = [], []
        for rule in self.rules:
            window, verdict = jnp.zeros(2), progress >= rule.threshold
            if rule.behavior:
                count, total = window = (
                    state.window + totals[rule.behavior][jnp.array([0, 1 + rule.sum_index])]
                )
                verdict = (count >= rule.min_episodes) & (rule.sign * (total / count - rule.threshold) >= 0)
                window = jnp.where(count >= rule.min_episodes, 0.0, window)
            windows.append(window)
            passed.append(verdict)
        advances = jnp.stack([*passed, False])[state.index]
        return LessonState(
            state.index + advances,
            {name: own & ~advances for name, own in fresh.items()},
            jnp.stack([*windows, jnp.zeros(2)])[state.index],
        )
