"""Scoring a policy in Gymnasium envs of its own, so that evaluating leaves training as it is."""

from collections.abc import Callable

import numpy as np

from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.board import IDLE, RESET, SEEDS, STEP
from ppo_jax.envs.host.pool import Pool
from ppo_jax.evaluation import MAX_EPISODE_STEPS, Episodes, gained
from ppo_jax.training.host_acting import Actor


def play(
    pool: Pool,
    actor: Actor,
    turn: Callable[[np.ndarray], np.ndarray],
    settings: EvalConfig,
    limit: int | None,
) -> dict[str, Episodes]:
    """Episode i starts from `reset(seed=eval.seed + i)`."""
    assert settings.episodes is not None
    pool.open()
    board, words = pool.board, actor.inputs.zeros()
    given, agents = actor.inputs.views(words), actor.lineup.agents
    report = board.layouts.report.views(board.report_words)
    random = np.random.default_rng(settings.seed)
    lengths, sums = np.zeros(settings.episodes), {name: np.zeros((2, settings.episodes)) for name in agents}
    episode = np.arange(len(board.order))  # by row
    board.seed[:] = (settings.seed + episode) % SEEDS
    board.order[:] = np.where(episode < pool.count, RESET, IDLE)
    while board.order.any():
        pool.run()
        rows, was_reset = np.flatnonzero(board.order == STEP), board.order == RESET
        for name, transition in actor.transitions(report, board.final).items():
            sums[name][:, episode[rows]] += np.stack(gained(transition, len(episode))[:2])[:, rows]
            given[f"{name}/memory"][was_reset.repeat(agents[name])] = 0
        lengths[episode[rows]] += 1
        board.order[was_reset] = STEP
        ended = (board.terminated | board.truncated)[rows]
        endless = ~ended & (lengths[episode[rows]] >= (np.inf if limit else MAX_EPISODE_STEPS))
        if (done := rows[ended | endless]).size:
            board.next_seed(rows[endless])
            board.order[rows[endless]] = RESET
            episode[done] += pool.count
            board.order[episode >= settings.episodes] = IDLE

        words[: len(board.report_words)] = board.report_words
        for name in agents if settings.sample else ():  # without noise, the draw is the most likely action
            gumbel, normal = given[f"{name}/gumbel"], given[f"{name}/normal"]
            gumbel[...], normal[...] = random.gumbel(size=gumbel.shape), random.standard_normal(normal.shape)
        decided = turn(words)
        board.action_words[:] = decided[: len(board.action_words)]
        words[actor.memory_in] = decided[actor.memory_out]
    return {name: Episodes(own[0], own[1], {}) for name, own in sums.items()}
