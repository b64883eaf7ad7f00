"""A model against the checkpoint that it was made from, over whole episodes."""

from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.model import ModelMaker, model_outputs, output_units
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.play.episodes import one_by_one, turns
from ppo_jax.run import checkpoints
from ppo_jax.run.catalog import Checkpoint
from ppo_jax.run.directory import RunDirectory, is_run


def checkpoint_of(source: str, policy: OnnxPolicy) -> Checkpoint:
    """`source` is a run, or a model that lies in one."""
    path = Path(source).expanduser().absolute()
    if not (run := next(filter(is_run, [path, *path.parents[:3]]), None)):
        raise UsageError(f"--compare needs the checkpoint of {source}. Give its run directory.")
    return RunDirectory.open(run).checkpoint(policy.step)


class Reference:
    """The checkpoint's float32 policy in jax, with the methods of `OnnxPolicy` for one observation."""

    def __init__(self, checkpoint: Checkpoint, behavior: str) -> None:
        maker = ModelMaker.of(checkpoint, behavior)
        self._policy = policy = maker.policy
        self._weights = jax.device_put(maker.weights(checkpoints.read(checkpoint)))
        self._outputs = jax.jit(lambda weights, inputs: model_outputs(policy, weights, inputs))
        self.units = output_units(policy, self._weights)
        self.reset()

    def reset(self) -> None:
        self.memory = np.zeros(self._policy.memory_size, np.float32)

    def outputs(self, obs: Any, action_mask: Any = None) -> dict[str, np.ndarray]:
        space = self._policy.spec.observation_space
        flat, leaves = spaces.flatten(space, obs, "obs"), spaces.leaves(space, "obs")
        inputs = {name: np.asarray(flat[name], spaces.dtype_of(leaf)) for name, leaf in leaves.items()}
        inputs |= {"memory": self.memory} | ({} if action_mask is None else {"action_mask": action_mask})
        found = self._outputs(self._weights, _batch(inputs))
        outputs = {name: np.asarray(x)[0] for name, x in found.items()}
        self.memory = outputs.get("next_memory", self.memory)
        return outputs


def _batch(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x[None] for name, x in arrays.items()}


def compare(
    env: gymnasium.Env, policy: OnnxPolicy, checkpoint: Checkpoint, episodes: int, seed: int
) -> dict[str, Any]:
    """The checkpoint is asked at each of the model's steps, since two games drift apart by rounding alone."""
    reference = Reference(checkpoint, policy.metadata["behavior"])
    first, worst, returns = None, 0.0, np.zeros(episodes)
    for episode in range(episodes):
        reference.reset()
        for step, turn in enumerate(turns(env, policy, seed + episode, sample=False)):
            returns[episode] += turn.reward
            if first:
                continue
            found, expected = _batch(turn.outputs), _batch(reference.outputs(turn.obs, turn.mask))
            reference.memory = turn.outputs.get("next_memory", reference.memory)
            mask = None if turn.mask is None else turn.mask[None]
            try:
                error = verify.parity_error(found, expected, policy.action_space, mask, reference.units)
                worst = max(worst, error)
            except verify.WrongModel as wrong:
                first = {"episode": episode, "seed": seed + episode, "step": step, "cause": str(wrong)}
    return {
        "model_return": float(returns.mean()),
        "checkpoint_return": float(one_by_one(env, reference, episodes, seed, False).returns.mean()),
        "largest_error": worst,
        "first_difference": first,
    }
