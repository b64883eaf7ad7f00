"""A JAX env behind Gymnasium's interface, for other trainers and for tools that step one env by hand."""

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
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import make_env
from ppo_jax.envs.vector import Observation, VectorEnv
from ppo_jax.errors import UsageError
from ppo_jax.spaces import AGENT

_DEFAULT_FPS = 30


def to_gymnasium(
    env_or_id: Env | str, render_mode: str | None = None, params: Mapping[str, Any] | None = None
) -> gymnasium.Env:
    """One copy of a JAX env as a Gymnasium env, with its time limit.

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
    return as_gymnasium(env, render_mode, params or {})


def make_gymnasium(settings: EnvConfig, render_mode: str | None = None) -> gymnasium.Env:
    """Builds an env of either kind as training sees it, behind Gymnasium's interface."""
    env = make_env(settings, render_mode)
    if isinstance(env, gymnasium.Env):
        return env
    if settings.max_episode_steps:
        object.__setattr__(
            env, "max_episode_steps", settings.max_episode_steps
        )  # it may be a frozen dataclass
    return as_gymnasium(env, render_mode, settings.params)


def as_gymnasium(env: Env, render_mode: str | None, params: Mapping[str, Any]) -> gymnasium.Env:
    """Several agents act as their one joint agent."""
    resolved = resolve_params(env, params)
    quick_check(env, resolved)
    vector = VectorEnv(env, resolved, as_one=True)
    return (_MaskedEnv if vector.splitter.specs[AGENT].masked else _GymnasiumEnv)(
        vector, resolved, render_mode
    )


class _GymnasiumEnv(gymnasium.Env):
    """A batch of one, so that casts and the time limit are those of training."""

    def __init__(self, vector: VectorEnv, params: Mapping[str, Any], render_mode: str | None) -> None:
        env, name = vector.env, type(vector.env).__name__
        modes = [] if type(env).render is Env.render else ["rgb_array"]
        if render_mode is not None and render_mode not in modes:
            hint = 'Use "rgb_array" or None.' if modes else "It has no render method, so leave it out."
            raise UsageError(f"{name} cannot have render_mode={render_mode!r}. {hint}")
        self.render_mode = render_mode
        self.metadata = {"render_modes": modes, "render_fps": 1 / env.dt if env.dt else _DEFAULT_FPS}
        self.spec = EnvSpec(
            re.sub(r"\W", "_", name),
            lambda **options: type(self)(vector, params, options.get("render_mode")),
            max_episode_steps=env.max_episode_steps,
        )
        # Copies, since a space has a random generator and an env's spaces often belong to its class.
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self._obs_leaves = spaces.leaves(env.observation_space, "obs")
        self._action_leaves = spaces.leaves(env.action_space, "action")

        def keys(seed: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.key(seed[0]), seed[1])[None]

        self._env, self._params, self.agent_spec = env, params, multi_agent_spec(env)
        self._reset = jax.jit(lambda seed: vector.reset(keys(seed), params))
        self._step = jax.jit(lambda seed, state, action: vector.advance(keys(seed), state, action, params))
        self._state: Any = None
        self._mask: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, seen = self._reset(self._draw())
        return self._report(seen[AGENT])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._require_reset()
        self._state, transitions = self._step(self._draw(), self._state, {AGENT: self._batched(action)})
        now = jax.device_get(transitions[AGENT])
        obs, info = self._report(now.next)
        info = {name: value.item() for name, value in now.metrics.items()} | info
        return obs, now.reward.item(), now.terminated.item(), now.truncated.item(), info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        self._require_reset()

        def on_host(leaf: jax.Array) -> Any:
            return leaf[0] if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else np.asarray(leaf)[0]

        return self._env.render(jax.tree.map(on_host, self._state.inner), self._params)

    def _require_reset(self) -> None:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")

    def _draw(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _batched(self, action: Any) -> dict[str, np.ndarray]:
        """An `Env` is promised actions within its space, where jax would index out of range in silence."""
        batch = {}
        for name, given in spaces.flatten(self.action_space, action, "action").items():
            leaf, value = self._action_leaves[name], np.asarray(given)
            if isinstance(leaf, Box):
                fits = value.shape == leaf.shape
                value = np.clip(value, leaf.low, leaf.high) if fits else value
            else:
                counts, firsts = spaces.choices(leaf)
                flat = value.ravel()
                fits = value.shape == leaf.shape and bool(
                    ((flat >= firsts) & (flat < firsts + counts) & (flat % 1 == 0)).all()
                )
            if not fits:
                raise UsageError(f"{name} is {given!r}, which is not in {leaf}.")
            batch[name] = value.astype(spaces.dtype_of(leaf))[None]
        return batch

    def _report(self, seen: Observation) -> tuple[Any, dict[str, Any]]:
        flat = {}
        for name, leaf in self._obs_leaves.items():
            array = np.array(seen.obs[name], leaf.dtype).reshape(leaf.shape)
            flat[name] = array[()] if isinstance(leaf, Discrete) else array
        self._mask = None if seen.mask is None else np.asarray(seen.mask)[0]
        info = {} if self._mask is None else {"action_mask": self._mask.astype(np.int8)}
        return spaces.unflatten(self.observation_space, flat, "obs"), info


class _MaskedEnv(_GymnasiumEnv):
    """Apart, because trainers take the mere presence of `action_masks` to mean that there are masks."""

    def action_masks(self) -> np.ndarray:
        self._require_reset()
        return np.array(self._mask)
