"""This module draws random actions for the agents of a batched env."""

import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.batched.base import Arrays, BatchedEnv, Decisions, Exchange
from ppo_jax.spaces import BehaviorSpec


def random_actions(spec: BehaviorSpec, decisions: Decisions, random: np.random.Generator) -> Arrays:
    """Returns an action for each decision, with each that its mask allows equally likely."""
    leaves = spaces.leaves(spec.action_space, "action")
    for leaf in leaves.values():
        leaf.seed(int(random.integers(2**31)))
    masks = [None] * len(decisions.slots) if decisions.mask is None else decisions.mask
    actions = [spaces.random_action(leaves, mask, random) for mask in masks]
    return {name: np.stack([action[name] for action in actions]) for name in leaves}


def random_answer(env: BatchedEnv, exchange: Exchange, random: np.random.Generator) -> dict[str, Arrays]:
    """Returns random actions for all decisions of an exchange."""
    return {
        name: random_actions(env.specs[name], asking, random) for name, asking in exchange.decisions.items()
    }
