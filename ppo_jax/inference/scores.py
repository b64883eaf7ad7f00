"""This module scores a model over many episodes, as `evaluate` reports it."""

from typing import Any

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.batched.episodes import Statistics
from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.metrics import PREFIX, never_given
from ppo_jax.inference.actors import Actor, OnnxActor, Players
from ppo_jax.inference.batched import BatchedPlayer, play_episodes
from ppo_jax.inference.envs import EpisodeEnv, JaxEpisodeEnv
from ppo_jax.inference.episodes import Step, run_episodes
from ppo_jax.utils.console import warn

_HOST_SEED = 1_000_000  # beyond the episodes of any evaluation from the default `eval.seed`


def default_seed(env: EpisodeEnv, episodes: int, in_training: EvalConfig | None) -> int:
    """Returns a seed that has none of the episodes by which training chose its best checkpoint.

    Each seed of a JAX env has episodes of its own. A host env's are consecutive, so near seeds share them.

    Args:
        in_training: The settings of the run's evaluations, if the model has a run.
    """
    if isinstance(env, JaxEpisodeEnv):
        return 2 if in_training and in_training.seed == 1 else 1
    if in_training and in_training.episodes:
        played = episode_seed(in_training.seed, np.arange(in_training.episodes))
        if np.isin(episode_seed(_HOST_SEED, np.arange(episodes)), played).any():
            return int(played[-1]) + 1
    return _HOST_SEED


def score(env: EpisodeEnv, players: Players, episodes: int, seed: int, sample: bool) -> dict[str, Any]:
    """Plays the episodes, and returns the figures of the focus.

    With several agents it adds `behaviors`, and with an opponent `wins`, `draws` and `losses`.
    """
    leads = np.zeros(episodes)  # by how much the focus's own side outscored the opponent's
    was_cut = np.zeros(episodes, bool)

    def count(step: Step) -> None:
        was_cut[step.episodes[step.cut]] = True
        if players.opponent:
            gains = np.where(step.scored, 1, -1) * step.transitions[players.focus].reward
            leads[step.episodes[step.playing]] += gains.reshape(env.num_envs, -1).sum(1)[step.playing]

    results = run_episodes(env, players, episodes, seed, sample, count)
    given = {name for stats in results.values() for name in stats.metrics}
    for name in env.declared_metrics:
        if name not in given:
            warn(never_given(name, given))
    report = _summarize(results[players.focus]) | {"episodes_cut": int(was_cut.sum())}
    if env.splitter.agent_spec:
        report["behaviors"] = {
            name: {"player": _label(players.actors[name]), **_summarize(stats)}
            for name, stats in results.items()
        }
    if players.opponent:
        outcomes = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
        report |= {outcome: int(happened.sum()) for outcome, happened in outcomes.items()}
    return report


def score_batched(player: BatchedPlayer, focus: str, episodes: int, sample: bool) -> dict[str, Any]:
    """Does what `score` does, in a batched env."""
    statistics = Statistics()
    played = play_episodes(
        player, focus, episodes, sample, lambda turn: statistics.add(turn.exchange.statistics)
    )
    report = _summarize(played.stats[focus]) | {"episodes_cut": played.cut}
    report |= {PREFIX + name: value for name, value in statistics.values().items()}
    if len(played.stats) > 1:
        steps = {name: f"step {policy.step:,}" for name, policy in player.policies.items()}
        report["behaviors"] = {
            name: {"player": steps.get(name, "random"), **_summarize(stats)}
            for name, stats in played.stats.items()
        }
    return report


def confidence_half_width(returns: np.ndarray) -> float | None:
    """Returns half the width of the mean's 95% confidence interval, by Student's t. None for one return."""
    from scipy.special import stdtrit

    if (count := len(returns)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975) * np.std(returns, ddof=1, dtype=np.float64) / count**0.5)


def _summarize(stats: EpisodeStats) -> dict[str, Any]:
    summary, half_width = stats.summary(), confidence_half_width(stats.returns)
    mean, interval = summary["episode_return"], None
    if half_width is not None and half_width < np.inf:
        interval = [mean - half_width, mean + half_width]
    return summary | {"confidence_interval": interval}


def _label(actor: Actor) -> str:
    """Names one of the actors that `model_players` gives."""
    return f"step {actor.policy.step:,}" if isinstance(actor, OnnxActor) else "random"
