"""Envs in worker processes, which are new interpreters that make their envs from a recipe."""

import contextlib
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
from collections.abc import Sequence
from typing import IO, Any

from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host.buffers import SharedBuffers, StepLayouts
from ppo_jax.envs.host.sync import EnvError
from ppo_jax.envs.host.watchdog import TICK_SECONDS, hang
from ppo_jax.envs.host.worker import DONE, FAILED, GO, SHOW_STACK

_START_SECONDS = 60.0  # at least, whatever the timeout: a worker has Python to start and modules to import
_CLOSE_SECONDS = 3.0


class SubprocessEnvs:
    """Starts the processes and returns. `open` waits for them.

    Args:
        fingerprint: The `Probe`'s, if the first worker is to check that it gets the same env.
    """

    def __init__(
        self,
        layouts: StepLayouts,
        count: int,
        workers: int,
        factory: EnvFactory,
        timeout: float | None,
        fingerprint: str | None,
        stride: int,
    ) -> None:
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _stop, self._workers)
        setup = {
            "recipe": factory.to_json(),
            "spec": layouts.spec.to_json(),
            "board_rows": layouts.rows,
            "stride": stride,
            "argv": sys.argv,
        }
        with _anonymous_file() as memory:
            memory.truncate(4 * layouts.size)
            self.buffers = SharedBuffers(layouts, stride, mmap.mmap(memory.fileno(), 4 * layouts.size))
            for first, end in itertools.pairwise(count * i // workers for i in range(workers + 1)):
                self.buffers.busy[first] = first
                own = {"rows": [first, end], "fingerprint": None if first else fingerprint}
                self._workers.append(_Worker(self.buffers, setup | own, memory))

    def open(self) -> None:
        for worker in self._workers:
            worker.wait(self._timeout and max(self._timeout, _START_SECONDS))

    def run(self) -> None:
        for worker in self._workers:
            worker.go()
        for worker in self._workers:
            worker.wait(self._timeout)


def _anonymous_file() -> IO[bytes]:
    """It has no name, so that no way of ending can leave it behind."""
    if sys.platform == "linux":
        return open(os.memfd_create("ppo_jax"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class _Worker:
    def __init__(self, buffers: SharedBuffers, setup: dict[str, Any], memory: IO[bytes]) -> None:
        self._buffers, self._first = buffers, setup["rows"][0]
        self._log = _anonymous_file()
        (orders, self._orders), (self._answers, answers), (lifeline, self._lifeline) = (
            os.pipe() for _ in range(3)
        )
        pipes = {"orders": orders, "answers": answers, "lifeline": lifeline}
        files = pipes | {"board": memory.fileno(), "log": self._log.fileno()}
        with _anonymous_file() as message:
            message.write(json.dumps(setup | {"files": files}).encode())
            message.seek(0)
            # Its own session keeps the terminal's Ctrl-C from it, and groups it with its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ppo_jax.envs.host.worker", str(message.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[*files.values(), message.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        for descriptor in pipes.values():
            os.close(descriptor)
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)

    def go(self) -> None:
        try:  # noqa: SIM105, as `suppress` takes longer than the write
            os.write(self._orders, GO)
        except BrokenPipeError:
            pass  # `wait` says what became of it

    def wait(self, timeout: float | None) -> None:
        row, ticks = None, 0
        while not self._poll.poll(1000 * TICK_SECONDS):
            if self._process.poll() is not None:  # a child that it forked may hold the pipe open
                raise self._death()
            row, ticks = self._row(), ticks + 1 if self._row() == row else 0
            if timeout and ticks * TICK_SECONDS >= timeout:
                raise self._hang(timeout)
        answer = os.read(self._answers, 1)
        if answer != DONE:
            raise EnvError(self._row(), self._logged()) if answer == FAILED else self._death()

    def _row(self) -> int:
        return int(self._buffers.busy[self._first])

    def _logged(self) -> str:
        return os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace")

    def _hang(self, timeout: float) -> EnvError:
        self._process.send_signal(SHOW_STACK)
        for _ in range(30):
            before = self._logged()
            time.sleep(TICK_SECONDS)
            if before and before == self._logged():
                break
        self._kill()
        return EnvError(self._row(), hang(timeout, self._logged()))

    def _death(self) -> EnvError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._kill()
        status = self._process.returncode
        how = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        hint = " The system sends that when memory runs out." if status == -signal.SIGKILL else ""
        stack = f"\n\n{self._logged()}" if self._logged() else ""
        return EnvError(self._row(), f"died, with {how}.{hint}{stack}")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def dismiss(self) -> None:
        os.close(self._orders)

    def reap(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._kill()
        os.close(self._answers)
        os.close(self._lifeline)
        self._log.close()


def _stop(workers: Sequence[_Worker]) -> None:
    """Gives the envs a moment to close themselves."""
    for worker in workers:
        worker.dismiss()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.reap(deadline)
