"""Envs in the trainer's own process."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium

from ppo_jax.envs.host.board import Board
from ppo_jax.envs.host.group import Group, Misfit, account_of
from ppo_jax.envs.host.watchdog import Stuck, Watchdog, hang


class Failure(Exception):
    """What went wrong with the env in a row, as a clause."""

    def __init__(self, row: int, account: str, misfit: bool = False) -> None:
        super().__init__(account)
        self.row, self.misfit = row, misfit


class Guard:
    """Calls into envs, and turns whatever goes wrong there into a `Failure`.

    Args:
        row: Gives the row that is being worked on.
    """

    def __init__(self, timeout: float | None, row: Callable[[], int] = int) -> None:
        self._timeout, self._row = timeout, row
        self._calls, self._inside = 0, False
        self._watchdog = Watchdog(timeout, lambda: (self._calls, row()) if self._inside else None)

    def __call__(self, work: Callable[[], Any]) -> Any:
        self._calls += 1
        try:
            self._inside = True
            return work()
        except Stuck as stuck:
            raise Failure(self._row(), hang(self._timeout or 0, str(stuck))) from None
        except (Exception, SystemExit) as error:
            raise Failure(self._row(), account_of(error), isinstance(error, Misfit)) from error
        finally:
            self._inside = False

    def close(self) -> None:
        self._watchdog.close()


class Local:
    """Has the methods of `Workers`."""

    def __init__(
        self, board: Board, count: int, make: Callable[[], gymnasium.Env], timeout: float | None
    ) -> None:
        self._group, self._make = Group(board, range(count)), make
        self._guard = Guard(timeout, lambda: int(board.busy[0]))

    def open(self) -> None:
        self._guard(lambda: self._group.add(self._make))

    def run(self) -> None:
        self._guard(self._group.run)

    def close(self) -> None:
        with contextlib.suppress(Failure):
            self._guard(self._group.close)
        self._guard.close()
