"""Wraps a single Atari env, for cheap seeded resets and for its raw score."""

from typing import Any, cast

import gymnasium

from ppo_jax.envs.host.wrappers import layers


class QuickReset(gymnasium.Wrapper):
    """Seeds an Atari game that steps frame by frame, without loading its ROM again.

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


class RawScore(gymnasium.Wrapper):
    """Sits below all other wrappers, and counts the game's own points, whatever those do to its rewards."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._points = 0.0
        self.has_ended = False  # whether the game was over, or was reset, at or since the last `take`

    @staticmethod
    def applies_to(env: gymnasium.Env) -> bool:
        return type(env.unwrapped).__module__.startswith("ale_py") and env is not env.unwrapped

    @classmethod
    def inside(cls, env: gymnasium.Env) -> "RawScore":
        """Puts one between an env's innermost wrapper and its game."""
        innermost = layers(env)[-2]
        innermost.env = cls(innermost.env)
        return innermost.env

    def take(self) -> float:
        """Returns the points since the last call, or since the game began."""
        points, self._points = self._points, 0.0
        self.has_ended = cast(Any, self.env).ale.game_over()
        return points

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._points, self.has_ended = 0.0, True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._points += float(result[1])
        return result
