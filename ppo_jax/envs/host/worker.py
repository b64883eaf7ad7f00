"""A worker process. It steps a group of envs each time that the trainer sends it a byte."""

import faulthandler
import fcntl
import json
import mmap
import os
import signal
import sys
import threading
from typing import Any

GO, DONE, FAILED = b"g", b"d", b"f"
SHOW_STACK = signal.SIGUSR2


def main(setup: dict[str, Any]) -> None:
    """`setup` has file descriptors for the pipes, the board, and a log for its last words."""
    files = setup["files"]
    for descriptor in files.values():
        os.set_inheritable(descriptor, False)  # or the env's own children would keep the pipes open
    _die_with_the_trainer(files["lifeline"])
    # A scheduler signals every process of a job. The trainer needs this one until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(files["log"], all_threads=False)
    faulthandler.register(SHOW_STACK, files["log"], all_threads=False)

    from ppo_jax.envs.factory import EnvFactory
    from ppo_jax.envs.host.buffers import SharedBuffers, StepLayouts
    from ppo_jax.envs.host.probe import probe
    from ppo_jax.envs.host.sync import EnvApiError, EnvSlice, account_of
    from ppo_jax.spaces import BehaviorSpec

    layouts = StepLayouts(BehaviorSpec.from_json(setup["spec"]), setup["board_rows"])
    buffers = SharedBuffers(layouts, setup["stride"], mmap.mmap(files["board"], 4 * layouts.size))
    group = EnvSlice(buffers, range(*setup["rows"]))
    try:
        factory = EnvFactory.from_json(setup["recipe"])
        if (
            setup["fingerprint"]
            and probe(factory.make_host_env(), "It", None).fingerprint != setup["fingerprint"]
        ):
            raise EnvApiError("does not act the same when a new process imports it")
        group.add(factory.make_host_env)
        os.write(files["answers"], DONE)
        while os.read(files["orders"], 1):
            group.run()
            os.write(files["answers"], DONE)
    except BaseException as error:
        os.write(files["log"], account_of(error).encode(errors="backslashreplace"))
        os.write(files["answers"], FAILED)
    finally:
        group.close()


def _die_with_the_trainer(lifeline: int) -> None:
    """However the trainer ends, its end of this pipe closes. That kills this process and its children."""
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
        given = json.load(file)
    sys.argv = given["argv"]
    main(given)
