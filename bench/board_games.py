"""Whether self-play learns tic-tac-toe and Connect Four, over three seeds.

    python -m bench.board_games [pgx] [pettingzoo] [connect_four]

Each run's last model plays with its most likely moves, half of its games as the first player.
"""

import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pgx

import ppo_jax as pj
from bench import features
from bench.features import Claim

GAMES, OPENING = 2000, 4  # of Connect Four, and the random moves that each begins with
_LINES = [
    {a, a + step, a + 2 * step}
    for a, step in ((0, 1), (3, 1), (6, 1), (0, 3), (1, 3), (2, 3), (0, 4), (2, 2))
]

Squares = frozenset[int]


def chance_of_losing(model: Path) -> float:
    """Returns that of a tic-tac-toe model against a random player, exactly: it walks through every game."""
    policy = pj.load_policy(model)

    def move(own: Squares, other: Squares) -> int:
        board = np.array([[x in own, x in other] for x in range(9)], np.int8).reshape(3, 3, 2)
        mask = ~board.any(2).ravel()
        is_pettingzoo = "obs.observation" in policy.inputs
        return int(
            policy({"observation": board, "action_mask": mask} if is_pettingzoo else board, mask, False)
        )

    @functools.cache
    def chance(own: Squares, other: Squares, is_to_move: bool) -> float:
        free = set(range(9)) - own - other
        if any(line <= other for line in _LINES):
            return 1.0
        if not free or any(line <= own for line in _LINES):
            return 0.0
        if is_to_move:
            return chance(own | {move(own, other)}, other, False)
        return sum(chance(own, other | {square}, True) for square in free) / len(free)

    return (chance(frozenset(), frozenset(), True) + chance(frozenset(), frozenset(), False)) / 2


def against_two_plies(model: Path) -> np.ndarray:
    """Returns the reward of a Connect Four model in each game against a search, played in Pgx itself.

    The search takes a win, and otherwise any move after which the model cannot win at once, at random.
    """
    game, policy, random = pgx.make("connect_four"), pj.load_policy(model), np.random.default_rng(0)

    def worth(state: pgx.State, move: jax.Array) -> jax.Array:
        """Returns the mover's reward after a move and the best reply."""
        after = game.step(state, move)
        replies = jax.vmap(lambda reply: game.step(after, reply).rewards[state.current_player])(jnp.arange(7))
        worst = jnp.where(after.legal_action_mask, replies, 1).min()
        return jnp.where(after.terminated, after.rewards[state.current_player], worst)

    search = jax.jit(jax.vmap(lambda state: jax.vmap(worth, (None, 0))(state, jnp.arange(7))))
    step, state = (
        jax.jit(jax.vmap(game.step)),
        jax.vmap(game.init)(jax.random.split(jax.random.key(0), GAMES)),
    )
    own_player, rewards = np.asarray(state.current_player) ^ np.arange(GAMES) % 2, np.zeros(GAMES)
    for ply in range(6 * 7):
        mask = np.asarray(state.legal_action_mask)
        merits = random.uniform(0, 0.5, mask.shape) + (np.asarray(search(state)) if ply >= OPENING else 0)
        moves = np.where(mask, merits, -np.inf).argmax(1)
        if ply >= OPENING:
            own_moves = policy(np.asarray(state.observation, np.float32), mask, sample=False)
            moves = np.where(state.current_player == own_player, own_moves, moves)
        state = step(state, moves)
        rewards += np.asarray(state.rewards)[np.arange(GAMES), own_player]
    return rewards


def _tic_tac_toe(folder: Path, env: str, steps: int) -> Iterator[Claim]:
    runs = features.train_alone(folder, f"env.id={env}", f"total_steps={steps}")
    chances = [chance_of_losing(run / "policy.onnx") for run in runs]
    what = f"`{env}`, {steps:,} steps: games lost to a random player"
    yield Claim(what, [f"{chance:.2%}" for chance in chances], max(chances) < 0.01)


def connect_four(folder: Path) -> Iterator[Claim]:
    runs, times, began = [], [], time.perf_counter()
    for run in features.train_alone(folder, "pgx_connect_four"):
        runs.append(run)
        times.append((time.perf_counter() - began) / 60)
        began = time.perf_counter()
    results = [against_two_plies(run / "policy.onnx") for run in runs]
    yield Claim(
        f"`pgx_connect_four`: wins and draws in {GAMES:,} games against a search of two plies",
        [f"{(rewards > 0).mean():.1%}, {(rewards == 0).mean():.1%}" for rewards in results],
        all((rewards > 0).mean() >= 0.8 for rewards in results),
    )
    yield Claim("The minutes that it took", [f"{minutes:.1f}" for minutes in times], max(times) <= 15)


PARTS = {
    "pgx": functools.partial(_tic_tac_toe, env="pgx:tic_tac_toe", steps=1_000_000),
    "pettingzoo": functools.partial(_tic_tac_toe, env="pettingzoo.classic.tictactoe_v3:env", steps=300_000),
    "connect_four": connect_four,
}

if __name__ == "__main__":
    sys.exit(features.main(PARTS, __doc__))  # type: ignore[arg-type]
