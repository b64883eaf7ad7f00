"""The work that every trainer is given: separate tanh actor and critic, and 4 epochs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

EPOCHS = 4
LEARNING_RATE = 3e-4
ENTROPY_COEF = 0.01
MEMORY_SIZE = 64
_PRODUCTS = {
    None: 0,
    "gru": 6,
    "lstm": 8,
    "mingru": 2,
}  # of a cell: its gates, on the input and on the output

# CartPole seen through a fixed linear map, for an env with many observations that every trainer can run.
WIDE_CARTPOLE = "CartPole with 50 observations"
MIXING = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32) / 2


@dataclass(frozen=True)
class Workload:
    envs: int
    rollout: int
    minibatches: int = 8
    hidden: tuple[int, ...] = (64, 64)
    env: str = "CartPole-v1"
    target: float = 450.0  # the mean return of sampled episodes that counts as learned
    cell: str | None = None  # of a memory, which is as wide as the last hidden layer

    @property
    def batch(self) -> int:
        return self.envs * self.rollout

    def flops_per_step(self) -> int:
        """Matrix products alone: a forward pass to collect, and a forward and two backward per epoch."""
        inputs, head = {"Pendulum-v1": (3, 1), WIDE_CARTPOLE: (50, 2)}.get(self.env, (4, 2))
        body = sum(a * b for a, b in zip((inputs, *self.hidden), self.hidden, strict=False))
        body += _PRODUCTS[self.cell] * MEMORY_SIZE**2
        head_inputs = self.hidden[-1] + (MEMORY_SIZE if self.cell else 0)
        return 2 * (2 * body + head_inputs * (head + 1)) * (1 + 3 * EPOCHS)

    def settings(self) -> dict[str, Any]:
        """ppo_jax's. Its normalizers, logs and periodic checkpoints stay on, though the peers have none."""
        env_id = "bench.wide_cartpole:WideCartPole" if self.env == WIDE_CARTPOLE else self.env
        return {
            "env": {"id": env_id, "num_envs": self.envs},
            "network": {
                "hidden": list(self.hidden),
                "memory": self.cell and {"cell": self.cell, "size": MEMORY_SIZE},
            },
            "ppo": {
                "rollout_steps": self.rollout,
                "minibatches": self.minibatches,
                "epochs": EPOCHS,
                "learning_rate": LEARNING_RATE,
                "learning_rate_schedule": "constant",
                "entropy_coef": ENTROPY_COEF,
                "gamma": 0.99,  # the peers' default
            },
        }


WORKLOADS = {
    "small": Workload(4, 128, minibatches=4),
    "cpu": Workload(1024, 64),
    "preset": Workload(128, 32),  # the shape of the built-in presets
    "cpu_wide": Workload(1024, 64, hidden=(256, 256)),
    "standard": Workload(4096, 64),
    "large": Workload(65536, 64),
    "wide": Workload(4096, 64, hidden=(256, 256)),
    "continuous": Workload(1024, 64, env="Pendulum-v1", target=-400.0),
    "obs50": Workload(1024, 64, env=WIDE_CARTPOLE),
}
