"""Puts a JAX env behind Gymnasium's interface, for other trainers and tools."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.base import Env, MultiAgentEnv
from ppo_jax.envs.batch import EnvBatch, EnvState
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import make_env
from ppo_jax.errors import UsageError
from ppo_jax.spaces import AGENT
from ppo_jax.utils.space_checks import bounds, invalid_value

_DEFAULT_FPS = 30


def to_gymnasium(
    env_or_id: Env | str, render_mode: str | None = None, params: Mapping[str, Any] | None = None
) -> gymnasium.Env:
    """Returns one copy of a JAX env as a Gymnasium env, with its time limit.

    `info` holds the step's metrics. Where the env gives masks, `info["action_mask"]` (int8) and the
    method `action_masks()` (bool) give the current one, with the branches end to end.

    Args:
        env_or_id: An `Env`, or an id as in the setting `env.id`.
        render_mode: None, or "rgb_array" for an env that has `render`.
        params: Laid over the env's `default_params`.
    """
    env = make_env(EnvConfig(id=env_or_id)) if isinstance(env_or_id, str) else env_or_id
    if isinstance(env, gymnasium.Env) and isinstance(env_or_id, str):
        env.close()
        raise UsageError(f"{env_or_id} gives a Gymnasium env, and this needs a ppo_jax.Env.")
    if not isinstance(env, Env):
        raise UsageError(
            f"to_gymnasium takes an instance of ppo_jax.Env or the id of one, but got {env_or_id!r}."
        )
    if isinstance(env, MultiAgentEnv) or multi_agent_spec(env):
        raise UsageError(f"{type(env).__name__} has several agents, and a Gymnasium env has one.")
    resolved = resolve_params(env, params or {})
    quick_check(env, resolved)
    batch = EnvBatch(env, resolved)
    adapter = _MaskedEnv if batch.splitter.specs[AGENT].masked else _GymnasiumEnv
    return adapter(batch, resolved, render_mode)


def render_first_env(env: Env, state: EnvState, params: Mapping[str, Any]) -> Any:
    """Renders the first env of a batch. Its state is raw as numpy arrays, apart from any random keys."""

    def first_on_host(leaf: jax.Array) -> Any:
        return leaf[0] if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np.asarray(leaf)[0]

    return env.render(jax.tree.map(first_on_host, state.inner), params)


class _GymnasiumEnv(gymnasium.Env):
    """Steps an `EnvBatch` of one, so that dtypes and the time limit are those of training."""

    def __init__(self, batch: EnvBatch, params: Mapping[str, Any], render_mode: str | None) -> None:
        env, name = batch.env, type(batch.env).__name__
        modes = [] if type(env).render is Env.render else ["rgb_array"]
        if render_mode is not None and render_mode not in modes:
            hint = 'Use "rgb_array" or None.' if modes else "It has no render method, so leave it out."
            raise UsageError(f"{name} cannot have render_mode={render_mode!r}. {hint}")
        self.render_mode = render_mode
        self.metadata = {"render_modes": modes, "render_fps": 1 / env.dt if env.dt else _DEFAULT_FPS}
        self.spec = EnvSpec(
            re.sub(r"\W", "_", name),
            lambda **options: type(self)(batch, params, options.get("render_mode")),
            max_episode_steps=env.max_episode_steps,
        )
        # Copies, since a space has a random generator and an env's spaces often belong to its class.
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self._obs_leaves = spaces.leaves(env.observation_space, "obs")
        self._action_leaves = spaces.leaves(env.action_space, "action")

        def keys(seed: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.key(seed[0]), seed[1])[None]

        self._env, self._params, self._refuse_misfits = env, params, batch.refuse_misfits
        self._reset = jax.jit(lambda seed: batch.reset(keys(seed), params))
        self._step = jax.jit(lambda seed, state, action: batch.advance(keys(seed), state, action, params))
        self._state: Any = None
        self._mask: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, observation = self._reset(self._draw_seed())
        self._refuse_misfits(self._state)
        return self._unbatched(observation[AGENT])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._require_reset()
        self._state, transitions = self._step(self._draw_seed(), self._state, {AGENT: self._batched(action)})
        self._refuse_misfits(self._state)
        transition = jax.device_get(transitions[AGENT])
        obs, info = self._unbatched(transition.next)
        info = {name: value.item() for name, value in transition.metrics.items()} | info
        return obs, transition.reward.item(), transition.terminated.item(), transition.truncated.item(), info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        self._require_reset()
        return render_first_env(self._env, self._state, self._params)

    def _require_reset(self) -> None:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")

    def _draw_seed(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _batched(self, action: Any) -> dict[str, np.ndarray]:
        """Returns an action as a batch of one, within the space: jax would index out of range silently."""
        batch = {}
        for name, raw in spaces.flatten(self.action_space, action, "action").items():
            leaf, value = self._action_leaves[name], np.asarray(raw)
            is_box = isinstance(leaf, Box)
            if value.shape != leaf.shape or (not is_box and invalid_value(leaf, value, name)):
                raise UsageError(f"{name} is {raw!r}, which is not in {leaf}.")
            if is_box:
                value = np.clip(value, *bounds(leaf))
            batch[name] = value.astype(spaces.dtype_of(leaf))[None]
        return batch

    def _unbatched(self, observation: Observation) -> tuple[Any, dict[str, Any]]:
        flat = {}
        for name, leaf in self._obs_leaves.items():
            array = np.array(observation.obs[name], leaf.dtype).reshape(leaf.shape)
            flat[name] = array[()] if isinstance(leaf, Discrete) else array
        self._mask = None if observation.mask is None else np.asarray(observation.mask)[0]
        info = {} if self._mask is None else {"action_mask": self._mask.astype(np.int8)}
        return spaces.unflatten(self.observation_space, flat, "obs"), info


class _MaskedEnv(_GymnasiumEnv):
    """Adds `action_masks`, whose mere presence tells other trainers that there are masks."""

    def action_masks(self) -> np.ndarray:
        self._require_reset()
        return np.array(self._mask)
