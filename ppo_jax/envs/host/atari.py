"""This module makes a seeded reset of an Atari game cheap."""

from typing import Any, cast

import gymnasium


class QuickReset(gymnasium.Wrapper):
    """This wrapper seeds an Atari game that steps frame by frame, without loading its ROM again.

    The emulator takes a seed only as it loads the ROM, which is many times slower than a reset. It needs the
    seed for sticky actions alone, so these are drawn here, at the same rate, from the env's `np_random`.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._game = cast(Any, env.unwrapped)
        self._sticky_probability = self._game.ale.getFloat("repeat_action_probability")
        self._game.ale.setFloat("repeat_action_probability", 0.0)
        env.reset(seed=0)
        self._start = self._game.ale.cloneState(include_rng=True)
        self._previous_action = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._game.ale.restoreState(self._start)
            gymnasium.Env.reset(self._game, seed=seed)  # which seeds `np_random`, and does nothing else
        self._previous_action = 0
        return self.env.reset(options=options)

    def step(self, action: Any) -> Any:
        if self._game.np_random.random() >= self._sticky_probability:
            self._previous_action = action
        return self.env.step(self._previous_action)
