"""The two ways that things go wrong, and help with wording them."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the way out; commands exit with status 2."""

    already_told = False  # by another process of the same run


class TrainingError(RuntimeError):
    """A run failed on the way. What it had saved is intact; commands exit with status 1."""

    already_told = False


class Diverged(TrainingError):
    """NaN or infinity appeared. In a sweep that is a result, and no reason to fail."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else lists them all."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]}?"
    return f"The choices are: {', '.join(by_lower.values()) or 'none'}."
