"""Run on virtual devices: saves the state after two iterations on each number of them."""

import sys

import numpy as np

from tests.known_envs import Duel
from tests.training import in_memory, small

for count in (1, 2, 4):
    config = small.config(
        devices=count,
        env={"max_episode_steps": 3},
        # With no step and no clipping, Adam's first moment is a plain sum of the raw gradients.
        ppo={"learning_rate": 0, "max_grad_norm": None, "rollout_steps": 6, "minibatches": 4},
        self_play={"pool_size": 3},
        curriculum=[
            {"params": {"stake": {"uniform": [1, 2]}}, "until": {"at_least": 9, "min_episodes": 999}},
            {},
        ],
        eval={"enabled": False},
    )
    setup = in_memory.build(config, Duel())
    assert setup.mesh.collectives.count == count
    program = in_memory.started(setup)
    (metrics,) = program.advance(2)
    np.savez(f"{sys.argv[1]}/{count}.npz", report=metrics["duelist"][:2], **program.snapshot()[0])
