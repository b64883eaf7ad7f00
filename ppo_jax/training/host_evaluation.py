"""Scoring a policy in Gymnasium envs of its own, so that evaluating leaves training as it is."""

from collections.abc import Callable

import numpy as np

from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.board import IDLE, RESET, SEEDS, STEP
from ppo_jax.envs.host.pool import Pool
from ppo_jax.evaluation import MAX_EPISODE_STEPS, Episodes
from ppo_jax.training.host_acting import Actor


def play(
    pool: Pool,
    actor: Actor,
    turn: Callable[[np.ndarray], np.ndarray],
    settings: EvalConfig,
    limit: int | None,
) -> Episodes:
    """Episode i starts from `reset(seed=eval.seed + i)`."""
    assert settings.episodes is not None
    pool.open()
    board, words = pool.board, actor.inputs.zeros()
    given, memory = actor.inputs.views(words), actor.outputs.fields["memory"].words
    random = np.random.default_rng(settings.seed)
    returns, lengths = np.zeros((2, settings.episodes))
    episode = np.arange(len(board.order))  # by row
    board.seed[:] = (settings.seed + episode) % SEEDS
    board.order[:] = np.where(episode < pool.count, RESET, IDLE)
    while board.order.any():
        pool.run()
        rows, was_reset = np.flatnonzero(board.order == STEP), board.order == RESET
        returns[episode[rows]] += board.reward[rows]
        lengths[episode[rows]] += 1
        board.order[was_reset], given["memory"][was_reset] = STEP, 0
        ended = (board.terminated | board.truncated)[rows]
        endless = ~ended & (lengths[episode[rows]] >= (np.inf if limit else MAX_EPISODE_STEPS))
        if (done := rows[ended | endless]).size:
            board.next_seed(rows[endless])
            board.order[rows[endless]] = RESET
            episode[done] += pool.count
            board.order[episode >= settings.episodes] = IDLE

        words[: len(board.report_words)] = board.report_words
        if settings.sample:  # without noise, the action that is drawn is the most likely one
            given["gumbel"][...] = random.gumbel(size=given["gumbel"].shape)
            given["normal"][...] = random.standard_normal(given["normal"].shape)
        decided = turn(words)
        board.action_words[:] = decided[: len(board.action_words)]
        words[actor.inputs.fields["memory"].words] = decided[memory]
    return Episodes(returns, lengths, {})
