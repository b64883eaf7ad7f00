"""Scores a model over many episodes, as `evaluate` reports it."""

from typing import get_args

import numpy as np

from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.base import HostEnv, episode_seed
from ppo_jax.envs.host.episodes import Episode, EpisodeStats
from ppo_jax.envs.host.metrics import Statistics
from ppo_jax.envs.metrics import PREFIX, never_given
from ppo_jax.errors import TrainingError
from ppo_jax.inference.actors import Actor, OnnxActor, Players
from ppo_jax.inference.episodes import EpisodeRunner, run_episodes
from ppo_jax.run.scoring import Round, round_episodes
from ppo_jax.utils.console import warn
from ppo_jax.utils.intervals import confidence_half_width

_HOST_SEED = 1_000_000  # beyond the episodes of any evaluation from the default `eval.seed`


def default_seed(episodes: int, in_training: EvalConfig | None, seeds_overlap: bool = True) -> int:
    """Returns a seed that has none of the episodes that training's evaluations played.

    Args:
        in_training: The settings of the run's evaluations, if the model has a run.
        seeds_overlap: As in `EnvInfo`.
    """
    rounds = [round_episodes(in_training, which) for which in get_args(Round)] if in_training else []
    if not seeds_overlap:
        return min({1, 2, 3, 4} - {seed for seed, _ in rounds})
    if in_training and in_training.episodes:
        played = episode_seed(in_training.seed, np.arange(sum(count for _, count in rounds)))
        if np.isin(episode_seed(_HOST_SEED, np.arange(episodes)), played).any():
            return int(played[-1]) + 1
    return _HOST_SEED


def score(env: HostEnv, players: Players, episodes: int, seed: int, sample: bool | None) -> dict[str, object]:
    """Plays the episodes, and returns the figures of the focus.

    With several agents it adds `behaviors`, and if an opponent has played, `wins`, `draws` and `losses`.
    """
    statistics, has_met_opponent = Statistics(), False

    def observe(runner: EpisodeRunner, ended: list[Episode]) -> None:
        nonlocal has_met_opponent
        has_met_opponent = runner.has_met_opponent
        statistics.add(env.statistics)

    played = {name: x for name, x in run_episodes(env, players, episodes, seed, sample, observe).items() if x}
    stats = {name: EpisodeStats.of(ended, env.info.metrics) for name, ended in played.items()}
    given = {name for of_behavior in stats.values() for name in of_behavior.metrics}
    for name in env.info.metrics:
        if name not in given:
            warn(never_given(name, given))
    if not len(stats[players.focus].returns):
        raise TrainingError(f"All {episodes:,} episodes ended in a fault of the env, so there is no score.")
    report = _summarize(stats[players.focus]) | {"sample": samples(players.actors.get(players.focus), sample)}
    report["episodes_cut"] = sum(episode.was_cut for episode in played[players.focus])
    report |= {PREFIX + name: value for name, value in statistics.values().items()}
    if env.info.has_several_agents or len(stats) > 1:
        report["behaviors"] = {
            name: {"player": _label(actor), **_summarize(stats[name]), "sample": samples(actor, sample)}
            for name, actor in ((name, players.actors.get(name)) for name in stats)
        }
    if has_met_opponent:
        leads = np.array([episode.lead for episode in played[players.focus] if not episode.has_faulted])
        outcomes = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
        report |= {outcome: int(happened.sum()) for outcome, happened in outcomes.items()}
    return report


def samples(actor: Actor | None, sample: bool | None) -> bool:
    """Returns whether an actor is a model that samples its actions, when it is asked with `sample`."""
    return isinstance(actor, OnnxActor) and actor.samples(sample)


def _summarize(stats: EpisodeStats) -> dict[str, object]:
    summary, half_width = stats.summary(), confidence_half_width(stats.returns)
    mean, interval = summary["episode_return"], None
    if half_width is not None and half_width < np.inf:
        interval = [mean - half_width, mean + half_width]
    return {**summary, "confidence_interval": interval}


def _label(actor: Actor | None) -> str:
    """Names one of the actors that `model_players` gives."""
    return f"step {actor.policy.step:,}" if isinstance(actor, OnnxActor) else "random"
