"""Lists the models and the status of a run that may change at any moment. It needs no jax."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.load import behavior_of, default_behavior, load_policy
from ppo_jax.run import directory, history, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.logs import EVALUATIONS, sample_rows
from ppo_jax.run.timeline import final_step
from ppo_jax.watch.curve import modified_ns


class ModelFile(NamedTuple):
    """An .onnx file that the viewer can play."""

    path: Path
    step: int
    modified_ns: int = 0  # a resumed run may write a step's model again


class ModelIndex:
    """Lists one behavior's models in a run, with its history, or stands for a single file.

    Attributes:
        source: The run's directory, or the file.
        models: Oldest first.
        scores: By step, the behavior's own score in the evaluation of that step: in its test, if it had one.
        tests: By step, the `episodes` and the `interval` of that test.
        facts: What the page shows of the run.
    """

    models: list[ModelFile]

    def __init__(self, source: str, behavior: str | None) -> None:
        directory.refuse_url(source)
        self.source, self._behavior = Path(source).expanduser(), behavior
        self._is_file = not os.path.isdir(self.source)
        self._forget("waiting")
        if self._is_file:
            self.models = [ModelFile(self.source, load_policy(self.source, None, behavior).step)]
            self.facts["status"] = "model"
        elif directory.is_run(self.source) or any(p.name[0] != "." for p in self.source.iterdir()):
            # An empty directory may yet become a run, but no other.
            run = RunDirectory.open(self.source)
            behavior_of(run, behavior or default_behavior(run))
        self.refresh()

    def _forget(self, status: str, failure: str | None = None) -> None:
        self.models = []
        self.scores: dict[int, float] = {}
        self.tests: dict[int, dict[str, Any]] = {}
        self.facts: dict[str, Any] = {
            "name": self.source.absolute().name,
            "status": status,
            "failure": failure,
        }
        self._best_step: int | None = None
        self._version: object = None

    def refresh(self) -> None:
        if self._is_file:
            return
        try:
            self._read(RunDirectory.open(self.source))
        except (UsageError, OSError) as error:
            if directory.is_run(self.source):
                self._forget("unreadable", str(error))
            elif self.facts["status"] != "waiting":
                self._forget("deleted")

    def _read(self, run: RunDirectory) -> None:
        behaviors, status = list(run.record.behaviors), str(run.record.status)
        behavior = self._behavior if self._behavior in behaviors else default_behavior(run)
        if status == "running" and not run.in_use():  # unless it has ended since its record was read
            status = RunDirectory.open(self.source).record.status.replace("running", "killed")
        config = run.config()
        self.facts = {
            "name": self.facts["name"],
            "run_id": run.record.run_id,
            "status": status,
            "failure": run.record.error,
            "total_steps": final_step(config, behaviors),
            "behavior": behavior,
            "behaviors": behaviors,
            "lessons": [lesson.name for lesson in config.curriculum],
            "score": str(run.record.objective),
        }
        paths = {name: run.history(name) | history.models_in(run.model_folder(name)) for name in behaviors}
        # The newest step waits until all behaviors have it. An older one may be from before one appeared.
        newest = min((max(by_step) for by_step in paths.values() if by_step), default=0)
        models = [
            ModelFile(path, step, modified)
            for step, path in sorted(paths[behavior].items())
            if step <= newest and (modified := modified_ns(path))
        ]
        if (version := (models, modified_ns(self.source / EVALUATIONS))) != self._version:
            self._version, self.models = version, models
            prefix = f"{behavior}/" * (len(behaviors) > 1)
            key = prefix + config.eval.metric
            rows = sample_rows(self.source / EVALUATIONS)
            self.scores = {
                row["step"]: x for row in rows if (x := row.get(key, row.get(config.eval.metric))) is not None
            }
            self.tests = {}
            for row in (row for row in rows if f"{prefix}test_score" in row):
                mean, low, high, count = (
                    row[f"{prefix}test_{x}"] for x in ("score", "low", "high", "episodes")
                )
                self.scores[row["step"]] = mean
                self.tests[row["step"]] = {
                    "episodes": count,
                    "interval": None if low is None else [low, high],
                }
            steps = {model.step for model in models}
            best = index.best(checkpoint for checkpoint in run.checkpoints() if checkpoint.step in steps)
            self._best_step = best.step if best else None

    def select_behavior(self, behavior: str | None) -> bool:
        """Has the next `refresh` list another behavior of the run. Returns whether `behavior` names one."""
        is_other = behavior in self.facts.get("behaviors", ()) and behavior != self.facts["behavior"]
        if is_other:
            self._behavior = behavior
        return is_other

    def find(self, choice: str | int) -> ModelFile | None:
        """Returns the model of a step, or `latest` or `best`. Without any score, the best is the latest."""
        step = self._best_step if choice == "best" else None if choice == "latest" else choice
        return next((model for model in reversed(self.models) if step in (None, model.step)), None)

    def describe(self, step: int) -> dict[str, Any]:
        """Returns what the page says of the model of a step."""
        return {
            "step": step,
            "score": self.scores.get(step),
            "test": self.tests.get(step),
            "best": step == self._best_step,
            "latest": not self._is_file and bool(self.models) and step == self.models[-1].step,
        }

    def load(self, model: ModelFile) -> OnnxPolicy | None:
        """Returns the model's policy, or None if it was pruned meanwhile."""
        try:
            return OnnxPolicy(model.path.read_bytes(), model.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"{model.path} cannot be read: {error.strerror}.") from None
