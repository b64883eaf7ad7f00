"""Scores a run by its episodes of training, for an env that has no copy to be evaluated in."""

import numpy as np

from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs import episode_rules
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode, EpisodeStats, EpisodeTracker
from ppo_jax.run.scoring import Round
from ppo_jax.training.programs.host.opponents import LEARNER, Opponents


class TrainingEpisodes:
    """Keeps the episodes that have ended, and gives the latest that make a fair sample.

    The episodes that have ended are not one, since the long ones that began with them are missing. So an
    episode counts only once all that began no later have ended too.

    Before it is played, each episode is dealt to one of two halves, of which one confirms and one tests. In a
    game, those that begin together go to the same half, since their agents may share one match.

    Attributes:
        count_is_open: In a game, whether an episode that begins now joins a curriculum's count.
    """

    def __init__(self, env: HostEnv, settings: EvalConfig) -> None:
        self._env, self._tracker, half = env, EpisodeTracker(env), settings.confirm_episodes or 0
        self._counts: dict[Round, int] = {"first": settings.episodes or 1, "confirm": half, "test": half}
        self._kept: dict[str, list[tuple[Episode, Round]]] = {name: [] for name in env.info.behaviors}
        self._deals = dict.fromkeys(env.info.behaviors, 0)  # in a game, the steps at which any have begun
        self._dealt: dict[str, dict[int, int]] = {name: {} for name in env.info.behaviors}  # those, by slot
        self._unlogged: dict[str, list[Episode]] = {name: [] for name in env.info.behaviors}
        # In a game, the slots whose latest episode is in a curriculum's count, and its ended ones.
        self._in_count: dict[str, set[int]] = {name: set() for name in env.info.behaviors}
        self._counted: dict[str, list[Episode]] = {name: [] for name in env.info.behaviors}
        self._lesson, self.count_is_open = 0, True

    def end(self) -> dict[str, list[Episode]]:
        """Adds the env's last step, and returns the episodes that it ended without a fault."""
        ended = {name: [x for x in xs if not x.has_faulted] for name, xs in self._tracker.end().items()}
        for name, episodes in ended.items():
            self._kept[name] += [(x, _half(self._dealt[name].pop(x.env, x.number))) for x in episodes]
            self._unlogged[name] += episodes
            self._counted[name] += [x for x in episodes if x.env in self._in_count[name]]
        return ended

    def begin(self, opponents: Opponents | None) -> None:
        if opponents and (opponents.sides.two_sided or not self._env.info.lockstep):
            for name, players in opponents.players.items():
                self._tracker[name].scored[:] = players == LEARNER
        begun = {} if self._env.info.lockstep else {name: self._tracker[name].begun for name in self._kept}
        self._tracker.begin()
        for name, count in begun.items():
            if (tally := self._tracker[name]).begun > count:
                slots = np.flatnonzero(tally.playing & (tally.numbers >= count)).tolist()
                self._dealt[name] |= dict.fromkeys(slots, self._deals[name])
                self._deals[name] += 1
                self._in_count[name].difference_update(slots)
                self._in_count[name].update(slots if self.count_is_open else ())

    def begin_rollout(self, lesson: int) -> None:
        if lesson != self._lesson:
            self._lesson, self._in_count = lesson, {name: set() for name in self._kept}
        for name, kept in self._kept.items():
            self._unlogged[name], self._counted[name] = [], []
            if len(kept) > sum(self._counts.values()):
                samples = {which: self._sample(name, which) for which, count in self._counts.items() if count}
                if all(len(sample) == self._counts[which] for which, sample in samples.items()):
                    oldest = min(sample[0].began_at for sample in samples.values())
                    self._kept[name] = [entry for entry in kept if entry[0].began_at >= oldest]

    def take_ended(self, behavior: str) -> tuple[list[Episode], list[Episode], int]:
        """Returns the episodes that this rollout has ended, those in the count, and how many that awaits."""
        awaited = self._is_awaited(behavior)[list(self._in_count[behavior])].sum()
        return self._unlogged[behavior], self._counted[behavior], int(awaited)

    def scores(self, which: Round) -> dict[str, EpisodeStats]:
        """Returns the latest episodes of a half, or for the first round of both."""
        metrics = self._env.info.metrics
        return {name: EpisodeStats.of(self._sample(name, which), metrics) for name in self._kept}

    def _is_awaited(self, behavior: str) -> np.ndarray:
        """Returns where an episode is running. One that an evaluation would have cut holds up no others."""
        limit = episode_rules.step_limit(self._env.info.max_episode_steps, self._env.info.declared_limit)
        return self._tracker[behavior].playing & ~self._tracker.overdue(behavior, limit)

    def _sample(self, behavior: str, which: Round) -> list[Episode]:
        began_at = self._tracker[behavior].began_at
        first_running = began_at[self._is_awaited(behavior)].min(initial=np.iinfo(np.int64).max)
        kept = (episode for episode, half in self._kept[behavior] if which in ("first", half))
        complete = [episode for episode in kept if episode.began_at < first_running]
        return sorted(complete, key=lambda episode: (episode.began_at, episode.env))[-self._counts[which] :]


def _half(deal: int) -> Round:
    """Deals one of each two to each half, in an order that no cycle of levels or sides falls in with."""
    return "test" if deal.bit_count() % 2 else "confirm"
