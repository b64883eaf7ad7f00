"""This script plays an exported model in a Gymnasium env. It needs onnxruntime and Gymnasium, not ppo_jax.

python play.py policy.onnx CartPole-v1 [EPISODES]
"""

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

    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.reset()

    def reset(self) -> None:
        """Clears the memory. Call it at the start of each episode."""
        sizes = [x.shape[1] for x in self.session.get_inputs() if x.name == "memory"]
        self.memory = np.zeros(sum(sizes), np.float32)

    def act(self, obs: Any, space: gym.Space, action_mask: Any = None) -> Any:
        """Returns the most likely action of `space`, for one raw observation."""
        available = {**flatten(obs, "obs"), "action_mask": action_mask, "memory": self.memory}
        feed = {}
        for model_input in self.session.get_inputs():
            if available.get(model_input.name) is None:
                raise ValueError(f"The model needs {model_input.name}.")
            feed[model_input.name] = np.asarray(available[model_input.name], DTYPES[model_input.type])[None]
        names = [output.name for output in self.session.get_outputs()]
        outputs = {name: batch[0] for name, batch in zip(names, self.session.run(None, feed), strict=True)}
        self.memory = outputs.get("next_memory", self.memory)
        return unflatten(outputs, "action", space)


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
