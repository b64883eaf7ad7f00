"""Adapts Gymnasium's `VectorEnv`, in each auto-reset mode, and Stable-Baselines3's `VecEnv`."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import action_names, episode_rules
from ppo_jax.envs.factory import EnvFactory, is_vec_env
from ppo_jax.envs.host import masks, wrappers
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import ALL, AgentBuffers, BufferLayout, Slots
from ppo_jax.envs.host.checks import (
    WHOLE_BATCH,
    EnvApiError,
    EnvError,
    checked_reset,
    checked_step,
    obs_leaves,
)
from ppo_jax.envs.host.guard import Guard
from ppo_jax.envs.host.metrics import NESTED
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.metrics import SUCCESS
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.errors import UsageError
from ppo_jax.spaces import AGENT, BehaviorSpec, in_space
from ppo_jax.utils import interrupts

MAX_SEED = 2**30  # so that a library can add an env's index, and stay within 31 bits


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a vector env came from.

    Attributes:
        make: Makes it again, given a size and a seed. None for one that the user made, which is left open.
        open: Adapts what `make` gave, as this one was.
    """

    factory: EnvFactory
    settings: EnvConfig
    make: Callable[[int, int], Any] | None
    open: Callable[[Any, "Origin", int], "VectorAdapter"]


class VectorAdapter(HostEnv):
    """Presents envs that step together, with one agent each. An env's index is its slot.

    Its constructor resets it, since only that shows whether it has masks.
    """

    _resets_at_next_step = False  # whether an env spends the step after an ending on its reset
    _takes_seed = True  # if not, it is made again for a reset, where it can be

    def __init__(self, env: Any, origin: Origin, seed: int) -> None:
        super().__init__()
        self._env, self._origin = env, origin
        self._prepare()
        self._guard = Guard(origin.settings.timeout_seconds, lambda: WHOLE_BATCH)
        self._unused_seed: int | None = seed  # that which it was made with, until its first step
        self._all = np.arange(int((env if hasattr(env, "num_envs") else env.unwrapped).num_envs))
        self.info = EnvInfo(origin.factory.label, {}, metrics=origin.settings.metrics)  # until the reset
        self._observation_space, self._action_space = self._spaces()
        for name, space in (("obs", self._observation_space), ("action", self._action_space)):
            spaces.leaves(space, name)  # which refuses an unsupported one
        try:
            self._refuse_normalizers()
            self.reset(seed)
        except BaseException:
            self._guard.close()
            raise

    @abc.abstractmethod
    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Returns the observation space and the action space of one env."""

    @abc.abstractmethod
    def _reset_envs(self, seed: int) -> tuple[Any, object]:
        """Resets all envs, and returns their observations, and their masks or None."""

    @abc.abstractmethod
    def _step_envs(self) -> None:
        """Steps all envs, and fills `_buffers`."""

    @abc.abstractmethod
    def _inner_attribute(self, name: str) -> Sequence[Any] | None:
        """Returns an attribute of each env inside, called if it is a method. None if they have none."""

    @abc.abstractmethod
    def _call_inner(self, name: str) -> Sequence[Any]:
        """Does what `_inner_attribute` does, for an attribute that is known to exist."""

    @abc.abstractmethod
    def _facts(self) -> dict[str, Any]:
        """Returns the fields of `EnvInfo` that are particular to this kind of vector env."""

    def _first_inner(self, name: str) -> Any:
        return (self._inner_attribute(name) or [None])[0]

    def _reset(self, seed: int) -> None:
        if not self._takes_seed and self._origin.make and seed != self._unused_seed:
            self._make_again(seed)
        self._guard(lambda: self._show_first(*self._reset_envs(seed % MAX_SEED)))

    def _make_again(self, seed: int) -> None:
        make = self._origin.make
        assert make
        for process in getattr(wrappers.layers(self._env)[-1], "processes", ()):
            process.kill()  # or closing would wait for one that hangs
        with contextlib.suppress(EnvError):
            self._guard(self._env.close)
        self._env, self._unused_seed = self._guard(lambda: make(len(self._all), seed)), seed
        vars(self).pop("_mask_method", None)
        self._prepare()

    def _prepare(self) -> None:
        """Sets up a new `_env`."""

    def _step(self) -> None:
        self._unused_seed = None
        self._guard(self._step_envs)

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        """A batch that has raised may have lost a process, so it is made anew where that can be done."""
        if self.info.can_copy and any(failure.row == WHOLE_BATCH for failure in failures):
            self._make_again(self._new_seed())
        super()._start_again(failures, is_retry)

    def copy(self, num_envs: int) -> HostEnv:
        assert self._origin.make
        other = self._origin.make(num_envs, 0)
        if wrappers.layers(other)[-1] is wrappers.layers(self._env)[-1]:
            raise UsageError(f"{self.info.label} gives the same env each time.")
        return self._origin.open(other, self._origin, 0)

    def close(self) -> None:
        env, self._env = self._env, None
        self._guard.close(env.close if env is not None and self._origin.make else lambda: None)

    def _describe_failure(self, failure: EnvError) -> str:
        if failure.row == WHOLE_BATCH:
            return f"{super()._describe_failure(failure)}\n\nThat was the whole batch"
        return f"{super()._describe_failure(failure)} That was env {failure.row} of the batch."

    def _show_first(self, obs: Any, mask: object) -> None:
        if not self.buffers:
            self._describe(masks.is_masked(self._action_space, mask))
        self._buffers.clear_outcome()
        self._buffers.decides[:] = True
        self._write_obs(obs)
        self._write_masks(lambda: mask)

    def _describe(self, masked: bool) -> None:
        settings, count = self._origin.settings, len(self._all)
        spec = BehaviorSpec(self._observation_space, self._action_space, masked)
        can_copy = bool(self._origin.make) and not settings.exclusive
        shared: dict[str, Any] = {
            "behaviors": {AGENT: Roster(spec, 1)},
            "action_names": action_names.of_vector_env(
                self._env, self._first_inner, settings.id, spec.action_space
            ),
            "num_envs": count,
            "declared_limit": episode_rules.declared_limit(self._env),
            "has_absent_agents": self._resets_at_next_step,
            "can_copy": can_copy,
            "defaults": {"eval": {"episodes": min(max(count, 10), 100)}} if can_copy else {},
            "metadata": {"env_batched": True, "env_wrappers": self._origin.factory.wrapper_names()},
            "normalizers": wrappers.running_normalizers(self._first_inner),
            "model_wrappers": wrappers.needed_by_the_model(self._env),
            "hiding_the_mask": wrappers.hiding_the_mask(self._env, spec),
        }
        self.info = dataclasses.replace(self.info, **shared | self._facts())
        self._buffers = AgentBuffers(BufferLayout(spec, count, has_own_score=self.info.has_own_score))
        self.buffers = {AGENT: self._buffers}

    def _refuse_normalizers(self) -> None:
        for name in wrappers.normalizers_around(self._env):
            raise UsageError(
                f"{self.info.label} is wrapped in {name}, whose statistics are neither saved nor exported. "
                "Remove it: ppo.normalize_obs and ppo.normalize_reward do its work, inside the run and the "
                "model."
            )

    @functools.cached_property
    def _mask_method(self) -> masks.MaskMethod | None:
        """The vector env's own `action_masks`, or else that of the envs inside."""
        if not spaces.branches(self._action_space):
            return None
        for layer in wrappers.layers(self._env):
            if callable(method := getattr(type(layer), masks.METHOD, None)):
                return functools.partial(method, layer)
        has_method = self._inner_attribute(masks.METHOD) is not None
        return functools.partial(self._call_inner, masks.METHOD) if has_method else None

    def _actions(self) -> Any:
        """Returns the actions as the env takes them. They are copies, since it may keep them."""
        leaves, held = self._buffers.layout.action_leaves, self._buffers.actions
        actions = {name: in_space(leaf, held[name].copy()) for name, leaf in leaves.items()}
        return spaces.unflatten(self._action_space, actions, "action")

    def _write_obs(self, obs: Any, rows: Slots = ALL) -> None:
        """Writes some rows of the whole batch's observations."""
        leaves = obs_leaves(self._observation_space, obs)
        self._buffers.write_obs(
            rows, leaves if rows is ALL else {name: x[rows] for name, x in leaves.items()}
        )

    def _write_final_obs(self, of_env: Callable[[int], Any]) -> None:
        for row in np.flatnonzero(self._buffers.truncated).tolist():
            leaves = obs_leaves(self._observation_space, of_env(row))
            self._buffers.write_obs(
                np.array([row]), {name: x[None] for name, x in leaves.items()}, final=True
            )

    def _write_masks(self, find: Callable[[], object]) -> None:
        if (held := self._buffers.mask) is not None:
            rows = np.flatnonzero(self._buffers.decides)
            held[rows] = masks.checked_batch(self._action_space, held.shape, find(), rows)

    # Atari envs inside a vector env may clip rewards and end at lost lives, above a wrapper that scores them.

    @functools.cached_property
    def _reads_monitor(self) -> bool:
        return all(self._inner_attribute(name) for name in ("get_action_meanings", "episode_returns"))

    def _write_monitor_scores(self, infos: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        self._buffers.score[:], self._buffers.done[:] = 0, False
        for row, info in infos:
            if "episode" in info:
                self._buffers.score[row], self._buffers.done[row] = info["episode"]["r"], True


class GymnasiumVectorAdapter(VectorAdapter):
    """Presents a Gymnasium `VectorEnv`, whose metadata names its auto-reset mode."""

    def __init__(self, env: Any, origin: Origin, seed: int) -> None:
        self._mode = self._autoreset_mode(env, origin.factory.label)
        self._resets_at_next_step = self._mode == AutoresetMode.NEXT_STEP
        super().__init__(env, origin, seed)

    def _prepare(self) -> None:
        if hasattr(inner := self._env.unwrapped, "processes"):
            inner.set_attr("leave_signals", interrupts.leave_signals_to_the_trainer)
            inner.call("leave_signals")

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        rows = [failure.row for failure in failures]
        if WHOLE_BATCH in rows or not self._can_reset_some:
            return super()._start_again(failures, is_retry)
        self._guard(lambda: self._reset_some(np.isin(self._all, rows), self._new_seed() % MAX_SEED))

    @property
    def _can_reset_some(self) -> bool:
        return self._holds_single_envs or self._mode == AutoresetMode.DISABLED

    @property
    def _holds_single_envs(self) -> bool:
        kinds = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        return isinstance(self._env.unwrapped, kinds)

    def _autoreset_mode(self, env: Any, label: str) -> AutoresetMode:
        if "autoreset_mode" not in env.metadata:
            raise UsageError(
                f"{label} does not say when it resets an env. Set its metadata['autoreset_mode'] to one of "
                "gymnasium.vector.AutoresetMode."
            )
        # Vector envs of one class may share their metadata, so an attribute says more.
        return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", env.metadata["autoreset_mode"]))

    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        inner = self._env if hasattr(self._env, "single_action_space") else self._env.unwrapped
        return inner.single_observation_space, inner.single_action_space

    def _facts(self) -> dict[str, Any]:
        spec = self._env.spec or self._first_inner("spec")
        return {
            "max_episode_steps": getattr(spec, "max_episode_steps", None),
            "dt": 1 / fps if (fps := self._env.metadata.get("render_fps")) else None,
            "can_render": self._env.render_mode == "rgb_array",
            "has_own_score": self._reads_monitor,
        }

    def _inner_attribute(self, name: str) -> Sequence[Any] | None:
        if not self._holds_single_envs:
            return None
        return self._call_inner(name) if all(self._env.unwrapped.call("has_wrapper_attr", name)) else None

    def _call_inner(self, name: str) -> Sequence[Any]:
        return self._env.unwrapped.call(name)

    def render(self) -> np.ndarray:
        frames = self._env.render()
        return frames if isinstance(frames, np.ndarray) and frames.ndim == 3 else frames[0]

    def _reset_envs(self, seed: int) -> tuple[Any, object]:
        obs, info = checked_reset(self._env.reset(seed=seed if self._takes_seed else None))
        return obs, masks.find(obs, info, self._mask_method)

    def _answer(self) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """Steps the env, and returns what it gave."""
        return checked_step(self._env.step(self._actions()))

    def _step_envs(self) -> None:
        buffers = self._buffers
        obs, reward, terminated, truncated, info = self._answer()
        buffers.write_outcome(ALL, reward, terminated, truncated)
        ended = buffers.done.copy()
        is_reset = ended if self._mode == AutoresetMode.SAME_STEP and "final_info" in info else np.False_
        infos = self._infos(info, buffers.decides & ~is_reset)
        infos += self._infos(info.get("final_info", {}), is_reset)
        for row, env_info in infos:
            self._record(AGENT, row, env_info)
        self._score(info, infos)
        if self._mode == AutoresetMode.SAME_STEP and buffers.truncated.any():
            self._keep_final_obs(info)
        self._write_obs(obs)
        if self._mode != AutoresetMode.SAME_STEP and ended.any():
            for name, leaf in buffers.obs.items():
                buffers.final_obs[name][ended] = leaf[ended]
            if self._mode == AutoresetMode.DISABLED:
                buffers.decides[:] = ~ended
                self._write_masks(lambda: masks.find(obs, info, self._mask_method))
                return self._reset_some(ended)
            buffers.clear_obs(np.flatnonzero(buffers.terminated))  # which may hold anything
        if self._resets_at_next_step:
            buffers.decides[:] = ~ended
        self._write_masks(lambda: masks.find(obs, info, self._mask_method))

    def _score(self, info: Mapping[str, Any], infos: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        """Corrects `score` and `done`, if they are not the reward and the ending."""
        if self._reads_monitor:
            self._write_monitor_scores(infos)

    def _keep_final_obs(self, info: Mapping[str, Any]) -> None:
        if "final_obs" not in info:
            raise EnvApiError("resets in the same step, and gave no info['final_obs']. Add it")
        self._write_final_obs(info["final_obs"].__getitem__)

    def _reset_some(self, envs: np.ndarray, seed: int | None = None) -> None:
        """Resets the envs where `envs` (bool). What that returns of the others may be stale."""
        buffers, rows = self._buffers, np.flatnonzero(envs)
        obs, info = checked_reset(self._env.reset(seed=seed, options={"reset_mask": envs}))
        decides, buffers.decides[:] = buffers.decides | envs, envs
        self._write_obs(obs, rows)
        self._write_masks(lambda: masks.find(obs, info, self._mask_method))
        buffers.decides[:] = decides

    def _infos(
        self, info: Mapping[str, Any], envs: np.ndarray | np.bool_
    ) -> list[tuple[int, Mapping[str, Any]]]:
        """Returns the metrics and scores in a vector env's info, for each env where `envs`."""
        wanted = (SUCCESS, NESTED, *self.info.metrics, *["episode"] * self._reads_monitor)
        if not (keys := [key for key in wanted if key in info]):
            return []
        return [(row, _info_of_row(info, keys, row)) for row in np.flatnonzero(envs).tolist()]


def _info_of_row(info: Mapping[str, Any], keys: Sequence[str], row: int) -> dict[str, Any]:
    """Returns one env's entries of a vector env's info, in which `_key` says which envs gave `key`."""
    entries = {}
    for key in keys:
        if f"_{key}" not in info or info[f"_{key}"][row]:
            if isinstance(values := info[key], Mapping):
                entries[key] = _info_of_row(values, [name for name in values if name[:1] != "_"], row)
            else:
                entries[key] = values[row]
    return entries


class VecEnvAdapter(VectorAdapter):
    """Presents a `VecEnv` of Stable-Baselines3, which resets an env in the same step.

    Others' `VecEnv`s, such as SuperSuit's, lack some of its methods.
    """

    def _prepare(self) -> None:
        # The innermost `VecEnv` keeps the infos of resets. SuperSuit's wraps something else, and merges them
        # into those of the step.
        innermost = wrappers.layers(self._env)[-1]
        self._resetter = innermost if is_vec_env(innermost) else None
        if hasattr(innermost, "remotes"):
            innermost.set_attr("leave_signals", interrupts.leave_signals_to_the_trainer)
            innermost.env_method("leave_signals")

    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self._env.observation_space, self._env.action_space

    def _facts(self) -> dict[str, Any]:
        return {
            "max_episode_steps": getattr(self._first_inner("spec"), "max_episode_steps", None),
            "can_render": getattr(self._env, "render_mode", None) == "rgb_array",
            "has_own_score": self._reads_monitor,
        }

    def _inner_attribute(self, name: str) -> Sequence[Any] | None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            if self._env.has_attr(name):
                is_method = name in (masks.METHOD, "get_action_meanings")
                return self._call_inner(name) if is_method else self._env.get_attr(name)
        return None

    def _call_inner(self, name: str) -> Sequence[Any]:
        return self._env.env_method(name)

    def render(self) -> np.ndarray:
        return self._env.get_images()[0]

    def _reset_envs(self, seed: int) -> tuple[Any, object]:
        with contextlib.suppress(AttributeError, NotImplementedError):
            self._env.seed(seed)
        obs = self._env.reset()
        return obs, self._find_masks(obs, getattr(self._resetter or self._env, "reset_infos", ()))

    def _step_envs(self) -> None:
        obs, reward, done, infos = self._env.step(self._actions())
        truncated = np.logical_and(done, [info.get("TimeLimit.truncated", False) for info in infos])
        self._buffers.write_outcome(ALL, reward, np.logical_and(done, ~truncated), truncated)
        for row, info in enumerate(infos):
            self._record(AGENT, row, info)
        if self._reads_monitor:
            self._write_monitor_scores(list(enumerate(infos)))

        def final_obs(row: int) -> Any:
            if "terminal_observation" not in infos[row]:
                raise EnvApiError("truncated an episode, and gave no info['terminal_observation']. Add it")
            return infos[row]["terminal_observation"]

        self._write_final_obs(final_obs)
        self._write_obs(obs)
        of_resets = getattr(self._resetter, "reset_infos", infos)
        self._write_masks(
            lambda: self._find_masks(obs, [(of_resets if x else infos)[i] for i, x in enumerate(done)])
        )

    def _find_masks(self, obs: Any, infos: Sequence[Mapping[str, Any]]) -> object:
        by_env = [masks.find(None, info) for info in infos]
        return masks.find(
            obs, {masks.KEY: by_env if any(x is not None for x in by_env) else None}, self._mask_method
        )
