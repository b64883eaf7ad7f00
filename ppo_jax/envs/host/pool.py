"""This module holds the pool: copies of one Gymnasium env, in this process or in workers, as one batch."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np

from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host import episode_log
from ppo_jax.envs.host.base import HostVectorEnv, StateDict, episode_seed
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.commands import CUT, IDLE, RESET, STEP, SharedBuffers
from ppo_jax.envs.host.episode_log import EpisodeLog
from ppo_jax.envs.host.metrics import MetricReport
from ppo_jax.envs.host.probe import Probe
from ppo_jax.envs.host.sync import EnvError, SyncEnvs
from ppo_jax.envs.metrics import Reductions
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info, warn

if TYPE_CHECKING:
    from ppo_jax.envs.host.subprocess import SubprocessEnvs

# What a step through workers costs beside the envs' own time: once, and for each worker.
_HANDOFF_SECONDS, _WORKER_SECONDS = 150e-6, 15e-6
_ONE_COPY_HINT = ". If only one copy of it can exist at a time, set env.exclusive=true"


@dataclass(frozen=True)
class WorkerConfig:
    """A WorkerConfig says how a pool makes its envs and where they step, which never changes what they do.

    Attributes:
        workers, timeout, metrics: The settings `env.workers`, `env.timeout_seconds` and `env.metrics`.
        in_python: The env was passed as an object, so a new process may get another one by its address.
    """

    factory: EnvFactory
    probe: Probe
    workers: int | None
    timeout: float | None
    in_python: bool
    metrics: Reductions = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.workers and self.obstacle:
            raise UsageError(f"env.workers is {self.workers}, but {self.obstacle}. Or leave it unset.")

    @property
    def obstacle(self) -> str | None:
        """Says why the envs cannot step in workers, as a clause. None if they can."""
        if os.name != "posix":
            return "workers need Linux or macOS. Run under WSL"
        if self.factory.address is None:
            return "a worker cannot import the env. Give its id, or a function at the top level of a file"
        return None

    def fastest_workers(self, num_envs: int) -> int:
        """Estimates how many workers step `num_envs` envs fastest. 0 stands for the trainer's process."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

        def step_seconds(workers: int) -> float:
            handoff = _HANDOFF_SECONDS + workers * _WORKER_SECONDS if workers else 0.0
            return math.ceil(num_envs / max(workers, 1)) * self.probe.step_seconds + handoff

        return min(range(min(cores, num_envs) + 1), key=step_seconds)

    def choose_workers(self, num_envs: int) -> int:
        if self.workers is not None or self.obstacle:
            return min(self.workers or 0, num_envs)
        # Code that is not Gymnasium's gets a process of its own, so that the run is saved if it crashes.
        least = 0 if self.probe.all_gymnasium or self.in_python else 1
        return max(self.fastest_workers(num_envs), least)


class EnvPool(HostVectorEnv):
    """An EnvPool is the `HostVectorEnv` of Gymnasium and PettingZoo envs. It makes them at their first use.

    Its state is an `EpisodeLog`, so it can restore the envs that are deterministic given their seed.

    Args:
        host, num_hosts: On several hosts, the place of this pool among the equal ones of all.
        purpose: "training" or "evaluation", for messages. Only the first says where its envs step.
    """

    buffers: SharedBuffers

    def __init__(
        self,
        config: WorkerConfig,
        num_envs: int,
        host: int = 0,
        num_hosts: int = 1,
        purpose: str = "training",
    ) -> None:
        probe = config.probe
        self.spec = probe.spec
        self.agent_spec = probe.agent_spec
        self.max_episode_steps = probe.max_episode_steps
        self.num_envs = num_envs
        self.declared_metrics = config.metrics
        self._warnings: set[str] = set()  # about metrics: each worker finds the same ones
        self._config, self._purpose, self._workers = config, purpose, config.choose_workers(num_envs)
        self._layouts = StepLayouts(probe.spec, num_envs)
        self._envs, self._total_envs = slice(host * num_envs, (host + 1) * num_envs), num_hosts * num_envs
        self._runner: SyncEnvs | SubprocessEnvs | None = None
        self._is_open, self._lesson = False, 0

    def reset(self, seed: int) -> None:
        self.open()
        self.buffers.seed[:] = episode_seed(seed, np.arange(self._total_envs)[self._envs])
        self._reset_rows(np.ones(self.num_envs, bool))

    def step(self) -> None:
        self._log.record_step()
        self._run_commands()

    def start_half(self, half: int) -> None:
        self._log.record_half(half, self.halves[half])
        cast("SubprocessEnvs", self._runner).start(half)

    def finish_half(self) -> None:
        self._await(cast("SubprocessEnvs", self._runner).finish)

    def restart(self, rows: np.ndarray) -> None:
        self.buffers.advance_seed(rows)
        self._reset_rows(rows)

    def _reset_rows(self, rows: np.ndarray) -> None:
        command = self.buffers.command
        afterwards = np.where(rows, STEP, command)
        command[:], self.buffers.lesson[:] = np.where(rows, RESET, IDLE), self._lesson
        self._run_commands()
        command[:] = afterwards

    def set_lesson(self, lesson: int) -> None:
        self._lesson = lesson
        if self._is_open:
            self.buffers.lesson[:] = lesson

    def pause(self, rows: np.ndarray) -> None:
        self.buffers.command[rows] = IDLE

    def cut(self, rows: np.ndarray) -> None:
        command = self.buffers.command
        afterwards = command.copy()
        command[:] = np.where(rows, CUT, IDLE)
        self._run_commands()
        command[:] = afterwards

    def make_evaluation_env(self, num_envs: int) -> "EnvPool":
        pool = EnvPool(self._config, num_envs, purpose="evaluation")
        pool._warnings = self._warnings
        if not self._workers:
            pool._workers = 0
        return pool

    # Checkpoints.

    def state_dict(self) -> StateDict:
        return self._log.state_dict()

    def merge_state_dicts(self, parts: Sequence[StateDict]) -> StateDict:
        return episode_log.merge(parts)

    def load_state_dict(self, saved: StateDict, seed: int) -> np.ndarray:
        if "seeds" not in saved:
            return super().load_state_dict(saved, seed)
        self.open()
        try:
            restored = self._log.replay(saved, self._envs, self._run_commands)
            if count := (restored & self._log.paid_otherwise(saved, self._envs)).sum():
                warn(
                    f"In {count:,} of the envs, replaying the episode gave another reward than before. The "
                    "env or a wrapper keeps state that a checkpoint cannot hold, so the run now differs "
                    "from an unbroken one."
                )
        except TrainingError as error:  # an env that has gone another way may well refuse the old actions
            warn(f"While its episodes were replayed, {error}.")
            self.close()
            self._make_envs()
            restored = np.zeros(self.num_envs, bool)
        buffers = self.buffers
        buffers.seed[:] = saved["seeds"][self._envs]  # an episode that ended too soon has moved its seed on
        buffers.command[:], buffers.lesson[:] = STEP, self._lesson
        return restored

    # Making, running and closing the envs.

    def launch(self) -> None:
        if self._runner or not self._workers:
            return
        from ppo_jax.envs.host.subprocess import SubprocessEnvs  # which imports only on Linux and macOS

        config = self._config
        fingerprint = config.probe.fingerprint if config.in_python and config.workers is None else None
        self._runner = SubprocessEnvs(
            self._layouts,
            self._total_envs,
            self._workers,
            config.factory,
            config.timeout,
            fingerprint,
            config.metrics,
        )

    def open(self) -> None:
        if self._is_open:
            return
        self._make_envs()
        if self._purpose == "training":
            config, workers = self._config, self._workers
            place = f"{workers} worker{'s' * (workers > 1)}" if workers else "the trainer's process"
            is_slower = config.workers is None and config.obstacle and config.fastest_workers(self.num_envs)
            hint = f" Workers would be faster, but {config.obstacle}." if is_slower else ""
            info(f"The envs step in {place}.{hint}")

    def _make_envs(self) -> None:
        config, label = self._config, self._config.factory.label
        self.launch()
        if self._runner is None:
            buffers = SharedBuffers(self._layouts, self._total_envs)
            self._runner = SyncEnvs(buffers, config.factory.make_host_env, config.timeout, config.metrics)
        try:
            self._runner.open()
        except EnvError as failure:
            self.close()
            if config.workers or not self._workers:
                hint = _ONE_COPY_HINT if failure.row or self._purpose == "evaluation" else ""
                raise TrainingError(
                    f"{label} {str(failure).rstrip()}\n\nThat was while making copy {failure.row} for "
                    f"{self._purpose}{hint}"
                ) from failure.__cause__
            # The probe made it here, so it depends on this process: on an id that a script registered, say.
            lines = str(failure).strip().splitlines()
            cause = lines[0] if len(lines) == 1 else f"failed with {lines[-1]}"
            if self._purpose == "training":
                warn(f"{label} steps in the trainer's own process, since in a worker it {cause}")
            self._workers = 0
            return self._make_envs()
        self.buffers, self._is_open = self._runner.buffers, True
        self.halves = () if isinstance(self._runner, SyncEnvs) else self._runner.halves
        self._log = EpisodeLog(self.buffers)

    def _run_commands(self) -> None:
        assert self._runner
        self._await(self._runner.run)

    def _await(self, work: Callable[[], MetricReport | None]) -> None:
        """Calls a method of the runner, and passes on its failure, or its metrics and warnings."""
        interrupts.check()
        try:
            report = work()
        except EnvError as failure:
            raise TrainingError(
                f"{self._config.factory.label} {str(failure).rstrip()}\n\nThat was copy {failure.row} for "
                f"{self._purpose}, in the episode of reset(seed={self.buffers.seed[failure.row]})"
            ) from failure.__cause__
        self.episode_metrics = report.episodes if report else ()
        for warning in report.warnings if report else ():
            if warning not in self._warnings:
                self._warnings.add(warning)
                warn(warning)

    def close(self) -> None:
        runner, self._runner, self._is_open = self._runner, None, False
        if runner:
            runner.close()
