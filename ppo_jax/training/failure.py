"""Keeps the first failure of a run while the run is being saved and closed, which may fail too."""

from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.utils import variables
from ppo_jax.utils.console import warn


def cause(error: BaseException) -> str:
    """Returns an error as one message, with its type unless it is one of ours."""
    is_ours = isinstance(error, TrainingError | UsageError)
    return variables.hidden(str(error) if is_ours else f"{type(error).__name__}: {error}")


class FirstFailure:
    """A reusable context that catches errors. The first is kept to be raised, and others are warnings."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error
        self._warned: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.add(error)
        return isinstance(error, Exception)

    def add(self, error: Exception) -> None:
        self.error = self.error or error
        if (text := cause(error)) != cause(self.error) and text not in self._warned:
            self._warned.add(text)
            warn(f"A second failure came while the run was stopping. {text}")

    def check(self) -> None:
        if self.error:
            raise self.error
