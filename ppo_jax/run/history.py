"""Chooses and lists the models that a run keeps from its whole course, without checkpoints."""

import re
from pathlib import Path

FOLDER = "history"  # within a behavior's exports
MAX_BYTES = 100 * 2**20  # of one behavior's models


def iterations(last: int, count: int) -> list[int]:
    """Returns at most `count` iterations up to `last`. Half of them lie in the first eighth of the run."""
    return sorted({-(-last * index**3 // count**3) for index in range(1, count + 1)})


def models_in(folder: Path) -> dict[int, Path]:
    """Returns the files `step-STEP.onnx` of a folder by step, oldest first."""
    paths = [path for path in folder.glob("step-*.onnx") if re.fullmatch(r"step-[0-9]+", path.stem)]
    return dict(sorted((int(path.stem.removeprefix("step-")), path) for path in paths))


def thin_out(folder: Path, count: int) -> None:
    """Deletes models until `count` are left within `MAX_BYTES`, each time where they lie closest together.

    There are more than that after `total_steps` was raised, or `export.history` lowered.
    """
    models = models_in(folder)
    while len(models) > count or sum(path.stat().st_size for path in models.values()) > MAX_BYTES:
        steps = list(models)
        gaps = {
            step: after ** (1 / 3) - before ** (1 / 3)
            for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
        }
        models.pop(min(gaps, key=gaps.__getitem__) if gaps else steps[-1]).unlink()
