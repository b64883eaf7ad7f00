"""Starts child processes that take signals as they would from a terminal."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def start(words: Sequence[str | Path], **options: Any) -> subprocess.Popen[str]:
    """Returns a `Popen` whose process ignores no stopping signal. Call it on the main thread.

    A child inherits ignored signals: SIGHUP under `nohup`, and SIGINT in a shell's background. It does not
    inherit handlers, so one that does nothing stands in while the child starts.
    """
    ignored = [number for number in _STOPPING if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        return subprocess.Popen(words, **options)
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
