"""Gives a JAX env the params of the curriculum's current lesson."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.config.curriculum import Lesson
from ppo_jax.config.samplers import Sampler
from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import check_name, convert_param
from ppo_jax.errors import UsageError

LESSON = "ppo_jax.lesson"  # the extra param that holds the index of the current lesson


class CurriculumEnvState(NamedTuple):
    """The wrapped env's state, and the params that were sampled for its episode."""

    env_state: Any
    params: dict[str, jax.Array]


class CurriculumWrapper(Env):
    """Samples the params of each episode from the current lesson, at its reset.

    The lesson is the traced param `LESSON`, so a change of lesson needs no recompile.

    Args:
        params: The env's resolved params, which give each lesson's values their dtype and shape.
        setting: Where a lesson's params are written, for messages.
    """

    def __init__(
        self,
        env: Env,
        lessons: Sequence[Lesson],
        params: Mapping[str, np.ndarray],
        setting: str = "curriculum[{}].params",
    ) -> None:
        self._env, self.agent_spec = env, multi_agent_spec(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = env.max_episode_steps
        self._lesson_samplers = [
            {
                name: _make_sampler(env, params, f"{setting.format(index)}.{name}", name, value)
                for name, value in lesson.params.items()
            }
            for index, lesson in enumerate(lessons)
        ]
        self._sampled_names = sorted({name for lesson in lessons for name in lesson.params})

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[CurriculumEnvState, TimeStep]:
        reset_key, sample_key = jax.random.split(key)
        by_lesson = [functools.partial(self._sample_params, samplers) for samplers in self._lesson_samplers]
        episode_params = jax.lax.switch(params.get(LESSON, 0), by_lesson, sample_key, params)
        env_state, time_step = self._env.reset(reset_key, _override(params, episode_params))
        return CurriculumEnvState(env_state, episode_params), time_step

    def step(
        self, key: jax.Array, state: CurriculumEnvState, action: Any, params: EnvParams
    ) -> tuple[CurriculumEnvState, TimeStep]:
        env_state, time_step = self._env.step(key, state.env_state, action, _override(params, state.params))
        return state._replace(env_state=env_state), time_step

    def render(self, state: CurriculumEnvState, params: EnvParams) -> np.ndarray | None:
        return self._env.render(state.env_state, _override(params, state.params))

    def _carry_over(self, last_state: CurriculumEnvState, state: CurriculumEnvState) -> CurriculumEnvState:
        return state._replace(env_state=self._env._carry_over(last_state.env_state, state.env_state))

    def _sample_params(
        self, samplers: Mapping[str, Sampler], key: jax.Array, params: EnvParams
    ) -> dict[str, jax.Array]:
        """Returns every param that any lesson sets. One that this lesson leaves out comes from `params`."""
        return {
            name: _sample(samplers[name], jax.random.fold_in(key, index), params[name])
            if name in samplers
            else params[name]
            for index, name in enumerate(self._sampled_names)
        }


def _override(params: EnvParams, episode_params: EnvParams) -> EnvParams:
    """Returns the params that the wrapped env gets: with the episode's values, and without `LESSON`."""
    return {name: episode_params.get(name, value) for name, value in params.items() if name != LESSON}


def _make_sampler(env: Env, params: Mapping[str, np.ndarray], setting: str, name: str, value: Any) -> Sampler:
    """Returns the sampler for a lesson's `value` of the param `name`, after checking that it fits."""
    check_name(env, setting, name)
    kind, arguments = Sampler.of(value)
    default = params[name]
    if kind == "choice":
        return Sampler(kind, [convert_param(default, setting, choice) for choice in arguments])
    if default.dtype == np.bool_:
        raise UsageError(f"{setting} takes true or false, like its default. Write {{choice: [true, false]}}.")
    if kind != "normal":
        for bound in arguments:  # refuses a bound that the param's dtype cannot hold
            convert_param(np.zeros((), default.dtype), setting, bound)
    return Sampler(kind, arguments)


def _sample(sampler: Sampler, key: jax.Array, default: jax.Array) -> jax.Array:
    """Returns a sample with the shape and dtype of `default`.

    `choice` picks a whole array, and the other samplers draw each element independently. For an integer
    param, `uniform` includes both bounds.
    """
    kind, arguments = sampler
    if kind == "choice":
        return jnp.asarray(np.stack(arguments))[jax.random.randint(key, (), 0, len(arguments))]
    is_integer = jnp.issubdtype(default.dtype, jnp.integer)
    if kind == "uniform" and is_integer:
        return jax.random.randint(key, default.shape, int(arguments[0]), int(arguments[1]) + 1)
    value = sampler.number(jax.random.uniform(key, default.shape), jax.random.normal(key, default.shape))
    return (jnp.round(value) if is_integer else value).astype(default.dtype)
