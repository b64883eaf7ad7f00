"""The models and the curve that there are to show, in a run that may be changing. No jax."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.load import behavior_of, first_behavior, load_policy
from ppo_jax.run import directory, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.logs import EVALUATIONS, METRICS, read_rows

_CURVE_POINTS = 400


class Model(NamedTuple):
    path: Path
    step: int
    score: float | None = None
    written: int = 0  # a resumed run may write a step's model again


class ModelIndex:
    """
    Attributes:
        models: Oldest first.
        facts: Of the run, for the page.
    """

    def __init__(self, source: str, behavior: str | None) -> None:
        self._path, self._behavior = Path(source).expanduser(), behavior
        self.source = self._path
        self._is_file = not os.path.isdir(self._path)
        self.models: list[Model] = []
        self.facts: dict[str, Any] = {"name": self._path.absolute().name, "status": "waiting"}
        self._listed: Any = None
        self._curve: tuple[Any, dict[str, Any]] = (None, {})
        self._prefix = ""
        if self._is_file:
            self.models = [Model(self._path, load_policy(self._path, None, behavior).step)]
            self.facts["status"] = "model"
        elif directory.is_run(self._path) or any(p.name[0] != "." for p in self._path.iterdir()):
            RunDirectory.open(self._path)  # an empty directory may yet become a run, but no other
        self.refresh()

    def refresh(self) -> None:
        if self._is_file or not directory.is_run(self._path):
            return
        run = RunDirectory.open(self._path)
        behaviors = run.record["behaviors"]
        behavior = behavior_of(run, self._behavior or first_behavior(run))
        self._prefix = f"{behavior}/" * (len(behaviors) > 1)
        self.facts = self.facts | {"status": run.record["status"], "total_steps": run.config().total_steps}
        self.facts |= {"behavior": behavior, "behaviors": list(behaviors)}
        listed = {}
        for path in run.model_folder(behavior).glob("step-*.onnx"):
            with contextlib.suppress(FileNotFoundError):
                is_whole = all((run.model_folder(name) / path.name).exists() for name in behaviors)
                if re.fullmatch(r"step-[0-9]+", path.stem) and is_whole:
                    listed[int(path.stem[5:])] = path, path.stat().st_mtime_ns
        if listed != self._listed:
            scores = {checkpoint.step: checkpoint.score for checkpoint in run.checkpoints()}
            self._listed = listed
            self.models = [Model(p, step, scores.get(step), at) for step, (p, at) in sorted(listed.items())]

    def focus(self, behavior: str | None) -> bool:
        """Turns to another of the run's behaviors, if this names one."""
        if changes := behavior in self.facts.get("behaviors", ()) and behavior != self.facts["behavior"]:
            self._behavior = behavior
        return changes

    def find(self, choice: str | int) -> Model | None:
        """By step, or `latest` or `best`. Until a model has a score, the best is the latest."""
        if choice in ("latest", "best"):
            best = index.best(self.models) if choice == "best" else None
            return best or (self.models[-1] if self.models else None)
        return next((model for model in self.models if model.step == choice), None)

    def load(self, model: Model) -> OnnxPolicy | None:
        """None if it was pruned meanwhile."""
        try:
            return OnnxPolicy(model.path.read_bytes(), model.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"{model.path} cannot be read: {error.strerror}.") from None

    def curve(self) -> dict[str, Any]:
        """Points `[step, return]` of training, averaged down to a few hundred, and of evaluations."""
        logs = {"training": self._path / METRICS, "evaluation": self._path / EVALUATIONS}
        version = [path.exists() and path.stat().st_mtime_ns for path in logs.values() if not self._is_file]
        if (self._prefix, version) != self._curve[0]:
            self._curve = (self._prefix, version), {name: self._points(path) for name, path in logs.items()}
        return self._curve[1]

    def _points(self, log: Path) -> list[list[float]]:
        key, rows = f"{self._prefix}episode_return", [] if self._is_file else read_rows(log)
        points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None], float)
        parts = np.array_split(points, min(len(points), _CURVE_POINTS)) if len(points) else []
        return [part.mean(0).tolist() for part in parts]
