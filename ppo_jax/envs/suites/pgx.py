"""Adapts Pgx's board and card games, whose ids are `pgx:NAME`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.base import Behavior, Env, EnvParams, MultiAgentEnv, TimeStep
from ppo_jax.envs.suites import check_kwargs
from ppo_jax.envs.suites.pgx_pictures import PICTURES

PLAYER = "player"  # the behavior of a game with several
_ACTION_NAMES = {"2048": ("left", "up", "right", "down")}


def tasks() -> list[str]:
    return list(pgx.available_envs())


def make(task: str, /, **kwargs: Any) -> Env:
    check_kwargs(f"pgx:{task}", kwargs, known=())
    game = pgx.make(task)  # type: ignore[arg-type]
    if task in PICTURES:
        return DrawnPgxGame(game)
    return PgxGame(game) if game.num_players > 1 else PgxPuzzle(game)


def _spaces(game: pgx.Env) -> tuple[Box, Discrete]:
    state = jax.eval_shape(game.init, jax.random.key(0))
    shape, choices = state.observation.shape, Discrete(len(state.legal_action_mask))
    return (Box(0, 1, shape) if state.observation.dtype == bool else Box(-np.inf, np.inf, shape)), choices


def _obs(state: pgx.State) -> jax.Array:
    return state.observation.astype(jnp.float32)


class PgxGame(MultiAgentEnv):
    """A game whose players take turns. Each sees it from its own side, so all share one policy."""

    def __init__(self, game: pgx.Env) -> None:
        self._game = game
        self.behaviors = {PLAYER: Behavior(*_spaces(game), game.num_players)}

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[pgx.State, dict[str, TimeStep]]:
        return self._reported(self._game.init(key))

    def step(
        self, key: jax.Array, state: pgx.State, action: Any, params: EnvParams
    ) -> tuple[pgx.State, dict[str, TimeStep]]:
        return self._reported(self._game.step(state, action[PLAYER][state.current_player], key))

    def _reported(self, state: pgx.State) -> tuple[pgx.State, dict[str, TimeStep]]:
        obs = _obs(state)  # the mover's. The others' rows are not read.
        time_step = TimeStep(
            jnp.broadcast_to(obs, (self._game.num_players, *obs.shape)),
            state.rewards,
            state.terminated,
            action_mask=state.legal_action_mask,
            to_move=state.current_player,
        )
        return state, {PLAYER: time_step}


class DrawnPgxGame(PgxGame):
    """A game that has a picture, and names for its actions."""

    def __init__(self, game: pgx.Env) -> None:
        super().__init__(game)
        self._picture = PICTURES[game.id]()
        self.action_names, self.action_areas = self._picture.action_names, self._picture.action_areas

    def render(self, state: pgx.State, params: EnvParams) -> np.ndarray:
        return self._picture.render(state)


class PgxPuzzle(Env):
    """A game for one player: 2048, or one of MinAtar's."""

    def __init__(self, game: pgx.Env) -> None:
        self._game = game
        self.observation_space, self.action_space = _spaces(game)
        self.action_names = _ACTION_NAMES.get(game.id)

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[pgx.State, TimeStep]:
        return self._reported(self._game.init(key))

    def step(
        self, key: jax.Array, state: pgx.State, action: Any, params: EnvParams
    ) -> tuple[pgx.State, TimeStep]:
        return self._reported(self._game.step(state, action, key))

    def _reported(self, state: pgx.State) -> tuple[pgx.State, TimeStep]:
        mask = state.legal_action_mask
        return state, TimeStep(_obs(state), state.rewards[0], state.terminated, action_mask=mask)
