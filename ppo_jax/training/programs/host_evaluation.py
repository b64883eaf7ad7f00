"""Scoring a policy in Gymnasium envs of its own, so that evaluating leaves training as it is."""

from collections.abc import Callable

import numpy as np

from ppo_jax.algo.evaluate import MAX_EPISODE_STEPS, EpisodeStats, step_stats
from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.buffers import IDLE, RESET, SEEDS, STEP
from ppo_jax.envs.host.pool import EnvPool
from ppo_jax.training.programs.host_actor import HostActor


def play(
    pool: EnvPool,
    actor: HostActor,
    turn: Callable[[np.ndarray], np.ndarray],
    settings: EvalConfig,
    limit: int | None,
) -> dict[str, EpisodeStats]:
    """Episode i starts from `reset(seed=eval.seed + i)`."""
    assert settings.episodes is not None
    pool.open()
    buffers, words = pool.buffers, actor.inputs.zeros()
    given, agents = actor.inputs.views(words), actor.splitter.agents
    report = buffers.layouts.report.views(buffers.report_words)
    random = np.random.default_rng(settings.seed)
    lengths, sums = np.zeros(settings.episodes), {name: np.zeros((2, settings.episodes)) for name in agents}
    episode = np.arange(len(buffers.order))  # by row
    buffers.seed[:] = (settings.seed + episode) % SEEDS
    buffers.order[:] = np.where(episode < pool.count, RESET, IDLE)
    while buffers.order.any():
        pool.run()
        rows, was_reset = np.flatnonzero(buffers.order == STEP), buffers.order == RESET
        for name, transition in actor.transitions(report, buffers.final).items():
            sums[name][:, episode[rows]] += np.stack(step_stats(transition, len(episode))[:2])[:, rows]
            given[f"{name}/memory"][was_reset.repeat(agents[name])] = 0
        lengths[episode[rows]] += 1
        buffers.order[was_reset] = STEP
        ended = (buffers.terminated | buffers.truncated)[rows]
        endless = ~ended & (lengths[episode[rows]] >= (np.inf if limit else MAX_EPISODE_STEPS))
        if (done := rows[ended | endless]).size:
            buffers.next_seed(rows[endless])
            buffers.order[rows[endless]] = RESET
            episode[done] += pool.count
            buffers.order[episode >= settings.episodes] = IDLE

        words[: len(buffers.report_words)] = buffers.report_words
        for name in agents if settings.sample else ():  # without noise, the draw is the most likely action
            gumbel, normal = given[f"{name}/gumbel"], given[f"{name}/normal"]
            gumbel[...], normal[...] = random.gumbel(size=gumbel.shape), random.standard_normal(normal.shape)
        decided = turn(words)
        buffers.action_words[:] = decided[: len(buffers.action_words)]
        words[actor.memory_in] = decided[actor.memory_out]
    return {name: EpisodeStats(own[0], own[1], {}) for name, own in sums.items()}
