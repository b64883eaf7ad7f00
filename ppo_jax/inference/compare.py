"""Compares a model with the checkpoint that it was made from, over whole episodes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import jax
import numpy as np

from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.interface import output_units
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.variant import FULL, Variant
from ppo_jax.inference.actors import Actor
from ppo_jax.inference.episodes import EpisodeRunner, Turn, run_episodes
from ppo_jax.inference.players import Match
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint
from ppo_jax.spaces import Arrays
from ppo_jax.utils.console import warn


def checkpoint_of(source: str, policy: OnnxPolicy) -> Checkpoint:
    """Returns the checkpoint that `policy` came from. `source` is a run, or a model that lies in one."""
    if (variant := Variant.from_metadata(policy.metadata)).is_rounded:
        raise UsageError(
            f"--compare cannot check {source}, whose {variant.weights} weights differ from the checkpoint's "
            f"on purpose. `export --weights` reports what that costs. Give --compare the run, or a float32 "
            f"model."
        )
    path = Path(source).expanduser().absolute()
    if not (run := next(filter(is_run, [path, *path.parents[:3]]), None)):
        raise UsageError(f"--compare needs the checkpoint of {source}. Give its run directory.")
    return RunDirectory.open(run).checkpoint(policy.step)


class CheckpointActor(Actor):
    """Plays a checkpoint's float32 policy in jax, with a model's outputs. It never samples.

    Args:
        variant: That of the model, which may lack the critic's outputs.

    Attributes:
        units: The natural sizes of its outputs, for `verify.parity_error`.
    """

    def __init__(self, checkpoint: Checkpoint, behavior: str, variant: Variant = FULL) -> None:
        self._exporter = exporter = OnnxExporter.from_checkpoint(checkpoint, behavior, variant)
        policy = exporter.policy
        self._weights = jax.device_put(exporter.weights(checkpoints.read(checkpoint)))
        self._outputs = jax.jit(exporter.outputs)
        self.units, self.memory_size = output_units(policy, self._weights), policy.memory_size

    def act(self, obs: Arrays, mask: np.ndarray | None, memory: np.ndarray, sample: bool | None) -> Arrays:
        self._inputs = obs | {"memory": memory} | ({} if mask is None else {"action_mask": mask})
        # A game asks for any number of actions, and each size of a batch is compiled.
        count, padded = len(memory), 1 << (len(memory) - 1).bit_length()
        outputs = self._outputs(
            self._weights, {name: x[np.arange(padded) % count] for name, x in self._inputs.items()}
        )
        return {name: np.asarray(x)[:count] for name, x in outputs.items()}

    def rounded_outputs(self) -> Iterator[Arrays]:
        """Yields its last outputs under other rounding errors, for `verify.parity_error`."""
        return self._exporter.rounded_outputs(self._weights, self._inputs)


def compare(
    source: str, policy: OnnxPolicy, open_match: Callable[[], AbstractContextManager[Match]], episodes: int
) -> dict[str, object]:
    """Returns the mean returns of the model and of its checkpoint, and where their outputs first differ.

    The checkpoint is asked at each of the model's steps, and from the model's memory, since two separate
    episodes drift apart by rounding alone.

    Args:
        open_match: Opens a new env with new players around `policy`, so that both get the same episodes.
    """
    checkpoint, variant = checkpoint_of(source, policy), Variant.from_metadata(policy.metadata)
    if variant.lean:
        warn("This model is lean, so --compare checks its actor alone: it has no value to compare.")
    reference = CheckpointActor(checkpoint, policy.metadata["behavior"], variant)
    first_difference: dict[str, object] | None = None
    largest_error = 0.0

    def check(runner: EpisodeRunner, ended: list[Episode]) -> None:
        nonlocal first_difference, largest_error
        if first_difference or not (turn := runner.turn):
            return
        for row in np.flatnonzero(turn.counts).tolist():
            try:
                largest_error = max(largest_error, _error(reference, policy, turn, row))
            except verify.WrongModel as cause:
                episode, step = int(turn.episodes[row]), int(turn.steps[row])
                # A single env's episode has a seed of its own, which the user's code can pass to `reset`.
                own_seed = int(episode_seed(seed, episode)) if runner.env.info.seeds_episodes else seed
                first_difference = {"episode": episode, "seed": own_seed, "step": step, "cause": str(cause)}
                return

    with open_match() as (env, players, seed):
        by_model = run_episodes(env, players, episodes, seed, False, check)[players.focus]
    with open_match() as (env, players, seed):
        players = players._replace(actors={**players.actors, players.focus: reference})
        by_checkpoint = Match(env, players, seed).returns(episodes)
    return {
        "model_return": float(np.mean([episode.episode_return for episode in by_model])),
        "checkpoint_return": float(by_checkpoint.mean()),
        "largest_error": largest_error,
        "first_difference": first_difference,
    }


def _error(reference: CheckpointActor, policy: OnnxPolicy, turn: Turn, row: int) -> float:
    """Returns the `verify.parity_error` of one agent's outputs."""
    obs = {name: x[[row]] for name, x in turn.obs.items()}
    mask = None if turn.mask is None else turn.mask[[row]]
    expected = reference.act(obs, mask, turn.memory[[row]], sample=False)
    actual = {name: x[[row]] for name, x in turn.outputs.items()}
    rounded = reference.rounded_outputs()
    return verify.parity_error(actual, expected, policy.action_space, mask, reference.units, rounded)
