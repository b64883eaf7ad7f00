"""These tests write a command's output into a pipe that nobody reads."""

import os
import subprocess
import sys

import pytest

from ppo_jax.cli import common


@pytest.fixture
def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        yield pipe


@pytest.mark.parametrize("words", [["ppo_jax", "--help"], ["ppo_jax.evaluate", "--help"]])
def test_help_exits_quietly(closed_pipe, words):
    result = subprocess.run([sys.executable, "-m", *words], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("length", [1, 100_000])
def test_a_command_finishes_with_its_own_status(closed_pipe, monkeypatch, stream, length):
    @common.command
    def main(argv):
        print("x" * length, file=getattr(sys, stream))
        return 3

    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, closed_pipe)
        assert main() == 3
    closed_pipe.flush()  # as Python does at exit


def test_another_broken_pipe_is_not_hidden(closed_pipe):
    with pytest.raises(BrokenPipeError):
        common.command(lambda argv: os.write(closed_pipe.fileno(), b"x"))()
