"""Makes the copies of an env for training and its evaluations, in this process or in workers."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from ppo_jax.envs.adapters.copies import episode_log
from ppo_jax.envs.adapters.copies.commands import STEP
from ppo_jax.envs.adapters.copies.env import EnvCopies
from ppo_jax.envs.adapters.copies.probe import Probe
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import Arrays
from ppo_jax.utils.console import info, warn

if TYPE_CHECKING:
    from ppo_jax.envs.adapters.copies.subprocess import WorkerEnvs

_MAX_EVALUATION_ENVS = 16
_ONE_COPY_HINT = ". If only one copy of it can exist at a time, set env.exclusive=true"


class ManyCopies(EnvCopies):
    """Makes its envs at their first use. Where they step never changes what they do.

    Its state is an `EpisodeLog`, so it can restore the envs that are deterministic given their seed.

    Args:
        workers: The setting `env.workers`.
        in_python: The env was passed as an object, so a new process may get another one by its address.
        purpose: "training" or "evaluation", for messages. Only the first says where its envs step.
    """

    def __init__(self, probe: Probe, workers: int | None, in_python: bool, purpose: str = "training") -> None:
        super().__init__(probe.description)
        self._probe, self._wanted_workers, self._in_python, self._purpose = probe, workers, in_python, purpose
        self._factory = probe.description.factory
        self._workers: WorkerEnvs | None = None
        self._num_workers = 0
        self._obstacle = None  # why the envs cannot step in workers, as a clause
        if os.name != "posix":
            self._obstacle = "workers need Linux or macOS. Run under WSL"
        elif self._factory.address is None:
            self._obstacle = (
                "a worker cannot import the env. Give its id, or a function at the top level of a file"
            )
        if workers and self._obstacle:
            raise UsageError(f"env.workers is {workers}, but {self._obstacle}. Or leave it unset.")

    @classmethod
    def one_in_a_worker(cls, probe: Probe) -> "ManyCopies":
        """Returns one copy to be played. It steps in this process if it cannot have a worker."""
        copies = cls(probe, None, in_python=False, purpose="evaluation")
        copies._num_workers = int(not copies._obstacle)
        copies._open()
        return copies

    def launch(self, num_envs: int, host: int = 0, num_hosts: int = 1) -> None:
        self._envs, self._total_envs = slice(host * num_envs, (host + 1) * num_envs), num_hosts * num_envs
        self._num_workers = self._choose_workers(num_envs)
        self._start_workers()

    def copy(self, num_envs: int) -> "ManyCopies":
        other = ManyCopies(
            self._probe, self._wanted_workers if self._num_workers else 0, self._in_python, "evaluation"
        )
        other._warned_of = self._warned_of
        other.launch(min(num_envs, _MAX_EVALUATION_ENVS))
        other._open()  # so that a failure shows at once
        return other

    def _reset(self, seed: int) -> None:
        self._open()
        self._have_workers_replaced()
        super()._reset(seed)

    def _have_workers_replaced(self) -> None:
        if self._workers and self.faults:
            self._workers.restore = self._log.restore

    def start_half(self, half: int) -> None:
        self._check_actions()
        self._join_actions()
        self._log.record_half(half, self.halves[half])
        cast("WorkerEnvs", self._workers).start(half)

    def finish_half(self, half: int) -> None:
        workers, self._half = cast("WorkerEnvs", self._workers), half
        self._fill_buffers(lambda: self._read(workers.finish()), self.halves[half], is_step=True)
        self._half = None

    def close(self) -> None:
        runner = self._runner if self.buffers else self._workers
        self.buffers, self._workers = {}, None
        if runner:
            runner.close()

    def _describe_failure(self, failure: EnvError) -> str:
        place = f"copy {failure.row} for {self._purpose}, {self._moment_of(failure)}"
        return f"{super()._describe_failure(failure)}\n\nThat was {place}"

    # Checkpoints.

    def state_dict(self) -> Arrays:
        return self._log.state_dict()

    def merge_state_dicts(self, parts: Sequence[Arrays]) -> Arrays:
        return episode_log.merge(parts)

    def load_state_dict(self, saved: Arrays, seed: int) -> np.ndarray | None:
        if "seeds" not in saved:
            return super().load_state_dict(saved, seed)
        self._open()
        faults, self.faults = self.faults, None  # a failure here is no new one
        try:
            restored = self._log.replay(
                saved, self._envs, functools.partial(self._fill_buffers, self._run_commands)
            )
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
            restored = np.zeros(len(self._shared), bool)
        self.faults = faults
        self._have_workers_replaced()
        # An episode that ended too soon has moved its seed on.
        self._shared.seed[:] = saved["seeds"][self._envs]
        self._shared.command[:], self._shared.lesson[:] = STEP, self._lesson
        return restored

    # Making the envs.

    def _choose_workers(self, num_envs: int) -> int:
        if self._wanted_workers is not None or self._obstacle:
            return min(self._wanted_workers or 0, num_envs)
        # Code that is not Gymnasium's gets a process of its own, so that the run is saved if it crashes.
        least = 0 if self._probe.all_gymnasium or self._in_python else 1
        return max(self._probe.fastest_workers(num_envs), least)

    def _start_workers(self) -> None:
        if self._workers or not self._num_workers:
            return
        from ppo_jax.envs.adapters.copies.subprocess import WorkerEnvs  # only on Linux and macOS

        is_in_doubt = self._in_python and self._wanted_workers is None
        self._workers = WorkerEnvs(
            self._layout(),
            self._total_envs,
            self._num_workers,
            self._factory,
            self._description.timeout,
            self._probe.fingerprint if is_in_doubt else None,
            self.info.metrics,
        )

    def _open(self) -> None:
        if self.buffers:
            return
        self._make_envs()
        if self._purpose == "training":
            count = self._num_workers
            place = f"{count} worker{'s' * (count > 1)}" if count else "the trainer's process"
            is_stuck = self._obstacle and self._wanted_workers is None
            is_slower = is_stuck and self._probe.fastest_workers(len(self._shared))
            hint = f" Workers would be faster, but {self._obstacle}." if is_slower else ""
            info(f"The envs step in {place}.{hint}")

    def _make_envs(self) -> None:
        self._start_workers()
        runner = self._workers or self._local_envs(self._factory.make_host_env)
        try:
            runner.open()
        except EnvError as failure:
            runner.close()
            self._workers = None
            if self._wanted_workers or not self._num_workers:
                hint = _ONE_COPY_HINT if failure.row or self._purpose == "evaluation" else ""
                raise TrainingError(
                    f"{self.info.label} {str(failure).rstrip()}\n\nThat was while making copy {failure.row} "
                    f"for {self._purpose}{hint}"
                ) from failure.__cause__
            # The probe made it here, so it depends on this process: on an id that a script registered, say.
            lines = str(failure).strip().splitlines()
            cause = lines[0] if len(lines) == 1 else f"failed with {lines[-1]}"
            if self._purpose == "training":
                warn(f"{self.info.label} steps in the trainer's own process, since in a worker it {cause}")
            self._num_workers = 0
            return self._make_envs()
        self._attach(runner)
