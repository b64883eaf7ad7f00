import contextlib
import io
import os
import re
import subprocess
import sys
import threading

import pytest

from ppo_jax.loggers.progress import Progress
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.units import format_count, format_duration


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Terminal(io.StringIO):
    """Keeps what a screen would show: carriage returns overwrite, and full lines wrap."""

    width = 90
    encoding = "utf-8"

    def isatty(self):
        return True

    def fileno(self):
        return 1

    def screen(self):
        lines, column = [""], 0
        for token in re.findall(r"\x1b\[[0-9;?]*[A-Za-z]|.", self.getvalue(), re.DOTALL):
            if token == "\x1b[2K":
                lines[-1] = ""
            elif token == "\r":
                column = 0
            elif token == "\n":
                lines, column = [*lines, ""], 0
            elif len(token) == 1:
                if column == self.width:
                    lines, column = [*lines, ""], 0
                lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
                column += 1
        return [line.rstrip() for line in lines]


@pytest.fixture
def terminal(monkeypatch):
    @contextlib.contextmanager
    def attached(width=90):
        screen = Terminal()
        screen.width = width
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(os, "get_terminal_size", lambda fd=1: os.terminal_size((width, 24)))
        with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(screen):
            yield screen

    return attached


def test_formats():
    counts = [0, 7.5, 950, 999.6, 12_345, 999_999, 2e6, 1_048_576_000]
    assert list(map(format_count, counts)) == ["0", "7.5", "950", "1k", "12.3k", "1M", "2M", "1.05B"]
    durations = [-1, 42.4, 59.6, 187, 21_000, 183_600]
    assert list(map(format_duration, durations)) == ["0s", "42s", "1m00s", "3m07s", "5h50m", "2d03h"]


def test_plain_lines_come_every_five_seconds_and_last(capsys):
    clock = Clock()
    with Progress(3000, 1000, clock) as progress:
        clock.now = 60  # compiling
        for step in range(1100, 1900, 100):
            progress.update(step, {"episode_return": 21.5 if step == 1200 else None})
            clock.now += 1
    assert capsys.readouterr().out.splitlines() == [
        "step 1.1k/3k (36%)",
        "step 1.6k/3k (53%)  return 21.5  100 steps/s  14s left",
        "step 1.8k/3k (60%)  return 21.5  100 steps/s  12s left",
    ]


def test_each_behavior_shows_its_return(capsys):
    with Progress(10, 0) as progress:
        progress.update(
            10, {"cat/episode_return": 1.0, "[b]/episode_return": -1234.5, "env/episode_return": 9}
        )
    assert capsys.readouterr().out == "step 10/10 (100%)  cat return 1  [b] return -1,234\n"


def test_messages_are_plain_text_on_their_own_streams(capsys):
    Progress(10, 0).say("[bold]a[/b] :smile:")
    warn("[/red]")
    assert tuple(capsys.readouterr()) == ("[bold]a[/b] :smile:\n", "warning: [/red]\n")


def test_text_survives_an_ascii_stream():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as stream:
        info("café")
    assert stream.buffer.getvalue() == b"caf\\xe9\n"


def test_the_bar_stays_below_messages(terminal):
    clock, threads = Clock(), threading.active_count()
    with terminal() as screen, Progress(1000, 0, clock) as progress:
        progress.update(250, None)
        progress.say("saved [x]")
        warn("slow")
        clock.now = 1
        progress.update(500, {"episode_return": 12.0})
        assert threading.active_count() == threads
    *messages, bar, end = screen.screen()
    assert (messages, end) == (["saved [x]", "warning: slow"], "")
    assert re.fullmatch(r"━[━╸╺ ]+ step 500/1k \(50%\)  return 12  250 steps/s  2s left", bar)


@pytest.mark.parametrize("width", [20, 90])
def test_a_users_print_gets_its_own_line(terminal, width):
    with terminal(width) as screen, Progress(1000, 0) as progress:
        print("mine")
        progress.update(1000, {"episode_return": 12.0})
    first, mine, last, _ = screen.screen()
    assert "step 0/1k" in first and mine == "mine" and "step 1k/1k" in last


def test_a_second_trainer_prints_lines_above_the_bar(terminal):
    def other():
        with Progress(50, 0) as second:
            second.update(50, None)

    with terminal() as screen, Progress(1000, 0) as first:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        first.update(1000, None)
    line, bar, _ = screen.screen()
    assert line == "step 50/50 (100%)" and bar.endswith("━ step 1k/1k (100%)")


SCRIPT = """
import sys
from ppo_jax.run.progress import Progress
with Progress(10, 0) as progress:
    progress.say("ready")
    sys.stdin.read()
    progress.update(5, None)
    progress.say("more")
    progress.warn("more")
"""


@pytest.mark.parametrize("connect", ["pipe", "openpty"])
def test_a_reader_that_goes_away_does_not_end_the_process(connect):
    ours, theirs = getattr(os, connect)()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"} | {
        "TERM": "xterm"
    }
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=env) as child:
        os.close(theirs)
        seen = b""
        while b"ready" not in seen:
            seen += (chunk := os.read(ours, 4096))
            assert chunk
        os.close(ours)
    assert child.returncode == 0
