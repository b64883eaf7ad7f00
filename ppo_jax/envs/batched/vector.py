"""This module adapts Gymnasium's `VectorEnv`, in each auto-reset mode, and Stable-Baselines3's `VecEnv`."""

import abc
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.base import (
    Arrays,
    BatchedEnv,
    Decisions,
    Endings,
    Exchange,
    checked_leaves,
    checked_rewards,
    take_rows,
)
from ppo_jax.envs.batched.episodes import end_metrics
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import EnvApiError, checked_obs, checked_reset, checked_step, obs_leaves
from ppo_jax.envs.host.metrics import NESTED, MetricRecorder
from ppo_jax.envs.host.sync import EnvError, Guard
from ppo_jax.envs.metrics import SUCCESS
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import AGENT, BehaviorSpec, in_space
from ppo_jax.utils import interrupts
from ppo_jax.utils.space_checks import invalid_mask


class VectorStep(NamedTuple):
    """A VectorStep is one step of all envs, in the same terms for every kind of vector env.

    Attributes:
        obs, mask: What each env shows after any reset, as the env gave it. The mask may be None.
        final_obs: From an env's index to its last observation, if its episode ended and it was reset.
        infos: The index and the info of each env that may have given a metric.
    """

    obs: Any
    mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    final_obs: Callable[[int], Any] | None
    infos: Sequence[tuple[int, Mapping[str, Any]]]


class VectorAdapter(BatchedEnv):
    """A VectorAdapter presents envs that step together, with one agent each. An env's index is its slot.

    Args:
        seed: Of the first reset. Each later one has a seed of its own.
        closes_env: False for an env that the user made, and may use again.
    """

    _resets_at_next_step = False  # whether an env spends the step after an ending on its reset

    def __init__(
        self,
        env: Any,
        label: str,
        settings: EnvConfig,
        seed: int,
        closes_env: bool = True,
        num_envs: int | None = None,
    ) -> None:
        self._env, self._label, self._seed, self._closes_env = env, label, seed, closes_env
        self.num_envs = self.max_agents = num_envs or int(env.num_envs)
        self.declared_metrics, self._recorder = settings.metrics, MetricRecorder(settings.metrics)
        self._observation_space, self._action_space = self._spaces()
        self._obs_leaves = spaces.leaves(self._observation_space, "obs")
        self._action_leaves = spaces.leaves(self._action_space, "action")
        self._branches = spaces.branches(self._action_space)
        self._actions = {
            name: in_space(leaf, np.stack([leaf.sample()] * self.num_envs))
            for name, leaf in self._action_leaves.items()
        }
        self._deciding, self._is_resetting = np.arange(self.num_envs), np.zeros(self.num_envs, bool)
        self._guard, self.specs = Guard(settings.timeout_seconds), {}

    @abc.abstractmethod
    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Returns the observation space and the action space of one env."""

    @abc.abstractmethod
    def _reset_envs(self, seed: int) -> tuple[Any, Any]:
        """Resets all envs, and returns their observations, and their masks or None."""

    @abc.abstractmethod
    def _step_envs(self, actions: Any) -> VectorStep:
        """Steps all envs."""

    def reset(self) -> Exchange:
        return self._guarded(self._reset)

    def step(self, actions: Mapping[str, Arrays]) -> Exchange:
        for name, values in actions.get(AGENT, {}).items():  # the other envs ignore their old actions
            self._actions[name][self._deciding] = in_space(self._action_leaves[name], values)
        return self._guarded(self._step)

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None and self._closes_env:
            with contextlib.suppress(EnvError):
                self._guard(env.close)
        self._guard.close()

    def _guarded(self, work: Callable[[], Exchange]) -> Exchange:
        interrupts.check()
        try:
            return self._guard(work)
        except EnvError as failure:
            raise TrainingError(f"{self._label} {str(failure).rstrip()}") from failure.__cause__

    def _reset(self) -> Exchange:
        obs, mask = self._reset_envs(self._seed % 2**30)
        self._seed += self.num_envs
        is_masked = bool(self._branches) and self._mask_of(obs, mask) is not None
        self.specs = self.specs or {
            AGENT: BehaviorSpec(self._observation_space, self._action_space, is_masked)
        }
        self._recorder.running.clear()
        self._is_resetting[:] = False
        return self._decide({}, self._checked(obs), self._mask_of(obs, mask), np.zeros(self.num_envs))

    def _step(self) -> Exchange:
        actions = {name: values.copy() for name, values in self._actions.items()}  # an env may keep them
        step = self._step_envs(spaces.unflatten(self._action_space, actions, "action"))
        obs, reward = self._checked(step.obs), checked_rewards(step.reward, self.num_envs)
        terminated, truncated = np.asarray(step.terminated, bool), np.asarray(step.truncated, bool)
        for row, info in step.infos:
            if not self._is_resetting[row]:
                self._recorder.add(row, info)
        slots = np.flatnonzero(terminated | truncated)
        final_obs, is_truncated = take_rows(obs, slots), ~terminated[slots]
        if step.final_obs:
            for index in np.flatnonzero(is_truncated):
                for name, leaf in checked_obs(self._observation_space, step.final_obs(slots[index])).items():
                    final_obs[name][index] = leaf
        endings = Endings(
            slots, final_obs, reward[slots], is_truncated, metrics=end_metrics(self._recorder, slots)
        )
        if self._resets_at_next_step:
            self._is_resetting = terminated | truncated
        return self._decide(
            {AGENT: endings} if len(slots) else {}, obs, self._mask_of(step.obs, step.mask), reward
        )

    def _decide(self, endings: Mapping[str, Endings], obs: Arrays, mask: Any, reward: np.ndarray) -> Exchange:
        slots = self._deciding = np.flatnonzero(~self._is_resetting)
        if not len(slots):
            return Exchange(endings, {})
        obs = obs if len(slots) == self.num_envs else take_rows(obs, slots)
        mask = self._checked_mask(mask, slots) if self.specs[AGENT].masked else None
        return Exchange(endings, {AGENT: Decisions(slots, obs, mask, reward[slots])})

    def _checked(self, obs: Any) -> Arrays:
        return checked_leaves(self._obs_leaves, obs_leaves(self._observation_space, obs), self.num_envs)

    def _mask_of(self, obs: Any, mask: Any) -> Any:
        return obs.get(masks.KEY) if mask is None and isinstance(obs, Mapping) else mask

    def _checked_mask(self, mask: Any, slots: np.ndarray) -> np.ndarray:
        if np.shape(mask) != (shape := (self.num_envs, sum(self._branches))):
            raise EnvApiError(f"gave action masks of shape {np.shape(mask)}. Give {shape} at every step")
        mask = np.asarray(mask)[slots]
        if problem := invalid_mask(mask):
            raise EnvApiError(f"gave {problem}")
        if not np.logical_or.reduceat(mask, np.cumsum([0, *self._branches[:-1]]), 1).all():
            raise EnvApiError("gave an action mask that allows no action. Allow one, or end the episode")
        return mask.astype(bool)


class GymnasiumVectorAdapter(VectorAdapter):
    """A GymnasiumVectorAdapter presents a Gymnasium `VectorEnv`, whose metadata names its auto-reset mode."""

    def __init__(self, env: Any, label: str, settings: EnvConfig, seed: int, closes_env: bool = True) -> None:
        if "autoreset_mode" not in env.metadata:
            raise UsageError(
                f"{label} does not say when it resets an env. Set its metadata['autoreset_mode'] to one of "
                "gymnasium.vector.AutoresetMode."
            )
        # Vector envs of one class may share their metadata, so an attribute says more.
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", env.metadata["autoreset_mode"]))
        self._resets_at_next_step = self._mode == AutoresetMode.NEXT_STEP
        self.max_episode_steps = getattr(env.spec, "max_episode_steps", None)
        super().__init__(env, label, settings, seed, closes_env)

    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self._env.single_observation_space, self._env.single_action_space

    def _reset_envs(self, seed: int) -> tuple[Any, Any]:
        has_fixed_seed = hasattr(self._env, "all_env_ids")  # as EnvPool's are, when they are made
        obs, info = checked_reset(self._env.reset(seed=None if has_fixed_seed else seed))
        return obs, info.get(masks.KEY)

    def _step_envs(self, actions: Any) -> VectorStep:
        obs, reward, terminated, truncated, info = checked_step(self._env.step(actions))
        ended, mask = np.logical_or(terminated, truncated), info.get(masks.KEY)
        final_obs, infos = None, self._metric_infos(info, np.ones_like(ended))
        if ended.any() and self._mode == AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise EnvApiError("resets in the same step, and gave no info['final_obs']. Add it")
            final_obs = info["final_obs"].__getitem__
            infos = self._metric_infos(info, ~ended) + self._metric_infos(info.get("final_info", {}), ended)
        elif ended.any() and self._mode == AutoresetMode.DISABLED:
            # The reset may write into the arrays that the step returned.
            last = {name: leaf.copy() for name, leaf in obs_leaves(self._observation_space, obs).items()}
            reward, terminated, truncated = np.array(reward), np.array(terminated), np.array(truncated)
            obs, info = checked_reset(self._env.reset(options={"reset_mask": ended}))
            if mask is not None:
                mask = np.where(ended[:, None], info[masks.KEY], mask)

            def final_obs(row: int) -> Any:
                return spaces.unflatten(self._observation_space, {k: x[row] for k, x in last.items()}, "obs")

        return VectorStep(obs, mask, reward, terminated, truncated, final_obs, infos)

    def _metric_infos(self, info: Mapping[str, Any], rows: np.ndarray) -> list[tuple[int, Mapping[str, Any]]]:
        """Returns the part of a vector env's info that holds metrics, for each env where `rows`."""
        if not (keys := [key for key in (SUCCESS, NESTED, *self.declared_metrics) if key in info]):
            return []
        return [(row, _info_of_row(info, keys, row)) for row in np.flatnonzero(rows).tolist()]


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
    """A VecEnvAdapter presents a `VecEnv` of Stable-Baselines3, which resets an env in the same step."""

    def _spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self._env.observation_space, self._env.action_space

    def _reset_envs(self, seed: int) -> tuple[Any, Any]:
        self._env.seed(seed)
        obs = self._env.reset()
        self._has_masks = bool(self._branches) and self._env.has_attr("action_masks")
        return obs, self._masks()

    def _step_envs(self, actions: Any) -> VectorStep:
        obs, reward, done, infos = self._env.step(actions)
        truncated = np.logical_and(done, [info.get("TimeLimit.truncated", False) for info in infos])

        def final_obs(row: int) -> Any:
            if "terminal_observation" not in infos[row]:
                raise EnvApiError("truncated an episode, and gave no info['terminal_observation']. Add it")
            return infos[row]["terminal_observation"]

        terminated = np.logical_and(done, ~truncated)
        return VectorStep(
            obs, self._masks(), reward, terminated, truncated, final_obs, list(enumerate(infos))
        )

    def _masks(self) -> Any:
        return np.stack(self._env.env_method("action_masks")) if self._has_masks else None


def adapter_for(env: Any) -> type[VectorAdapter] | None:
    """Returns the adapter of a vector env, or None for anything else."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return GymnasiumVectorAdapter
    return VecEnvAdapter if any(base.__name__ == "VecEnv" for base in type(env).__mro__) else None


def needs_num_envs(constructor: Callable[..., Any]) -> bool:
    """Returns whether a constructor makes a vector env of a size that it must be told."""
    if not (isinstance(constructor, type) or inspect.isfunction(constructor)):
        return False
    is_vector_class = isinstance(constructor, type) and issubclass(constructor, gymnasium.vector.VectorEnv)
    function = constructor.__init__ if isinstance(constructor, type) else constructor  # type: ignore[misc]
    parameter = inspect.signature(function).parameters.get("num_envs")
    return parameter is not None and (is_vector_class or parameter.default is parameter.empty)


class NotSingle(UsageError):
    """NotSingle reports a batched env to code that needs one copy of an env."""

    def __init__(self, label: str) -> None:
        super().__init__(
            f"{label} is a batched env, and this needs a single one. Give --env the id of one that has the "
            "same spaces."
        )


def refuse_normalizers(env: Any, label: str) -> None:
    """Raises UsageError if a wrapper normalizes by statistics that neither a checkpoint nor a model holds."""
    for layer in _layers(env):
        name = type(layer).__name__
        is_on = name != "VecNormalize" or layer.norm_obs or layer.norm_reward
        if name in ("VecNormalize", "NormalizeObservation", "NormalizeReward") and is_on:
            raise UsageError(
                f"{label} is wrapped in {name}, whose statistics are neither saved nor exported. Remove it: "
                "ppo.normalize_obs and ppo.normalize_reward do its work, inside the run and the model."
            )


def _layers(env: Any) -> Iterator[Any]:
    """Yields a vector env, and then each that it wraps."""
    while env is not None:
        yield env
        attributes = getattr(env, "__dict__", {})
        env = attributes.get("venv", attributes.get("env"))
