"""A worker process, which runs an `EnvSlice` each time that the trainer sends it a byte."""

import faulthandler
import fcntl
import io
import json
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

GO, DONE, FAILED = b"g", b"d", b"f"
GO_HALF = b"0", b"1"  # in place of GO, for one half of the envs
REPORT = b"r"  # in place of DONE: the length of an `Answer` follows, and then that as JSON
LENGTH_BYTES = 4
SHOW_STACK = signal.SIGUSR2


def main(setup: dict[str, Any]) -> None:
    """Serves the trainer until it closes the pipe of commands. `WorkerEnvs` writes `setup`.

    `setup["files"]` has the descriptors of the pipes, of the shared memory, and of a log for failures.
    """
    files = setup["files"]
    for descriptor in files.values():
        os.set_inheritable(descriptor, False)  # or the env's own children would keep the pipes open
    _die_with_the_trainer(files["lifeline"])
    # A scheduler signals every process of a job. The trainer needs this one until it has saved.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(files["log"], all_threads=False)
    faulthandler.register(SHOW_STACK, files["log"], all_threads=False)

    from ppo_jax.envs.adapters.copies.commands import SharedBuffers
    from ppo_jax.envs.adapters.copies.probe import probe
    from ppo_jax.envs.adapters.copies.slice import EnvSlice
    from ppo_jax.envs.factory import EnvFactory
    from ppo_jax.envs.host.buffers import BufferLayout
    from ppo_jax.envs.host.checks import EnvApiError
    from ppo_jax.envs.host.guard import as_env_error, describe_error
    from ppo_jax.spaces import BehaviorSpec
    from ppo_jax.utils.files import write_all

    spec = BehaviorSpec.from_json(setup["spec"])
    layout = BufferLayout(spec, setup["num_envs"], has_own_score=setup["has_own_score"])
    memory = mmap.mmap(files["memory"], SharedBuffers.num_bytes(layout))
    buffers = SharedBuffers(layout, setup["seed_stride"], memory)
    envs = EnvSlice(buffers, range(*setup["rows"]), setup["metrics"])
    answers = io.FileIO(files["answers"], "w", closefd=False)
    first = setup["rows"][0]

    def guard(work: Callable[[], None]) -> None:
        try:
            work()
        except (Exception, SystemExit) as error:
            raise as_env_error(int(buffers.busy_row[first]), error) from None

    try:
        factory = EnvFactory.from_json(setup["factory"])
        expected = setup["fingerprint"]
        if expected and probe(factory.make_host_env(), factory, None, {}).fingerprint != expected:
            raise EnvApiError("does not act the same when a new process imports it")
        envs.make_envs(factory.make_host_env)
        os.write(files["answers"], DONE)
        while go := os.read(files["commands"], 1):
            # The trainer sets the busy row for a worker that is to take over from a dead one.
            if answer := envs.answer(
                guard, None if go == GO else GO_HALF.index(go), int(buffers.busy_row[first])
            ):
                failures = [(x.row, str(x), x.broke_api, x.is_fault) for x in answer.failures]
                text = json.dumps([*answer.metrics, failures]).encode()
                write_all(answers, REPORT + len(text).to_bytes(LENGTH_BYTES) + text)
            else:
                os.write(files["answers"], DONE)
    except BaseException as error:
        os.write(files["log"], describe_error(error).encode(errors="backslashreplace"))
        os.write(files["answers"], FAILED)
    finally:
        envs.close()


def _die_with_the_trainer(lifeline: int) -> None:
    """Kills this process and its children once the pipe closes, which it does however the trainer ends."""
    if sys.platform == "linux":  # the kernel does it, also while an env is stuck and holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


if __name__ == "__main__":
    with open(int(sys.argv.pop()), "rb") as file:
        worker_setup = json.load(file)
    sys.argv = worker_setup["argv"]
    main(worker_setup)
