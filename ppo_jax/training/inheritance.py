"""What a run takes from checkpoints: its whole state, or weights for its behaviors."""

from collections.abc import Mapping

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.export.model import OnnxExporter
from ppo_jax.policy.policy import Weights
from ppo_jax.run import checkpoints, directory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.training.programs.base import TrainProgram
from ppo_jax.utils.console import warn


def state(checkpoint: Checkpoint, program: TrainProgram) -> checkpoints.Arrays:
    saved = checkpoints.read(checkpoint)
    try:
        program.check(saved)
    except Mismatch as mismatch:
        raise UsageError(
            f"{checkpoint.path} does not fit: {mismatch}. "
            "Undo the change, or take only the weights into a new run with --init-from."
        ) from None
    return saved


def weights(
    init_checkpoint: Checkpoint | None, config: Config, exporters: Mapping[str, OnnxExporter]
) -> dict[str, Weights]:
    """A behavior's own `init_from` wins over the run's. A run's only behavior may have another name."""
    found = {}
    for name, exporter in exporters.items():
        own = config.behavior(name).init_from
        if not (source := directory.find_checkpoint(own) if own else init_checkpoint):
            continue
        theirs = list(source.specs())
        giver = theirs[0] if own and len(theirs) == 1 else name
        if giver not in theirs:
            raise UsageError(f"{source.path} has no behavior {name}. It has: {', '.join(theirs)}.")
        try:
            found[name] = exporter.weights(checkpoints.read(source), giver)
        except Mismatch as mismatch:
            raise UsageError(
                f"{source.path} does not fit: {mismatch}. "
                "Give the same network and normalizer settings, and an env with the same spaces."
            ) from None
        was, now = source.config().for_behavior(giver)[0].activation, config.for_behavior(name)[0].activation
        if was != now:
            warn(f"{source.path} was trained with {was}, so with {now} its weights act differently.")
    return found
