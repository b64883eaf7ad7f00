"""This module adapts ALE's own vector env, with the standard treatment of lives, rewards and FIRE.

ALE is asked for whole games and raw rewards, so that scores are those of whole games. The learner alone sees
clipped rewards, and an ending at each lost life.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_jax.config.schema import Config, EnvConfig
from ppo_jax.envs.batched.base import Decisions, Endings, Exchange, take_rows
from ppo_jax.envs.batched.vector import GymnasiumVectorAdapter
from ppo_jax.errors import UsageError, suggest
from ppo_jax.spaces import AGENT

_FIXED = ("num_envs", "batch_size", "autoreset_mode", "life_loss_info", "continuous")


class AtariAdapter(GymnasiumVectorAdapter):
    """An AtariAdapter is `ale-vector:GAME`. After a lost life its agent waits while FIRE is pressed."""

    def __init__(self, game: str, label: str, settings: EnvConfig, num_envs: int, seed: int) -> None:
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        rom, roms = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", game).lower(), ale_py.roms.get_all_rom_ids()
        if rom not in roms:
            raise UsageError(f"ALE has no game {game}. {suggest(rom, roms)}")
        kwargs: dict[str, Any] = dict(settings.kwargs)
        if fixed := [name for name in _FIXED if name in kwargs]:
            raise UsageError(f"env.kwargs.{fixed[0]} cannot be set for {label}. Leave it out.")
        self.clips_rewards = kwargs.pop("reward_clipping", True)
        self._ends_at_lost_life = kwargs.pop("episodic_life", True)
        env = ale_py.AtariVectorEnv(rom, num_envs, reward_clipping=False, episodic_life=False, **kwargs)
        super().__init__(env, label, settings, seed)
        self.action_names = names = [action.name for action in env.ale.get_action_set()]
        self._fire = names.index("FIRE") if "FIRE" in names and kwargs.get("use_fire_reset", True) else 0
        self._lives = np.zeros(num_envs, np.int32)
        self._is_firing = np.zeros(num_envs, bool)

    def defaults(self, config: Config) -> dict[str, Any]:
        return {"eval": {"episodes": 10}}  # a game takes thousands of steps

    def _reset(self) -> Exchange:
        self._lives[:], self._is_firing[:] = 0, False
        return super()._reset()

    def _step(self) -> Exchange:
        actions = np.where(self._is_firing, self._fire, self._actions["action"])
        frames, reward, terminated, truncated, info = self._env.step(actions)
        obs, reward, is_over = {"obs": frames}, reward.astype(np.float64), terminated | truncated
        lost_life = (info["lives"] < self._lives) & ~is_over & self._ends_at_lost_life
        self._lives = np.where(is_over, 0, info["lives"])
        self._is_firing, self._is_resetting = lost_life, is_over

        endings: Mapping[str, Endings] = {}
        if len(slots := np.flatnonzero(is_over | lost_life)):
            is_truncated = (truncated & ~terminated)[slots]
            endings = {
                AGENT: Endings(slots, take_rows(obs, slots), reward[slots], is_truncated, lost_life[slots])
            }
        slots = self._deciding = np.flatnonzero(~(is_over | lost_life))
        decisions = Decisions(slots, take_rows(obs, slots), None, reward[slots])
        return Exchange(endings, {AGENT: decisions} if len(slots) else {})
