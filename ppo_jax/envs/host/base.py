"""Defines `HostEnv`, the one interface to everything that steps outside JAX."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppo_jax.envs.faults import Fault
from ppo_jax.envs.host import containment, history
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.checks import WHOLE_BATCH, EnvError
from ppo_jax.envs.host.fault_count import FaultCount
from ppo_jax.envs.host.metrics import EpisodeMetrics, MetricRecorder, MetricReport, Statistic
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import Arrays
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import warn

if TYPE_CHECKING:
    import jax

_WAIT_STEPS = 1000  # for an episode to end by itself after a fault, where no time limit is known


@dataclass
class DeviceArrays:
    """Takes the place of the observations and actions in `buffers`, for an env that lives on a device.

    Attributes:
        obs: The env's own memory, which its next step may overwrite.
        final_obs: None if the env does not give them. The observation before the step then stands in.
    """

    obs: Mapping[str, "jax.Array"]
    final_obs: Mapping[str, "jax.Array"] | None = None
    actions: Mapping[str, "jax.Array"] | None = None


class HostEnv(abc.ABC):
    """A batch of agents that play, and start new episodes, by themselves.

    Data passes through `buffers`: the caller writes an action for each slot that `decides`, calls `step`, and
    reads the result. Every value is checked here on its way in and out, so an adapter only implements
    `_reset` and `_step`, which move data. A failure of the env is a `TrainingError` that names it, unless it
    is a fault and `survive_faults` was called.

    tests/envs/test_contract.py holds the tests that every adapter passes.

    Attributes:
        info: A game replaces it when a behavior appears.
        buffers: By behavior. They exist after `reset` or `load_state_dict`. In a game, any step may replace
            them with larger ones.
        episode_metrics: Those of the agents' episodes that the last `step` or `restart` ended. With several
            agents in an env every such episode is listed, and otherwise only those that gave a metric.
        statistics: What the last step reported that belongs to no episode.
        halves: The envs in two halves of the batch, if those can step while the caller goes on: see
            `start_half`. They are known once the buffers exist.
        faults: Counts them, once `survive_faults` has been called.
    """

    info: EnvInfo
    episode_metrics: Sequence[EpisodeMetrics] = ()
    statistics: Sequence[Statistic] = ()
    params: Mapping[str, np.ndarray] = {}  # none of them is traced
    halves: Sequence[np.ndarray] = ()

    def __init__(self) -> None:
        self.buffers: dict[str, AgentBuffers] = {}
        self._recorders: dict[str, MetricRecorder] = {}
        self._warned_of: set[str] = set()
        self.faults: FaultCount | None = None
        self._containment = containment.Containment()
        self._failures: list[EnvError] = []
        self._history: history.History | None = None
        self._reset_seed = 0

    def survive_faults(self, max_rate: float) -> None:
        """From the next reset on, has a fault end only its episodes. See `AgentBuffers.faulted`.

        Args:
            max_rate: The setting `env.max_fault_rate`. Above it, a step raises `EnvFailed`.
        """
        self.faults = FaultCount(max_rate)

    def reset(self, seed: int) -> None:
        """Drops every running episode, without an ending, and starts new ones."""
        self._recorders.clear()
        self.episode_metrics = ()
        self._reset_seed = seed
        self._containment.release(containment.slots_of(EnvError(WHOLE_BATCH, ""), self.buffers))
        if self.faults:
            self.faults.forget_rate()
            self._history = None if self.info.seeds_episodes or self.faults.first else history.History(seed)
        self._fill_buffers(lambda: self._reset(seed))

    def step(self) -> None:
        """Applies the actions of the slots that decide, and waits for the env's next report."""
        self._check_actions()
        if self._history:
            self._history.add(self.buffers)
        self._fill_buffers(self._step, is_step=True)
        if self._recorders:
            self._end_recorded({name: buffers.done for name, buffers in self.buffers.items()})

    @abc.abstractmethod
    def _reset(self, seed: int) -> None:
        """Fills the buffers with the first observations. It reports failures as `_step` does."""

    @abc.abstractmethod
    def _step(self) -> None:
        """Gives the env the actions in the buffers, and fills them with its answer.

        It raises an `EnvError`. If only some envs have failed, it steps the others, and adds to `_failures`.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the env, and ends any process that it started. It may be called more than once."""

    # What an env may do beside that. `info` says where a caller has to know.

    def launch(self, num_envs: int, host: int = 0, num_hosts: int = 1) -> None:  # noqa: B027
        """Sets the size of the batch, unless `info.num_envs` fixes it, and begins any slow start-up.

        Args:
            host, num_hosts: On several hosts, the place of this batch among the equal ones of all.
        """

    def max_slots(self, behavior: str) -> int:
        """Returns the most slots that a behavior's buffers will ever have."""
        return len(self.buffers[behavior])

    def copy(self, num_envs: int) -> "HostEnv":
        """Returns another batch of about so many of the same env. Raises UsageError if there can be none."""
        raise UsageError(f"{self.info.label} exists only once.")

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """Returns the env for another run of a sweep. A host env is opened for each, with its own params."""
        return self

    def set_lesson(self, lesson: int) -> None:  # noqa: B027
        """Sets the curriculum's lesson for episodes that start from here on. It counts from 1; 0 is none."""

    def restart(self, envs: np.ndarray) -> None:
        """Starts the next episode where `envs` (bool). An env that cannot plays on, as if that were it."""
        self._end_recorded(dict.fromkeys(self.buffers, envs))

    def pause(self, envs: np.ndarray) -> None:  # noqa: B027
        """Allows `step` to skip the envs where `envs` (bool), which nobody reads until the next reset."""

    def render(self) -> np.ndarray:
        """Returns a picture of the first env, uint8 `[height, width, 3]`."""
        raise NotImplementedError

    def share_arrays(self, device: "jax.Device") -> DeviceArrays | None:
        """Has observations and actions pass as arrays on `device` from now on, if the env lives there."""
        return None

    def start_half(self, half: int) -> None:
        """Begins a `step` of the envs in `halves[half]`, and returns at once.

        The halves take turns, from half 0, and each is finished before it starts again. Until then its slots
        must be left alone. Other methods need both finished, after equally many steps.
        """
        raise NotImplementedError

    def finish_half(self, half: int) -> None:
        """Waits for the half that was started first of those under way, and sets `episode_metrics`."""
        raise NotImplementedError

    def state_dict(self) -> Arrays:
        """Returns what a checkpoint needs to restore the running episodes, or nothing if they cannot be.

        Later steps do not change the arrays. Training calls this after every rollout, so it must be cheap.
        """
        return {}

    def merge_state_dicts(self, parts: Sequence[Arrays]) -> Arrays:
        """Joins the `state_dict` of each host's batch. By default, arrays lead with the env axis."""
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def load_state_dict(self, saved: Arrays, seed: int) -> np.ndarray | None:
        """Restores the running episodes, and returns in which envs it could: bool `[envs]`.

        The caller restarts the others. On several hosts, `saved` is the merged state of all. If it is of no
        use, this resets with `seed` and returns None.
        """
        self.reset(seed)
        return None

    def replay(self, saved: Arrays) -> None:
        """Takes the steps that led to a fault, given its `replay`. It raises if that comes again."""
        self.reset(int(saved["seed"]))
        for _ in history.replay(saved, self.buffers):
            self.step()

    # For adapters.

    def _start_again(self, failures: Sequence[EnvError], is_retry: bool) -> None:
        """Has the slots of some faults show the start of a new episode, and leaves all outcomes alone.

        It reports its own failures as `_step` does. By default, a failure of the whole batch resets it, and
        after any other the agents wait until the env ends their episodes by itself.
        """
        if any(failure.row == WHOLE_BATCH for failure in failures):
            return self._reset(self._new_seed())
        for failure in failures:
            for name, slots in containment.slots_of(failure, self.buffers).items():
                has_ended = self.buffers[name].done[slots] & (not failure.in_reset)
                self._containment.wait({name: slots[~has_ended]})

    def _new_seed(self) -> int:
        """Returns a seed for an env that starts again, which is another after each fault."""
        assert self.faults
        return int(np.random.SeedSequence([self._reset_seed, self.faults.episodes]).generate_state(1)[0])

    def _replay_of(self, failure: EnvError) -> Arrays:
        """Returns what `replay` needs for a fault that has just happened, or nothing if that is lost."""
        return self._history.arrays() if self._history else {}

    def _record(self, behavior: str, slot: int, info: object) -> None:
        """Adds the metrics in the `info` of one agent's step to its episode."""
        if behavior not in self._recorders:
            self._recorders[behavior] = MetricRecorder(self.info.metrics, behavior)
        self._recorders[behavior].add(slot, info)

    def _take_reports(self, *reports: MetricReport) -> None:
        self.episode_metrics = [episode for report in reports for episode in report.episodes]
        for warning in (warning for report in reports for warning in report.warnings):
            if warning not in self._warned_of:
                self._warned_of.add(warning)
                warn(warning)

    def _describe_failure(self, failure: EnvError) -> str:
        return f"{self.info.label} {str(failure).rstrip()}"

    def _check_actions(self) -> None:
        try:
            for buffers in self.buffers.values():
                buffers.check_actions()
        except EnvError as failure:
            raise TrainingError(self._describe_failure(failure)) from None

    def _fill_buffers(
        self, work: Callable[[], object], envs: np.ndarray | None = None, is_step: bool = False
    ) -> None:
        """Calls a method that fills the buffers, for all envs or those numbered `envs`, and checks them."""
        interrupts.check()
        if self._containment.has_marks:
            self._containment.unmark(self.buffers, envs)
        failures = self._failures_of(work)
        is_valid = not (failures or self._containment.has_marks)
        for buffers in self.buffers.values():
            is_valid = is_valid and buffers.is_valid()
        if not is_valid:
            self._contain(failures, envs, is_step)
        if is_step and self.faults:
            self.faults.add_step(self._counted_buffers(), envs)

    def _failures_of(self, work: Callable[[], object]) -> list[EnvError]:
        try:
            work()
        except EnvError as failure:
            self._failures.append(failure)
        failures, self._failures = self._failures, []
        return failures

    def _contain(self, failures: list[EnvError], envs: np.ndarray | None, is_step: bool) -> None:
        """Starts every env again that has had a fault, until all values are valid. Anything else raises."""
        if is_step:
            self._containment.count_step(self.buffers)
        limit = (self.info.max_episode_steps or _WAIT_STEPS) + 1
        if self._containment.longest_wait > limit:
            failures.append(
                EnvError(WHOLE_BATCH, f"did not end an episode within {limit:,} steps of a fault.")
            )
        for tries in itertools.count():
            self._containment.mark(self.buffers)
            failures += containment.non_finite(self.buffers, envs, failures, self.info.lockstep)
            if not failures:
                break
            self._count(failures, tries)
            for failure in failures:
                slots = containment.slots_of(failure, self.buffers)
                self._containment.release(slots)
                if is_step and not failure.in_reset:
                    self._containment.void(slots)
            failures = self._failures_of(functools.partial(self._start_again, failures, tries > 0))
        for buffers in self.buffers.values():
            try:
                buffers.check_report(envs)
            except EnvError as failure:
                raise TrainingError(self._describe_failure(failure)) from None

    def _count(self, failures: Sequence[EnvError], tries: int) -> None:
        """Raises unless the failures are faults, and the env is to go on after them."""
        interrupts.check()  # a signal that stops training may have ended the env's own processes too
        failure = next((x for x in failures if not x.is_fault), failures[0])
        if not (self.faults and failure.is_fault and self.buffers):
            raise TrainingError(self._describe_failure(failure)) from failure.__cause__

        def describe() -> Fault:
            return Fault(self._describe_failure(failure), self._replay_of(failure))

        self.faults.add(self._counted_buffers(), failures, tries, describe)
        self._history = None

    def _counted_buffers(self) -> list[AgentBuffers]:
        """In lockstep, an env's episode is that of all its behaviors."""
        return list(self.buffers.values())[: 1 if self.info.lockstep else None]

    def _end_recorded(self, ended: Mapping[str, np.ndarray]) -> None:
        for name, recorder in self._recorders.items():
            for slot in np.flatnonzero(ended[name]).tolist() if recorder.running else ():
                (recorder.discard if self.buffers[name].faulted[slot] else recorder.end)(slot)
        self._take_reports(*(recorder.take_report() for recorder in self._recorders.values()))


def episode_seed(seed: int | np.ndarray, episode: int | np.ndarray) -> np.ndarray:
    """Returns the seed that a single env is reset with for episode number `episode` of `seed`."""
    return (np.asarray(seed, np.int64) + episode) % 2**31  # every library takes a seed below this
