"""Exports the models of `export.history`, from states that are not saved as checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppo_jax.export.exporter import OnnxExporter, arrays_for_export
from ppo_jax.export.verify import WrongModel
from ppo_jax.run import history
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import CheckpointRecord
from ppo_jax.utils.console import info, warn


class HistoryExporter:
    """Makes the jobs that add a step's models to a run's history.

    Attributes:
        count: The models to keep of each behavior: `wanted`, or as many as fit in `history.MAX_BYTES`.
    """

    def __init__(self, run: RunDirectory, exporters: Mapping[str, OnnxExporter], wanted: int) -> None:
        self._run, self._exporters = run, exporters
        self.count = min(wanted, history.MAX_BYTES // max(x.weight_bytes() for x in exporters.values()))
        if wanted and not self.count:
            info("One model is past the limit of 100 MiB for a history, so only checkpoints get models.")

    def has(self, step: int) -> bool:
        return any(step in self._run.history(behavior) for behavior in self._exporters)

    def job(self, record: CheckpointRecord, snapshot: Mapping[str, Any]) -> Callable[[], None]:
        """Returns the work for a background thread. It holds only those arrays that a model needs."""
        needed = arrays_for_export(snapshot, self._exporters)
        unsaved = Checkpoint(self._run.checkpoint_folder / str(record.step), record)

        def export() -> None:
            arrays = {name: np.asarray(array) for name, array in needed.items()}
            for behavior, exporter in self._exporters.items():
                (folder := self._run.history_folder(behavior)).mkdir(exist_ok=True)
                try:
                    exporter.publish(
                        unsaved, arrays, folder / f"step-{unsaved.step}.onnx", with_statistics=False
                    )
                except WrongModel as error:
                    warn(str(error))
                history.thin_out(folder, self.count)

        return export
