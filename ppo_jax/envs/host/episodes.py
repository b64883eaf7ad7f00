"""Adds up the episodes of a host env as they are scored, for evaluations and for training alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.metrics import total_and_count
from ppo_jax.envs.metrics import PREFIX, Reductions, metrics_by_name

NO_LIMIT = 2**62


class Episode(NamedTuple):
    """One behavior's figures in one episode of an env. With several agents they are means over them.

    Attributes:
        number: Its place in the order in which episodes begin. In lockstep, env i of n plays i, i + n, ...
        env: Its place in the batch.
        began_at: The steps that the batch had taken by then.
        lead: Positive if the side that is scored won, and negative if it lost.
        has_faulted: It ended in a fault of the env, so it is not to be scored.
    """

    number: int
    env: int
    began_at: int
    episode_return: float
    length: float
    lead: float
    metrics: dict[str, float]
    was_cut: bool
    has_faulted: bool = False


class EpisodeStats(NamedTuple):
    """One behavior's figures for each episode, `[episodes]`, in numpy's arrays or jax's."""

    returns: Any
    lengths: Any
    metrics: Mapping[str, Any]  # what the env reports, reduced; a host env's skip episodes without a value
    faulted: int | None = None  # the episodes that are left out, as they ended in a fault

    @classmethod
    def of(cls, episodes: Sequence[Episode], declared: Reductions) -> "EpisodeStats":
        sound = [episode for episode in episodes if not episode.has_faulted]
        returns, lengths = np.array([(x.episode_return, x.length) for x in sound]).reshape(-1, 2).T
        metrics = metrics_by_name([episode.metrics for episode in sound], declared)
        return cls(returns, lengths, metrics, len(episodes) - len(sound))

    def joined(self, other: "EpisodeStats") -> "EpisodeStats":
        """Returns these episodes, and then those of `other`."""
        metrics = {
            name: np.concatenate([self.metrics.get(name, ()), other.metrics.get(name, ())])
            for name in {**self.metrics, **other.metrics}
        }
        returns, lengths = (np.concatenate(pair) for pair in zip(self[:2], other[:2], strict=True))
        return EpisodeStats(returns, lengths, metrics, (self.faulted or 0) + (other.faulted or 0))

    def summary(self) -> dict[str, float]:
        """Returns the means over the episodes, by their keys in the logs. They are NaN if there are none."""
        returns = np.asarray(self.returns, np.float64)

        def mean(values: Any) -> float:
            array = np.asarray(values)
            return float(array.mean()) if array.size else np.nan

        return {
            "episode_return": mean(returns),
            "episode_return_std": float(returns.std()) if len(returns) else np.nan,
            "episode_length": mean(self.lengths),
            "episodes": len(returns),
            "episodes_faulted": self.faulted or 0,
            **{PREFIX + name: mean(values) for name, values in self.metrics.items()},
        }


class Tally:
    """One behavior's running episodes. Arrays are `[envs]`, with room for all that a game may get.

    Attributes:
        numbers: Of the running episode, or in lockstep of the next one if none is `playing`.
        steps: Those of the episode in which any agent decided.
        decided_at: When the last of them was.
        skipped: In a game, where an episode is running that began past the limit.
        scored: Bool `[slots]`: the agents that count. The owner clears those that an opponent plays.
        acting: Bool `[slots]`: those that were in play before the last step.
    """

    def __init__(self, slots: int, agents: int) -> None:
        envs = slots // agents
        self.agents, self.begun = agents, 0
        self.playing, self.skipped = np.zeros((2, envs), bool)
        self.numbers = np.arange(envs)
        self.began_at, self.decided_at, self.steps = np.zeros((3, envs), np.int64)
        self.returns, self.lengths, self.leads = np.zeros((3, envs))
        self.scored = np.ones(slots, bool)
        self.acting = np.zeros(slots, bool)
        self.metrics: dict[int, list[dict[str, float]]] = {}  # by env, those of each agent that has ended

    def per_env(self, values: np.ndarray) -> np.ndarray:
        """Returns the mean of `values` over each env's scored agents."""
        if self.agents == 1:
            return values
        if self.scored.all():
            return values.reshape(-1, self.agents).mean(1)
        scored = self.scored.reshape(-1, self.agents)
        return (values.reshape(scored.shape) * (scored / scored.mean(1, keepdims=True))).mean(1)


class EpisodeTracker:
    """Follows the first `limit` episodes that each behavior begins. Call `begin` before a step, `end` after.

    Episodes are always chosen by when they began. Those that end first are the short ones.

    Attributes:
        limit: It may be raised at any time.
        now: The steps taken since the tracker was made, which is just after a reset.
    """

    def __init__(self, env: HostEnv, limit: int = NO_LIMIT) -> None:
        self._env, self.limit, self.now = env, limit, 0
        self._tallies: dict[str, Tally] = {}

    def __getitem__(self, behavior: str) -> Tally:
        if behavior not in self._tallies:
            agents = self._env.buffers[behavior].layout.agents
            self._tallies[behavior] = Tally(self._env.max_slots(behavior), agents)
        return self._tallies[behavior]

    def begin(self) -> None:
        """Starts an episode wherever an agent decides outside of one."""
        env, lockstep = self._env, self._env.info.lockstep
        asking = {name: x.in_play.reshape(-1, x.layout.agents).any(1) for name, x in env.buffers.items()}
        if lockstep:  # an env's episode is that of all its behaviors
            in_any: np.ndarray = np.logical_or.reduce(list(asking.values()))
            asking = dict.fromkeys(asking, in_any)
        for name, buffers in env.buffers.items():
            tally, envs = self[name], len(buffers) // buffers.layout.agents
            if lockstep:
                asks = asking[name]
                new = np.flatnonzero(asks & ~tally.playing & (tally.numbers < self.limit))
            else:
                asks = asking[name] & tally.scored[:envs]
                beginning = np.flatnonzero(asks & ~tally.playing[:envs] & ~tally.skipped[:envs])
                new = beginning[: self.limit - tally.begun]
                tally.skipped[beginning[len(new) :]] = True
                tally.numbers[new] = tally.begun + np.arange(len(new))
            if len(new):
                tally.begun += len(new)
                tally.playing[new], tally.began_at[new] = True, self.now
                tally.steps[new] = tally.returns[new] = tally.lengths[new] = tally.leads[new] = 0
            tally.steps[:envs] += asks & tally.playing[:envs]
            tally.decided_at[:envs][asks] = self.now
            tally.acting[: len(buffers)] = buffers.in_play

    def end(self) -> dict[str, list[Episode]]:
        """Adds the last step, and returns the episodes that it ended, by behavior."""
        self.now += 1
        self._gather_metrics()
        ended = {}
        for name, buffers in self._env.buffers.items():
            tally, agents = self[name], buffers.layout.agents
            envs = len(buffers) // agents
            playing = tally.playing[:envs]
            tally.returns[:envs] += np.where(playing, tally.per_env(buffers.score), 0)
            tally.lengths[:envs] += np.where(playing, tally.per_env(tally.acting[: len(buffers)]), 0)
            if agents > 1:
                tally.leads += np.where(tally.scored, buffers.score, -buffers.score).reshape(envs, -1).sum(1)
            else:  # a game does not say who met whom, so the last reward says who won
                tally.leads[:envs] = buffers.score
                tally.skipped[:envs] &= ~buffers.done
            ended[name] = self._finish(tally, np.flatnonzero(playing & buffers.done[::agents]), was_cut=False)
            ended[name] = [x._replace(has_faulted=bool(buffers.faulted[x.env * agents])) for x in ended[name]]
        return ended

    def overdue(self, behavior: str, limit: int) -> np.ndarray:
        """Returns where an episode has lasted `limit` steps, or waited as long to decide: bool `[envs]`."""
        tally = self[behavior]
        return tally.playing & (np.maximum(tally.steps, self.now - tally.decided_at) >= limit)

    def cut(self, behavior: str, envs: np.ndarray) -> dict[str, list[Episode]]:
        """Ends a behavior's running episodes where `envs` (bool), and in lockstep all behaviors'."""
        names = [behavior]
        if self._env.info.lockstep:
            names = list(self._env.buffers)
            self._env.restart(envs)
            self._gather_metrics()
        return {name: self._finish(self[name], np.flatnonzero(envs), was_cut=True) for name in names}

    def _gather_metrics(self) -> None:
        for env, behavior, agent, values in self._env.episode_metrics:
            tally = self[behavior]
            if tally.playing[env] and tally.scored[env * tally.agents + agent]:
                tally.metrics.setdefault(env, []).append(values)

    def _finish(self, tally: Tally, envs: np.ndarray, was_cut: bool) -> list[Episode]:
        if not len(envs):
            return []
        columns = (tally.began_at, tally.returns, tally.lengths, tally.leads)
        episodes = [
            Episode(number, env, *figures, self._mean_metrics(tally.metrics.pop(env, ())), was_cut)  # type: ignore[call-arg]
            for number, env, *figures in zip(
                tally.numbers[envs].tolist(), envs.tolist(), *(x[envs].tolist() for x in columns), strict=True
            )
        ]
        tally.playing[envs] = False
        tally.numbers[envs] += len(tally.numbers)
        return episodes

    def _mean_metrics(self, agents: Sequence[dict[str, float]]) -> dict[str, float]:
        means = {}
        for name in {name for values in agents for name in values}:
            total, count = total_and_count(name, agents, len(agents), self._env.info.metrics)
            means[name] = total / count
        return means
