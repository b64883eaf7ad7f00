import contextlib
import contextvars
import io
import logging.handlers
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from ppo_jax.loggers.progress import Progress
from ppo_jax.utils.console import info, muted, warn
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
    info("[bold]a[/b] :smile:")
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
        info("saved [x]")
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


def test_the_bar_never_hides_the_cursor_or_replaces_the_streams(terminal):
    with terminal() as screen, Progress(10, 0) as progress:
        progress.update(5)
        assert sys.stdout is sys.stderr is screen
        assert "step 5/10" in screen.getvalue() and "\x1b[?25l" not in screen.getvalue()


def test_the_bar_takes_no_markup_and_leaves_warnings_on_stderr(terminal):
    with (
        terminal() as screen,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        Progress(10, 0) as progress,
    ):
        progress.update(10, {"[b]:smile:/episode_return": 1.0})
        warn("100%s\tdone")
    bar, _ = screen.screen()
    assert bar.endswith("[b]:smile: return 1")
    assert stderr.getvalue() == "warning: 100%s\tdone\n"


def test_muting_is_local_to_its_context(terminal):
    warnings = []
    with terminal() as screen, muted(warnings.append), Progress(10, 0) as progress:
        progress.update(5)
        warn("handed over")
        thread = threading.Thread(target=contextvars.Context().run, args=(info, "from a thread"))
        thread.start()
        thread.join()
    assert (screen.getvalue(), warnings) == ("from a thread\n", ["handed over"])


def test_a_handler_on_the_logger_gets_each_message():
    records = logging.handlers.BufferingHandler(10)
    logging.getLogger("ppo_jax").addHandler(records)
    try:
        info("a")
        warn("b")
    finally:
        logging.getLogger("ppo_jax").removeHandler(records)
    assert [(record.levelname, record.getMessage()) for record in records.buffer] == [
        ("INFO", "a"),
        ("WARNING", "b"),
    ]


def run_python(code):
    imports = "import logging.config\nfrom ppo_jax.utils.console import info, warn\n"
    child = subprocess.run([sys.executable, "-c", imports + code], capture_output=True, text=True, check=True)
    return child.stdout, child.stderr


@pytest.mark.parametrize(
    "setup",
    [
        "logging.basicConfig(level=logging.DEBUG)",
        "logging.basicConfig(level=logging.ERROR, force=True)",
        "logging.disable()",
        "logging.config.dictConfig({'version': 1})",
        "logging.config.dictConfig({'version': 1, 'loggers': {'ppo_jax': {'level': 'INFO'}}})",
        "import absl.logging; absl.logging.use_absl_handler()",
    ],
)
def test_messages_appear_once_whatever_the_logging_setup(setup):
    assert run_python(f"{setup}\ninfo('a')\nwarn('b')") == ("a\n", "warning: b\n")


def test_debug_records_go_to_the_applications_handlers():
    code = "logging.basicConfig(level=logging.DEBUG)\nlogging.getLogger('ppo_jax').debug('a')"
    assert run_python(code) == ("", "DEBUG:ppo_jax:a\n")


def test_a_signal_handler_may_warn_during_any_write(terminal):
    with terminal() as screen, contextlib.redirect_stderr(io.StringIO()) as stderr:
        write, interrupted, in_handler = screen.write, [], threading.Lock()

        def write_with_signal(text):
            if in_handler.acquire(blocking=False):
                interrupted.append(text)
                signal.raise_signal(signal.SIGINT)
                in_handler.release()
            return write(text)

        screen.write = write_with_signal
        previous = signal.signal(signal.SIGINT, lambda *_: warn("stopping"))
        try:
            with Progress(10, 0) as progress:
                info("saved")
                progress.update(10)
        finally:
            signal.signal(signal.SIGINT, previous)
    assert len(interrupted) > 3 and stderr.getvalue() == "warning: stopping\n" * len(interrupted)
    assert screen.screen().count("saved") == 1 and "step 10/10" in screen.screen()[-2]


SCRIPT = """
import sys
from ppo_jax.loggers.progress import Progress
from ppo_jax.utils.console import info, warn
with Progress(10, 0) as progress:
    info("ready")
    sys.stdin.read()
    progress.update(5, None)
    info("more")
    warn("more")
"""


@pytest.mark.parametrize("connect", ["pipe", "openpty"])
def test_a_reader_that_goes_away_does_not_end_the_process(connect):
    reader, writer = getattr(os, connect)()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"} | {
        "TERM": "xterm"
    }
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=writer, stderr=writer, env=env) as child:
        os.close(writer)
        seen = b""
        while b"ready" not in seen:
            seen += (chunk := os.read(reader, 4096))
            assert chunk
        os.close(reader)
    assert child.returncode == 0
