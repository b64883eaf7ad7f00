"""What Brax and MuJoCo Playground share: the state, actions in [-1, 1] and the renderer."""

import atexit
import math
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.errors import UsageError

# A failure to start OpenGL is remembered, because a second attempt would abort the process.
_opengl_failures: list[Exception] = []


class PhysicsEnv(Env):
    """Wraps an env with `reset(rng)` and `step(state, action)`, as Brax and Playground have.

    Both return a state with `obs`, `reward`, `done` and `metrics`. Unwrapped, such an env has no time limit,
    so `done` is termination.
    """

    def __init__(self, env: Any, mj_model: Any, episode_length: int, action_repeat: int = 1) -> None:
        self._env, self._mj_model, self._action_repeat = env, mj_model, action_repeat
        self._this_thread = threading.local()  # an OpenGL context belongs to one thread
        self.max_episode_steps = math.ceil(episode_length / action_repeat)
        self.dt = float(f"{float(env.dt) * action_repeat:.6g}")
        self.action_space = Box(-1.0, 1.0, (env.action_size,))
        # Physics takes seconds to trace. Under jit, every later trace reuses the first.
        self._reset, self._step = jax.jit(self._reset_physics), jax.jit(self._step_physics)
        self.observation_space = _unbounded_space(
            self._reset.eval_shape(jax.eval_shape(jax.random.key, 0)).obs
        )

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Any, TimeStep]:
        state = self._reset(key)
        return state, TimeStep(state.obs)

    def step(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> tuple[Any, TimeStep]:
        state, reward, metrics = self._step(state, action)
        terminated = state.done > 0
        # Tasks end an episode whose physics blew up, and leave NaN in its last step.
        obs, reward, metrics = jax.tree.map(
            lambda x: jnp.where(terminated & ~jnp.isfinite(x), 0, x), (state.obs, reward, metrics)
        )
        return state, TimeStep(obs, reward, terminated, metrics=metrics)

    def _reset_physics(self, key: jax.Array) -> Any:
        # Some tasks keep the key in their state and treat it as plain numbers.
        state = self._env.reset(jax.random.key_data(key))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def _step_physics(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
        """Repeats the action, and returns the last state with the sums of the rewards and scalar metrics."""

        def substep(before: Any, _: None) -> tuple[Any, Any]:
            # A task's step changes the dicts of its state in place, so it gets a copy.
            after = self._env.step(jax.tree.map(lambda leaf: leaf, before), action)
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
            metrics = {name: x for name, x in after.metrics.items() if jnp.shape(x) == ()}
            reward_and_metrics = after.reward, metrics
            if self._action_repeat == 1:
                return after, reward_and_metrics
            already_done = before.done > 0
            after = jax.tree.map(lambda old, new: jnp.where(already_done, old, new), before, after)
            return after, jax.tree.map(lambda x: jnp.where(already_done, 0, x), reward_and_metrics)

        state, reward_and_metrics = jax.lax.scan(substep, state, length=self._action_repeat)
        return state, *jax.tree.map(jnp.sum, reward_and_metrics)

    def _render_pose(self, **pose: np.ndarray) -> np.ndarray:
        """Returns a picture of the model, with these fields of its `MjData` set."""
        if not hasattr(self._this_thread, "renderer"):
            self._this_thread.renderer = _make_renderer(self._mj_model)
        data = mujoco.MjData(self._mj_model)
        for name, value in pose.items():
            setattr(data, name, value)
        mujoco.mj_forward(self._mj_model, data)
        self._this_thread.renderer.update_scene(data, camera=0 if self._mj_model.ncam else -1)
        return self._this_thread.renderer.render()


def _make_renderer(model: Any) -> Any:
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


def _unbounded_space(obs: Any) -> Space:
    if isinstance(obs, Mapping):
        return Dict({key: _unbounded_space(part) for key, part in obs.items()})
    return Box(-np.inf, np.inf, obs.shape)
