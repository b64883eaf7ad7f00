"""A Gymnasium env as a `World`."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from ppo_jax.config.env import EnvConfig
from ppo_jax.envs.host.board import Layouts
from ppo_jax.envs.host.pool import Placement
from ppo_jax.envs.host.probe import probe
from ppo_jax.envs.host.recipe import Recipe
from ppo_jax.envs.lineup import Lineup
from ppo_jax.errors import UsageError
from ppo_jax.training.host_program import HostProgram
from ppo_jax.training.program import Program, Setup

MAX_ENVS = 4096  # each is a Python object that steps by itself


class HostWorld:
    """
    Args:
        env: One copy, to look at and close.
        in_python: See `Placement`.
    """

    on_host = True
    step_operations = 0

    def __init__(self, recipe: Recipe, env: gymnasium.Env, settings: EnvConfig, in_python: bool) -> None:
        found = probe(env, recipe.label, settings.timeout_seconds)
        if (settings.num_envs or 0) > MAX_ENVS:
            raise UsageError(
                f"env.num_envs={settings.num_envs:,} is past the limit of {MAX_ENVS:,} for a Gymnasium env. "
                "Lower it: 8 to 64 is usual."
            )
        self._placement = Placement(recipe, found, settings.workers, settings.timeout_seconds, in_python)
        self.lineup = Lineup(found.spec, (), found.roster)
        self.params: Mapping[str, Any] = {}
        self.max_episode_steps = found.max_episode_steps
        self.state_bytes = 4 * Layouts(found.spec, 1).size

    def facts(self) -> dict[str, Any]:
        recipe, found = self._placement.recipe, self._placement.probe
        return {
            "env_kwargs": dict(recipe.kwargs),
            "env_params": dict(recipe.params) or None,
            "env_wrappers": list(recipe.wrappers),
            "env_stack": found.stack,
            "dt": found.dt,
            "max_episode_steps": found.max_episode_steps,
        }

    def program(self, setup: Setup) -> Program:
        return HostProgram(setup, self._placement, self.lineup)
