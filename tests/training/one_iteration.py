"""Run on virtual devices: saves the state after two iterations on each number of them."""

import sys
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Discrete

import ppo_jax as pj
from tests.known_envs import Duel
from tests.training import in_memory, small


class Crowded(Duel):
    """The duelists are in groups, and two others take turns beside them."""

    behaviors = Duel.behaviors | {"clerk": pj.Behavior(Discrete(4), Discrete(3), 2)}

    def reset(self, key, params):
        first = super().reset(key, params)[1]["duelist"]
        return (), {"duelist": replace(first, group=np.array([1, 2])), "clerk": _as_clerks(first, 0)}

    def step(self, key, state, action, params):
        step = super().step(key, state, action, params)[1]["duelist"]
        return (), {
            "duelist": replace(step, group_reward=step.obs[:, 0] / 9),
            "clerk": _as_clerks(step, action["clerk"].sum() % 2),
        }


def _as_clerks(step, to_move):
    return replace(step, obs=(4 * step.obs[:, 0]).astype(int), to_move=to_move)


for count in (1, 2, 4):
    config = small.config(
        devices=count,
        env={"max_episode_steps": 3},
        # With no step and no clipping, Adam's first moment is a plain sum of the raw gradients.
        ppo={"learning_rate": 0, "max_grad_norm": None, "rollout_steps": 6, "minibatches": 4},
        self_play={"behavior": "duelist", "pool_size": 3},
        curriculum=[
            {
                "params": {"stake": {"uniform": [1, 2]}},
                "until": {"behavior": "duelist", "at_least": 9, "min_episodes": 999},
            },
            {},
        ],
        eval={"enabled": False},
    )
    setup = in_memory.build(config, Crowded())
    assert setup.mesh.collectives.count == count
    program = in_memory.started(setup)
    (metrics,) = program.advance(2)
    np.savez(f"{sys.argv[1]}/{count}.npz", report=metrics["duelist"][:2], **program.snapshot()[0])
