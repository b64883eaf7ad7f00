"""This module scores a model over many episodes, as `evaluate` reports it."""

from typing import Any

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.inference.actors import Actor, OnnxActor, Players
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import Step, run_episodes


def score(env: EpisodeEnv, players: Players, episodes: int, seed: int, sample: bool) -> dict[str, Any]:
    """Plays the episodes, and returns the figures of the focus.

    With several agents it adds `behaviors`, and with an opponent `wins`, `draws` and `losses`.
    """
    leads = np.zeros(episodes)  # by how much the focus's own side outscored the opponent's

    def add_lead(step: Step) -> None:
        gains = np.where(step.scored, 1, -1) * step.transitions[players.focus].reward
        leads[step.episodes[step.playing]] += gains.reshape(env.num_envs, -1).sum(1)[step.playing]

    results = run_episodes(env, players, episodes, seed, sample, add_lead if players.opponent else None)
    report = _summarize(results[players.focus])
    if env.splitter.agent_spec:
        report["behaviors"] = {
            name: {"player": _label(players.actors[name]), **_summarize(stats)}
            for name, stats in results.items()
        }
    if players.opponent:
        outcomes = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
        report |= {outcome: int(happened.sum()) for outcome, happened in outcomes.items()}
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
