"""What a run takes from checkpoints: its whole state, or weights for its behaviors."""

from collections.abc import Mapping

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.export.model import ModelMaker
from ppo_jax.policy.policy import Weights
from ppo_jax.run import checkpoints, directory
from ppo_jax.run.arrays import Mismatch
from ppo_jax.run.catalog import Checkpoint
from ppo_jax.run.progress import warn
from ppo_jax.training.program import Program


def state(checkpoint: Checkpoint, program: Program) -> checkpoints.Arrays:
    saved = checkpoints.read(checkpoint)
    try:
        program.check(saved)
    except Mismatch as mismatch:
        raise UsageError(
            f"{checkpoint.path} does not fit: {mismatch}. "
            "Undo the change, or take only the weights into a new run with --init-from."
        ) from None
    return saved


def weights(donor: Checkpoint | None, config: Config, makers: Mapping[str, ModelMaker]) -> dict[str, Weights]:
    """A behavior's own `init_from` wins over the run's. A run's only behavior may have another name."""
    found = {}
    for name, maker in makers.items():
        own = config.behavior(name).init_from
        if not (source := directory.find_checkpoint(own) if own else donor):
            continue
        theirs = list(source.specs())
        giver = theirs[0] if own and len(theirs) == 1 else name
        if giver not in theirs:
            raise UsageError(f"{source.path} has no behavior {name}. It has: {', '.join(theirs)}.")
        try:
            found[name] = maker.weights(checkpoints.read(source), giver)
        except Mismatch as mismatch:
            raise UsageError(
                f"{source.path} does not fit: {mismatch}. "
                "Give the same network and normalizer settings, and an env with the same spaces."
            ) from None
        was, now = source.config().for_behavior(giver)[0].activation, config.for_behavior(name)[0].activation
        if was != now:
            warn(f"{source.path} was trained with {was}, so with {now} its weights act differently.")
    return found
