"""Sums over episodes, which run across rollouts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.rollout import Rollout, Trajectory
from ppo_jax.algo.state import AgentState, EpisodeState
from ppo_jax.policy.policy import Weights
from ppo_jax.utils.collectives import Collectives


def sum_names(metric_names: Sequence[str]) -> list[str]:
    return ["episode_return", "episode_length", *(f"env/{name}" for name in sorted(metric_names))]


def summands(steps: Trajectory) -> jax.Array:
    """What each step adds to its episode, `[steps, sums, agents]` in the order of `sum_names`."""
    reward, metrics, active = steps.reward, steps.metrics, steps.observation.active
    added = jnp.stack([reward, jnp.ones_like(reward), *(metrics[name] for name in sorted(metrics))], 1)
    return added if active is None else jnp.where(active[:, None], added, 0.0)


def no_episodes(agents: int, metric_names: Sequence[str]) -> EpisodeState:
    sums = len(sum_names(metric_names))
    return EpisodeState(jnp.zeros(agents), jnp.zeros((sums, agents)), jnp.zeros(1 + sums))


def update_episode_stats(
    state: EpisodeState,
    steps: Trajectory,
    gamma: jax.Array,
    collectives: Collectives,
    unroll: int = 1,
    counted: jax.Array | None = None,
    scan: Callable[..., Any] = jax.lax.scan,
) -> tuple[EpisodeState, jax.Array]:
    """Adds a rollout to the sums. Also returns the discounted return up to each step, `[steps, agents]`.

    Args:
        counted: `[steps, agents]`, whether an episode that ends there enters the totals. By default all do.
        scan: See `Backend.scan_steps`.
    """
    ended = steps.terminated | steps.truncated
    counted = ended if counted is None else ended & counted

    def step(carry: Any, inputs: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        (discounted, running, closed), (reward, added, ended, counted) = carry, inputs
        discounted, running = gamma * discounted + reward, running + added
        closed += jnp.where(counted, running, 0.0)
        return (jnp.where(ended, 0.0, discounted), jnp.where(ended, 0.0, running), closed), discounted

    start = (state.discounted_return, state.running, jnp.zeros_like(state.running))
    added = summands(steps)
    inputs = (added[:, 0], added, ended, counted)
    (discounted, running, closed), returns = scan(step, start, inputs, unroll=unroll)
    totals = jnp.concatenate([counted.sum(dtype=jnp.float32)[None], closed.sum(1)])
    return EpisodeState(discounted, running, state.ended + collectives.psum(totals)), returns


# A fault's code is its place here, in the order in which one poisons the next.
QUANTITIES = (None, "observations", "actions", "rewards", "normalizer statistics", "gradients", "parameters")


def _bad_rows(tree: object) -> jax.Array:
    """For leaves `[steps, ...]`, whether each step holds a value that is not finite."""
    return jnp.stack([~jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(tree)]).any(0)


def _bad(tree: object) -> jax.Array:
    return ~jnp.isfinite(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])).all()


def first_fault(
    rollout: Rollout, agents: AgentState, grad_norm: jax.Array, weights: Weights, collectives: Collectives
) -> jax.Array:
    """An index into `QUANTITIES`, 0 if all is well."""
    steps = rollout.steps
    in_play = jnp.stack(
        [_bad_rows(steps.observation.obs), _bad_rows(steps.log_prob), _bad_rows(steps.reward)], 1
    ).ravel()
    flags: list[tuple[jax.Array, jax.Array | int]] = [
        (in_play.any(), 1 + in_play.argmax() % 3),
        (_bad((agents.observation.obs, rollout.finals.obs)), 1),
        (_bad((weights.obs_moments, weights.return_moments)), 4),
        (_bad(grad_norm), 5),
        (_bad(weights.params), 6),
    ]
    none = len(QUANTITIES)
    return (
        -collectives.pmax(-jnp.select([flag for flag, _ in flags], [code for _, code in flags], none)) % none
    )
