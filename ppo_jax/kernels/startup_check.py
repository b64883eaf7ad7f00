"""A backend against float32 autodiff, on a made-up rollout of a run's shapes."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import minibatches
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.hyper import Coefficients
from ppo_jax.algo.losses import LossStats
from ppo_jax.algo.minibatches import Minibatch, Samples, as_rows
from ppo_jax.config.schema import PPOConfig
from ppo_jax.kernels.eligibility import Unusable, describe
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.features import Features
from ppo_jax.policy.policy import Params, Policy

TOLERANCE = 0.03  # several times what rounding does, and far less than what a mistake does

# On both sides of each edge of the clip, and so far from the edges that rounding carries none across.
_LOG_RATIOS = np.array([-0.5, -0.05, 0.05, 0.5], np.float32)
_POOL = 1021  # distinct rows; a prime, so that tiles differ


class Trial(NamedTuple):
    params: Params
    samples: Samples  # tiled
    minibatch: Minibatch
    c: Coefficients


class Answers(NamedTuple):
    head: Any  # of one step's agents
    values: Any  # of the whole rollout
    gradient: Params
    stats: LossStats


def require_agreement(backend: Backend, ppo: PPOConfig, num_agents: int) -> None:
    """Raises `Unusable` unless `backend` runs on this device and agrees with autodiff."""
    trial = make_trial(backend.policy, ppo, num_agents)
    try:
        found = jax.device_get(jax.jit(answers_of(backend, num_agents))(trial))
    except Exception as error:  # Pallas, Triton and the driver each raise their own kinds
        summary = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise Unusable(f"they failed to compile or run ({type(error).__name__}: {summary})") from error
    expected = jax.device_get(jax.jit(exact_answers_of(backend.policy, num_agents))(trial))
    for name, gap in errors(found, expected).items():
        if not gap <= TOLERANCE:
            raise Unusable(
                f"at start-up their {name} differed from float32 autodiff's by {gap:.0%}, "
                f"where {TOLERANCE:.0%} is allowed"
            )


def answers_of(backend: Backend, num_agents: int) -> Callable[[Trial], Answers]:
    """Everything that training asks of a backend."""

    def answers(trial: Trial) -> Answers:
        params, samples, minibatch, c = trial
        features, memory = jax.tree.map(lambda x: as_rows(as_rows(x)), (samples.features, samples.memory))
        head = backend.forward(params, *jax.tree.map(lambda x: x[:num_agents], (features, memory))).head
        values = backend.values(params, features, memory, minibatch.tiles.size * samples.log_prob[0].size)
        return Answers(head, values, *backend.grad_fn(samples, c)(params, minibatch))

    return answers


def exact_answers_of(policy: Policy, num_agents: int) -> Callable[[Trial], Answers]:
    """The same from XLA in full float32, whatever precision `policy` has."""
    answers = answers_of(Backend(_in_float32(policy)), num_agents)
    return jax.default_matmul_precision("highest")(answers)


def _in_float32(policy: Policy) -> Policy:
    return Policy(policy.spec, policy.config, normalize_obs=False)


def errors(found: Answers, expected: Answers) -> dict[str, float]:
    """The relative error of each answer, and of each parameter's gradient apart."""

    def rms(x: Any) -> float:
        return math.sqrt(np.square(x, dtype=np.float64).mean()) if x.size else 0.0

    def relative(found: Any, expected: Any, least: float = 0.0) -> float:
        return rms(found - expected) / max(rms(expected), least, 1e-30)

    gaps = {
        "policy output": relative(found.head, expected.head),
        "value": relative(found.values, expected.values),
    }
    wanted = {_name(path): x for path, x in jax.tree.leaves_with_path(expected.gradient)}
    for path, x in jax.tree.leaves_with_path(found.gradient):
        # A few numbers may all be near 0 by chance, so a layer's weights set the scale for its bias.
        name = _name(path)
        weights = "actor_head.kernel" if name == "log_std" else name.replace(".bias", ".kernel")
        gaps[f"gradient of {name}"] = relative(x, wanted[name], rms(wanted[weights]))
    for name, x, y in zip(LossStats._fields, found.stats, expected.stats, strict=True):
        gaps[name] = relative(x, y, 0.1)
    return gaps


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def make_trial(policy: Policy, ppo: PPOConfig, num_agents: int, obs_scale: float = 1.0) -> Trial:
    """Random weights and samples that bring out every term of the loss."""
    assert ppo.rollout_steps and ppo.minibatches and ppo.shuffle_block
    mlp, rng = describe(policy), np.random.default_rng(0)
    shape, block = (ppo.rollout_steps, num_agents), ppo.shuffle_block

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def weights(shape: tuple[int, ...]) -> np.ndarray:
        return normal(*shape) * (shape[0] ** -0.5 if len(shape) == 2 else 0.3)

    params = jax.tree.map(weights, mlp.param_shapes(), is_leaf=lambda x: isinstance(x, tuple))
    features = Features(obs_scale * normal(_POOL, mlp.features))
    choices = rng.integers(0, np.array(mlp.branches, int), (_POOL, len(mlp.branches))).astype(np.int32)
    mask = rng.random((_POOL, mlp.logits)) < 0.7
    for choice, start in zip(choices.T, itertools.accumulate(mlp.branches, initial=0), strict=False):
        mask[np.arange(_POOL), start + choice] = True
    noise, log_ratio = normal(_POOL, mlp.continuous), rng.choice(_LOG_RATIOS, _POOL)
    # Errors that cancel would leave the critic a gradient no larger than the rounding of its weights.
    advantage, value_error = normal(_POOL), normal(_POOL) + 0.5

    @jax.jit
    @jax.default_matmul_precision("highest")
    def make_samples() -> Samples:
        memory, allowed = policy.no_memory(_POOL), jnp.asarray(mask) if policy.spec.masked else None
        outputs = _in_float32(policy).forward(params, features, memory)
        distribution = policy.distribution(outputs, allowed)
        action = Action(jnp.asarray(choices), distribution.mean + jnp.exp(outputs.log_std) * noise)
        pool = Samples(
            features=features,
            mask=allowed,
            memory=memory,
            ended=jnp.zeros(_POOL, bool),
            action=action,
            log_prob=distribution.log_prob(action) - log_ratio,
            advantage=jnp.asarray(advantage),
            target=outputs.value - value_error,
        )
        rows = jnp.arange(math.prod(shape)).reshape(shape) % _POOL
        return minibatches.tile(jax.tree.map(lambda x: jnp.asarray(x)[rows], pool), 1, block)

    tiles = math.prod(shape) // block
    chosen = rng.permutation(tiles)[: tiles // ppo.minibatches].astype(np.int32)
    minibatch: Any = Minibatch(*map(jax.device_put, (chosen, np.float32(0.3), np.float32(1.5))))
    # The entropy bonus is large, or a mistake in it would hide behind the objective.
    return Trial(params, make_samples(), minibatch, Coefficients.of(PPOConfig(entropy_coef=0.5)))
