"""Adapts ALE's and EnvPool's own vector envs, so that an Atari game is scored raw and whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_jax.envs.adapters.vector import GymnasiumVectorAdapter
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils.console import warn

# ALE's arguments for whole games and raw rewards.
RAW: dict[str, Any] = {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}
IS_RAW = "is_raw"  # among those of a spec: the env was made with `RAW`, and the others say how to treat it
_DEFAULTS = {"eval": {"episodes": 10}}  # a game takes thousands of steps


def rom_of(game: str, roms: Sequence[str]) -> str:
    """Returns the ROM of a game, which may be named as in `ALE/UpNDown-v5` or as the ROM `up_n_down`."""
    by_letters = {rom.replace("_", ""): rom for rom in roms}
    if (rom := by_letters.get(game.replace("_", "").lower())) is None:
        names = [rom.title().replace("_", "") for rom in roms]
        raise UsageError(f"ALE has no game {game}. {suggest(game, names)}")
    return rom


class AleAdapter(GymnasiumVectorAdapter):
    """Presents an `AtariVectorEnv`, which is asked for whole games and raw rewards.

    The treatment that its arguments ask for is applied here, so the learner alone sees clipped rewards and an
    ending at each lost life. After one, the agent waits for a step while FIRE is pressed.
    """

    def _prepare(self) -> None:
        game = self._env.unwrapped
        self._own_emulator = game.ale
        self._arguments = arguments = dict(game.spec.kwargs) if game.spec else None
        self._clips_rewards = arguments is not None and arguments.get("reward_clipping", True)
        self._ends_at_lost_life = arguments is not None and any(
            arguments.get(name) for name in ("episodic_life", "life_loss_info")
        )
        if arguments is None:
            warn(
                f"{self._origin.factory.label} does not say how it was made, so its scores are as it gives "
                "them: clipped, unless it has reward_clipping=False. Make it with gymnasium.make_vec, or use "
                "ale-vector:GAME."
            )
        elif (self._clips_rewards or self._ends_at_lost_life) and not arguments.pop(IS_RAW, False):
            arguments.pop("vectorization_mode", None)
            game.ale = type(game)(**arguments | RAW | {"num_envs": game.num_envs}).ale
        self._action_names = names = [action.name for action in game.ale.get_action_set()]
        self._fire = (
            names.index("FIRE") if "FIRE" in names and (arguments or {}).get("use_fire_reset", True) else 0
        )
        self._lives = np.zeros(game.num_envs, np.int32)

    def _facts(self) -> dict[str, Any]:
        arguments = self._arguments or {}
        frames_per_step = arguments.get("frameskip", 4)
        return {
            "max_episode_steps": arguments.get("max_num_frames_per_episode", 108_000) // frames_per_step,
            "dt": frames_per_step / 60,
            "action_names": None if self._env.unwrapped.continuous else self._action_names,
            "has_absent_agents": True,
            "has_own_score": True,
            "defaults": _DEFAULTS,
        }

    def _reset_envs(self, seed: int) -> tuple[Any, object]:
        self._lives[:] = 0
        return super()._reset_envs(seed)

    def _step_envs(self) -> None:
        buffers = self._buffers
        if not self._env.unwrapped.continuous:
            buffers.actions["action"][~buffers.decides] = self._fire  # an env that is reset ignores it
        super()._step_envs()
        if self._clips_rewards:
            np.sign(buffers.reward, out=buffers.reward)
        buffers.terminated |= self._lost_life
        buffers.decides[:] = ~(self._lost_life | buffers.done & (self._mode == AutoresetMode.NEXT_STEP))

    def _score(self, info: Mapping[str, Any], infos: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        self._lost_life = (info["lives"] < self._lives) & ~self._buffers.done & self._ends_at_lost_life
        self._lives = np.where(self._buffers.done, 0, info["lives"])

    def close(self) -> None:
        if self._env is not None:
            self._env.unwrapped.ale = self._own_emulator
        super().close()


class EnvPoolAdapter(GymnasiumVectorAdapter):
    """Presents an env of EnvPool, whose seed is fixed when it is made. For Atari, its info has the score."""

    _takes_seed = False

    def _facts(self) -> dict[str, Any]:
        config = self._env.unwrapped.config
        atari = {"has_own_score": True, "defaults": _DEFAULTS} if "episodic_life" in config else {}
        limit = config["max_episode_steps"]
        return super()._facts() | atari | {"max_episode_steps": limit if limit < 2**31 - 1 else None}

    def _score(self, info: Mapping[str, Any], infos: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        if self.info.has_own_score:
            self._buffers.score[:] = info["reward"]
            self._buffers.done[:] = self._buffers.truncated | (info["terminated"] > 0) & self._buffers.done
