"""Gives a host env its params, as the options of its reset."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from ppo_jax.config.samplers import Sampler


class ResetOptionsWrapper(gymnasium.Wrapper):
    """Passes `env.params`, and those of the curriculum's lesson, to `reset(options=...)`.

    A lesson's values are drawn from the episode's seed, so that a replay gets the same ones.

    Attributes:
        lesson: The lesson of the next reset, counted from 1. With 0, the env gets `params` alone.
    """

    def __init__(
        self, env: gymnasium.Env, params: Mapping[str, Any], lessons: Sequence[Mapping[str, Any]]
    ) -> None:
        super().__init__(env)
        self.lesson, self._params = 0, params
        self._samplers = [
            {name: Sampler.of(value) for name, value in sorted(lesson.items())} for lesson in ({}, *lessons)
        ]

    def __str__(self) -> str:
        """Returns the name under which runs and models list this wrapper in `env_stack`."""
        return f"<WithOptions{self.env}>"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        random = np.random.default_rng([seed or 0, 1])  # apart from the stream that the env makes of its seed
        drawn = {name: sampler.draw(random) for name, sampler in self._samplers[self.lesson].items()}
        options = copy.deepcopy({**self._params, **drawn, **(options or {})})  # the env may change them
        return self.env.reset(seed=seed, options=options or None)
