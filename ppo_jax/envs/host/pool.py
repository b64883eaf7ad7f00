"""Many copies of a Gymnasium env behind one board, in whichever place steps them faster."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host.buffers import SharedBuffers, StepLayouts
from ppo_jax.envs.host.probe import Probe
from ppo_jax.envs.host.sync import EnvError, SyncEnvs
from ppo_jax.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from ppo_jax.envs.host.subprocess import SubprocessEnvs

# What a step through workers costs beside the envs' own time: at all, and for each worker.
_HANDOFF_SECONDS, _WORKER_SECONDS = 150e-6, 15e-6


@dataclass(frozen=True)
class WorkerConfig:
    """Decides where envs step, which changes nothing of what they do.

    Attributes:
        workers, timeout: The settings.
        in_python: The env was passed as an object, so a new process may not get the same by its address.
    """

    factory: EnvFactory
    probe: Probe
    workers: int | None
    timeout: float | None
    in_python: bool

    def __post_init__(self) -> None:
        if self.workers and self.obstacle:
            raise UsageError(f"env.workers is {self.workers}, but {self.obstacle}. Or leave it unset.")

    @property
    def obstacle(self) -> str | None:
        if os.name != "posix":
            return "workers need Linux or macOS. Run under WSL"
        if self.factory.address is None:
            return "a worker cannot import the env. Give its id, or a function at the top level of a file"
        return None

    def fastest(self, count: int) -> int:
        """The number of workers for `count` envs, where 0 is the trainer's own process."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

        def seconds(workers: int) -> float:
            handoff = workers and _HANDOFF_SECONDS + workers * _WORKER_SECONDS
            return -(-count // max(workers, 1)) * self.probe.step_seconds + handoff

        return min(range(min(cores, count) + 1), key=seconds)

    def workers_for(self, count: int) -> int:
        if self.workers is not None or self.obstacle:
            return min(self.workers or 0, count)
        # Code that is not Gymnasium's gets a process of its own, so that its crash leaves us to save.
        return max(self.fastest(count), 0 if self.probe.stock or self.in_python else 1)


class EnvPool:
    """Envs for the first `count` rows of `board`, which is there once the pool is open.

    Args:
        note: Tells the user something.
        stride: See `SharedBuffers`.
    """

    buffers: SharedBuffers

    def __init__(
        self,
        worker_config: WorkerConfig,
        layouts: StepLayouts,
        count: int,
        purpose: str,
        note: Callable[[str], None],
        stride: int,
    ) -> None:
        self.count, self.workers = count, worker_config.workers_for(count)
        self._worker_config, self._layouts, self._purpose, self._note = worker_config, layouts, purpose, note
        self._runner: SyncEnvs | SubprocessEnvs | None = None
        self._stride, self._is_open = stride, False

    def launch(self) -> None:
        """Lets any workers start while the caller does something else."""
        if self._runner or not self.workers:
            return
        from ppo_jax.envs.host.subprocess import SubprocessEnvs

        where = self._worker_config
        fingerprint = where.probe.fingerprint if where.in_python and where.workers is None else None
        runner = SubprocessEnvs(
            self._layouts, self.count, self.workers, where.factory, where.timeout, fingerprint, self._stride
        )
        self._runner, self.buffers = runner, runner.buffers

    def open(self) -> None:
        if self._is_open:
            return
        where, label = self._worker_config, self._worker_config.factory.label
        self.launch()
        if self._runner is None:
            self.buffers = SharedBuffers(self._layouts, self._stride)
            self._runner = SyncEnvs(self.buffers, self.count, where.factory.make_host_env, where.timeout)
        try:
            self._runner.open()
        except EnvError as failure:
            self.close()
            if where.workers or not self.workers:
                raise TrainingError(
                    f"{label} {str(failure).rstrip()}\n\nThat was while making copy {failure.row} for "
                    f"{self._purpose}"
                ) from failure.__cause__
            # It was made here once, so it depends on this process: on an id that a script registered, say.
            lines = str(failure).strip().splitlines()
            why = lines[0] if len(lines) == 1 else f"failed with {lines[-1]}"
            self._note(f"{label} steps in the trainer's own process, since in a worker it {why}")
            self.workers = 0
            return self.open()
        self._is_open = True

    def run(self) -> None:
        """Has every env carry out its order."""
        assert self._runner
        try:
            self._runner.run()
        except EnvError as failure:
            raise TrainingError(
                f"{self._worker_config.factory.label} {str(failure).rstrip()}\n\nThat was copy "
                f"{failure.row} for {self._purpose}, in the episode of "
                f"reset(seed={self.buffers.seed[failure.row]})"
            ) from failure.__cause__

    def close(self) -> None:
        """It can be opened again, with new envs."""
        runner, self._runner, self._is_open = self._runner, None, False
        if runner:
            runner.close()
