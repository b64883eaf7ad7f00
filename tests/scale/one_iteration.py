"""Run on virtual devices: saves the state after two iterations on each number of them."""

import sys

import numpy as np

from ppo_jax.envs.joint import joined
from ppo_jax.training.assembly import Assembly
from ppo_jax.training.plan import Plan
from ppo_jax.training.world import JaxWorld
from tests.features.worlds import Duel
from tests.training import small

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
    assembly = Assembly(JaxWorld(joined(Duel()), config), Plan(config))
    assert assembly.mesh.shards.count == count
    assembly.compile(give_up=lambda: False)
    assembly.begin()
    report = assembly.program.advance(2)
    np.savez(f"{sys.argv[1]}/{count}.npz", report=report["duelist"][:2], **assembly.program.snapshot())
