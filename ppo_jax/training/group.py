"""Keeps the runs that share a program apart, so that each fails and ends by itself."""

import contextlib
from collections.abc import Callable, Sequence

from ppo_jax.training.failure import FirstFailure
from ppo_jax.training.run import Run


class RunGroup(contextlib.ExitStack):
    """The contexts of several runs. Work for one run goes in `with group.failures[run]`.

    Args:
        on_failure: Called as soon as a run has ended with an error.

    Attributes:
        failures: Of each run that has not ended yet.
        errors: What leaving its context raised, for each run that has ended with an error.
    """

    def __init__(self, runs: Sequence[Run], on_failure: Callable[[Run, Exception], None]) -> None:
        super().__init__()
        self.runs, self._on_failure = runs, on_failure
        self.failures = {run: FirstFailure() for run in runs}
        self.errors: dict[Run, Exception] = {}
        self._contexts = {run: self.enter_context(contextlib.ExitStack()) for run in runs}
        for run, context in self._contexts.items():
            context.enter_context(run)

    def fail_all(self, error: Exception) -> None:
        for failure in self.failures.values():
            failure.add(error)

    def end(self, run: Run) -> None:
        """Leaves a run's context, with its failure if it has one."""
        try:
            with self._contexts[run]:
                self.failures.pop(run).check()
        except Exception as error:
            self.errors[run] = error
            self._on_failure(run, error)
