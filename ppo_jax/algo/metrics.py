"""Computes an iteration's metrics on the device: sums over episodes, and the check for NaN."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.state import EpisodeState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.envs.metrics import PREFIX, Reductions, accumulate, reduced
from ppo_jax.policy.policy import Weights
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import Collectives

# An array for each behavior and one under `RUN_METRICS`, each `[columns]` or `[iterations, columns]`.
# A host env's program adds each of the env's metrics under `<behavior>/env/<name>`, as `[iterations]`.
Metrics = dict[str, jax.Array]
RUN_METRICS = ""  # the key of the metrics that belong to no behavior

NAN_COLUMN = "nan_code"  # the first column of a behavior's row, which is not logged
# A NaN code is an index here, and any but 0 means that the update was undone. A NaN spreads in this order.
NAN_SOURCES = (None, "actions", "rewards", "normalizer statistics", "gradients", "parameters")
# Keys of `Metrics` about the env's faults. The first is `[iterations, 2]`: the episodes that ended in one,
# and with a JAX env the others. Those under the prefix describe the first fault of the dispatch.
FAULT_COUNTS, FAULT_PREFIX = "#faults", "#fault/"


def sum_names(env_metric_names: Iterable[str]) -> list[str]:
    """Returns the names of what is summed over an episode."""
    return ["episode_return", "episode_length", *(PREFIX + name for name in sorted(env_metric_names))]


def columns(env_metric_names: Iterable[str], stat_names: Sequence[str]) -> list[str]:
    """Returns the names of the numbers in a behavior's `row`."""
    return [NAN_COLUMN, "episodes", *sum_names(env_metric_names), *stat_names]


def row(nan_code: jax.Array, episodes: EpisodeState, stats: Sequence[jax.Array]) -> jax.Array:
    """Returns a behavior's metrics. Those of episodes are means since the last logged iteration."""
    count = episodes.ended[0]
    return jnp.hstack([nan_code, count, episodes.ended[1:] / count, *stats])


def empty_episode_state(agents: int, env_metric_names: Iterable[str], stagger: bool = False) -> EpisodeState:
    """Returns the sums at the start of a run."""
    sums, is_staggered = len(sum_names(env_metric_names)), jnp.ones(agents, bool) if stagger else None
    return EpisodeState(jnp.zeros(agents), jnp.zeros((sums, agents)), jnp.zeros(1 + sums), is_staggered)


def add_rollout(
    state: EpisodeState,
    rollout: Rollout,
    limited_reward: jax.Array,
    update: Callable[..., tuple[EpisodeState, jax.Array]],
) -> tuple[EpisodeState, Rollout]:
    """Returns the sums with a rollout's episodes, and the rollout with its `running_returns`.

    Args:
        update: `update_episode_stats` with its other arguments.
    """
    if rollout.episodes:
        return state._replace(ended=state.ended + rollout.episodes.ended), rollout
    trajectory = rollout.trajectory
    if rollout.played:  # only the returns are taken from its decisions
        trajectory = trajectory._replace(metrics=rollout.played.metrics)
    sums, running_returns = update(state, trajectory, discounted_reward=limited_reward)
    if rollout.score or rollout.played:
        sums = update(state, rollout.as_scored())[0]._replace(discounted_return=sums.discounted_return)
    return sums, rollout._replace(running_returns=running_returns)


def update_episode_stats(
    state: EpisodeState,
    trajectory: Trajectory,
    gamma: jax.Array,
    collectives: Collectives,
    unroll: int = 1,
    counted: jax.Array | None = None,
    scan: Callable[..., Any] = jax.lax.scan,
    reductions: Reductions | None = None,
    discounted_reward: jax.Array | None = None,
) -> tuple[EpisodeState, jax.Array]:
    """Adds a rollout to the sums. Also returns the discounted return up to each step, `[steps, agents]`.

    Args:
        counted: `[steps, agents]`, whether an episode that ends there enters the totals. By default all do
            that had no fault.
        scan: See `Backend.scan_steps`.
        reductions: The env's metrics that `state` holds. By default it holds the sums of the trajectory's.
        discounted_reward: What the discounted return adds up, if not the trajectory's reward.
    """
    ended = trajectory.ended
    reductions = dict.fromkeys(trajectory.metrics, "sum") if reductions is None else reductions
    counted = ended if counted is None else ended & counted
    counted = counted if trajectory.faulted is None else counted & ~trajectory.faulted
    if (is_staggered := state.is_staggered) is not None:
        counted, is_staggered = devices.rarely(
            is_staggered.any(),
            functools.partial(_without_first_episodes, counted, is_staggered, trajectory),
            (counted, is_staggered),
        )

    def step(carry: Any, inputs: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        (discounted, running, finished), (reward, increments, ended, counted) = carry, inputs
        discounted, running = gamma * discounted + reward, running + increments
        finished += jnp.where(counted, running, 0.0)
        return (jnp.where(ended, 0.0, discounted), jnp.where(ended, 0.0, running), finished), discounted

    start = (state.discounted_return, state.running, jnp.zeros_like(state.running))
    increments = _increments(trajectory, sorted(reductions))
    inputs = (
        increments[:, 0] if discounted_reward is None else discounted_reward,
        increments,
        ended,
        counted,
    )
    (discounted, running, finished), returns = scan(step, start, inputs, unroll=unroll)
    for index, name in enumerate(sorted(reductions), start=2):
        if reductions[name] != "sum":
            metric_start = (state.running[index], state.running[1], jnp.zeros_like(discounted))
            metric_inputs = (increments[:, index], increments[:, 1], ended, counted)
            step_metric = functools.partial(_step_metric, reductions[name])
            (total, _, of_finished), _ = scan(step_metric, metric_start, metric_inputs, unroll=unroll)
            running, finished = running.at[index].set(total), finished.at[index].set(of_finished)
    totals = jnp.concatenate([counted.sum(dtype=jnp.float32)[None], finished.sum(1)])
    return EpisodeState(discounted, running, state.ended + collectives.psum(totals), is_staggered), returns


def _without_first_episodes(
    counted: jax.Array, is_staggered: jax.Array, trajectory: Trajectory
) -> tuple[jax.Array, jax.Array]:
    """Returns `counted` without the steps of each env's first episode, and where that still goes on."""
    env_done = trajectory.ended if trajectory.env_done is None else trajectory.env_done
    steps = jnp.arange(len(counted))[:, None]
    last_step = jnp.where(env_done, steps, len(counted)).min(0)
    return counted & ~(is_staggered & (steps <= last_step)), is_staggered & (last_step == len(counted))


def _step_metric(reduction: str, carry: Any, inputs: tuple[jax.Array, ...]) -> tuple[Any, None]:
    """Adds a step to a metric that is not a sum. Every array is `[agents]`."""
    (total, length, finished), (value, acted, ended, counted) = carry, inputs
    total = jnp.where(acted > 0, accumulate(reduction, total, value, length == 0, jnp), total)
    length += acted
    finished += jnp.where(counted, reduced(reduction, total, length, jnp), 0.0)
    return (jnp.where(ended, 0.0, total), jnp.where(ended, 0.0, length), finished), None


def nan_check(
    rollout: Rollout, grad_norm: jax.Array, weights: Weights, collectives: Collectives
) -> jax.Array:
    """Returns the index in `NAN_SOURCES` of the first quantity that is NaN or infinite, or 0 if none is.

    The env's own values are finite here, so the rewards that it finds are those of a reward signal.
    """
    quantities = {
        "actions": rollout.trajectory.log_prob,
        "rewards": rollout.trajectory.reward,
        "normalizer statistics": (weights.obs_moments, weights.return_moments),
        "gradients": grad_norm,
        "parameters": weights.params,
    }
    flags_and_codes = [(any_non_finite(x), NAN_SOURCES.index(name)) for name, x in quantities.items()]
    flags, codes = zip(*flags_and_codes, strict=True)
    no_nan = len(NAN_SOURCES)  # above all codes, so that the lowest over the devices is a real one
    return -collectives.pmax(-jnp.select(list(flags), list(codes), no_nan)) % no_nan


def _increments(trajectory: Trajectory, names: Sequence[str]) -> jax.Array:
    """Returns what each step adds to its episode, `[steps, sums, agents]` in the order of `sum_names`."""
    reward, env_metrics, active = trajectory.reward, trajectory.metrics, trajectory.observation.active
    increments = jnp.stack([reward, jnp.ones_like(reward), *(env_metrics[n] for n in names)], 1)
    return increments if active is None else jnp.where(active[:, None], increments, 0.0)


def any_non_finite(tree: object) -> jax.Array:
    # A sum of floats is quicker than a reduction of bools, and only NaN and infinity do not give 0.
    return (0 * jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])).sum() != 0
