"""Defines `HostEnv`, the one interface to everything that steps outside JAX."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.envs.host.metrics import EpisodeMetrics, MetricRecorder, MetricReport, Statistic
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import Arrays
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import warn

if TYPE_CHECKING:
    import jax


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
    `_reset` and `_step`, which move data. A failure of the env is a `TrainingError` that names it.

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

    def reset(self, seed: int) -> None:
        """Drops every running episode, without an ending, and starts new ones."""
        self._recorders.clear()
        self.episode_metrics = ()
        self._fill_buffers(lambda: self._reset(seed))

    def step(self) -> None:
        """Applies the actions of the slots that decide, and waits for the env's next report."""
        self._check_actions()
        self._fill_buffers(self._step)
        if self._recorders:
            self._end_recorded({name: buffers.done for name, buffers in self.buffers.items()})

    @abc.abstractmethod
    def _reset(self, seed: int) -> None:
        """Fills the buffers with the first observations. Like `_step`, it raises `EnvError` on a failure."""

    @abc.abstractmethod
    def _step(self) -> None:
        """Gives the env the actions in the buffers, and fills them with its answer."""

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

    # For adapters.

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

    def _fill_buffers(self, work: Callable[[], object], envs: np.ndarray | None = None) -> None:
        """Calls a method that fills the buffers, for all envs or those numbered `envs`, and checks them."""
        interrupts.check()
        try:
            work()
            for buffers in self.buffers.values():
                buffers.check_report(envs)
        except EnvError as failure:
            interrupts.check()  # a signal that stops training may have ended the env's own processes too
            raise TrainingError(self._describe_failure(failure)) from failure.__cause__

    def _end_recorded(self, ended: Mapping[str, np.ndarray]) -> None:
        for name, recorder in self._recorders.items():
            for slot in np.flatnonzero(ended[name]).tolist() if recorder.running else ():
                recorder.end(slot)
        self._take_reports(*(recorder.take_report() for recorder in self._recorders.values()))


def episode_seed(seed: int | np.ndarray, episode: int | np.ndarray) -> np.ndarray:
    """Returns the seed that a single env is reset with for episode number `episode` of `seed`."""
    return (np.asarray(seed, np.int64) + episode) % 2**31  # every library takes a seed below this
