"""Calls into an env in this process, and turns whatever goes wrong there into an `EnvError`."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ppo_jax.envs.host.checks import EnvApiError, EnvError, NotFinite
from ppo_jax.envs.host.watchdog import EnvTimeout, Watchdog, describe_timeout
from ppo_jax.errors import UsageError
from ppo_jax.utils import interrupts

Result = TypeVar("Result")

_ADAPTERS = str(Path(__file__).parents[1] / "adapters")


class Guard:
    """Catches an env's exceptions, and interrupts it after `timeout` seconds.

    Args:
        row: Returns the env of a batch that is being worked on.
    """

    def __init__(self, timeout: float | None, row: Callable[[], int] = lambda: 0) -> None:
        self._timeout, self._row = timeout, row
        self._calls, self._inside = 0, False
        self._watchdog = Watchdog(timeout, lambda: (self._calls, row()) if self._inside else None)

    def __call__(self, work: Callable[[], Result]) -> Result:
        self._calls += 1
        self._watchdog.should_stop = interrupts.should_stop.get()
        try:
            self._inside = True
            return work()
        except EnvTimeout as timeout:
            raise EnvError(self._row(), describe_timeout(self._timeout or 0, str(timeout))) from None
        except (Exception, SystemExit) as error:
            raise as_env_error(self._row(), error) from error
        finally:
            self._inside = False

    def close(self, close_env: Callable[[], object] = lambda: None) -> None:
        """Closes the env, and then the guard. Any earlier failure has been reported, so one here is not."""
        try:
            self(close_env)
        except EnvError:
            pass
        finally:
            self._watchdog.close()


def as_env_error(row: int, error: BaseException) -> EnvError:
    """Returns what the env in `row` has raised, as a failure of it."""
    broke_api = isinstance(error, EnvApiError)
    return EnvError(row, describe_error(error), broke_api, not broke_api or isinstance(error, NotFinite))


def describe_error(error: BaseException) -> str:
    """Returns what an env did, as a clause that may end in the env's part of the traceback."""
    if isinstance(error, EnvApiError):
        return f"{error}."
    if isinstance(error, UsageError) and error.__cause__ is None:
        return f"could not be made: {error}"
    error = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
    report = traceback.TracebackException.from_exception(error)
    is_ours = [frame.filename.startswith((__file__, _ADAPTERS)) for frame in report.stack]
    del report.stack[: is_ours.index(False) if False in is_ours else 0]
    return f"raised an error:\n\n{''.join(report.format())}"
