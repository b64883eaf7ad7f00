"""Runs the copies of an env in workers: new interpreters that make their envs from an `EnvFactory`."""

import collections
import contextlib
import functools
import itertools
import json
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from ppo_jax.envs.adapters.copies.commands import IDLE, LOST, SharedBuffers, half_of
from ppo_jax.envs.adapters.copies.slice import Answer
from ppo_jax.envs.adapters.copies.worker import DONE, FAILED, GO, GO_HALF, LENGTH_BYTES, REPORT, SHOW_STACK
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host.buffers import BufferLayout
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.envs.host.metrics import EpisodeMetrics, MetricReport
from ppo_jax.envs.host.watchdog import TICK_SECONDS, describe_timeout
from ppo_jax.envs.metrics import Reductions
from ppo_jax.utils import interrupts

_START_SECONDS = 60.0  # at least, whatever the timeout: a worker has Python to start and modules to import
_CLOSE_SECONDS = 3.0
_REPLACEMENTS = 3  # that may die in a row before they have brought a dead worker's episodes back

# Brings back the episodes of some rows, given those that have yet to carry out their command, and a function
# that runs the commands of these rows. It returns those that it could not bring back.
Restore = Callable[[range, Sequence[int], Callable[[], Answer | None]], list[int]]


class WorkerEnvs:
    """Splits the copies among worker processes. `LocalEnvs` has its methods for whole steps.

    The constructor starts the processes and returns, and `open` waits until they have made their envs.

    Args:
        seed_stride: See `SharedBuffers`.
        fingerprint: The `Probe`'s, if the first worker is to check that it gets the same env.
        metrics: The setting `env.metrics`.

    Attributes:
        halves: As in `HostEnv`. Each has half of every worker's envs, so that no worker need wait.
        restore: If it is set, a worker that dies or hangs is replaced, and only the env at fault loses its
            episode. So the result does not depend on which envs share a worker.
    """

    def __init__(
        self,
        layout: BufferLayout,
        seed_stride: int,
        workers: int,
        factory: EnvFactory,
        timeout: float | None,
        fingerprint: str | None,
        metrics: Reductions,
    ) -> None:
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._memory = memory = _anonymous_file()
        self.close = weakref.finalize(self, _stop, self._workers, memory)
        self.restore: Restore | None = None
        self._under_way = collections.deque[int | None]()  # the halves that were started and not read
        self._finished = collections.deque[Answer | None]()  # of those that were read ahead of their `finish`
        self._lost: dict[int, str] = {}  # by row: why an env's command is LOST
        self._setup = {
            "factory": factory.to_json(),
            "spec": layout.spec.to_json(),
            "num_envs": layout.slots,
            "has_own_score": layout.has_own_score,
            "seed_stride": seed_stride,
            "metrics": dict(metrics),
            "argv": sys.argv,
        }
        bounds = [layout.slots * i // workers for i in range(workers + 1)]
        shares = [range(first, end) for first, end in itertools.pairwise(bounds)]
        halves = [np.array([row for rows in shares for row in half_of(rows, half)]) for half in (0, 1)]
        self.halves = halves if len(halves[1]) else []
        memory.truncate(size := SharedBuffers.num_bytes(layout))
        self.buffers = SharedBuffers(layout, seed_stride, mmap.mmap(memory.fileno(), size))
        for rows in shares:
            self._workers.append(self._start_worker(rows, None if rows.start else fingerprint))

    def _start_worker(self, rows: range, fingerprint: str | None = None) -> "_Worker":
        self.buffers.busy_row[rows.start] = rows.start
        share = {"rows": [rows.start, rows.stop], "fingerprint": fingerprint}
        return _Worker(self.buffers, self._setup | share, self._memory)

    def open(self) -> None:
        for worker in self._workers:
            self._await_envs(worker)

    def _await_envs(self, worker: "_Worker") -> None:
        worker.wait(self._timeout and max(self._timeout, _START_SECONDS))

    def run(self, half: int | None = None) -> Answer | None:
        """Carries out the commands of all envs, or of a half that is not under way, and waits for them."""
        while self._under_way:
            self._finished.append(self._read())
        self.start(half)
        return self._read()

    def start(self, half: int | None = None) -> None:
        """Has the workers carry out the commands of all envs, or of one half, after what they are doing."""
        self._under_way.append(half)
        for worker in self._workers:
            worker.send(half)

    def finish(self) -> Answer | None:
        """Waits for the earliest `start` that is not finished."""
        return self._finished.popleft() if self._finished else self._read()

    def _read(self) -> Answer | None:
        answers = [answer for index in range(len(self._workers)) if (answer := self._answer_of(index))]
        half = self._under_way.popleft()
        if not (answers or self._lost):
            return None
        failures = [failure for answer in answers for failure in answer.failures]
        for row in [row for row in self._lost if half is None or row in self.halves[half]]:
            if self.buffers.command[row] == LOST:
                failures.append(EnvError(row, self._lost.pop(row)))
        metrics = MetricReport(
            [episode for answer in answers for episode in answer.metrics.episodes],
            [warning for answer in answers for warning in answer.metrics.warnings],
        )
        return Answer(metrics, sorted(failures, key=lambda failure: failure.row))

    def _answer_of(self, index: int) -> Answer | None:
        while True:
            try:
                return self._workers[index].wait(self._timeout)
            except EnvError as failure:
                if not self.restore:
                    raise
                self._replace(index, failure, self.restore)

    def _replace(self, index: int, failure: EnvError, restore: Restore) -> None:
        """Starts another worker in place of a dead one, and has it go on after the env at fault."""
        rows, command = self._workers[index].rows, self.buffers.command
        asked, *asked_later = (rows if half is None else half_of(rows, half) for half in self._under_way)
        busy = int(self.buffers.busy_row[rows.start])
        # If it died between two commands, the next env takes the blame.
        pending = [row for row in asked if row >= busy and command[row] > IDLE]
        self._lose(pending[:1], failure)
        pending += [row for later in asked_later for row in later]
        for tries in itertools.count(1):
            self._workers[index].ask_to_exit()
            self._workers[index].reap(deadline=0)
            self._workers[index] = worker = self._start_worker(rows)
            try:
                self._await_envs(worker)
                self._lose(restore(rows, pending, functools.partial(worker.run, self._timeout)), failure)
                break
            except EnvError as again:
                if tries == _REPLACEMENTS:
                    clause = f"{str(failure).rstrip()}\n\nA new worker could not take over, as it {again}"
                    raise EnvError(failure.row, clause, is_fault=False) from None
                self._lose([again.row], again)
        self.buffers.busy_row[rows.start] = busy
        for half in self._under_way:
            worker.send(half)

    def _lose(self, rows: Sequence[int], failure: EnvError) -> None:
        for row in rows:
            if self.buffers.command[row] not in (IDLE, LOST):
                self.buffers.command[row], self._lost[row] = LOST, str(failure)


def _anonymous_file() -> IO[bytes]:
    """Returns a file without a name, which no crash can leave behind."""
    if hasattr(os, "memfd_create"):  # which conda-forge's Python lacks even on Linux
        return open(os.memfd_create("ppo_jax"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class _Worker:
    """The trainer's handle on one worker process."""

    def __init__(self, buffers: SharedBuffers, setup: dict[str, Any], memory: IO[bytes]) -> None:
        self._buffers, self.rows = buffers, range(*setup["rows"])
        self._log = _anonymous_file()
        commands, self._commands = os.pipe()
        self._answers, answers = os.pipe()
        lifeline, self._lifeline = os.pipe()
        pipes = {"commands": commands, "answers": answers, "lifeline": lifeline}
        files = pipes | {"memory": memory.fileno(), "log": self._log.fileno()}
        with _anonymous_file() as message:
            message.write(json.dumps(setup | {"files": files}).encode())
            message.seek(0)
            # Its own session keeps the terminal's Ctrl-C from it, and groups it with its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ppo_jax.envs.adapters.copies.worker", str(message.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[*files.values(), message.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        for descriptor in pipes.values():
            os.close(descriptor)
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)

    def run(self, timeout: float | None) -> Answer | None:
        self.send(None)
        return self.wait(timeout)

    def send(self, half: int | None) -> None:
        try:  # noqa: SIM105, as `suppress` takes longer than the write
            os.write(self._commands, GO if half is None else GO_HALF[half])
        except BrokenPipeError:
            pass  # `wait` says what became of it

    def wait(self, timeout: float | None) -> Answer | None:
        """Waits for the worker's answer. `timeout` applies to each of its envs."""
        previous_row, ticks = None, 0
        while not self._poll.poll(1000 * TICK_SECONDS):
            if self._process.poll() is not None:  # a child that it forked may hold the pipe open
                raise self._exit_error()
            interrupts.check()
            row = self._row()
            ticks = ticks + 1 if row == previous_row else 0
            previous_row = row
            if timeout and ticks * TICK_SECONDS >= timeout:
                raise self._timeout_error(timeout)
        answer = os.read(self._answers, 1)
        if answer == DONE:
            return None
        if answer == REPORT:
            return self._read_report()
        raise EnvError(self._row(), self._read_log()) if answer == FAILED else self._exit_error()

    def _read_report(self) -> Answer:
        episodes, warnings, failures = json.loads(self._read(int.from_bytes(self._read(LENGTH_BYTES))))
        metrics = MetricReport([EpisodeMetrics(*episode) for episode in episodes], warnings)
        return Answer(metrics, [EnvError(*failure) for failure in failures])

    def _read(self, size: int) -> bytes:
        """Reads just so many bytes, since the next answer may follow them."""
        data = b""
        while len(data) < size:
            if not (part := os.read(self._answers, size - len(data))):
                raise self._exit_error()
            data += part
        return data

    def _row(self) -> int:
        return max(int(self._buffers.busy_row[self.rows.start]), self.rows.start)

    def _read_log(self) -> str:
        return os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace")

    def _timeout_error(self, timeout: float) -> EnvError:
        """Has the worker log its stack, and kills it."""
        self._process.send_signal(SHOW_STACK)
        for _ in range(30):  # until the log has stopped growing
            logged = self._read_log()
            time.sleep(TICK_SECONDS)
            if logged and logged == self._read_log():
                break
        self._kill()
        return EnvError(self._row(), describe_timeout(timeout, self._read_log()))

    def _exit_error(self) -> EnvError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._kill()
        status = self._process.returncode
        how = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        hint = " The system sends that when memory runs out." if status == -signal.SIGKILL else ""
        stack = f"\n\n{self._read_log()}" if self._read_log() else ""
        return EnvError(self._row(), f"died, with {how}.{hint}{stack}")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def ask_to_exit(self) -> None:
        os.close(self._commands)

    def reap(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._kill()
        os.close(self._answers)
        os.close(self._lifeline)
        self._log.close()


def _stop(workers: Sequence[_Worker], memory: IO[bytes]) -> None:
    """Ends the workers, after a moment in which their envs can close themselves."""
    for worker in workers:
        worker.ask_to_exit()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.reap(deadline)
    memory.close()
