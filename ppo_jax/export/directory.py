"""Exports each checkpoint in a background thread, and keeps `exports/` in line with retention."""

import filecmp
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppo_jax import spaces
from ppo_jax.export.exporter import ENGINE_PROFILES, OnnxExporter, arrays_for_export
from ppo_jax.export.verify import WrongModel
from ppo_jax.run import checkpoints, index
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.job_thread import JobThread
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files, space_checks
from ppo_jax.utils.console import warn


def _profile_folder(run: RunDirectory, behavior: str, profile: str) -> Path:
    return run.model_folder(behavior) if profile == "default" else run.model_folder(behavior) / profile


def model_path(run: RunDirectory, behavior: str, step: int, profile: str) -> Path:
    """Returns where a run keeps the model of one step."""
    return _profile_folder(run, behavior, profile) / run.model(behavior, step).name


def is_kept_by_a_run(path: Path) -> bool:
    """Returns whether this is the place of a model that some run writes and reads itself."""
    folder, name = path.parent.resolve(), path.name.lower()  # some file systems ignore case
    if is_run(folder):
        run = RunDirectory.open(folder)
        stems = [run.final_model(behavior).stem.lower() for behavior in run.record.behaviors]
        return name.removesuffix(".onnx").removesuffix(".unity").removesuffix(".godot") in stems
    is_in_exports = any(above.name == "exports" and is_run(above.parent) for above in folder.parents)
    return is_in_exports and bool(re.fullmatch(r"(step-\d+|latest|best)\.onnx", name))


class ExportDirectory:
    """Manages the ONNX files of a run. One thread at a time may use it.

    Args:
        on_export: Called with the step and the path of each new model of the default profile.

    Attributes:
        refused: By step, why a checkpoint's model failed verification and was not published.
    """

    def __init__(self, run: RunDirectory, on_export: Callable[[int, Path], None]) -> None:
        self._run, self._on_export = run, on_export
        self._behaviors = list(run.record.behaviors)
        self._profiles = list(dict.fromkeys(["default", run.config().export.profile]))
        self._alias_sources: dict[Path, Path] = {}  # the model that each alias was last copied from
        self.refused: dict[int, str] = {}

    def add(self, exporter: OnnxExporter, checkpoint: Checkpoint, arrays: Arrays) -> None:
        """Publishes one behavior's models of a checkpoint, one for each profile.

        A model that fails verification is only a warning, since the checkpoint is intact and the next model
        may well pass.
        """
        for profile in self._profiles:
            self._publish(exporter, checkpoint, arrays, profile)

    def _publish(self, exporter: OnnxExporter, checkpoint: Checkpoint, arrays: Arrays, profile: str) -> None:
        path = model_path(self._run, exporter.behavior, checkpoint.step, profile)
        path.parent.mkdir(exist_ok=True)
        # A step is published again once its evaluation is made up, and its copies are then out of date.
        self._alias_sources = {alias: model for alias, model in self._alias_sources.items() if model != path}
        try:
            exporter.publish(checkpoint, arrays, path, profile)
        except WrongModel as error:
            self.refused[checkpoint.step] = str(error)
            warn(str(error))
        else:
            if profile == "default":
                self._on_export(checkpoint.step, path)

    def export_missing(self, kept: Sequence[Checkpoint]) -> None:
        """Exports the checkpoints that a killed run left without a model, each with its own saved config."""
        for behavior, profile in itertools.product(self._behaviors, ENGINE_PROFILES):
            files.remove_partial_files(_profile_folder(self._run, behavior, profile))
        for checkpoint, behavior in itertools.product(kept, self._behaviors):
            if behavior not in checkpoint.record.behaviors:  # it appeared later in the game
                continue
            paths = {p: model_path(self._run, behavior, checkpoint.step, p) for p in self._profiles}
            if missing := [profile for profile, path in paths.items() if not path.exists()]:
                exporter = OnnxExporter.from_checkpoint(checkpoint, behavior)
                arrays = checkpoints.read(checkpoint)
                for profile in missing:
                    self._publish(exporter, checkpoint, arrays, profile)
        self.refresh(kept)

    def refresh(self, kept: Sequence[Checkpoint]) -> None:
        """Updates latest.onnx and best.onnx, then deletes the models of pruned checkpoints."""
        for behavior, profile in itertools.product(self._behaviors, self._profiles):
            folder = _profile_folder(self._run, behavior, profile)
            models = {c.step: model_path(self._run, behavior, c.step, profile) for c in kept}
            exported = [c for c in kept if models[c.step].exists()]
            if not exported:
                continue
            self._copy_to_alias(models[exported[-1].step], folder / "latest.onnx")
            if best := index.best(exported):
                self._copy_to_alias(models[best.step], folder / "best.onnx")
            elif not index.best(kept):
                (folder / "best.onnx").unlink(missing_ok=True)
                self._alias_sources.pop(folder / "best.onnx", None)
            for path in folder.glob("step-*.onnx"):
                if path.stem.removeprefix("step-").isdigit() and path not in models.values():
                    path.unlink()

    def finalize(self, step: int) -> Path | None:
        """Makes the models of `step` the run's final ones, and returns the first behavior's."""
        pairs = [(self._run.model(b, step), self._run.final_model(b)) for b in self._behaviors]
        if not all(model.exists() for model, _ in pairs):
            return None
        for model, final in pairs:
            self._copy_to_alias(model, final)
        for behavior, profile in itertools.product(self._behaviors, self._profiles[1:]):
            if (model := model_path(self._run, behavior, step, profile)).exists():
                self._copy_to_alias(model, self._run.final_model(behavior).with_suffix(f".{profile}.onnx"))
        return pairs[0][1]

    def _copy_to_alias(self, model: Path, alias: Path) -> None:
        """Makes `alias`, such as latest.onnx, a copy of `model` unless it already is one.

        It is a copy and not a link, so that any tool can take the file away, from any file system.
        """
        last_source = self._alias_sources.get(alias)
        if last_source is None:  # an earlier process may have made it
            is_current = alias.exists() and filecmp.cmp(model, alias, shallow=False)
        else:
            is_current = last_source == model
        if not is_current:
            files.copy(model, alias)
        self._alias_sources[alias] = model


@dataclass(frozen=True)
class _ExportJob:
    """A checkpoint that waits for export, with the arrays that its models need."""

    checkpoint: Checkpoint
    arrays: Arrays


class ExportThread(JobThread[_ExportJob]):
    """The background thread that exports each checkpoint once it is committed.

    It gets the arrays from the checkpoint writer and not from the disk, so pruning cannot delete what it is
    reading. Its queue holds only checkpoints that are still kept, which bounds its length.

    Args:
        on_done: Called on this thread once a checkpoint's models are all in place.
    """

    def __init__(
        self, export_dir: ExportDirectory, exporters: Mapping[str, OnnxExporter], on_done: Callable[[], None]
    ) -> None:
        self._export_dir, self._exporters, self._on_done = export_dir, exporters, on_done
        self._has_warned_of_bounds = False
        self._kept: Sequence[Checkpoint] = ()
        super().__init__("ONNX exporter", self._export)

    def enqueue(self, checkpoint: Checkpoint, arrays: Arrays, kept: Sequence[Checkpoint]) -> None:
        """Queues a new checkpoint. `kept` lists all the checkpoints that retention has left."""
        self._kept = kept

        def drop_pruned(waiting: list[_ExportJob]) -> list[_ExportJob]:
            for job in waiting:
                if job.checkpoint not in kept:
                    warn(f"The exporter is behind, and step {job.checkpoint.step} was pruned before export.")
            return [job for job in waiting if job.checkpoint in kept]

        self.submit(_ExportJob(checkpoint, arrays_for_export(arrays, self._exporters)), drop_pruned)

    def _export(self, job: _ExportJob) -> None:
        for exporter in self._exporters.values():
            self._export_dir.add(exporter, job.checkpoint, job.arrays)
            self._warn_of_bounds(exporter, job)
        self._export_dir.refresh(self._kept)
        self._on_done()

    def _warn_of_bounds(self, exporter: OnnxExporter, job: _ExportJob) -> None:
        """Warns once if a checkpoint's sample of observations leaves its Box. It costs training nothing."""
        if self._has_warned_of_bounds:
            return
        inputs = exporter.verification_inputs(job.arrays, job.checkpoint.record.iteration)
        for name, leaf in spaces.leaves(exporter.policy.spec.observation_space, "obs").items():
            if name in inputs and (problem := space_checks.out_of_bounds(leaf, inputs[name], name)):
                self._has_warned_of_bounds = True
                warn(f"The env gave {problem}. Such values are used as they are.")
                return
