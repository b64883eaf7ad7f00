"""Scores a run by its episodes of training, for an env that has no copy to be evaluated in."""

import numpy as np

from ppo_jax.envs import episode_rules
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode, EpisodeStats, EpisodeTracker
from ppo_jax.training.programs.host.opponents import LEARNER, Opponents


class TrainingEpisodes:
    """Keeps the episodes that have ended, and gives the latest `count` that make a fair sample.

    The episodes that have ended are not one, since the long ones that began with them are missing. So an
    episode counts only once all that began no later have ended too.
    """

    def __init__(self, env: HostEnv, count: int) -> None:
        self._env, self._count, self._tracker = env, count, EpisodeTracker(env)
        self._kept: dict[str, list[Episode]] = {name: [] for name in env.info.behaviors}
        self._unlogged: dict[str, list[Episode]] = {name: [] for name in env.info.behaviors}
        self._lesson, self._lesson_began_at = 0, -1

    def end(self) -> dict[str, list[Episode]]:
        """Adds the env's last step, and returns the episodes that it ended without a fault."""
        ended = {name: [x for x in xs if not x.has_faulted] for name, xs in self._tracker.end().items()}
        for name, episodes in ended.items():
            self._kept[name] += episodes
            self._unlogged[name] += episodes
        return ended

    def begin(self, opponents: Opponents | None) -> None:
        if opponents:
            self._tracker[opponents.behavior].scored[:] = opponents.players == LEARNER
        self._tracker.begin()

    def begin_rollout(self, lesson: int) -> None:
        if lesson != self._lesson:
            self._lesson, self._lesson_began_at = lesson, self._tracker.now if self._lesson else -1
        for name, kept in self._kept.items():
            self._unlogged[name] = []
            if len(kept) > 2 * self._count and len(sample := self._sample(name)) == self._count:
                self._kept[name] = [episode for episode in kept if episode.began_at >= sample[0].began_at]

    def take_ended(self, behavior: str) -> tuple[list[Episode], list[Episode]]:
        """Returns the episodes that this rollout has ended, and those of them that began in its lesson."""
        ended = self._unlogged[behavior]
        return ended, [episode for episode in ended if episode.began_at > self._lesson_began_at]

    def scores(self) -> dict[str, EpisodeStats]:
        return {name: EpisodeStats.of(self._sample(name), self._env.info.metrics) for name in self._kept}

    def _sample(self, behavior: str) -> list[Episode]:
        """An episode that an evaluation would have cut by now holds up no others."""
        tally, limit = self._tracker[behavior], episode_rules.step_limit(self._env.info.max_episode_steps)
        is_awaited = tally.playing & ~self._tracker.overdue(behavior, limit)
        first_running = tally.began_at[is_awaited].min(initial=np.iinfo(np.int64).max)
        complete = [episode for episode in self._kept[behavior] if episode.began_at < first_running]
        return sorted(complete, key=lambda episode: (episode.began_at, episode.env))[-self._count :]
