"""Ranks the checkpoints of self-play by games against the pool.

The pool grows stronger, so results against it at two times do not compare. So the best checkpoint so far, the
champion, plays the same games as the new one. The new score is the champion's, plus the difference between
their returns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.policy.policy import Weights
from ppo_jax.run import checkpoints, index, named_arrays
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import Row
from ppo_jax.run.scoring import round_episodes
from ppo_jax.training import rows
from ppo_jax.training.programs.base import Match, Snapshot, TrainingSetup

_MOST_OPPONENTS = 8  # of a larger pool, spread evenly over it


class _Player(NamedTuple):
    weights: dict[str, Weights]
    sampled: frozenset[str]


class Champion:
    """Holds the weights of a run's best checkpoint, which a resumed run reads from the disk.

    Args:
        config: The run's, which may differ from that of a program that it shares.
        kept: The run's checkpoints.
    """

    def __init__(self, setup: TrainingSetup, config: Config, kept: Sequence[Checkpoint]) -> None:
        assert setup.self_play
        self._setup, self._config = setup, config
        self._sides = setup.self_play.sides
        self._size = setup.self_play.settings.pool_size
        scored = rows.scored_behaviors(config, setup.exporters)
        self._scored = [name for name in self._sides.behaviors if name in scored] or self._sides.behaviors
        self._player: _Player | None = None
        self._score = 0.0
        best = index.best(kept) if config.checkpoint.keep_best else None
        if best and best.score is not None and setup.env.info.can_copy:
            sampled = frozenset(name for name, samples in best.record.sample.items() if samples)
            self._player, self._score = _Player(self._weights(checkpoints.read(best)), sampled), best.score

    def challenge(
        self, snapshot: Snapshot, sampled: frozenset[str], play: Callable[[Match], Mapping[str, EpisodeStats]]
    ) -> tuple[float | None, Row]:
        """Returns a checkpoint's score, and the figures for its row."""
        challenger = _Player(self._weights(snapshot), sampled)

        def mean_return(player: _Player) -> float:
            played = ((play(match), names) for match, names in self._matches(player, challenger, snapshot))
            returns = [stats[name].summary()["episode_return"] for stats, names in played for name in names]
            return float(np.mean(returns))

        figures = {"pool_return": mean_return(challenger)}
        if self._player:
            figures["best_pool_return"] = mean_return(self._player)
        score = self._score + figures["pool_return"] - figures.get("best_pool_return", 0.0)
        return (score if np.isfinite(score) else None), figures

    def consider(self, snapshot: Snapshot, sampled: frozenset[str], score: float | None) -> None:
        """Takes a checkpoint whose evaluation is complete for the champion, if it ranks first."""
        if score is None or not self._config.checkpoint.keep_best:
            return
        if not self._player or score >= self._score:
            self._player, self._score = _Player(self._weights(snapshot), sampled), score

    def rating(self, snapshot: Snapshot) -> float:
        """Returns the score for an env with no copy to play in: the mean Elo rating of training."""
        return float(np.mean([np.asarray(snapshot[self._prefix(name) + "rating"]) for name in self._scored]))

    def _matches(
        self, player: _Player, latest: _Player, snapshot: Snapshot
    ) -> Iterator[tuple[Match, list[str]]]:
        """Yields each side's matches against the other's snapshots, with the behaviors that they score."""
        sides, settings = self._sides, self._config.eval
        first_seed = sum(round_episodes(settings, "test"))  # past the episodes of all rounds
        places = np.linspace(0, self._size - 1, min(self._size, _MOST_OPPONENTS)).round().astype(int)
        for number, place in enumerate(places.tolist()):
            seed = (first_seed + number * (settings.episodes or 1)) % 2**32
            for own, other in {sides.first: sides.second, sides.second: sides.first}.items():
                if not (names := [name for name in own if name in self._scored]):
                    continue
                weights = latest.weights | {name: player.weights[name] for name in own}
                sampled = latest.sampled.difference(own) | player.sampled.intersection(own)
                past = {name: self._past(snapshot, name, place) for name in other}
                if sides.two_sided:
                    yield Match(weights, sampled, past[sides.two_sided], seed), names
                else:
                    yield Match(weights | past, sampled.union(other), None, seed), names

    def _weights(self, arrays: Snapshot) -> dict[str, Weights]:
        on_host = {name: np.asarray(x) for name, x in arrays.items() if ".weights." in name}
        return {name: exporter.weights(on_host) for name, exporter in self._setup.exporters.items()}

    def _past(self, snapshot: Snapshot, behavior: str, place: int) -> Weights:
        stacked, single = self._prefix(behavior) + "pool.", named_arrays.weights_prefix(behavior)
        arrays = {
            single + name.removeprefix(stacked): np.asarray(x)[place]
            for name, x in snapshot.items()
            if name.startswith(stacked)
        }
        return self._setup.exporters[behavior].weights(arrays)

    def _prefix(self, behavior: str) -> str:
        return named_arrays.pool_prefix(None if self._sides.two_sided else behavior)
