"""Holds an opened JAX env, which steps inside the compiled program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ppo_jax.config.curriculum import Lesson
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.base import Env
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.envs.curriculum import LESSON, CurriculumWrapper
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.params import resolve_params
from ppo_jax.utils.json import array_to_json


@dataclasses.dataclass(frozen=True)
class JaxEnv:
    """A user's `Env` in batches, with its settings applied.

    Attributes:
        params: The traced params that the env's functions get.
        for_training, for_evaluation: The batches with the curriculum, and with `eval.params`.
    """

    env: Env
    info: EnvInfo
    params: Mapping[str, np.ndarray]
    for_training: EnvBatch
    for_evaluation: EnvBatch

    @classmethod
    def of(
        cls,
        env: Env,
        label: str,
        settings: EnvConfig,
        lessons: Sequence[Lesson],
        eval_params: Mapping[str, Any],
    ) -> Self:
        params = resolve_params(env, settings.params)

        def batch(wrapped: Env, **more_params: Any) -> EnvBatch:
            return EnvBatch(
                wrapped, params | more_params, settings.max_episode_steps, metrics=settings.metrics
            )

        plain = batch(env)
        splitter, limit = plain.splitter, plain.max_episode_steps
        info = EnvInfo(
            label,
            splitter.rosters,
            max_episode_steps=limit,
            dt=env.dt,
            action_names=env.action_names,
            action_areas=env.action_areas,
            shows_secrets=env.shows_secrets,
            metrics={
                name: x for reductions in splitter.metric_names.values() for name, x in reductions.items()
            },
            traceable=True,
            seeds_overlap=False,
            has_several_agents=bool(splitter.agent_spec),
            has_absent_agents=bool(splitter.agent_spec),
            has_teams=bool(splitter.agent_spec),
            can_copy=True,
            can_render=type(env).render is not Env.render,
            critic_only=env._critic_only,
            metadata={
                "env_params": {name: array_to_json(value) for name, value in params.items()},
                **({"env_randomize": True} if env._is_randomized else {}),
                "dt": None if env.dt is None else float(env.dt),
                "max_episode_steps": None if limit is None else int(limit),
            },
            state_bytes=plain.state_bytes,
            step_operations=plain.step_operations,
        )
        for_training = (
            batch(CurriculumWrapper(env, lessons, params), **{LESSON: np.int32(0)}) if lessons else plain
        )
        for_evaluation = plain
        if eval_params:  # each episode draws from them, as from a curriculum's only lesson
            lesson = Lesson(params=dict(eval_params))
            for_evaluation = batch(CurriculumWrapper(env, [lesson], params, "eval.params"))
        return cls(env, info, params, for_training, for_evaluation)

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """Returns the env for another run of the same program, whose `env.params` differ."""
        resolved = resolve_params(self.env, params)
        metadata = {
            **self.info.metadata,
            "env_params": {name: array_to_json(x) for name, x in resolved.items()},
        }
        return dataclasses.replace(
            self, params=resolved, info=dataclasses.replace(self.info, metadata=metadata)
        )

    def close(self) -> None:
        """It holds nothing to free."""
