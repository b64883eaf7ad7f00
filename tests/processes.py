"""Child processes that end with the test that started them."""

import contextlib
import os
import shutil

import psutil
import pytest

from bench import children

needs_godot = pytest.mark.skipif(not shutil.which(os.environ.get("GODOT", "godot")), reason="needs Godot 4")
_started = []


def start(words, **options):
    """Returns a `Popen`. If the process outlives the test, `conftest.py` ends it."""
    _started.append(process := children.start(words, **options))
    return process


def end(process):
    """Kills a process and all that it has started."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()


def end_all():
    while _started:
        end(_started.pop())
