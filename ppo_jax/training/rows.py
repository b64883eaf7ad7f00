"""This module turns the device's metrics and evaluations into rows of the logs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.metrics import NAN_COLUMN, NAN_SOURCES, RUN_METRICS, Metrics
from ppo_jax.config.schema import Config
from ppo_jax.errors import Diverged

Row = dict[str, Any]

_ADVICE = {
    "observations": "They come from the env: look for a division by zero or an overflow in it.",
    "rewards": "They come from the env: look for a division by zero or an overflow in it.",
    "normalizer statistics": "The env's observations or rewards are too large for float32: scale them down.",
}
_COUNTS = ("episodes", "lesson")
_DIVERGED = "Lower ppo.learning_rate, or turn on ppo.max_grad_norm and the normalizers."


def _prefixed(by_behavior: Mapping[str, Mapping[str, Any]]) -> Row:
    several = len(by_behavior) > 1
    return {
        f"{name}/{key}" if several else key: x for name, row in by_behavior.items() for key, x in row.items()
    }


class HostMetrics:
    """HostMetrics are the metrics of a dispatch, fetched from the device. Creating them waits for it.

    Attributes:
        num_finite: How many of its iterations came before any NaN or infinity.
    """

    def __init__(self, columns: Mapping[str, Sequence[str]], metrics: Metrics, iterations: int) -> None:
        self._columns = columns
        self._by_behavior = {name: np.asarray(metrics[name])[:iterations] for name in columns}
        self._of_run = self._by_behavior.pop(RUN_METRICS, None)
        has_nan = np.any([table[:, 0] for table in self._by_behavior.values()], axis=0)
        self.num_finite = int(has_nan.argmax()) if has_nan.any() else iterations

    def row(self, index: int) -> Row:
        """Returns the logged values of one of the dispatch's iterations."""

        def values(name: str, table: np.ndarray) -> Row:
            # Through text, so that a float32 is logged with its own digits and no more.
            pairs = zip(self._columns[name], table[index], strict=True)
            return {key: int(x) if key in _COUNTS else float(str(x)) for key, x in pairs if key != NAN_COLUMN}

        row = _prefixed({name: values(name, table) for name, table in self._by_behavior.items()})
        return row if self._of_run is None else row | values(RUN_METRICS, self._of_run)

    def nan_error(self, step: int) -> Diverged:
        """Returns the error for the first iteration that is not finite, which ends at `step`."""
        codes = {name: int(table[self.num_finite, 0]) for name, table in self._by_behavior.items()}
        name = min((name for name in codes if codes[name]), key=codes.__getitem__)
        source = str(NAN_SOURCES[codes[name]])
        whose = f" of behavior {name}" if len(codes) > 1 else ""
        return Diverged(
            f"NaN or infinity appeared in the {source}{whose}, in the iteration that ends at step "
            f"{step:,}. {_ADVICE.get(source, _DIVERGED)}"
        )


def evaluation_row(played: Mapping[str, EpisodeStats], config: Config) -> tuple[Row, float | None]:
    """Returns an evaluation's row and its score, which is None in place of NaN.

    The score is the mean return of `eval.behavior`, or else of all behaviors that learn.
    """
    summaries = {name: episodes.summary() for name, episodes in played.items()}
    scored = (
        [config.eval.behavior]
        if config.eval.behavior
        else [n for n in played if not config.behavior(n).frozen]
    )
    score = sum(summaries[name]["episode_return"] for name in scored) / len(scored)
    return _prefixed(summaries), score if math.isfinite(score) else None
