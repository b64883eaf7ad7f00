"""Lists the settings that a sweep tries, and checks its directory. It does not import jax."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax.config.resolve import MAX_RUNS
from ppo_jax.config.samplers import Sampler
from ppo_jax.config.values import shorten
from ppo_jax.config.yaml import YamlError, read_yaml
from ppo_jax.errors import UsageError
from ppo_jax.run import directory
from ppo_jax.utils import files

Trial = dict[str, Any]  # by dotted key


def trials(varied: Sequence[str], samples: int | None, seeds: int, seed: int) -> list[Trial]:
    """Returns every point of the grid of lists, with `samples` draws from the samplers for each."""
    ranges = dict(map(_parsed, varied))
    if len(ranges) < len(varied):
        raise UsageError("--vary names one setting twice. Give all its values in one list.")
    grid = {key: values for key, values in ranges.items() if isinstance(values, list)}
    samplers = {key: sampler for key, sampler in ranges.items() if key not in grid}
    if bool(samplers) != bool(samples):
        raise UsageError(
            "--samples N and a sampler, as in --vary 'ppo.clip={uniform: [0.1, 0.3]}', go together."
        )
    if (count := math.prod(map(len, grid.values())) * (samples or 1) * seeds) > MAX_RUNS:
        raise UsageError(
            f"That makes {count:,} runs, and the limit is {MAX_RUNS:,}. Try fewer values or seeds."
        )
    points = []
    # Samples are outermost and have a stream each, so that more of them only add trials at the end.
    for sample, point in itertools.product(range(samples or 1), itertools.product(*grid.values())):
        random = np.random.default_rng([seed, sample])
        drawn = {key: sampler.draw(random) for key, sampler in samplers.items()}
        short = {key: float(f"{x:.4g}") if samplers[key].kind != "choice" else x for key, x in drawn.items()}
        points.append(dict(zip(grid, point, strict=True)) | short)
    return points


def _parsed(text: str) -> tuple[str, Any]:
    key, _, written = (part.strip() for part in text.partition("="))
    try:
        values = read_yaml(written)[0]
        if key == "seed":
            raise ValueError("seeds are not a setting to rank. Use --seeds N")
        if isinstance(values, dict):
            return key, Sampler.of(values)
        if not (isinstance(values, list) and values):
            raise ValueError("write key=[a,b,c] for a grid, or key={uniform: [low, high]} for samples")
    except (YamlError, ValueError) as error:
        raise UsageError(f"--vary {shorten(text)}: {str(error).rstrip('.')}.") from None
    return key, values


def overrides(trial: Trial) -> list[str]:
    """Returns a trial as `key=value`. JSON is YAML, apart from its word for infinity."""
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in trial.items()}
    strings_or_infinity = re.compile(r'("(?:[^"\\]|\\.)*")|Infinity')
    return [f"{key}={strings_or_infinity.sub(lambda x: x[1] or '.inf', text)}" for key, text in texts.items()]


def check_folder(folder: Path) -> None:
    """Refuses a sweep's directory unless it is new, or holds nothing but runs and their ranking."""
    if directory.is_run(folder):
        raise UsageError(f"{folder} is a single run. Give --run-dir a new directory for the several.")
    if not any(folder.glob("*seed-*/")):
        directory.check_vacant(folder)
    files.remove_partial_files(folder)
