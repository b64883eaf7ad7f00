"""Plays an exported model in a Gymnasium env. It needs onnxruntime and Gymnasium, and not ppo_jax.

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
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.reset()

    def reset(self) -> None:
        """Call it at the start of each episode."""
        sizes = [x.shape[1] for x in self.session.get_inputs() if x.name == "memory"]
        self.memory = np.zeros(sum(sizes), np.float32)

    def act(self, obs: Any, space: gym.Space, action_mask: Any = None) -> Any:
        """The most likely action of `space`, for one raw observation."""
        given = {**by_name(obs, "obs"), "action_mask": action_mask, "memory": self.memory}
        feed = {}
        for needed in self.session.get_inputs():
            if given.get(needed.name) is None:
                raise ValueError(f"The model needs {needed.name}.")
            feed[needed.name] = np.asarray(given[needed.name], DTYPES[needed.type])[None]
        names = [output.name for output in self.session.get_outputs()]
        outputs = {name: batch[0] for name, batch in zip(names, self.session.run(None, feed), strict=True)}
        self.memory = outputs.get("next_memory", self.memory)
        return nested(outputs, "action", space)


def by_name(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, part in parts for path, leaf in by_name(part, f"{name}.{key}").items()}


def nested(outputs: dict[str, Any], name: str, space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: nested(outputs, f"{name}.{key}", part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nested(outputs, f"{name}.{i}", part) for i, part in enumerate(space))
    return outputs[name].astype(space.dtype)


def play(policy: Policy, env: gym.Env, seed: int) -> float:
    """One episode's return."""
    policy.reset()
    (obs, info), total, ended = env.reset(seed=seed), 0.0, False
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
    returns = [play(policy, env, seed) for seed in range(int(sys.argv[3]) if sys.argv[3:] else 10)]
    print(f"Mean return over {len(returns)} episodes: {np.mean(returns):g}")
