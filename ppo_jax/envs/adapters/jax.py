"""Presents a JAX env as a `HostEnv`, so that a model can play it from Python."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ppo_jax.envs.batch import EnvState
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.episode_rules import episode_key
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.envs.host.metrics import EpisodeMetrics
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.metrics import accumulate, reduced
from ppo_jax.envs.to_gymnasium import render_first_env
from ppo_jax.spaces import Arrays


class JaxAdapter(HostEnv):
    """Steps copies of a JAX env in one compiled call. Env i of n plays the episodes i, i + n and so on.

    An env that ends is reset at the next step, so that its last state can be drawn.
    """

    def __init__(self, env: JaxEnv, num_envs: int) -> None:
        super().__init__()
        self.info = dataclasses.replace(
            env.info,
            num_envs=num_envs,
            traceable=False,
            has_absent_agents=True,
            can_copy=False,
            ignores_batch_size=True,
        )
        self.buffers = {name: AgentBuffers.of_roster(x, num_envs) for name, x in env.info.behaviors.items()}
        self._batch, self._params = env.for_evaluation, env.params
        self._device_params = jax.device_put(env.params)
        self._reset_some, self._advance = jax.jit(self._reset_where), jax.jit(self._advance_all)
        self._seed = np.uint32(0)
        self._state: EnvState | None = None
        self._episodes = np.arange(num_envs, dtype=np.int32)
        self._is_playing, self._is_paused = np.zeros((2, num_envs), bool)
        # By behavior and slot: each metric as `accumulate` keeps it, and the steps in which the agent acted.
        self._totals = {
            name: {metric: np.zeros(len(self.buffers[name])) for metric in metrics}
            for name, metrics in env.info.traced_metrics.items()
        }
        self._steps = {name: np.zeros(len(buffers), int) for name, buffers in self.buffers.items()}

    def _reset_where(
        self, envs: jax.Array, seed: jax.Array, episodes: jax.Array, state: EnvState | None, params: Arrays
    ) -> tuple[EnvState, dict[str, Observation]]:
        new, observations = self._batch.reset(
            jax.vmap(episode_key, (None, 0, None))(seed, episodes, 0), params
        )
        if state is not None:
            new = jax.tree.map(lambda x, old: jax.vmap(jax.lax.select)(envs, x, old), new, state)
        return new, observations

    def _advance_all(
        self,
        seed: jax.Array,
        episodes: jax.Array,
        state: EnvState,
        actions: Mapping[str, dict[str, jax.Array]],
        params: Arrays,
    ) -> tuple[EnvState, dict[str, Transition]]:
        keys = jax.vmap(episode_key, (None, 0, 0))(seed, episodes, state.steps + 1)
        state, transitions = self._batch.advance(keys, state, actions, params)
        # With no reset, `final_obs` is only a second copy of the next observation.
        return state, {name: transition._replace(final_obs={}) for name, transition in transitions.items()}

    def _reset(self, seed: int) -> None:
        self._seed, self._state = np.uint32(seed % 2**32), None
        self._episodes, self._is_paused[:] = np.arange(len(self._episodes), dtype=np.int32), False
        self._start(np.ones_like(self._is_paused))

    def _step(self) -> None:
        playing, waiting = self._is_playing & ~self._is_paused, ~self._is_playing & ~self._is_paused
        self.episode_metrics = []
        if playing.any():
            actions = {
                name: {path: x.copy() for path, x in b.actions.items()} for name, b in self.buffers.items()
            }
            self._state, transitions = self._advance(
                self._seed, self._episodes, self._state, actions, self._device_params
            )
            self._batch.refuse_misfits(self._state, playing)
            for name, transition in jax.device_get(transitions).items():
                self._write_step(name, transition, playing)
        if waiting.any():
            self._episodes = self._episodes + len(waiting) * waiting.astype(np.int32)
            self._start(waiting)

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        """The next step resets them, as after any ending."""
        envs = np.array([failure.row for failure in failures])
        self._is_playing[envs] = False
        for buffers in self.buffers.values():
            buffers.take_out_of_play(buffers.slots_of(envs))
            buffers.clear_obs(buffers.slots_of(envs))

    def restart(self, envs: np.ndarray) -> None:
        self.episode_metrics = [x for name in self.buffers for x in self._metrics_of(name, envs)]
        self._episodes = self._episodes + len(envs) * envs.astype(np.int32)
        self._fill_buffers(lambda: self._start(envs))

    def pause(self, envs: np.ndarray) -> None:
        self._is_paused |= envs

    def render(self) -> np.ndarray:
        assert self._state
        return render_first_env(self._batch.env, self._state, self._params)

    def close(self) -> None:
        self._state = None

    def _start(self, envs: np.ndarray) -> None:
        self._state, observations = self._reset_some(
            envs, self._seed, self._episodes, self._state, self._device_params
        )
        self._batch.refuse_misfits(self._state, envs)
        self._is_playing |= envs
        for name, observation in jax.device_get(observations).items():
            buffers = self.buffers[name]
            slots = buffers.slots_of(np.flatnonzero(envs))
            buffers.write_observation(slots, observation)
            buffers.clear_outcome(slots)
            for array in (self._steps[name], *self._totals[name].values()):
                array[slots] = 0

    def _write_step(self, name: str, transition: Transition, playing: np.ndarray) -> None:
        """The envs that are not `playing` have stepped too, and may show anything."""
        buffers = self.buffers[name]
        is_playing, agents = playing.repeat(buffers.layout.agents), buffers.layout.agents
        acted = buffers.in_play & is_playing
        for metric, total in self._totals[name].items():
            added = accumulate(
                self.info.metrics[metric], total, transition.metrics[metric], self._steps[name] == 0, np
            )
            np.copyto(total, added, where=acted)
        self._steps[name] += acted
        buffers.write_transition(transition._replace(final_obs=transition.next.obs))
        buffers.clear_outcome(~is_playing)
        buffers.take_out_of_play(~is_playing | buffers.done)
        if not (is_read := buffers.decides | buffers.truncated).all():
            buffers.clear_obs(~is_read)
        if (ended := buffers.done[::agents]).any():
            self._is_playing &= ~ended
            self.episode_metrics = [*self.episode_metrics, *self._metrics_of(name, ended)]

    def _metrics_of(self, name: str, envs: np.ndarray) -> list[EpisodeMetrics]:
        """An agent that never acted has sums of 0, and no other metric."""
        buffers, steps, reductions = self.buffers[name], self._steps[name], self.info.metrics
        values = {
            metric: reduced(reductions[metric], x, steps, np) for metric, x in self._totals[name].items()
        }
        return [
            EpisodeMetrics(
                slot // buffers.layout.agents,
                name,
                slot % buffers.layout.agents,
                {
                    metric: float(x[slot])
                    for metric, x in values.items()
                    if steps[slot] or reductions[metric] == "sum"
                },
            )
            for slot in (buffers.slots_of(np.flatnonzero(envs)).tolist() if values else ())
        ]
