"""Presents copies of one Gymnasium or PettingZoo env as a `HostEnv`, wherever they step."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from ppo_jax.envs.adapters.copies.commands import IDLE, REMAKE, RESET, RESTART, RETRY, SharedBuffers
from ppo_jax.envs.adapters.copies.describe import Description
from ppo_jax.envs.adapters.copies.episode_log import EpisodeLog
from ppo_jax.envs.adapters.copies.slice import Answer, EnvSlice, LocalEnvs
from ppo_jax.envs.behaviors import BehaviorSplitter, Observation, Transition
from ppo_jax.envs.host.base import HostEnv, episode_seed
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.spaces import AGENT, Arrays

if TYPE_CHECKING:
    from ppo_jax.envs.adapters.copies.subprocess import WorkerEnvs


class EnvCopies(HostEnv):
    """Gives the copies their commands, and takes the joint agent of a PettingZoo env apart by behavior.

    Episodes are numbered across the batch: of n envs, env i plays the episodes i, i + n, i + 2n and so on,
    each from its `episode_seed`. On several hosts, i and n count the envs of all.
    """

    _runner: "LocalEnvs | WorkerEnvs"
    _shared: SharedBuffers  # those of the copies, which are a single agent's `buffers` too
    _half: int | None = None  # that which is being finished
    _can_remake = True

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.info, self._description, self._lesson = description.info, description, 0
        self._splitter = BehaviorSplitter(description.spec, (), description.agent_spec)
        self._envs, self._total_envs = slice(0, 1), 1  # this host's, among those of all

    @abc.abstractmethod
    def _open(self) -> None:
        """Makes the envs and calls `_attach`, unless it has done so."""

    def _reset(self, seed: int) -> None:
        self._open()
        self._shared.seed[:] = episode_seed(seed, np.arange(self._total_envs)[self._envs])
        self._shared.command[:] = RESET
        self._run_commands()

    def _step(self) -> None:
        self._join_actions()
        self._log.record_step()
        self._run_commands()

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        """An env that has only given a bad value is first reset. Any other is made anew."""
        shared, rows = self._shared, np.array([failure.row for failure in failures])
        shared.advance_seed(rows)
        for failure in failures:
            is_broken = self._can_remake and (is_retry or not failure.broke_api)
            shared.command[failure.row] = REMAKE if is_broken else RETRY
            if not failure.in_reset:
                shared.clear_outcome(slice(failure.row, failure.row + 1))
        metrics = self.episode_metrics
        with shared.waiting(np.arange(len(shared)) if self._half is None else self.halves[self._half]):
            self._read(self._runner.run(self._half))
        self.episode_metrics = metrics

    def _replay_of(self, failure: EnvError) -> Arrays:
        return self._log.episode_of(failure.row)

    def replay(self, saved: Arrays) -> None:
        self.set_lesson(int(saved["lesson"]))
        self.reset(int(saved["seed"]))
        self.pause(np.arange(len(self._shared)) > 0)
        for step in range(len(saved[next(iter(self._shared.actions))])):
            for name, leaf in self._shared.actions.items():
                leaf[0] = saved[name][step]
            self._log.record_step()
            self._fill_buffers(self._run_commands)

    def restart(self, envs: np.ndarray) -> None:
        self._shared.advance_seed(envs)
        self._shared.command[envs] = RESTART
        with self._shared.waiting(np.flatnonzero(~envs)):
            self._fill_buffers(self._run_commands)

    def pause(self, envs: np.ndarray) -> None:
        self._shared.command[envs] = IDLE
        for buffers in self.buffers.values():
            # So that no actor's random numbers depend on an episode that is not played.
            if buffers.mask is not None:
                buffers.mask[envs.repeat(buffers.layout.agents)] = True

    def set_lesson(self, lesson: int) -> None:
        self._lesson = lesson
        if self.buffers:
            self._shared.lesson[:] = lesson

    def _moment_of(self, failure: EnvError) -> str:
        reset = f"reset(seed={self._shared.seed[failure.row]})"
        steps = self._shared.episode_steps[failure.row]
        return f"at step {steps:,} of the episode of {reset}" if steps else f"in {reset}"

    def _layout(self) -> BufferLayout:
        slots = self._envs.stop - self._envs.start
        return BufferLayout(self._description.spec, slots, has_own_score=self.info.has_own_score)

    def _local_envs(self, make: Callable[[], gymnasium.Env], defers_reset: bool = False) -> LocalEnvs:
        shared = SharedBuffers(self._layout(), self._total_envs)
        envs = EnvSlice(shared, range(len(shared)), self.info.metrics, defers_reset)
        return LocalEnvs(shared, envs, make, self._description.timeout)

    def _attach(self, runner: "LocalEnvs | WorkerEnvs") -> None:
        self._runner, self._shared, self.halves = runner, runner.buffers, runner.halves
        self._shared.lesson[:] = self._lesson
        self._log = EpisodeLog(self._shared)
        self.buffers = {AGENT: self._shared}
        if self.info.has_several_agents:
            self.buffers = {
                name: AgentBuffers.of_roster(roster, len(self._shared))
                for name, roster in self.info.behaviors.items()
            }

    def _run_commands(self) -> None:
        self._read(self._runner.run())

    def _read(self, answer: Answer | None) -> None:
        self.episode_metrics = ()
        if answer:
            self._take_reports(answer.metrics)
            for failure in answer.failures:
                failure.in_reset = not self._shared.episode_steps[failure.row]
            self._failures += answer.failures
        if self.info.has_several_agents:
            self._split_report()

    def _join_actions(self) -> None:
        if not self.info.has_several_agents:
            return
        actions: Any = {name: buffers.actions for name, buffers in self.buffers.items()}
        for name, joint in self._splitter.actions(actions).items():
            self._shared.actions[name][...] = joint

    def _split_report(self) -> None:
        """A joint observation holds the agents' rewards and endings, so an ended env's last one is read."""
        joint: Any = self._shared
        last = {name: np.where(joint.done, joint.final_obs[name].T, x.T).T for name, x in joint.obs.items()}
        step = Transition(
            joint.reward, joint.terminated, joint.truncated, {}, last, Observation(joint.obs, None)
        )
        for name, transition in self._splitter.transitions(step).items():
            buffers = self.buffers[name]
            buffers.write_transition(transition)
            buffers.take_out_of_play(~joint.decides.repeat(buffers.layout.agents))


class OneCopy(EnvCopies):
    """One env that is made already, and steps in this process: an exclusive one, or one to be played.

    Args:
        defers_reset: See `EnvSlice`.

    Attributes:
        broke_api: Whether it has failed by giving something invalid.
    """

    _can_remake = False

    def __init__(self, description: Description, env: gymnasium.Env, defers_reset: bool = False) -> None:
        super().__init__(description)
        absent = defers_reset or self.info.has_absent_agents
        self.info = dataclasses.replace(self.info, num_envs=1, can_copy=False, has_absent_agents=absent)
        self._env, self.broke_api = env, False
        self._attach(self._local_envs(lambda: env, defers_reset))
        self._runner.open()

    def _open(self) -> None:
        pass

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._runner.close()

    def _describe_failure(self, failure: EnvError) -> str:
        self.broke_api = failure.broke_api
        return f"{super()._describe_failure(failure)}\n\nThat was {self._moment_of(failure)}"
