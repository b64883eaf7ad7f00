"""A model against the checkpoint that it was made from, over whole episodes."""

from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.model import OnnxExporter, model_outputs, output_units
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import MultiAgentActor
from ppo_jax.inference.episodes import iter_steps, one_by_one
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory, is_run
from ppo_jax.run.index import Checkpoint


def checkpoint_of(source: str, policy: OnnxPolicy) -> Checkpoint:
    """`source` is a run, or a model that lies in one."""
    path = Path(source).expanduser().absolute()
    if not (run := next(filter(is_run, [path, *path.parents[:3]]), None)):
        raise UsageError(f"--compare needs the checkpoint of {source}. Give its run directory.")
    return RunDirectory.open(run).checkpoint(policy.step)


class Reference:
    """The checkpoint's float32 policy in jax, with the methods of `OnnxPolicy`. It never samples."""

    def __init__(self, checkpoint: Checkpoint, behavior: str) -> None:
        exporter = OnnxExporter.of(checkpoint, behavior)
        self._policy = policy = exporter.policy
        self._weights = jax.device_put(exporter.weights(checkpoints.read(checkpoint)))
        self._outputs = jax.jit(lambda weights, inputs: model_outputs(policy, weights, inputs))
        self.units = output_units(policy, self._weights)
        self.reset()

    def reset(self, ended: Any = None) -> None:
        self.memory: Any = None if ended is None or self.memory is None else self.memory * ~ended[:, None]

    def outputs(self, obs: Any, action_mask: Any = None) -> dict[str, np.ndarray]:
        space = self._policy.spec.observation_space
        flat, leaves = spaces.flatten(space, obs, "obs"), spaces.leaves(space, "obs")
        inputs = {name: np.asarray(flat[name], spaces.dtype_of(leaf)) for name, leaf in leaves.items()}
        inputs |= {} if action_mask is None else {"action_mask": np.asarray(action_mask, bool)}
        name, leaf = next(iter(leaves.items()))
        single = inputs[name].shape == leaf.shape
        inputs = _batch(inputs) if single else inputs
        if self.memory is None:
            self.memory = np.zeros((len(inputs[name]), self._policy.memory_size), np.float32)
        outputs = jax.device_get(self._outputs(self._weights, inputs | {"memory": self.memory}))
        self.memory = outputs.get("next_memory", self.memory)
        outputs |= {
            f"sampled_{key}": outputs[key] for key in spaces.leaves(self._policy.spec.action_space, "action")
        }
        return {key: x[0] for key, x in outputs.items()} if single else outputs


def _batch(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x[None] for name, x in arrays.items()}


def compare(
    env: gymnasium.Env, policy: OnnxPolicy, actor: Any, checkpoint: Checkpoint, episodes: int, seed: int
) -> dict[str, Any]:
    """The checkpoint is asked at each of the model's steps, since two games drift apart by rounding alone.

    Args:
        actor: Makes the policy itself, or a cast around it, as it is at the start.
    """
    name = policy.metadata["behavior"]
    reference, playing = Reference(checkpoint, name), actor()
    first, worst, returns = None, 0.0, np.zeros(episodes)
    for episode in range(episodes):
        reference.reset()
        for step, turn in enumerate(iter_steps(env, playing, seed + episode, sample=False)):
            returns[episode] += turn.reward
            if first:
                continue
            if isinstance(playing, MultiAgentActor):
                own = turn.obs[name]
                reference.reset(own["acted"] == 0)
                found, mask = playing.last[name], None if "mask" not in own else own["mask"] > 0
                expected = reference.outputs(own["obs"], mask)
            else:
                found, expected = _batch(turn.outputs), _batch(reference.outputs(turn.obs, turn.mask))
                mask = None if turn.mask is None else turn.mask[None]
            reference.memory = found.get("next_memory", reference.memory)
            expected = {key: x for key, x in expected.items() if not key.startswith("sampled_")}
            try:
                error = verify.parity_error(found, expected, policy.action_space, mask, reference.units)
                worst = max(worst, error)
            except verify.WrongModel as wrong:
                first = {"episode": episode, "seed": seed + episode, "step": step, "cause": str(wrong)}
    again = actor()
    again = (
        MultiAgentActor(again.agent_spec, {**again.players, name: reference}, name, again.rival)
        if again is not policy
        else reference
    )
    return {
        "model_return": float(returns.mean()),
        "checkpoint_return": float(one_by_one(env, again, episodes, seed, False).returns.mean()),
        "largest_error": worst,
        "first_difference": first,
    }
