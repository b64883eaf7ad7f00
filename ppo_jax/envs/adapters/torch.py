"""Adapts vector envs of torch tensors, in the styles of Isaac Lab and rsl_rl. Tensors pass through DLPack."""

import sys
import time
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode

from ppo_jax import spaces
from ppo_jax.envs.adapters.vector import GymnasiumVectorAdapter, Origin
from ppo_jax.envs.host.base import DeviceArrays
from ppo_jax.envs.host.buffers import ALL, Slots
from ppo_jax.envs.host.checks import EnvApiError, checked_step, obs_leaves
from ppo_jax.envs.host.masks import KEY
from ppo_jax.envs.host.metrics import NESTED
from ppo_jax.envs.metrics import SUCCESS

if TYPE_CHECKING:
    import torch

CRITIC = "critic"  # the group of observations that only the critic sees
_RELEASE_SECONDS = 1.0


def first_tensor(value: object) -> "torch.Tensor | None":
    """Returns the first tensor in an observation, if it has any. It never imports torch."""
    if "torch" not in sys.modules:
        return None
    if isinstance(value, sys.modules["torch"].Tensor):
        return value
    parts = value.values() if hasattr(value, "values") else value if isinstance(value, tuple | list) else ()
    return next((tensor for tensor in map(first_tensor, parts) if tensor is not None), None)


def to_numpy(value: Any) -> Any:
    """Returns a value with arrays for its tensors. Those on the CPU are not copied."""
    if hasattr(value, "detach") and hasattr(value, "__dlpack__"):
        return np.from_dlpack(value.detach().cpu())
    if hasattr(value, "items"):
        return {key: to_numpy(part) for key, part in value.items()}
    return tuple(map(to_numpy, value)) if isinstance(value, tuple) else value


class TorchAdapter(GymnasiumVectorAdapter):
    """Presents a Gymnasium vector env that takes and gives tensors on `device`.

    It exists once: a simulator of this kind holds the process's one scene, and draws from torch's one
    generator. If it gives no last observation at a time-out, the one before stands in, as in rsl_rl.
    """

    def __init__(self, env: Any, origin: Origin, seed: int, device: "torch.device") -> None:
        self._torch, self._device = sys.modules["torch"], device
        self._shared: DeviceArrays | None = None
        self._last_obs: Any = None
        self._lent = weakref.WeakValueDictionary[int, Any]()  # the tensors that jax holds, by their id
        super().__init__(env, origin, seed)

    def _autoreset_mode(self, env: Any, label: str) -> AutoresetMode:
        is_stated = "autoreset_mode" in env.metadata
        return super()._autoreset_mode(env, label) if is_stated else AutoresetMode.SAME_STEP

    def _facts(self) -> dict[str, Any]:
        space, inner = self._observation_space, self._env.unwrapped
        has_critic = isinstance(space, Dict) and CRITIC in space.spaces and len(space.spaces) > 1
        limit = getattr(inner, "max_episode_length", None)
        return {
            "max_episode_steps": limit and int(limit),
            "dt": getattr(inner, "step_dt", None),
            "can_render": self._env.render_mode == "rgb_array",
            "can_copy": False,
            "defaults": {},
            "critic_only": (CRITIC,) if has_critic else (),
        }

    def share_arrays(self, device: jax.Device) -> DeviceArrays | None:
        place = {"cpu": "cpu", "gpu": "cuda"}.get(device.platform), device.local_hardware_id or 0
        is_there = place == (self._device.type, self._device.index or 0)
        is_plain = all(leaf.dtype == np.float32 for leaf in self._buffers.layout.obs_leaves.values())
        if is_there and is_plain and self._mode == AutoresetMode.SAME_STEP and self._buffers.mask is None:
            self._shared = DeviceArrays({})
            self._write_obs(self._last_obs)
        return self._shared

    def _actions(self) -> Any:
        leaves = self._buffers.layout.action_leaves
        if self._shared and self._shared.actions:
            tensors = {name: self._torch.from_dlpack(x) for name, x in self._shared.actions.items()}
        else:
            tensors = {
                name: self._torch.tensor(x, device=self._device) for name, x in self._buffers.actions.items()
            }
        tensors = {name: x if isinstance(leaves[name], Box) else x.long() for name, x in tensors.items()}
        return spaces.unflatten(self._action_space, tensors, "action")

    def _answer(self) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        obs, *outcome, info = checked_step(self._env.step(self._actions()))
        read = {key: to_numpy(info[key]) for key in (KEY, SUCCESS, NESTED, *self.info.metrics) if key in info}
        self._last_final_obs = info.get("final_obs")
        reward, terminated, truncated = map(to_numpy, outcome)
        return obs, reward, terminated, truncated, read

    def _keep_final_obs(self, info: Mapping[str, Any]) -> None:
        buffers, given = self._buffers, self._last_final_obs
        if isinstance(given, np.ndarray):  # Gymnasium's own form, with an observation or None for each env
            self._write_final_obs(lambda row: to_numpy(given[row]))
            if self._shared:
                self._shared.final_obs = jax.device_put(buffers.final_obs)
        elif self._shared and given is None:
            self._shared.final_obs = None
        else:
            if self._shared:
                self._shared.final_obs = self._on_device(given)
                if self._fits(given):
                    return
            last = buffers.obs if given is None else obs_leaves(self._observation_space, to_numpy(given))
            rows = np.flatnonzero(buffers.truncated)
            buffers.write_obs(rows, {name: leaf[rows] for name, leaf in last.items()}, final=True)

    @property
    def _can_reset_some(self) -> bool:
        return self._mode == AutoresetMode.DISABLED  # a wrapper that makes tensors need not pass that on

    def _write_obs(self, obs: Any, rows: Slots = ALL) -> None:
        self._last_obs = obs
        if self._shared:
            self._shared.obs = self._on_device(obs)
            if self._fits(obs):
                return
            # It comes to the host, where the usual checks say what is wrong. Those rows' steps are void.
            self._shared.obs = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), self._shared.obs)
        super()._write_obs(to_numpy(obs), rows)

    def _fits(self, obs: Any) -> bool:
        tensors = spaces.flatten(self._observation_space, obs, "obs")
        return all(
            x.shape == self._buffers.obs[name].shape and x.isfinite().all() for name, x in tensors.items()
        )

    def _write_masks(self, find: Any) -> None:
        super()._write_masks(lambda: to_numpy(find()))

    def _on_device(self, obs: Any) -> dict[str, jax.Array]:
        leaves = spaces.flatten(self._observation_space, obs, "obs")
        tensors = {name: x.detach().float().contiguous() for name, x in leaves.items()}
        self._lent.update({id(x): x for x in tensors.values()})
        return {name: jax.dlpack.from_dlpack(x) for name, x in tensors.items()}

    def close(self) -> None:
        """XLA frees a tensor on its own thread, which aborts the process if Python is exiting by then."""
        if self._shared:
            self._shared.obs, self._shared.final_obs, self._shared.actions = {}, None, None
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._lent and time.monotonic() < deadline:
            time.sleep(0.001)
        super().close()


class RslRlEnv(gymnasium.vector.VectorEnv):
    """Gives an env of rsl_rl the interface of Isaac Lab's. Its spaces are read from its first observations.

    Versions before 3 give the policy's observations alone, and the other groups in `extras["observations"]`.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, env: Any) -> None:
        self.rsl_env, self.num_envs = env, int(env.num_envs)
        self.max_episode_length = max(np.ravel(to_numpy(getattr(env, "max_episode_length", 0)))) or None
        self.action_names = getattr(env, "action_names", None)
        groups = self._groups(env.get_observations())
        self.single_observation_space = Dict(
            {name: Box(-np.inf, np.inf, tuple(x.shape[1:])) for name, x in groups.items()}
        )
        self.single_action_space = Box(-np.inf, np.inf, (int(env.num_actions),))

    def _groups(self, obs: Any, extras: Mapping[str, Any] | None = None) -> dict[str, Any]:
        obs, extras = obs if isinstance(obs, tuple) else (obs, extras or {})
        return (
            dict(obs.items()) if hasattr(obs, "items") else {**extras.get("observations", {}), "policy": obs}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            sys.modules["torch"].manual_seed(seed)
        if hasattr(self.rsl_env, "reset"):
            self.rsl_env.reset()
        return self._groups(self.rsl_env.get_observations()), {}

    def step(self, actions: Any) -> Any:
        if len(result := self.rsl_env.step(actions)) != 4:
            raise EnvApiError("must return (obs, rewards, dones, extras) from step, as rsl_rl's envs do")
        obs, reward, done, extras = result
        timed_out = done.bool() & extras.get("time_outs", False)
        reward = reward.squeeze(1) if reward.ndim == 2 else reward
        return self._groups(obs, extras), reward, done.bool() & ~timed_out, timed_out, extras

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.rsl_env, "close"):
            self.rsl_env.close()
