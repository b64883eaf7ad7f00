"""This module holds `EpisodeEnv`, the interface that episodes are played in, for each kind of env."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.base import Env
from ppo_jax.envs.behaviors import BehaviorSplitter, Observation, Transition
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.curriculum import with_eval_params
from ppo_jax.envs.episode_rules import episode_key, with_declared_limit
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.base import HostVectorEnv, episode_seed
from ppo_jax.envs.host.checks import (
    EnvApiError,
    checked_obs,
    checked_reset,
    checked_reward,
    checked_step,
    obs_leaves,
)
from ppo_jax.envs.host.metrics import EpisodeMetrics, MetricRecorder
from ppo_jax.envs.host.transitions import split_step
from ppo_jax.envs.host.wrappers import refuse_old_interface, time_limit
from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.to_gymnasium import render_first_env
from ppo_jax.envs.vector import EnvState, VectorEnv
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.runtime import in_space
from ppo_jax.inference.actors import Arrays
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import imports, space_checks
from ppo_jax.utils.console import warn


class EpisodeEnv(abc.ABC):
    """An EpisodeEnv is a batch of envs that each play the episode that they are told to, and then wait.

    Its results are numpy arrays by behavior, which later calls leave unchanged.

    Attributes:
        max_episode_steps: The env's own time limit, if it has one.
        sum_dtype: The dtype in which an episode's rewards are added up.
        can_render: `render` gives pictures.
        dt: The seconds per step, if the env says.
        action_names: Whatever the env has under that name, unchecked.
        declared_metrics: For a host env, the setting `env.metrics`.
    """

    splitter: BehaviorSplitter
    num_envs: int
    max_episode_steps: int | None
    sum_dtype: type[np.floating] = np.float64
    can_render = False
    dt: float | None = None
    action_names: Any = None
    declared_metrics: Reductions = {}

    @abc.abstractmethod
    def start(self, seed: int, episodes: np.ndarray, rows: np.ndarray) -> dict[str, Observation]:
        """Starts episode `episodes[i]` of `seed` in each env i where `rows`. Returns what all envs show."""

    @abc.abstractmethod
    def step(self, actions: Mapping[str, Arrays], playing: np.ndarray) -> dict[str, Transition]:
        """Steps the envs where `playing`. What it returns for the others means nothing."""

    def episode_metrics(self, cut: np.ndarray) -> Sequence[EpisodeMetrics]:
        """Returns a host env's metrics of the episodes that the last step ended, or that are `cut` after it.

        It is called once after each step. A JAX env's metrics are in its transitions.
        """
        return ()

    def render(self) -> Any:
        """Returns a picture of the first env, uint8 `[height, width, 3]`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Frees what the env holds."""


def open_episode_env(
    settings: EnvConfig, max_envs: int = 1, render: bool = False, eval_params: Mapping[str, Any] | None = None
) -> EpisodeEnv:
    """Builds an env of either kind. A JAX env plays `max_envs` episodes side by side, and a host env one.

    Args:
        render: Pictures will be asked for, if the env has a renderer.
        eval_params: Constants or samplers for each episode, on top of `settings.params`.
    """
    factory = registry.env_factory(settings, [eval_params] if eval_params else [])
    env = factory.make()
    if isinstance(env, Env):
        return JaxEpisodeEnv(env, settings, max_envs, eval_params)
    refuse_old_interface(env, factory.label)
    if render and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = factory.make("rgb_array")
        assert isinstance(env, gymnasium.Env)
    if eval_params:
        env.set_wrapper_attr("lesson", 1)
    return GymnasiumEpisodeEnv(with_declared_limit(env), settings.metrics)


class JaxEpisodeEnv(EpisodeEnv):
    """A JaxEpisodeEnv steps copies of a JAX env in one compiled call. Finished ones step on unread."""

    sum_dtype = np.float32  # as in the compiled evaluator

    def __init__(
        self, env: Env, settings: EnvConfig, num_envs: int, eval_params: Mapping[str, Any] | None = None
    ) -> None:
        self._params = resolve_params(env, settings.params)
        quick_check(env, self._params)
        self._env = with_eval_params(env, eval_params or {}, self._params)
        self._vector = VectorEnv(
            self._env, self._params, settings.max_episode_steps, metrics=settings.metrics
        )
        self.splitter, self.num_envs = self._vector.splitter, num_envs
        self.max_episode_steps, self.dt = self._vector.max_episode_steps, env.dt
        self.can_render, self.action_names = type(env).render is not Env.render, env.action_names
        self._device_params = jax.device_put(self._params)
        self._reset, self._advance = jax.jit(self._reset_all), jax.jit(self._advance_all)
        self._state: Any = None
        self._seeds_and_episodes: Any = None
        self._observations: dict[str, Observation] = {}

    def _reset_all(self, seeds_and_episodes: Any, params: Any) -> tuple[EnvState, dict[str, Observation]]:
        seeds, episodes = seeds_and_episodes
        return self._vector.reset(jax.vmap(episode_key, (0, 0, None))(seeds, episodes, 0), params)

    def _advance_all(self, seeds_and_episodes: Any, state: EnvState, actions: Any, params: Any) -> Any:
        seeds, episodes = seeds_and_episodes
        keys = jax.vmap(episode_key)(seeds, episodes, state.steps + 1)
        state, transitions = self._vector.advance(keys, state, actions, params)
        # With no reset, `final_obs` is only a second copy of the next observation.
        return state, {name: transition._replace(final_obs={}) for name, transition in transitions.items()}

    def start(self, seed: int, episodes: np.ndarray, rows: np.ndarray) -> dict[str, Observation]:
        seeds_and_episodes = jax.device_put(
            (np.full(self.num_envs, seed % 2**32, np.uint32), episodes.astype(np.int32))
        )
        started = seeds_and_episodes, *self._reset(seeds_and_episodes, self._device_params)
        if not rows.all():

            def select(new: jax.Array, old: jax.Array) -> jax.Array:
                return jax.vmap(jnp.where)(rows.repeat(len(new) // len(rows)), new, old)

            started = jax.tree.map(
                select, started, (self._seeds_and_episodes, self._state, self._observations)
            )
        self._seeds_and_episodes, self._state, observations = started
        self._observations = jax.tree.map(np.asarray, observations)
        return self._observations

    def step(self, actions: Mapping[str, Arrays], playing: np.ndarray) -> dict[str, Transition]:
        self._state, transitions = self._advance(
            self._seeds_and_episodes, self._state, actions, self._device_params
        )
        transitions = jax.tree.map(np.asarray, transitions)
        self._observations = {name: transition.next for name, transition in transitions.items()}
        return transitions

    def render(self) -> Any:
        return render_first_env(self._env, self._state, self._params)


class GymnasiumEpisodeEnv(EpisodeEnv):
    """A GymnasiumEpisodeEnv is one Gymnasium env in this process. Its last state stays there to be drawn."""

    num_envs = 1

    def __init__(self, env: gymnasium.Env, metrics: Reductions | None = None) -> None:
        self.declared_metrics = metrics or {}
        self._recorder = MetricRecorder(self.declared_metrics)
        self._env, self._action_leaves = env, spaces.leaves(env.action_space, "action")
        spec = BehaviorSpec(env.observation_space, env.action_space)
        self.splitter = BehaviorSplitter(spec, (), multi_agent_spec(env))
        self.max_episode_steps = time_limit(env)
        self.can_render = env.render_mode == "rgb_array"
        self.dt = 1 / fps if (fps := env.metadata.get("render_fps")) else None
        self._is_masked = False
        if env.has_wrapper_attr("action_names"):
            self.action_names = env.get_wrapper_attr("action_names")
        elif env.has_wrapper_attr("get_action_meanings"):  # Atari's
            self.action_names = env.get_wrapper_attr("get_action_meanings")()

    def start(self, seed: int, episodes: np.ndarray, rows: np.ndarray) -> dict[str, Observation]:
        self._recorder.discard(0)
        with _explaining_errors():
            obs, info = checked_reset(self._env.reset(seed=int(episode_seed(seed, episodes[0]))))
            mask = masks.action_mask(self._env, info) if spaces.branches(self._env.action_space) else None
            self._is_masked = mask is not None
            return self.splitter.observations(self._batch_of_one(obs, mask))

    def step(self, actions: Mapping[str, Arrays], playing: np.ndarray) -> dict[str, Transition]:
        joint = self.splitter.actions(actions)  # type: ignore[arg-type]
        for name, leaf in self._action_leaves.items():
            if problem := space_checks.invalid_value(leaf, joint[name], name):
                raise TrainingError(f"The env was not stepped, since the policy gave {problem}.")
        leaves = {
            name: in_space(leaf, np.array(joint[name]))[0] for name, leaf in self._action_leaves.items()
        }
        with _explaining_errors():
            action = spaces.unflatten(self._env.action_space, leaves, "action")
            obs, reward, terminated, truncated, info = checked_step(self._env.step(action))
            goes_on = not (terminated or truncated)
            self._recorder.add(0, info)
            if not goes_on:
                self._recorder.end(0)
            mask = masks.action_mask(self._env, info) if self._is_masked and goes_on else None
            observation = self._batch_of_one(obs, mask, is_used=not terminated)
            outcome: Any = (
                np.array([checked_reward(reward)]),
                np.array([bool(terminated)]),
                np.array([bool(truncated and not terminated)]),
            )
        return self.splitter.transitions(Transition(*outcome, {}, observation.obs, observation))  # type: ignore[call-arg]

    def episode_metrics(self, cut: np.ndarray) -> Sequence[EpisodeMetrics]:
        if cut[0]:
            self._recorder.end(0)
        report = self._recorder.take_report()
        for warning in report.warnings:
            warn(warning)
        return report.episodes

    def _batch_of_one(self, obs: Any, mask: Any, is_used: bool = True) -> Observation:
        leaves = (checked_obs if is_used else obs_leaves)(self._env.observation_space, obs)
        batch: Any = {name: np.array([leaf]) for name, leaf in leaves.items()}
        return Observation(batch, None if mask is None else mask[None])

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except EnvApiError as error:
        raise TrainingError(f"The env {error}.") from None
    except Exception as error:
        raise TrainingError(imports.explain("Playing the env", error)) from error


class HostEpisodeEnv(EpisodeEnv):
    """A HostEpisodeEnv plays in a `HostVectorEnv`.

    That moves on to its next episodes by itself, so they must be asked for in its order, as `iter_steps`
    does. An env whose episode was cut spends the next step on its reset, and no agent of it acts then.
    """

    def __init__(self, env: HostVectorEnv) -> None:
        self._env, self.num_envs, self.max_episode_steps = env, env.num_envs, env.max_episode_steps
        self.splitter = BehaviorSplitter(env.spec, (), env.agent_spec)
        self._needs_restart = np.zeros(env.num_envs, bool)
        self.declared_metrics = env.declared_metrics
        self._ended: Sequence[EpisodeMetrics] = ()

    def start(self, seed: int, episodes: np.ndarray, rows: np.ndarray) -> dict[str, Observation]:
        if episodes[0] == 0 and rows[0]:
            self._env.reset(seed)
            self._needs_restart[:] = False
        else:
            self._needs_restart |= rows & ~(self._env.buffers.terminated | self._env.buffers.truncated)
        return {name: transition.next for name, transition in self._read().items()}

    def step(self, actions: Mapping[str, Arrays], playing: np.ndarray) -> dict[str, Transition]:
        env, restarting = self._env, self._needs_restart
        for name, leaf in self.splitter.actions(actions).items():  # type: ignore[arg-type]
            env.buffers.actions[name][...] = leaf
        env.pause(~playing | restarting)
        env.step()
        self._ended = env.episode_metrics
        if not restarting.any():
            return self._read()
        env.restart(restarting)
        self._needs_restart = np.zeros(self.num_envs, bool)
        acted: Any = ~restarting  # an env with several agents says so in its joint observation
        return {
            name: transition._replace(acted=acted) if transition.acted is None else transition
            for name, transition in self._read().items()
        }

    def episode_metrics(self, cut: np.ndarray) -> Sequence[EpisodeMetrics]:
        if not cut.any():
            return self._ended
        self._env.cut(cut)
        return [*self._ended, *self._env.episode_metrics]

    def _read(self) -> dict[str, Transition]:
        buffers = self._env.buffers
        report = buffers.layouts.report.views(buffers.report_words.copy())
        return split_step(self.splitter, report, buffers.layouts.final.views(buffers.final_words.copy()))

    def close(self) -> None:
        self._env.close()
