"""Run on virtual devices: saves the state after two iterations on each number of them."""

import sys

import numpy as np

from ppo_jax.envs.joint_agent import as_single_agent
from ppo_jax.training.build import Assembly
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.world import JaxWorld
from tests.known_envs import Duel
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
    assembly = Assembly(JaxWorld(as_single_agent(Duel()), config), ResumePlan(config))
    assert assembly.mesh.collectives.count == count
    assembly.compile(give_up=lambda: False)
    assembly.begin()
    report = assembly.program.advance(2)
    np.savez(f"{sys.argv[1]}/{count}.npz", report=report["duelist"][:2], **assembly.program.snapshot())
