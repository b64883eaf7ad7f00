"""Opens a model from a file or a run. It imports jax only if a checkpoint has no model yet."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ppo_jax.errors import UsageError, suggest
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.run.directory import PathLike, RunDirectory
from ppo_jax.run.mirror.download import is_mirror, local_copy

ATTEMPTS = 3  # a live trainer may prune the checkpoint that we have just chosen


def load_policy(source: PathLike, step: int | str | None = None, behavior: str | None = None) -> OnnxPolicy:
    """Returns the policy in an .onnx file, a run directory or a mirror's URL, as it would ship.

    Args:
        step: For a run: the step of a checkpoint or of a history's model, "latest" (the default) or "best".
        behavior: For a run with several.
    """
    if is_mirror(source):
        with local_copy(source) as (copy, _):
            return load_policy(copy, step, behavior)
    path = Path(source).expanduser()
    if run := run_at(path):
        return OnnxPolicy(_read_model(run, "latest" if step is None else step, behavior), path)
    if step is not None or behavior is not None:
        raise UsageError(f"{path} is one model. To choose a step or a behavior, give its run directory.")
    try:
        return OnnxPolicy(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Give a run or an .onnx file.") from None


def run_at(source: PathLike) -> RunDirectory | None:
    """Opens `source` as a run if it is a directory, and not a model file."""
    return RunDirectory.open(source) if os.path.isdir(Path(source).expanduser()) else None


def default_policy(source: PathLike, step: int | str | None, behavior: str | None) -> OnnxPolicy:
    """Loads the policy of `behavior`, or else of `default_behavior`, for commands that play all behaviors."""
    if behavior is None and (run := run_at(source)):
        behavior = default_behavior(run)
    return load_policy(source, step, behavior)


def default_behavior(run: RunDirectory) -> str:
    """Returns the behavior that a run is scored by: the one in its settings, or the first that learns."""
    config = run.config()
    chosen = config.eval.behavior or (config.self_play and config.self_play.behavior)
    return chosen or next(name for name in run.record.behaviors if not config.behavior(name).frozen)


def behavior_of(run: RunDirectory, behavior: str | None) -> str:
    """Returns `behavior` if the run has it, or for None the run's only one."""
    return choose_behavior(run.record.behaviors, behavior, run.path)


def choose_behavior(behaviors: Iterable[str], behavior: str | None, source: Path) -> str:
    """Returns `behavior` if it is among those of a run or a checkpoint, or for None the only one."""
    known = list(behaviors)
    if behavior is None and len(known) > 1:
        raise UsageError(f"{source} has several behaviors. Name one of: {', '.join(known)}.")
    if behavior not in (None, *known):
        raise UsageError(f"{source} has no behavior {behavior}. {suggest(str(behavior), known)}")
    return behavior or known[0]


def _read_model(run: RunDirectory, step: int | str, behavior: str | None) -> bytes:
    """Returns a checkpoint's published model, or else exports and verifies one. The run is left as it is."""
    name = behavior_of(run, behavior)
    if str(step).isdecimal() and (in_history := run.history(name).get(int(step))):
        for path in (run.model(name, int(step)), in_history):  # a checkpoint's also has statistics
            with contextlib.suppress(FileNotFoundError):
                return path.read_bytes()
    for _ in range(ATTEMPTS):
        checkpoint = run.checkpoint(step)
        try:
            return run.model(name, checkpoint.step).read_bytes()
        except FileNotFoundError:
            if checkpoint.path.exists():
                break

    from ppo_jax.export.exporter import OnnxExporter
    from ppo_jax.run import checkpoints

    arrays = checkpoints.read(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        OnnxExporter.from_checkpoint(checkpoint, name).publish(checkpoint, arrays, Path(folder, "model.onnx"))
        return Path(folder, "model.onnx").read_bytes()
