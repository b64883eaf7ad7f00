"""States how the values of an env's metric become one number for each episode.

Worker processes import it, so it does not import jax. docs/metrics.md has the rules in words.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_jax.errors import suggest

PREFIX = "env/"  # of a metric's key in the logs
SUCCESS = "is_success"

Reductions = Mapping[str, str]  # by the name of a metric: "sum", "mean", "last" or "max"


def reduction_of(name: str, declared: Reductions) -> str:
    """Returns how a host env's metric is reduced over an episode, given the setting `env.metrics`."""
    return declared.get(name, "last" if name == SUCCESS else "sum")


def defaults_to_zero(name: str, declared: Reductions) -> bool:
    """Returns whether an episode that never gives a metric counts as 0, and is not left out of the mean."""
    return name == SUCCESS or reduction_of(name, declared) == "sum"


def accumulate(reduction: str, total: Any, value: Any, is_first: Any, xp: Any) -> Any:
    """Returns an episode's total after one more value. That of a mean is the sum.

    Args:
        is_first: Where the episode has had no value yet, so that `total` is 0.
        xp: `numpy` or `jax.numpy`.
    """
    if reduction == "max":
        return xp.where(is_first, value, xp.maximum(total, value))
    return value if reduction == "last" else total + value


def reduced(reduction: str, total: Any, count: Any, xp: Any) -> Any:
    """Returns an episode's metric, from the total that `accumulate` has made of `count` values."""
    return total / xp.maximum(count, 1) if reduction == "mean" else total


def never_given(name: str, given: Iterable[str]) -> str:
    """Returns the warning for a metric that a setting names, and that no episode of a host env has given."""
    return (
        f"No episode has given the metric {name} so far. {suggest(name, sorted(given))} A metric is "
        f'info["{SUCCESS}"], an entry of info["metrics"], or a key of info that env.metrics lists.'
    )


def metrics_by_name(episodes: Sequence[dict[str, float]], declared: Reductions) -> dict[str, np.ndarray]:
    """Returns each metric's values, over the episodes that have one."""
    return {
        name: np.array([x.get(name, 0.0) for x in episodes if name in x or defaults_to_zero(name, declared)])
        for name in sorted(set[str]().union(*episodes))
    }
