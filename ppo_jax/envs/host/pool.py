"""Many copies of a Gymnasium env behind one board, in whichever place steps them faster."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ppo_jax.envs.host.board import Board, Layouts
from ppo_jax.envs.host.local import Failure, Local
from ppo_jax.envs.host.probe import Probe
from ppo_jax.envs.host.recipe import Recipe
from ppo_jax.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from ppo_jax.envs.host.workers import Workers

# What a step through workers costs beside the envs' own time: at all, and for each worker.
_HANDOFF_SECONDS, _WORKER_SECONDS = 150e-6, 15e-6


@dataclass(frozen=True)
class Placement:
    """Decides where envs step, which changes nothing of what they do.

    Attributes:
        workers, timeout: The settings.
        in_python: The env was passed as an object, so a new process may not get the same by its address.
    """

    recipe: Recipe
    probe: Probe
    workers: int | None
    timeout: float | None
    in_python: bool

    def __post_init__(self) -> None:
        if self.workers and self.obstacle:
            raise UsageError(f"env.workers is {self.workers}, but {self.obstacle}. Or leave it unset.")

    @property
    def obstacle(self) -> str | None:
        if os.name != "posix":
            return "workers need Linux or macOS. Run under WSL"
        if self.recipe.address is None:
            return "a worker cannot import the env. Give its id, or a function at the top level of a file"
        return None

    def fastest(self, count: int) -> int:
        """The number of workers for `count` envs, where 0 is the trainer's own process."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

        def seconds(workers: int) -> float:
            handoff = workers and _HANDOFF_SECONDS + workers * _WORKER_SECONDS
            return -(-count // max(workers, 1)) * self.probe.step_seconds + handoff

        return min(range(min(cores, count) + 1), key=seconds)

    def workers_for(self, count: int) -> int:
        if self.workers is not None or self.obstacle:
            return min(self.workers or 0, count)
        # Code that is not Gymnasium's gets a process of its own, so that its crash leaves us to save.
        return max(self.fastest(count), 0 if self.probe.stock or self.in_python else 1)


class Pool:
    """Envs for the first `count` rows of `board`, which is there once the pool is open.

    Args:
        note: Tells the user something.
        stride: See `Board`.
    """

    board: Board

    def __init__(
        self,
        placement: Placement,
        layouts: Layouts,
        count: int,
        purpose: str,
        note: Callable[[str], None],
        stride: int,
    ) -> None:
        self.count, self.workers = count, placement.workers_for(count)
        self._placement, self._layouts, self._purpose, self._note = placement, layouts, purpose, note
        self._crew: Local | Workers | None = None
        self._stride, self._is_open = stride, False

    def launch(self) -> None:
        """Lets any workers start while the caller does something else."""
        if self._crew or not self.workers:
            return
        from ppo_jax.envs.host.workers import Workers  # which imports what Windows lacks

        where = self._placement
        fingerprint = where.probe.fingerprint if where.in_python and where.workers is None else None
        crew = Workers(
            self._layouts, self.count, self.workers, where.recipe, where.timeout, fingerprint, self._stride
        )
        self._crew, self.board = crew, crew.board

    def open(self) -> None:
        if self._is_open:
            return
        where, label = self._placement, self._placement.recipe.label
        self.launch()
        if self._crew is None:
            self.board = Board(self._layouts, self._stride)
            self._crew = Local(self.board, self.count, where.recipe.make, where.timeout)
        try:
            self._crew.open()
        except Failure as failure:
            self.close()
            if where.workers or not self.workers:
                raise TrainingError(
                    f"{label} {str(failure).rstrip()}\n\nThat was while making copy {failure.row} for "
                    f"{self._purpose}"
                ) from failure.__cause__
            # It was made here once, so it depends on this process: on an id that a script registered, say.
            lines = str(failure).strip().splitlines()
            why = lines[0] if len(lines) == 1 else f"failed with {lines[-1]}"
            self._note(f"{label} steps in the trainer's own process, since in a worker it {why}")
            self.workers = 0
            return self.open()
        self._is_open = True

    def run(self) -> None:
        """Has every env carry out its order."""
        assert self._crew
        try:
            self._crew.run()
        except Failure as failure:
            raise TrainingError(
                f"{self._placement.recipe.label} {str(failure).rstrip()}\n\nThat was copy {failure.row} for "
                f"{self._purpose}, in the episode of reset(seed={self.board.seed[failure.row]})"
            ) from failure.__cause__

    def close(self) -> None:
        """It can be opened again, with new envs."""
        crew, self._crew, self._is_open = self._crew, None, False
        if crew:
            crew.close()
