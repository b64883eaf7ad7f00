"""TODO."""

import collections
import io
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from ppo_jax.utils.console import _muted, _screen, info, warn
from ppo_jax.utils.units import format_count, format_duration

LINE_SECONDS = 5.0

_BAR_SECONDS = 0.1

_SPEED_SECONDS = 20.0  # the speed is the mean over about this long


def _terminal_width() -> int | None:
    """None unless stdout is a terminal that can redraw a line."""
    try:
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    except (AttributeError, OSError, ValueError):
        pass
    return None


class Progress:
    """Shows how far a run is. It draws only from `update`, and has no thread.

    Of several trainers in one process the first gets the bar, and the others print lines above it.
    """

    info = staticmethod(info)
    warn = staticmethod(warn)

    def __init__(
        self, total_steps: int, start_step: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._total = total_steps
        self._step = start_step
        self._clock = clock
        self._returns: dict[str, float] = {}  # by the key's behavior prefix
        self._standing: dict[str, float] = {}
        self._logged_speed: float | None = None
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._shown_at = float("-inf")
        self._unshown = False

    def __enter__(self) -> Self:
        with _screen.lock:
            if _screen.owner is None and _terminal_width() and not _muted.get():
                _screen.owner = self
                self._show()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unshown:
            self._show()
        if _screen.owner is self:
            _screen.release()

    def note(self, row: Mapping[str, Any]) -> None:
        """Takes in a metrics row, for the next time that it draws."""
        for key, value in row.items():
            prefix, _, name = key.rpartition("/")
            if name == "episode_return" and value is not None and prefix.rpartition("/")[2] != "env":
                self._returns[prefix] = value
            elif key in ("lesson", "elo"):
                self._standing[key] = value
            elif key == "steps_per_second":
                self._logged_speed = value

    def update(self, step: int, row: Mapping[str, Any] | None = None) -> None:
        """Notes that training has reached `step`. `row` is the newest metrics row, if there is a new one."""
        now = self._clock()
        self._step = step
        self.note(row or {})
        # Timing starts at the first update, so that compiling does not count against the time left.
        self._samples.append((now, step))
        while len(self._samples) > 2 and now - self._samples[1][0] >= _SPEED_SECONDS:
            self._samples.popleft()
        self._unshown = True
        if now - self._shown_at >= (_BAR_SECONDS if _screen.owner is self else LINE_SECONDS):
            self._shown_at = now
            self._show()

    def _speed(self) -> float | None:
        if self._samples and (seconds := self._samples[-1][0] - self._samples[0][0]) > 0:
            return (self._samples[-1][1] - self._samples[0][1]) / seconds
        return self._logged_speed

    def _status(self) -> str:
        percent = min(100 * self._step // max(self._total, 1), 100)
        parts = [f"step {format_count(self._step)}/{format_count(self._total)} ({percent}%)"]
        for behavior, value in self._returns.items():
            number = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
            parts.append(f"{behavior} return {number}".lstrip())
        parts += [f"{key} {value:.0f}" for key, value in self._standing.items()]
        if speed := self._speed():
            parts.append(f"{format_count(speed)} steps/s")
            if self._step < self._total:
                parts.append(f"{format_duration((self._total - self._step) / speed)} left")
        return "  ".join(parts)

    def _show(self) -> None:
        self._unshown = False
        if _screen.owner is not self:
            info(self._status())
        elif width := _terminal_width():
            _screen.draw(self._bar(width))

    def _bar(self, width: int) -> str:
        """Exactly one full line: it covers the last one, and anyone else's print wraps onto a new one."""
        canvas = io.TextIOWrapper(io.BytesIO(), encoding=sys.stdout.encoding)  # tells rich what it may draw
        console = Console(file=canvas, width=width, height=1, force_terminal=True, force_jupyter=False)
        line = Text(no_wrap=True)
        if (size := min(width - 62, 40)) >= 8:
            bar = ProgressBar(total=self._total, completed=self._step, width=size)
            line = Text.assemble(*((part.text, part.style or "") for part in console.render(bar)))
            line.truncate(size + 1, pad=True)
        line.append(self._status())
        line.truncate(width, overflow="crop", pad=True)
        with console.capture() as captured:
            console.print(line, end="", soft_wrap=True)
        return captured.get()
