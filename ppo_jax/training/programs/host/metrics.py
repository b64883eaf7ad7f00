"""Averages the metrics of a host env's episodes for the logs, and gives them to a curriculum.

Their names are not known when the program is compiled, so they stay on the host.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode, EpisodeStats
from ppo_jax.envs.host.metrics import EpisodeMetrics, Statistics, total_and_count
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import PREFIX, defaults_to_zero, never_given
from ppo_jax.run.named_arrays import escaped
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.base import AllGather
from ppo_jax.utils.console import warn

STATE_PREFIX = "metrics."  # of its arrays, which a checkpoint holds beside the env's own


class HostEnvMetrics:
    """Holds the totals of the env's metrics since the last logged row, over all hosts.

    Args:
        num_envs: Those of this host.

    Attributes:
        totals: By behavior and name, for every metric that has ever appeared: its sum, and the number of
            episodes.
        measures: For each behavior, the metrics that a curriculum measures, as `[steps, agents]` of the
            last rollout in lockstep. Where an episode ended they hold its value, or NaN if it has none.
    """

    def __init__(self, config: Config, env: EnvInfo, num_envs: int, all_gather: AllGather) -> None:
        assert config.ppo.rollout_steps and config.env.num_envs
        self._declared, self._env, self._all_gather = env.metrics, env, all_gather
        self.totals: dict[str, dict[str, tuple[float, float]]] = {behavior: {} for behavior in env.behaviors}
        measured = [
            (until.behavior or next(iter(env.behaviors)), until.measure.removeprefix(PREFIX))
            for until in (lesson.until for lesson in config.curriculum)
            if until and until.measure.startswith(PREFIX)
        ]
        self.measures = {
            behavior: {
                name: np.full((config.ppo.rollout_steps, num_envs * agents), np.nan, np.float32)
                for whose, name in measured
                if whose == behavior
            }
            for behavior, agents in env.agents.items()
        }
        self._ended: list[tuple[int, EpisodeMetrics]] = []  # in this rollout, each with its step
        self._counts: Mapping[str, int] = {}
        self._logged_statistics, self._scored_statistics = Statistics(), Statistics()
        self._episodes_until_check: float = config.env.num_envs * sum(env.agents.values())

    def begin_rollout(self) -> None:
        self._ended = []

    def add_step(self, step: int, env: HostEnv) -> None:
        self._ended += [(step, episode) for episode in env.episode_metrics]
        self._logged_statistics.add(env.statistics)
        self._scored_statistics.add(env.statistics)

    def end_rollout(self, counts: Mapping[str, int]) -> None:
        """Takes how many episodes of each behavior's agents have ended, with or without a metric."""
        self._counts = counts
        self._ended.sort(key=lambda x: (x[0], x[1].row))  # as without the overlap, since sums round by order

    def gather(self) -> None:
        """Adds the rollouts of all hosts to the totals, and fills `measures`."""
        hosts = self._all_gather({behavior: self._summarize(behavior) for behavior in self.totals})
        for behavior, totals in self.totals.items():
            num_episodes = sum(host[behavior]["episodes"] for host in hosts)
            self._episodes_until_check -= num_episodes
            for name in set(totals).union(*(host[behavior]["metrics"] for host in hosts)):
                parts = [host[behavior]["metrics"].get(name, (0.0, 0)) for host in hosts]
                total, count = map(sum, zip(*parts, strict=True))
                count = num_episodes if defaults_to_zero(name, self._declared) else count
                old_total, old_count = totals.get(name, (0.0, 0.0))
                totals[name] = old_total + total, old_count + count
            for name, array in self.measures[behavior].items():
                array[...] = 0.0 if self._counts_as_zero(behavior, name) else np.nan
        for step, (row, behavior, agent, values) in self._ended if self._env.lockstep else ():
            for name in self.measures[behavior].keys() & values.keys():
                self.measures[behavior][name][step, row * self._env.agents[behavior] + agent] = values[name]

    def measure(self, behavior: str, episodes: Sequence[Episode]) -> Arrays:
        """Returns for each measure of a curriculum `[2]`: how many of the episodes have it, and its sum."""
        values = {
            "episode_return": [x.episode_return for x in episodes],
            "episode_length": [x.length for x in episodes],
        }
        for name in self.measures[behavior]:
            counts_all = self._counts_as_zero(behavior, name)
            values[PREFIX + name] = [
                x.metrics.get(name, 0.0) for x in episodes if counts_all or name in x.metrics
            ]
        return {name: np.array([len(x), sum(x)], np.float32) for name, x in values.items()}

    def end_iteration(self, is_logged: bool) -> dict[str, Any]:
        """Returns the means as entries of `Metrics`. A game's statistics go under its first behavior."""
        means = {
            (behavior, name): total / count if count else math.nan
            for behavior, totals in self.totals.items()
            for name, (total, count) in sorted(totals.items())
        }
        means |= {(next(iter(self.totals)), name): x for name, x in self._logged_statistics.values().items()}
        if is_logged:
            self.totals = {behavior: dict.fromkeys(x, (0.0, 0.0)) for behavior, x in self.totals.items()}
            self._logged_statistics.clear()
        if self._episodes_until_check <= 0:
            self._episodes_until_check = math.inf
            self._warn_of_absent_metrics()
        return {f"{behavior}/{PREFIX}{name}": np.array([mean]) for (behavior, name), mean in means.items()}

    def completed(self, played: Mapping[str, EpisodeStats]) -> dict[str, EpisodeStats]:
        """Adds to an evaluation a game's statistics, and the metrics whose absence from it means 0."""
        statistics = {name: np.array([value]) for name, value in self._scored_statistics.values().items()}
        self._scored_statistics.clear()
        completed = {}
        for behavior, stats in played.items():
            names = [name for name in self.totals[behavior] if self._counts_as_zero(behavior, name)]
            metrics = {**dict.fromkeys(names, np.zeros(len(stats.returns))), **stats.metrics, **statistics}
            completed[behavior], statistics = stats._replace(metrics=dict(sorted(metrics.items()))), {}
        return completed

    def state_dict(self) -> Arrays:
        """Returns the totals for a checkpoint. An env without metrics has none."""
        return {
            f"{STATE_PREFIX}{behavior}.{escaped(name)}": np.array(pair, np.float64)
            for behavior, by_name in self.totals.items()
            for name, pair in by_name.items()
        }

    def load_state_dict(self, saved: Arrays) -> None:
        """Takes its arrays from among those of `saved`."""
        for key, array in saved.items():
            if key.startswith(STATE_PREFIX):
                _, behavior, name = key.split(".")
                self.totals[behavior][unquote(name)] = float(array[0]), float(array[1])

    def _warn_of_absent_metrics(self) -> None:
        """Names each of `env.metrics` that no behavior has given, and each measure that its own has not."""
        given = set[str]().union(*self.totals.values())
        absent = {name: given for name in self._declared if name not in given}
        for behavior, measures in self.measures.items():
            of_behavior = set(self.totals[behavior])
            absent |= {name: of_behavior for name in measures if name not in of_behavior}
        for name, others in absent.items():
            warn(never_given(name, others))

    def _counts_as_zero(self, behavior: str, name: str) -> bool:
        """A name that has never appeared may be mistyped, and must not pass for 0."""
        return name in self.totals[behavior] and defaults_to_zero(name, self._declared)

    def _summarize(self, behavior: str) -> dict[str, Any]:
        """Returns this host's part, as JSON: its `episodes`, and the `metrics` that they gave."""
        values, count = [x.values for _, x in self._ended if x.behavior == behavior], self._counts[behavior]
        names = set[str]().union(*values)
        return {
            "episodes": count,
            "metrics": {x: total_and_count(x, values, count, self._declared) for x in names},
        }
