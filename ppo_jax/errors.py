"""Defines the errors that users see, and suggests fixes for mistyped names."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Reports bad input. Its message names the cause and the fix. Commands exit with 2."""

    already_told = False  # whether another process of the same run has printed it


class TrainingError(RuntimeError):
    """Reports a run that failed. What it had saved is intact. Commands exit with 1."""

    already_told = False


class Diverged(TrainingError):
    """Diverged reports NaN or infinity in training. A sweep records that as a result, and goes on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to a mistyped word, or else lists them all."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]}?"
    return f"The choices are: {', '.join(by_lower.values()) or 'none'}."
