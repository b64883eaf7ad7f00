"""This module lists the models and reads the curve of a run that may still be changing. It needs no jax."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.load import behavior_of, default_behavior, load_policy
from ppo_jax.run import directory, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.logs import EVALUATIONS, METRICS, sample_rows

_CURVE_POINTS = 400


class ModelFile(NamedTuple):
    """A ModelFile is an .onnx file that the viewer can play, with its checkpoint's evaluation score."""

    path: Path
    step: int
    score: float | None = None
    modified_ns: int = 0  # a resumed run may write a step's model again
    objective: index.Objective = index.Objective()


class ModelIndex:
    """A ModelIndex lists one behavior's models in a run, or stands for a single .onnx file.

    Attributes:
        source: The run's directory, or the file.
        models: Oldest first.
        facts: The run's name, status and behaviors, for the page.
    """

    def __init__(self, source: str, behavior: str | None) -> None:
        directory.refuse_url(source)
        self.source, self._behavior = Path(source).expanduser(), behavior
        self._is_file = not os.path.isdir(self.source)
        self.models: list[ModelFile] = []
        self.facts: dict[str, Any] = {"name": self.source.absolute().name, "status": "waiting"}
        self._listed: Any = None
        self._curve: tuple[Any, dict[str, Any]] = (None, {})
        self._log_prefix = ""
        if self._is_file:
            self.models = [ModelFile(self.source, load_policy(self.source, None, behavior).step)]
            self.facts["status"] = "model"
        elif directory.is_run(self.source) or any(p.name[0] != "." for p in self.source.iterdir()):
            RunDirectory.open(self.source)  # an empty directory may yet become a run, but no other
        self.refresh()

    def refresh(self) -> None:
        if self._is_file or not directory.is_run(self.source):
            return
        run = RunDirectory.open(self.source)
        behaviors = run.record["behaviors"]
        behavior = behavior_of(run, self._behavior or default_behavior(run))
        self._log_prefix = f"{behavior}/" * (len(behaviors) > 1)
        self.facts = self.facts | {"status": run.record["status"], "total_steps": run.config().total_steps}
        self.facts |= {"behavior": behavior, "behaviors": list(behaviors)}
        listed = {}
        for path in run.model_folder(behavior).glob("step-*.onnx"):
            with contextlib.suppress(FileNotFoundError):
                all_behaviors_have_it = all(
                    (run.model_folder(name) / path.name).exists() for name in behaviors
                )
                if re.fullmatch(r"step-[0-9]+", path.stem) and all_behaviors_have_it:
                    listed[int(path.stem[5:])] = path, path.stat().st_mtime_ns
        if listed != self._listed:
            kept = run.checkpoints()
            scores = {c.step: c.score for c in index.ranked(kept)}
            objective = kept[-1].objective if kept else index.Objective()
            self._listed = listed
            self.models = [
                ModelFile(path, step, scores.get(step), modified_ns, objective)
                for step, (path, modified_ns) in sorted(listed.items())
            ]

    def select_behavior(self, behavior: str | None) -> bool:
        """Has the next `refresh` list another behavior of the run. Returns whether `behavior` names one."""
        is_other = behavior in self.facts.get("behaviors", ()) and behavior != self.facts["behavior"]
        if is_other:
            self._behavior = behavior
        return is_other

    def find(self, choice: str | int) -> ModelFile | None:
        """Returns the model of a step, or `latest` or `best`. Without any score, the best is the latest."""
        if choice in ("latest", "best"):
            best = index.best(self.models) if choice == "best" else None
            return best or (self.models[-1] if self.models else None)
        return next((model for model in self.models if model.step == choice), None)

    def load(self, model: ModelFile) -> OnnxPolicy | None:
        """Returns the model's policy, or None if it was pruned meanwhile."""
        try:
            return OnnxPolicy(model.path.read_bytes(), model.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"{model.path} cannot be read: {error.strerror}.") from None

    def curve(self) -> dict[str, Any]:
        """Returns points `[step, return]` of training, averaged down to a few hundred, and of evaluations."""
        logs = {"training": self.source / METRICS, "evaluation": self.source / EVALUATIONS}
        version = [path.exists() and path.stat().st_mtime_ns for path in logs.values() if not self._is_file]
        if (self._log_prefix, version) != self._curve[0]:
            self._curve = (
                (self._log_prefix, version),
                {name: self._points(path) for name, path in logs.items()},
            )
        return self._curve[1]

    def _points(self, log: Path) -> list[list[float]]:
        key = f"{self._log_prefix}episode_return"
        rows = [] if self._is_file else sample_rows(log)
        points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None], float)
        parts = np.array_split(points, min(len(points), _CURVE_POINTS)) if len(points) else []
        return [part.mean(0).tolist() for part in parts]
