"""This script plays an exported model in a Gymnasium env. It needs onnxruntime and Gymnasium, not ppo_jax.

python play.py policy.onnx CartPole-v1 [EPISODES]
"""

import json
import sys
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime

DTYPES = {
    "tensor(float)": "float32",
    "tensor(int64)": "int64",
    "tensor(uint8)": "uint8",
    "tensor(bool)": "bool",
}


class Policy:
    """A Policy runs an exported model on one observation at a time, and keeps its memory if it has one."""

    def __init__(self, path: str, sample: bool | None = None) -> None:
        """`sample` draws the actions, or takes the most likely ones. By default the model's metadata says."""
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.sample = metadata.get("sample") == "true" if sample is None else sample
        if self.sample and "deterministic" in metadata:
            raise ValueError("The model was exported with --deterministic, so it cannot sample.")
        self.leaves = leaves_of(json.loads(metadata["observation_space"]), "obs")
        self.reset()

    def reset(self) -> None:
        """Clears the memory. Call it at the start of each episode."""
        sizes = [x.shape[1] for x in self.session.get_inputs() if x.name == "memory"]
        self.memory = np.zeros(sum(sizes), np.float32)

    def act(self, obs: Any, space: gym.Space, action_mask: Any = None) -> Any:
        """Returns an action of `space`, for one raw observation."""
        available = {**flatten(obs, "obs"), "action_mask": action_mask, "memory": self.memory}
        feed = {}
        for model_input in self.session.get_inputs():
            name, dtype = model_input.name, DTYPES[model_input.type]
            if available.get(name) is None:
                raise ValueError(f"The model needs {name}.")
            feed[name] = checked(name, np.asarray(available[name]), dtype, self.leaves.get(name, {}))[None]
        names = [output.name for output in self.session.get_outputs()]
        outputs = {name: batch[0] for name, batch in zip(names, self.session.run(None, feed), strict=True)}
        self.memory = outputs.get("next_memory", self.memory)
        return unflatten(outputs, "sampled_action" if self.sample else "action", space)


def checked(name: str, values: np.ndarray, dtype: str, leaf: dict[str, Any]) -> np.ndarray:
    """Returns an input as `dtype`. Raises for a value that the cast would change, or that has no meaning."""
    if dtype == "float32":
        is_valid, wanted = np.abs(values, dtype=float) <= np.finfo(dtype).max, "a finite float32 number"
    else:
        low, count = np.array(leaf.get("start", 0)), 256 if dtype == "uint8" else 2
        high = low + leaf.get("n", leaf.get("nvec", count)) - 1
        is_valid = (values == np.round(1.0 * values)) & (low <= values) & (values <= high)
        wanted = f"a whole number from {low} to {high}"
    if not is_valid.all():
        raise ValueError(f"The policy was given {values[~is_valid][0]} in {name}. Give {wanted}.")
    return values.astype(dtype)


def leaves_of(space: dict[str, Any], name: str) -> dict[str, dict[str, Any]]:
    """Returns the leaves of a space in the metadata, under the names of the model's inputs."""
    if "spaces" not in space:
        return {name: space}
    parts = space["spaces"] if space["type"] == "Dict" else enumerate(space["spaces"])
    return {path: leaf for key, part in parts for path, leaf in leaves_of(part, f"{name}.{key}").items()}


def flatten(value: Any, name: str) -> dict[str, Any]:
    """Returns the leaves of a nested observation under the model's names, such as `obs.arm.0`."""
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, part in parts for path, leaf in flatten(part, f"{name}.{key}").items()}


def unflatten(outputs: dict[str, Any], name: str, space: gym.Space) -> Any:
    """Builds a value of `space` from the outputs whose names start with `name`."""
    if isinstance(space, gym.spaces.Dict):
        return {key: unflatten(outputs, f"{name}.{key}", part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(unflatten(outputs, f"{name}.{i}", part) for i, part in enumerate(space))
    return outputs[name].astype(space.dtype)


def play(policy: Policy, env: gym.Env, seed: int) -> float:
    """Plays one episode, and returns the sum of its rewards."""
    policy.reset()
    obs, info = env.reset(seed=seed)
    total, ended = 0.0, False
    while not ended:
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        if mask is None and env.has_wrapper_attr("action_masks"):
            mask = env.get_wrapper_attr("action_masks")()
        obs, reward, terminated, truncated, info = env.step(policy.act(obs, env.action_space, mask))
        total, ended = total + float(reward), terminated or truncated
    return total


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    policy, env = Policy(sys.argv[1]), gym.make(sys.argv[2])
    episodes = int(sys.argv[3]) if len(sys.argv) == 4 else 10
    returns = [play(policy, env, seed) for seed in range(episodes)]
    print(f"Mean return over {len(returns)} episodes: {np.mean(returns):g}")
