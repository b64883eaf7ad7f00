"""Makes up weights and a rollout that bring out every term of what a backend computes."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.algo import minibatches, muon
from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.algo.minibatches import Minibatch, TrainBatch, as_rows
from ppo_jax.backends.base import Workload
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
    """Made-up input for every method of a backend."""

    weights: Weights
    observation: Observation  # one step of all agents
    noise: Noise
    batch: TrainBatch  # tiled
    minibatches: Minibatch  # stacked
    adam: optax.ScaleByAdamState
    hp: Hyperparams


def make_trial(policy: Policy, workload: Workload, obs_scale: float = 1.0, seed: int = 0) -> Trial:
    """Returns a trial of the job's shapes, whose features have the standard deviation `obs_scale`."""
    return jax.jit(functools.partial(complete, policy, workload))(
        draft_trial(policy, workload, obs_scale, seed)
    )


def draft_trial(policy: Policy, workload: Workload, obs_scale: float = 1.0, seed: int = 0) -> Trial:
    """Returns a trial's random numbers, for `complete`.

    In the draft, samples are a list of distinct rows. They hold the noise of the continuous action, and how
    far the log probability and the target lie from the network's own.
    """
    ppo, agents = workload.ppo, workload.num_agents
    assert ppo.rollout_steps and ppo.minibatches and ppo.shuffle_block
    rng, branches, continuous = np.random.default_rng(seed), policy.actions.branches, policy.actions.size
    shape, block = (ppo.rollout_steps, agents), ppo.shuffle_block
    rows = min(math.prod(shape), _DISTINCT_ROWS)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    def uniform(low: float, high: float, *shape: int) -> Any:
        return rng.uniform(low, high, shape).astype(np.float32)

    def parameter(path: Any, x: jax.ShapeDtypeStruct) -> Any:
        scale = math.prod(x.shape[:-1]) ** -0.5 if x.ndim > 1 else 0.3
        return normal(*x.shape) * scale + (path[-1].key == "scale")

    def allowed_choices(count: int) -> tuple[Any, Any]:
        choices = rng.integers(0, np.array(branches, int), (count, len(branches)), np.int32)
        mask = rng.random((count, sum(branches))) < 0.7
        for choice, start in zip(choices.T, itertools.accumulate(branches, initial=0), strict=False):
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

    def like(x: jax.ShapeDtypeStruct) -> Any:
        size = (rows, *x.shape[1:])
        return rng.integers(0, 256, size, np.uint8) if x.dtype == np.uint8 else obs_scale * normal(*size)

    def lists(x: jax.ShapeDtypeStruct) -> Any:
        present = uniform(0, 1, rows, x.shape[1], 1) < uniform(-0.2, 1.2, rows, 1, 1)  # from none to all
        return np.concatenate([like(x)[..., :-1] * present, present], -1, dtype=np.float32)

    shapes, example = jax.eval_shape(lambda: (policy.init(jax.random.key(0)), policy.blank_features(1)))
    params = jax.tree.map_with_path(parameter, shapes.params)
    obs_moments = {name: moments(*x.mean.shape) for name, x in shapes.obs_moments.items()}
    weights = Weights(params, obs_moments, moments())
    obs = {name: observed(leaf) for name, leaf in policy.featurize.leaves.items()}
    for name in policy.featurize.entities:
        obs[name] *= uniform(0, 1, *obs[name].shape[:2], 1) < 0.5
    gumbel: Any = rng.gumbel(size=(agents, sum(branches))).astype(np.float32)
    noise = Noise(gumbel, normal(agents, continuous))
    choices, mask = allowed_choices(rows)
    columns = {} if policy.config.encoder else policy.featurize.columns(policy.frame_stack)
    entities = policy.featurize.entities
    features = {
        leaf: flat_features(columns[leaf]) if leaf in columns else lists(x) if leaf in entities else like(x)
        for leaf, x in {VECTOR: example.vector, **example.separate}.items()
    }
    memory: Any = np.zeros((rows, policy.memory_size), np.float32)
    memory[:, : policy.network.memory_size] = uniform(-1, 1, rows, policy.network.memory_size)
    ended: Any = uniform(0, 1, rows) < 0.25 if policy.config.memory else np.zeros(rows, bool)
    batch: Any = TrainBatch(
        features=Features(features.pop(VECTOR), features),
        mask=mask,
        memory=memory,
        ended=ended,
        action=Action(choices, normal(rows, continuous)),
        log_prob=rng.choice(_LOG_RATIOS, rows),  # type: ignore[arg-type]
        advantage=normal(rows),
        # Errors that cancel would leave the critic a gradient no larger than the rounding of its weights.
        target=normal(rows) + 0.5,
        active=uniform(0, 1, rows) < 0.7,
    )
    tiles = math.prod(shape) // (block * policy.sequence_length)
    orders = np.array([rng.permutation(tiles) for _ in range(_UPDATES)], np.int32)
    chosen: Any = orders[:, : tiles // ppo.minibatches]
    active_factor = uniform(1.2, 1.6, _UPDATES)
    stacked = Minibatch(chosen, uniform(0.2, 0.4, _UPDATES), uniform(1.2, 1.6, _UPDATES), active_factor)
    # Adam is under way, so that its step changes smoothly with the gradient, and is small beside the clip.
    size = sum(x.size for x in jax.tree.leaves(params))
    scale = size**-0.5 / 10
    adam = optax.ScaleByAdamState(np.int32(9), scale * normal(size) / 5, scale**2 * uniform(0.1, 0.2, size))
    for matrix in muon.hidden_matrices(params) if workload.with_muon else ():
        adam.nu[matrix.place] = 0  # type: ignore[index]
    # The entropy bonus is large, or a mistake in it would hide behind the objective.
    hp = Hyperparams.of(PPOConfig(entropy_coef=0.5, learning_rate=5e-4, max_grad_norm=0.25))
    if ppo.value_clip is not None:
        # A value has moved within the clip, or so far past it that the clipped error is the larger, or is 0.
        error, hp = batch.target, hp._replace(value_clip=np.float32(_VALUE_CLIP))
        moves = [0 * error, -np.sign(error) * (_VALUE_CLIP + 1), np.sign(error) * _VALUE_CLIP + error]
        batch = batch._replace(advantage=np.choose(rng.integers(0, 3, rows), moves) - error)
    return Trial(weights, Observation(obs, allowed_choices(agents)[1]), noise, batch, stacked, adam, hp)


@jax.default_matmul_precision("highest")
def complete(policy: Policy, workload: Workload, draft: Trial) -> Trial:
    """Fits a draft's samples to the network's outputs, and tiles them. It is traced."""
    policy, weights, ppo, noise = policy.in_float32(), draft.weights, workload.ppo, draft.noise
    assert ppo.rollout_steps and ppo.shuffle_block
    agents = workload.num_agents
    length, block = policy.sequence_length, ppo.shuffle_block  # of a tile
    places = jnp.arange(ppo.rollout_steps * agents).reshape(-1, agents) % len(draft.batch.log_prob)

    def tiled(rows: TrainBatch) -> TrainBatch:
        return minibatches.tile(jax.tree.map(lambda x: x[places], rows), length, block)

    def fitted(rows: TrainBatch, memory: jax.Array, ended: jax.Array | None = None) -> TrainBatch:
        outputs = policy.forward(weights.params, rows.features, memory, ended)
        distribution = policy.distribution(outputs, rows.mask)
        continuous = distribution.mean + jnp.exp(outputs.log_std) * rows.action.continuous
        action = rows.action._replace(continuous=continuous)
        log_prob, target = distribution.log_prob(action) - rows.log_prob, outputs.value - rows.target
        return rows._replace(action=action, log_prob=log_prob, target=target)

    if length == 1:
        batch = tiled(fitted(draft.batch, draft.batch.memory))
    else:  # a row's outputs depend on the rows before it
        tiles = places.size // (length * block)
        sequences = minibatches.gather(tiled(draft.batch), jnp.arange(tiles))
        rows = fitted(jax.tree.map(as_rows, sequences), sequences.memory[0], sequences.ended)
        batch = jax.tree.map(lambda x: x.reshape(length, tiles, block, *x.shape[1:]).swapaxes(0, 1), rows)
    if branches := policy.actions.branches:
        obs, mask, *_ = draft.observation
        acting = policy.infer(weights, obs, mask, as_rows(as_rows(batch.memory))[:agents]).distribution
        branch = np.repeat(np.arange(len(branches)), branches)
        choice = np.concatenate([np.arange(count) for count in branches])
        wins = acting.sample(noise).discrete[:, branch] == choice
        noise = noise._replace(gumbel=noise.gumbel + _LEAD * wins)
    return draft._replace(batch=batch, noise=noise)
