"""This module makes up weights and a rollout that bring out every term of what a backend computes."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.algo import minibatches
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.minibatches import Minibatch, TrainBatch
from ppo_jax.backends.base import Workload
from ppo_jax.backends.mlp import describe
from ppo_jax.config.schema import PPOConfig
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.preprocessing import VECTOR, Columns, Features

# On both sides of each edge of the clip, and so far from the edges that rounding carries none across.
_LOG_RATIOS = np.array([-0.5, -0.05, 0.05, 0.5], np.float32)
_DISTINCT_ROWS = 1021  # a prime, so that tiles differ
_LEAD = 0.25  # added to the noise of each winning choice, so that rounding cannot change the winner
_UPDATES = 2
_VALUE_CLIP = 0.5


class Trial(NamedTuple):
    """A Trial is made-up input for every method of a backend."""

    weights: Weights
    observation: Observation  # one step of all agents
    noise: Noise
    batch: TrainBatch  # tiled
    minibatches: Minibatch  # stacked
    adam: optax.ScaleByAdamState
    hp: Hyperparams


def make_trial(policy: Policy, workload: Workload, obs_scale: float = 1.0, seed: int = 0) -> Trial:
    """Returns a trial of the job's shapes, whose features have the standard deviation `obs_scale`."""
    draft, complete = draft_trial(policy, workload, obs_scale, seed)
    return jax.jit(complete)(draft)


def draft_trial(
    policy: Policy, workload: Workload, obs_scale: float = 1.0, seed: int = 0
) -> tuple[Trial, Callable[[Trial], Trial]]:
    """Returns a trial's random numbers, and the jax function that fits them to the network's outputs.

    In the draft, samples are a list of distinct rows. They hold the noise of the continuous action, and how
    far the log probability and the target lie from the network's own.
    """
    ppo, agents = workload.ppo, workload.num_agents
    assert ppo.rollout_steps and ppo.minibatches and ppo.shuffle_block
    mlp, rng, policy = describe(policy), np.random.default_rng(seed), policy.in_float32()
    shape, block = (ppo.rollout_steps, agents), ppo.shuffle_block
    rows = min(math.prod(shape), _DISTINCT_ROWS)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    def uniform(low: float, high: float, *shape: int) -> Any:
        return rng.uniform(low, high, shape).astype(np.float32)

    def parameter(path: Any, shape: tuple[int, ...]) -> Any:
        return normal(*shape) * (shape[0] ** -0.5 if len(shape) == 2 else 0.3) + (path[-1].key == "scale")

    def allowed_choices(count: int) -> tuple[Any, Any]:
        choices = rng.integers(0, np.array(mlp.branches, int), (count, len(mlp.branches)), np.int32)
        mask = rng.random((count, mlp.logits)) < 0.7
        for choice, start in zip(choices.T, itertools.accumulate(mlp.branches, initial=0), strict=False):
            mask[np.arange(count), start + choice] = True
        return choices, mask if policy.spec.masked else None

    def observed(leaf: spaces.Leaf) -> Any:
        size = (agents, *(leaf.shape or ()))
        if isinstance(leaf, Box):
            values = np.abs(2 * normal(*size)) if leaf.dtype != np.float32 else 2 * normal(*size)
        elif isinstance(leaf, MultiBinary):
            values = rng.integers(0, 2, size)
        else:
            counts, starts = spaces.choices(leaf)
            values = (starts + rng.integers(0, counts, (agents, len(counts)))).reshape(size)
        return values.astype(spaces.dtype_of(leaf))

    def flat_features(runs: list[Columns]) -> Any:
        parts = [
            rng.integers(0, run.choices, (rows, run.size))
            if run.choices
            else obs_scale * normal(rows, run.size)
            for run in runs
        ]
        return np.concatenate([np.zeros((rows, 0)), *parts], 1, dtype=np.float32)

    def moments(*shape: int) -> Moments:
        return Moments(np.float32(100), normal(*shape), uniform(1, 9, *shape))  # type: ignore[arg-type]

    params = jax.tree.map_with_path(parameter, mlp.param_shapes(), is_leaf=lambda x: isinstance(x, tuple))
    empty_moments = jax.eval_shape(policy.featurize.empty_moments)
    weights = Weights(params, {name: moments(*x.mean.shape) for name, x in empty_moments.items()}, moments())
    obs = {name: observed(leaf) for name, leaf in policy.featurize.leaves.items()}
    gumbel: Any = rng.gumbel(size=(agents, mlp.logits)).astype(np.float32)
    noise = Noise(gumbel, normal(agents, mlp.continuous))
    choices, mask = allowed_choices(rows)
    features = {
        leaf: flat_features(runs) for leaf, runs in policy.featurize.columns(policy.frame_stack).items()
    }
    batch: Any = TrainBatch(
        features=Features(features.pop(VECTOR), features),
        mask=mask,
        memory=np.zeros((rows, policy.memory_size), np.float32),  # type: ignore[arg-type]
        ended=np.zeros(rows, bool),  # type: ignore[arg-type]
        action=Action(choices, normal(rows, mlp.continuous)),
        log_prob=rng.choice(_LOG_RATIOS, rows),  # type: ignore[arg-type]
        advantage=normal(rows),
        # Errors that cancel would leave the critic a gradient no larger than the rounding of its weights.
        target=normal(rows) + 0.5,
        active=uniform(0, 1, rows) < 0.7 if workload.absent_agents else None,
    )
    tiles = math.prod(shape) // block
    orders = np.array([rng.permutation(tiles) for _ in range(_UPDATES)], np.int32)
    chosen: Any = orders[:, : tiles // ppo.minibatches]
    active_factor = uniform(1.2, 1.6, _UPDATES) if workload.absent_agents else None
    stacked = Minibatch(chosen, uniform(0.2, 0.4, _UPDATES), uniform(1.2, 1.6, _UPDATES), active_factor)
    # Adam is under way, so that its step changes smoothly with the gradient, and is small beside the clip.
    size = sum(x.size for x in jax.tree.leaves(params))
    scale = size**-0.5 / 10
    adam = optax.ScaleByAdamState(np.int32(9), scale * normal(size) / 5, scale**2 * uniform(0.1, 0.2, size))
    # The entropy bonus is large, or a mistake in it would hide behind the objective.
    hp = Hyperparams.of(PPOConfig(entropy_coef=0.5, learning_rate=5e-4, max_grad_norm=0.25))
    if ppo.value_clip is not None:
        # A value has moved within the clip, or so far past it that the clipped error is the larger, or is 0.
        error, hp = batch.target, hp._replace(value_clip=np.float32(_VALUE_CLIP))
        moves = [0 * error, -np.sign(error) * (_VALUE_CLIP + 1), np.sign(error) * _VALUE_CLIP + error]
        batch = batch._replace(advantage=np.choose(rng.integers(0, 3, rows), moves) - error)
    draft = Trial(weights, Observation(obs, allowed_choices(agents)[1]), noise, batch, stacked, adam, hp)

    @jax.default_matmul_precision("highest")
    def complete(draft: Trial) -> Trial:
        pool, observation, noise = draft.batch, draft.observation, draft.noise
        outputs = policy.forward(draft.weights.params, pool.features, pool.memory)
        distribution = policy.distribution(outputs, pool.mask)
        continuous = distribution.mean + jnp.exp(outputs.log_std) * pool.action.continuous
        action = pool.action._replace(continuous=continuous)
        log_prob, target = distribution.log_prob(action) - pool.log_prob, outputs.value - pool.target
        pool = pool._replace(action=action, log_prob=log_prob, target=target)
        places = jnp.arange(math.prod(shape)).reshape(shape) % rows
        tiled = minibatches.tile(jax.tree.map(lambda x: x[places], pool), 1, block)
        if mlp.branches:
            acting = policy.infer(
                draft.weights, observation.obs, observation.mask, policy.initial_memory(agents)
            ).distribution
            branch = np.repeat(np.arange(len(mlp.branches)), mlp.branches)
            choice = np.concatenate([np.arange(count) for count in mlp.branches])
            wins = acting.sample(noise).discrete[:, branch] == choice
            noise = noise._replace(gumbel=noise.gumbel + _LEAD * wins)
        return draft._replace(batch=tiled, noise=noise)

    return draft, complete
