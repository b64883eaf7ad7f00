"""From the device's reports to rows of the logs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.metrics import QUANTITIES
from ppo_jax.algo.ppo import PPO, RUN_METRICS, Metrics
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
    """A dispatch's report, on the host. Creating it waits for the dispatch.

    Attributes:
        sound: How many of its iterations came before any NaN or infinity.
    """

    def __init__(self, ppo: PPO, report: Metrics, count: int) -> None:
        self._columns = ppo.columns()
        self._tables = {name: np.asarray(report[name])[:count] for name in self._columns}
        self._whole = self._tables.pop(RUN_METRICS, None)
        faulty = np.any([table[:, 0] for table in self._tables.values()], axis=0)
        self.sound = int(faulty.argmax()) if faulty.any() else count

    def row(self, index: int) -> Row:
        def values(name: str, table: np.ndarray) -> Row:
            # Through text, so that a float32 is logged with its own digits and no more.
            pairs = zip(self._columns[name], table[index], strict=True)
            return {key: int(x) if key in _COUNTS else float(str(x)) for key, x in pairs if key != "fault"}

        row = _prefixed({name: values(name, table) for name, table in self._tables.items()})
        return row if self._whole is None else row | values(RUN_METRICS, self._whole)

    def fault(self, step: int) -> Diverged:
        codes = {name: int(table[self.sound, 0]) for name, table in self._tables.items()}
        name = min((name for name in codes if codes[name]), key=codes.__getitem__)
        quantity = str(QUANTITIES[codes[name]])
        whose = f" of behavior {name}" if len(codes) > 1 else ""
        return Diverged(
            f"NaN or infinity appeared in the {quantity}{whose}, in the iteration that ends at step "
            f"{step:,}. {_ADVICE.get(quantity, _DIVERGED)}"
        )


def evaluation_row(played: Mapping[str, EpisodeStats], config: Config) -> tuple[Row, float | None]:
    """The row, and the score: the mean return of `eval.behavior`, or of all that learn. NaN is none."""
    summaries = {name: episodes.summary() for name, episodes in played.items()}
    scored = (
        [config.eval.behavior]
        if config.eval.behavior
        else [n for n in played if not config.behavior(n).frozen]
    )
    score = sum(summaries[name]["episode_return"] for name in scored) / len(scored)
    return _prefixed(summaries), score if math.isfinite(score) else None
