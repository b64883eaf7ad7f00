"""Shows a run's progress: a bar on a terminal, and a plain line every few seconds elsewhere."""

import collections
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.text import Text

from ppo_jax.utils.console import info, status_line
from ppo_jax.utils.units import format_count, format_duration

_LINE_SECONDS = 5.0  # between plain lines
_BAR_SECONDS = 0.1  # between redraws of the bar
_SPEED_SECONDS = 20.0  # the speed is the mean over about this long
_TEXT_COLUMNS = 62  # the bar leaves this much of the line for the text
_MIN_BAR_COLUMNS, _MAX_BAR_COLUMNS = 8, 40


class Progress:
    """A context manager that shows a run's step, return, speed and time left.

    It has no thread, and draws only when it is updated. Of several in one process, the first gets the bar,
    and the others print lines above it.
    """

    def __init__(
        self, total_steps: int, start_step: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._total = total_steps
        self._step = start_step
        self._clock = clock
        self._returns: dict[str, float] = {}  # by behavior, or under "" if there is only one
        self._extras: dict[str, float] = {}  # the lesson and the Elo rating, where the run has them
        self._logged_speed: float | None = None
        self._samples: collections.deque[tuple[float, int]] = collections.deque()  # time, step
        self._shown_at = float("-inf")
        self._has_unshown_update = False
        self._exit_stack = contextlib.ExitStack()
        self._draw_bar: Callable[[RenderableType], None] | None = None

    def __enter__(self) -> Self:
        self._draw_bar = self._exit_stack.enter_context(status_line())
        if self._draw_bar:
            self._show()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            if self._has_unshown_update:
                self._show()
        self._draw_bar = None

    def note(self, row: Mapping[str, Any]) -> None:
        """Stores the values of a metrics row, to be shown by a later `update`."""
        for key, value in row.items():
            prefix, _, name = key.rpartition("/")
            is_env_metric = prefix.rpartition("/")[2] == "env"
            if name == "episode_return" and value is not None and not is_env_metric:
                self._returns[prefix] = value
            elif key == "lesson" or (name == "elo" and not is_env_metric):
                self._extras[key.replace("/", " ")] = value
            elif key == "steps_per_second":
                self._logged_speed = value

    def update(self, step: int, row: Mapping[str, Any] | None = None) -> None:
        """Records that training has reached `step`. `row` is a new metrics row, if there is one."""
        now = self._clock()
        self._step = step
        self.note(row or {})
        # Timing starts at the first update, so that compiling does not count against the time left.
        self._samples.append((now, step))
        while len(self._samples) > 2 and now - self._samples[1][0] >= _SPEED_SECONDS:
            self._samples.popleft()
        self._has_unshown_update = True
        if now - self._shown_at >= (_BAR_SECONDS if self._draw_bar else _LINE_SECONDS):
            self._shown_at = now
            self._show()

    def _steps_per_second(self) -> float | None:
        if self._samples:
            (first_time, first_step), (last_time, last_step) = self._samples[0], self._samples[-1]
            if last_time > first_time:
                return (last_step - first_step) / (last_time - first_time)
        return self._logged_speed

    def _format_status(self) -> str:
        percent = min(100 * self._step // max(self._total, 1), 100)
        parts = [f"step {format_count(self._step)}/{format_count(self._total)} ({percent}%)"]
        for behavior, value in self._returns.items():
            number = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
            parts.append(f"{behavior} return {number}".lstrip())
        parts += [f"{key} {value:.0f}" for key, value in self._extras.items()]
        if speed := self._steps_per_second():
            parts.append(f"{format_count(speed)} steps/s")
            if self._step < self._total:
                parts.append(f"{format_duration((self._total - self._step) / speed)} left")
        return "  ".join(parts)

    def _show(self) -> None:
        self._has_unshown_update = False
        if self._draw_bar:
            self._draw_bar(_BarLine(self._step, self._total, self._format_status()))
        else:
            info(self._format_status())


@dataclass(frozen=True)
class _BarLine:
    """One line for rich to draw: a bar, if the terminal is wide enough, and then the status."""

    step: int
    total: int
    status: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = Text(no_wrap=True, overflow="crop")
        bar_columns = min(options.max_width - _TEXT_COLUMNS, _MAX_BAR_COLUMNS)
        if bar_columns >= _MIN_BAR_COLUMNS:
            bar = ProgressBar(total=self.total, completed=self.step, width=bar_columns)
            line.append_tokens((segment.text, segment.style) for segment in console.render(bar, options))
            line.truncate(bar_columns + 1, pad=True)  # without colors, rich draws only the completed part
        yield line.append(self.status)
