"""The thread that gives each committed checkpoint its models, and keeps `exports/` in step with retention."""

import filecmp
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_jax.export.model import OnnxExporter
from ppo_jax.export.verify import WrongModel
from ppo_jax.run import checkpoints, index
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.worker import Worker
from ppo_jax.utils import files
from ppo_jax.utils.console import warn


def _folder(run: RunDirectory, behavior: str, profile: str) -> Path:
    return run.model_folder(behavior) if profile == "default" else run.model_folder(behavior) / profile


def model_path(run: RunDirectory, behavior: str, step: int, profile: str) -> Path:
    return _folder(run, behavior, profile) / run.model(behavior, step).name


class ExportDirectory:
    """A run's models. One thread at a time may use it.

    Attributes:
        refused: By step, why a checkpoint has no model.
    """

    def __init__(self, run: RunDirectory, on_export: Callable[[int, Path], None]) -> None:
        self._run, self._on_export = run, on_export
        self._behaviors: list[str] = run.record["behaviors"]
        self._profiles = list(dict.fromkeys(["default", run.config().export.profile]))
        self._copies: dict[Path, Path] = {}
        self.refused: dict[int, str] = {}

    def add(self, exporter: OnnxExporter, checkpoint: Checkpoint, arrays: Arrays) -> None:
        """A wrong model is a warning here, since the checkpoint is sound and the next may well verify."""
        for profile in self._profiles:
            self._publish(exporter, checkpoint, arrays, profile)

    def _publish(self, exporter: OnnxExporter, checkpoint: Checkpoint, arrays: Arrays, profile: str) -> None:
        path = model_path(self._run, exporter.behavior, checkpoint.step, profile)
        path.parent.mkdir(exist_ok=True)
        try:
            exporter.publish(checkpoint, arrays, path, profile)
        except WrongModel as wrong:
            self.refused[checkpoint.step] = str(wrong)
            warn(str(wrong))
        else:
            if profile == "default":
                self._on_export(checkpoint.step, path)

    def complete(self, kept: Sequence[Checkpoint]) -> None:
        """Exports what a killed run left without a model, each with the settings of its own time."""
        for behavior in self._behaviors:
            files.sweep(_folder(self._run, behavior, "unity"))
        for checkpoint, behavior in itertools.product(kept, self._behaviors):
            paths = {p: model_path(self._run, behavior, checkpoint.step, p) for p in self._profiles}
            if missing := [profile for profile, path in paths.items() if not path.exists()]:
                exporter, arrays = OnnxExporter.of(checkpoint, behavior), checkpoints.read(checkpoint)
                for profile in missing:
                    self._publish(exporter, checkpoint, arrays, profile)
        self.tidy(kept)

    def tidy(self, kept: Sequence[Checkpoint]) -> None:
        """Points latest.onnx and best.onnx at the right models, then deletes those of pruned checkpoints."""
        for behavior, profile in itertools.product(self._behaviors, self._profiles):
            folder = _folder(self._run, behavior, profile)
            models = {c.step: model_path(self._run, behavior, c.step, profile) for c in kept}
            exported = [c for c in kept if models[c.step].exists()]
            if not exported:
                continue
            self._copy(models[exported[-1].step], folder / "latest.onnx")
            if best := index.best(exported):
                self._copy(models[best.step], folder / "best.onnx")
            elif not index.best(kept):
                (folder / "best.onnx").unlink(missing_ok=True)
                self._copies.pop(folder / "best.onnx", None)
            for path in folder.glob("step-*.onnx"):
                if path.stem.removeprefix("step-").isdigit() and path not in models.values():
                    path.unlink()

    def finalize(self, step: int) -> Path | None:
        """Makes the models of `step` the run's final ones, and returns the first behavior's."""
        pairs = [(self._run.model(b, step), self._run.final_model(b)) for b in self._behaviors]
        if not all(model.exists() for model, _ in pairs):
            return None
        for model, final in pairs:
            self._copy(model, final)
        for behavior, profile in itertools.product(self._behaviors, self._profiles[1:]):
            if (model := model_path(self._run, behavior, step, profile)).exists():
                self._copy(model, self._run.final_model(behavior).with_suffix(f".{profile}.onnx"))
        return pairs[0][1]

    def _copy(self, model: Path, alias: Path) -> None:
        """Copies and not links, so that the file can be taken away by any means, from any file system."""
        known = self._copies.get(alias)
        if known != model and (known or not alias.exists() or not filecmp.cmp(model, alias, shallow=False)):
            files.copy(model, alias)
        self._copies[alias] = model


@dataclass(frozen=True)
class _Export:
    checkpoint: Checkpoint
    arrays: Arrays


class ExportWorker(Worker[_Export]):
    """Takes the arrays from the writer, so that pruning cannot pull a checkpoint from under it.

    Its queue holds only checkpoints that are still kept, which bounds it.
    """

    def __init__(self, export_dir: ExportDirectory, exporters: Mapping[str, OnnxExporter]) -> None:
        self._export_dir, self._exporters = export_dir, exporters
        self._kept: Sequence[Checkpoint] = ()
        super().__init__("ONNX exporter", self._export)

    def committed(self, checkpoint: Checkpoint, arrays: Arrays, kept: Sequence[Checkpoint]) -> None:
        self._kept = kept

        def still_kept(waiting: list[_Export]) -> list[_Export]:
            for job in waiting:
                if job.checkpoint not in kept:
                    warn(
                        f"The exporter is behind, and step {job.checkpoint.step} was pruned before its turn."
                    )
            return [job for job in waiting if job.checkpoint in kept]

        needed = {
            name: x for name, x in arrays.items() if ".weights." in name or name.startswith("witnesses.")
        }
        self.submit(_Export(checkpoint, needed), still_kept)

    def _export(self, job: _Export) -> None:
        for exporter in self._exporters.values():
            self._export_dir.add(exporter, job.checkpoint, job.arrays)
        self._export_dir.tidy(self._kept)
