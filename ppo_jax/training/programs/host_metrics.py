"""This module averages the metrics of host envs' episodes for the logs, and gives them to a curriculum.

Their names are not known when the program is compiled, so they stay on the host.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.config.schema import Config
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.host.base import StateDict
from ppo_jax.envs.host.metrics import EpisodeMetrics, total_and_count
from ppo_jax.envs.metrics import PREFIX, defaults_to_zero, never_given
from ppo_jax.run.named_arrays import escaped
from ppo_jax.training.programs.base import AllGather
from ppo_jax.utils.console import warn

STATE_PREFIX = "metrics."  # of its arrays, which a checkpoint holds beside the envs' own

# By behavior and name, for every metric that has ever appeared: its sum, and the number of episodes.
Totals = dict[str, dict[str, tuple[float, float]]]
EndedEpisodes = Sequence[tuple[int, EpisodeMetrics]]  # each with the step of the rollout that ended it
Measures = dict[str, dict[str, Any]]  # by behavior and name: see `HostEnvMetrics.measures`


class HostEnvMetrics:
    """HostEnvMetrics holds the totals of the env's metrics since the last logged row, over all hosts.

    Args:
        num_envs: Those of this host.

    Attributes:
        totals: As of the last iteration.
        measures: For each behavior, the metrics that a curriculum measures, as `[steps, agents]` of the
            last rollout. Where an episode ended they hold its value, or NaN if it has none.
    """

    def __init__(
        self, config: Config, splitter: BehaviorSplitter, num_envs: int, all_gather: AllGather
    ) -> None:
        assert config.ppo.rollout_steps and config.env.num_envs
        self._declared, self._splitter, self._all_gather = config.env.metrics, splitter, all_gather
        self.totals: Totals = {behavior: {} for behavior in splitter.agents}
        measured = [
            (until.behavior or next(iter(splitter.agents)), until.measure.removeprefix(PREFIX))
            for until in (lesson.until for lesson in config.curriculum)
            if until and until.measure.startswith(PREFIX)
        ]
        self.measures = {
            behavior: {
                name: np.full((config.ppo.rollout_steps, num_envs * agents), np.nan, np.float32)
                for whose, name in measured
                if whose == behavior
            }
            for behavior, agents in splitter.agents.items()
        }
        self._has_checked_names = False
        self._episodes_until_check = config.env.num_envs * sum(splitter.agents.values())

    def add_rollout(self, episodes: EndedEpisodes, env_ended: np.ndarray) -> Totals:
        """Fills `measures`, and returns the totals with a rollout's episodes, for `end_iteration`.

        Args:
            env_ended: Where an env's episode ended, bool `[steps, envs]`.
        """
        hosts = self._all_gather(self._summarize(episodes, env_ended))
        totals: Totals = {}
        for behavior, before in self.totals.items():
            num_episodes = sum(host[behavior]["episodes"] for host in hosts)
            self._episodes_until_check -= num_episodes
            totals[behavior] = {}
            for name in sorted(set(before).union(*(host[behavior]["metrics"] for host in hosts))):
                parts = [host[behavior]["metrics"].get(name, (0.0, 0)) for host in hosts]
                total, count = map(sum, zip(*parts, strict=True))
                count = num_episodes if defaults_to_zero(name, self._declared) else count
                old_total, old_count = before.get(name, (0.0, 0.0))
                totals[behavior][name] = old_total + total, old_count + count
        self._fill_measures(episodes, totals)
        return totals

    def end_iteration(self, totals: Totals, is_logged: bool) -> dict[str, Any]:
        """Keeps what `add_rollout` returned, and returns the means as entries of `Metrics`."""
        self.totals = {x: dict.fromkeys(totals[x], (0.0, 0.0)) for x in totals} if is_logged else totals
        if self._episodes_until_check <= 0 and not self._has_checked_names:
            self._has_checked_names = True
            self._warn_of_absent_metrics()
        return {
            f"{behavior}/{PREFIX}{name}": np.array([total / count if count else math.nan])
            for behavior, by_name in totals.items()
            for name, (total, count) in by_name.items()
        }

    def with_zeros(self, played: Mapping[str, EpisodeStats]) -> dict[str, EpisodeStats]:
        """Adds to an evaluation the metrics that only training has seen, where their absence means 0."""
        completed = {}
        for behavior, stats in played.items():
            names = [name for name in self.totals[behavior] if defaults_to_zero(name, self._declared)]
            metrics = {**dict.fromkeys(names, np.zeros(len(stats.returns))), **stats.metrics}
            completed[behavior] = stats._replace(metrics=dict(sorted(metrics.items())))
        return completed

    def state_dict(self) -> StateDict:
        """Returns the totals for a checkpoint. An env without metrics has none."""
        return {
            f"{STATE_PREFIX}{behavior}.{escaped(name)}": np.array(pair, np.float64)
            for behavior, by_name in self.totals.items()
            for name, pair in by_name.items()
        }

    def load_state_dict(self, saved: StateDict) -> None:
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

    def _summarize(self, episodes: EndedEpisodes, env_ended: np.ndarray) -> dict[str, Any]:
        """Returns this host's part, as JSON: by behavior, its `episodes` and the `metrics` that they gave."""
        summary = {}
        for behavior in self.totals:
            values = [episode.values for _, episode in episodes if episode.behavior == behavior]
            # A single agent's episode is reported only if it gave a metric.
            count = len(values) if self._splitter.agent_spec else int(env_ended.sum())
            names = set[str]().union(*values)
            metrics = {name: total_and_count(name, values, count, self._declared) for name in names}
            summary[behavior] = {"episodes": count, "metrics": metrics}
        return summary

    def _fill_measures(self, episodes: EndedEpisodes, totals: Totals) -> None:
        for behavior, by_name in self.measures.items():
            for name, array in by_name.items():
                # A name that has never appeared may be mistyped, and must not pass for 0.
                is_zero = name in totals[behavior] and defaults_to_zero(name, self._declared)
                array[...] = 0.0 if is_zero else np.nan
        for step, (row, behavior, agent, values) in episodes:
            for name, array in self.measures[behavior].items():
                if name in values:
                    array[step, row * self._splitter.agents[behavior] + agent] = values[name]
