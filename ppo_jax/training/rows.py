"""From the device's reports to rows of the logs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_jax.algo.faults import QUANTITIES
from ppo_jax.algo.iteration import PPO, Report
from ppo_jax.errors import TrainingError
from ppo_jax.evaluation import Episodes

Row = dict[str, Any]

_ADVICE = {
    "observations": "They come from the env: look for a division by zero or an overflow in it.",
    "rewards": "They come from the env: look for a division by zero or an overflow in it.",
    "normalizer statistics": "The env's observations or rewards are too large for float32: scale them down.",
}
_DIVERGED = "Lower ppo.learning_rate, or turn on ppo.max_grad_norm and the normalizers."


def _prefixed(by_behavior: Mapping[str, Mapping[str, Any]]) -> Row:
    several = len(by_behavior) > 1
    return {
        f"{name}/{key}" if several else key: x for name, row in by_behavior.items() for key, x in row.items()
    }


class Reading:
    """A dispatch's report, on the host. Creating it waits for the dispatch.

    Attributes:
        sound: How many of its iterations came before any NaN or infinity.
    """

    def __init__(self, ppo: PPO, report: Report, count: int) -> None:
        self._ppo = ppo
        self._tables = {name: np.asarray(report[name])[:count] for name in ppo.learners}
        faulty = np.any([table[:, 0] for table in self._tables.values()], axis=0)
        self.sound = int(faulty.argmax()) if faulty.any() else count

    def row(self, index: int) -> Row:
        rows = {}
        for name, table in self._tables.items():
            # Through text, so that a float32 is logged with its own digits and no more.
            values = dict(zip(self._ppo.columns(name), (float(str(x)) for x in table[index]), strict=True))
            del values["fault"]
            rows[name] = values | {"episodes": int(values["episodes"])}
        return _prefixed(rows)

    def fault(self, step: int) -> TrainingError:
        codes = {name: int(table[self.sound, 0]) for name, table in self._tables.items()}
        name = min((name for name in codes if codes[name]), key=codes.__getitem__)
        quantity = str(QUANTITIES[codes[name]])
        whose = f" of behavior {name}" if len(codes) > 1 else ""
        return TrainingError(
            f"NaN or infinity appeared in the {quantity}{whose}, in the iteration that ends at step "
            f"{step:,}. {_ADVICE.get(quantity, _DIVERGED)}"
        )


def evaluation_row(played: Mapping[str, Episodes]) -> tuple[Row, float | None]:
    """The row, and the score: the mean return, over behaviors too. NaN is no score."""
    summaries = {name: episodes.summary() for name, episodes in played.items()}
    score = sum(summary["episode_return"] for summary in summaries.values()) / len(summaries)
    return _prefixed(summaries), score if math.isfinite(score) else None
