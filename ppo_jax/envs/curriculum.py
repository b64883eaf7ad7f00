"""A JAX env whose params are drawn at each reset from the current lesson, and kept for that episode."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.config.curriculum import Lesson
from ppo_jax.config.samplers import Sampler
from ppo_jax.envs.base import Env, TimeStep
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import check_name, fitted
from ppo_jax.errors import UsageError

LESSON = "ppo_jax.lesson"  # the param that holds its index

Params = Mapping[str, Any]


class CurriculumEnvState(NamedTuple):
    env_state: Any
    params: dict[str, jax.Array]


class CurriculumWrapper(Env):
    def __init__(self, env: Env, lessons: Sequence[Lesson], params: Mapping[str, np.ndarray]) -> None:
        self._env, self.agent_spec = env, multi_agent_spec(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = env.max_episode_steps
        self._samplers = [
            {
                name: _sampler(env, params, f"curriculum[{i}].params.{name}", name, x)
                for name, x in lesson.params.items()
            }
            for i, lesson in enumerate(lessons)
        ]
        self._names = sorted({name for lesson in lessons for name in lesson.params})

    def _draw(self, samplers: Mapping[str, Sampler], key: jax.Array, params: Params) -> dict[str, jax.Array]:
        return {
            name: _drawn(samplers[name], jax.random.fold_in(key, i), params[name])
            if name in samplers
            else params[name]
            for i, name in enumerate(self._names)
        }

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, TimeStep]:
        own_key, key = jax.random.split(key)
        draws = [functools.partial(self._draw, samplers) for samplers in self._samplers]
        drawn = jax.lax.switch(params[LESSON], draws, key, params)
        state, time_step = self._env.reset(own_key, _with(params, drawn))
        return CurriculumEnvState(state, drawn), time_step

    def step(
        self, key: jax.Array, state: CurriculumEnvState, action: Any, params: Params
    ) -> tuple[Any, TimeStep]:
        env_state, time_step = self._env.step(key, state.env_state, action, _with(params, state.params))
        return state._replace(env_state=env_state), time_step


def _with(params: Params, drawn: Params) -> Params:
    return {name: drawn.get(name, x) for name, x in params.items() if name != LESSON}


def _sampler(env: Env, params: Mapping[str, np.ndarray], where: str, name: str, written: Any) -> Sampler:
    check_name(env, where, name)
    (kind, arguments), default = Sampler.of(written), params[name]
    if kind == "choice":
        return Sampler(kind, [fitted(default, where, value) for value in arguments])
    if default.dtype == np.bool_:
        raise UsageError(f"{where} takes true or false, like its default. Write {{choice: [true, false]}}.")
    if kind != "normal":
        for bound in arguments:
            fitted(np.zeros((), default.dtype), where, bound)
    return Sampler(kind, arguments)


def _drawn(sampler: Sampler, key: jax.Array, like: jax.Array) -> jax.Array:
    """Each element of an array is drawn by itself. A whole number may be either bound."""
    kind, arguments = sampler
    if kind == "choice":
        return jnp.asarray(np.stack(arguments))[jax.random.randint(key, (), 0, len(arguments))]
    is_whole = jnp.issubdtype(like.dtype, jnp.integer)
    if kind == "uniform" and is_whole:
        return jax.random.randint(key, like.shape, int(arguments[0]), int(arguments[1]) + 1)
    value = sampler.number(jax.random.uniform(key, like.shape), jax.random.normal(key, like.shape))
    return (jnp.round(value) if is_whole else value).astype(like.dtype)
