"""What Brax and MuJoCo Playground share: one kind of state, actions in [-1, 1], and MuJoCo's renderer."""

import atexit
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from ppo_jax.envs.base import Env, TimeStep
from ppo_jax.errors import UsageError

Params = Mapping[str, Any]

_opengl_failures: list[Exception] = []  # after one, a second try aborts the process


class PhysicsEnv(Env):
    """Wraps an env whose `reset(rng)` and `step(state, action)` give `obs`, `reward`, `done` and `metrics`.

    Unwrapped, such an env has no time limit, so `done` is termination.
    """

    def __init__(self, env: Any, mj_model: Any, episode_length: int, action_repeat: int = 1) -> None:
        self._env, self._mj_model, self._action_repeat = env, mj_model, action_repeat
        self._this_thread = threading.local()  # an OpenGL context belongs to one thread
        self.max_episode_steps = -(-episode_length // action_repeat)
        self.dt = float(f"{float(env.dt) * action_repeat:.6g}")
        self.action_space = Box(-1.0, 1.0, (env.action_size,))
        # Physics takes seconds to trace. Under jit, every later trace reuses the first.
        self._reset, self._step = jax.jit(self._start), jax.jit(self._advance)
        self.observation_space = _space(self._reset.eval_shape(jax.eval_shape(jax.random.key, 0)).obs)

    def reset(self, key: jax.Array, params: Params) -> tuple[Any, TimeStep]:
        state = self._reset(key)
        return state, TimeStep(state.obs)

    def step(self, key: jax.Array, state: Any, action: Any, params: Params) -> tuple[Any, TimeStep]:
        state, reward, metrics = self._step(state, action)
        terminated = state.done > 0
        # Tasks end an episode whose physics blew up, and leave NaN in its last step.
        obs, reward, metrics = jax.tree.map(
            lambda x: jnp.where(terminated & ~jnp.isfinite(x), 0, x), (state.obs, reward, metrics)
        )
        return state, TimeStep(obs, reward, terminated, metrics=metrics)

    def _start(self, key: jax.Array) -> Any:
        # Some tasks keep the key in their state and treat it as plain numbers.
        state = self._env.reset(jax.random.key_data(key))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def _advance(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
        def once(before: Any, _: None) -> tuple[Any, Any]:
            after = self._env.step(jax.tree.map(lambda leaf: leaf, before), action)  # it changes its dicts
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
            gains = after.reward, {name: x for name, x in after.metrics.items() if jnp.shape(x) == ()}
            if self._action_repeat == 1:
                return after, gains
            over = before.done > 0
            after = jax.tree.map(lambda old, new: jnp.where(over, old, new), before, after)
            return after, jax.tree.map(lambda gain: jnp.where(over, 0, gain), gains)

        state, gains = jax.lax.scan(once, state, length=self._action_repeat)
        return state, *jax.tree.map(jnp.sum, gains)

    def _draw(self, **pose: np.ndarray) -> np.ndarray:
        """A picture of the model, with these fields of its `MjData` set."""
        if not hasattr(self._this_thread, "renderer"):
            self._this_thread.renderer = _renderer(self._mj_model)
        data = mujoco.MjData(self._mj_model)
        for name, value in pose.items():
            setattr(data, name, value)
        mujoco.mj_forward(self._mj_model, data)
        self._this_thread.renderer.update_scene(data, camera=0 if self._mj_model.ncam else -1)
        return self._this_thread.renderer.render()


def _renderer(model: Any) -> Any:
    if not _opengl_failures:
        try:
            renderer = mujoco.Renderer(model, height=360, width=480)
        except Exception as error:
            _opengl_failures.append(error)
        else:
            atexit.register(renderer.close)  # left to the garbage collector, it would outlive EGL
            return renderer
    raise UsageError(
        f"MuJoCo cannot draw here ({_opengl_failures[0]}). Without a display, set MUJOCO_GL=egl or osmesa."
    )


def _space(obs: Any) -> Space:
    if isinstance(obs, Mapping):
        return Dict({key: _space(part) for key, part in obs.items()})
    return Box(-np.inf, np.inf, obs.shape)
