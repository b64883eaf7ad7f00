"""Finds what is known of the observations that a model was trained on."""

import contextlib
from pathlib import Path

from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.statistics import Statistics
from ppo_jax.inference.load import run_at
from ppo_jax.run.directory import PathLike, RunDirectory, is_run
from ppo_jax.run.mirror.download import local_copy
from ppo_jax.utils.console import warn


def training_statistics(source: PathLike, policy: OnnxPolicy) -> Statistics:
    """Returns a model's statistics, with the sample of transitions from its checkpoint if that is at hand."""
    try:
        statistics = Statistics.parse(policy.metadata["statistics"])
    except (KeyError, ValueError):
        raise UsageError("The model carries no statistics of its training. Export it again.") from None
    if len(statistics.before) or not statistics.inputs:
        return statistics
    with local_copy(source) as (path, _):
        if run := run_at(path) or _run_around(Path(path), policy):
            from ppo_jax.export.samples import Samples
            from ppo_jax.run import checkpoints

            checkpoint = run.checkpoint(policy.step)
            arrays, iteration = checkpoints.read(checkpoint), checkpoint.record.iteration
            samples = Samples(arrays, policy.metadata["behavior"], iteration)
            return statistics.with_transitions(*samples.transitions(statistics.inputs))
    warn(
        "A model holds no observations, so this shows only which features are out of range or change too "
        "fast. To find the cause, give its run."
    )
    return statistics


def _run_around(model: Path, policy: OnnxPolicy) -> RunDirectory | None:
    """Returns the run in whose directory a model lies, if that still has the model's checkpoint."""
    for folder in filter(is_run, model.expanduser().absolute().parents[:3]):
        with contextlib.suppress(UsageError, OSError, KeyError):
            run = RunDirectory.open(folder)
            published = run.model(policy.metadata["behavior"], policy.step)
            if published.read_bytes() == model.expanduser().read_bytes():
                return run
    return None
