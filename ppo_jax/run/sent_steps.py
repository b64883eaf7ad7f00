"""Keeps the last step of each log that W&B was sent, across kills and, through a mirror, across machines."""

import json
from pathlib import Path

from ppo_jax.config.schema import WandbConfig
from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.run.record import JsonObject

_FILE = "wandb/sent.json"


def stored(run_dir: Path) -> JsonObject:
    """Returns the contents of a run's wandb/sent.json: its `destination`, and a step for each log."""
    try:
        return json.loads((run_dir / _FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


class SentSteps:
    """What one W&B run has of a run's logs.

    Attributes:
        destination: The entity, the project and the id of the W&B run.
    """

    def __init__(self, run_dir: Path, settings: WandbConfig, run_id: str) -> None:
        self._path, self.destination = run_dir / _FILE, [settings.entity, settings.project, run_id]
        self._steps = dict.fromkeys((METRICS, EVALUATIONS), -1)
        self._include(stored(run_dir))

    def step(self, log: str) -> int:
        return self._steps[log]

    def add(self, sent: JsonObject) -> None:
        """Saves further steps, by log. Those with another `destination` do not count."""
        self._include(sent)
        self._path.parent.mkdir(exist_ok=True)
        draft = self._path.with_suffix(".tmp")  # not synced, since this follows every row
        draft.write_text(json.dumps({"destination": self.destination} | self._steps), encoding="utf-8")
        draft.replace(self._path)

    def _include(self, sent: JsonObject) -> None:
        if sent.get("destination", self.destination) == self.destination:
            self._steps = {log: max(step, sent.get(log, -1)) for log, step in self._steps.items()}
