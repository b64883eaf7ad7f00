"""This module compares a model with the checkpoint that it was made from, over whole episodes."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host.base import episode_seed
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.interface import output_units
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.variant import FULL, Variant
from ppo_jax.inference.actors import Arrays, Players
from ppo_jax.inference.envs import EpisodeEnv, JaxEpisodeEnv
from ppo_jax.inference.episodes import Step, run_episodes
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint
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


class CheckpointActor:
    """A CheckpointActor plays a checkpoint's float32 policy in jax, with a model's outputs. It never samples.

    Args:
        variant: That of the model, which may lack the critic's outputs.

    Attributes:
        units: The natural sizes of its outputs, for `verify.parity_error`.
        memory: What it acts with next, `[agents, size]`.
    """

    def __init__(self, checkpoint: Checkpoint, behavior: str, variant: Variant = FULL) -> None:
        self._exporter = exporter = OnnxExporter.from_checkpoint(checkpoint, behavior, variant)
        policy = exporter.policy
        self._weights = jax.device_put(exporter.weights(checkpoints.read(checkpoint)))
        self._outputs = jax.jit(exporter.outputs)
        self._obs_leaves = spaces.leaves(policy.spec.observation_space, "obs")
        self.units = output_units(policy, self._weights)
        self.memory = np.zeros((1, policy.memory_size), np.float32)

    def act(self, obs: Mapping[str, Any], mask: Any, first: np.ndarray, sample: bool) -> Arrays:
        inputs = {
            name: np.asarray(obs[name], spaces.dtype_of(leaf)) for name, leaf in self._obs_leaves.items()
        }
        inputs["memory"] = np.where(first[:, None], np.float32(0), self.memory)
        if mask is not None:
            inputs["action_mask"] = mask
        self._inputs = inputs
        outputs = jax.device_get(self._outputs(self._weights, inputs))
        self.memory = outputs.get("next_memory", self.memory)
        return outputs

    def rounded_outputs(self) -> Iterator[Arrays]:
        """Yields its last outputs under other rounding errors, for `verify.parity_error`."""
        return self._exporter.rounded_outputs(self._weights, self._inputs)


def compare(
    env: EpisodeEnv,
    policy: OnnxPolicy,
    make_players: Callable[[], Players],
    checkpoint: Checkpoint,
    episodes: int,
    seed: int,
) -> dict[str, Any]:
    """Returns the mean returns of the model and of the checkpoint, and where their outputs first differ.

    The checkpoint is asked at each of the model's steps, and from the model's memory, since two separate
    episodes drift apart by rounding alone.

    Args:
        env: A batch of one.
        make_players: Returns new players around `policy`, so that random ones act the same both times.
    """
    variant = Variant.from_metadata(policy.metadata)
    if variant.lean:
        warn("This model is lean, so --compare checks its actor alone: it has no value to compare.")
    reference, players = CheckpointActor(checkpoint, policy.metadata["behavior"], variant), make_players()
    focus = players.focus
    first_difference, largest_error, steps_taken = None, 0.0, 0

    def check(step: Step) -> None:
        nonlocal first_difference, largest_error, steps_taken
        if first_difference:
            return
        (obs, mask, _), outputs = step.observations[focus], step.outputs[focus]
        expected = reference.act(obs, mask, step.first[focus], sample=False)
        reference.memory = outputs.get("next_memory", reference.memory)
        try:
            allowed: Any = mask
            error = verify.parity_error(
                outputs, expected, policy.action_space, allowed, reference.units, reference.rounded_outputs()
            )
            largest_error = max(largest_error, error)
        except verify.WrongModel as difference:
            episode = int(step.episodes[0])
            first_difference = {
                "episode": episode,
                # A host env's episode has a seed of its own, which the user's code can pass to `reset`.
                "seed": seed if isinstance(env, JaxEpisodeEnv) else int(episode_seed(seed, episode)),
                "step": steps_taken,
                "cause": str(difference),
            }
        steps_taken = 0 if step.ended[0] else steps_taken + 1

    model_stats = run_episodes(env, players, episodes, seed, on_step=check)[focus]
    players = make_players()
    players = players._replace(actors={**players.actors, focus: reference})
    checkpoint_stats = run_episodes(env, players, episodes, seed)[focus]
    return {
        "model_return": model_stats.summary()["episode_return"],
        "checkpoint_return": checkpoint_stats.summary()["episode_return"],
        "largest_error": largest_error,
        "first_difference": first_difference,
    }
