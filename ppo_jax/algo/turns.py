"""Turns the steps of a turn-based env into each player's own sequence of decisions.

A decision earns every reward up to that player's next one, and the discount counts its own decisions only. So
its outcome may lie in the next rollout. Each player's latest decision is therefore held back until it has
made another.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax.algo.backend import Sampled
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.algo.state import AgentState, HeldDecision
from ppo_jax.algo.trajectory import Rollout, Trajectory, Tree, TruncationObs, where_rows
from ppo_jax.envs.behaviors import Leaves, Observation
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.policy import Policy
from ppo_jax.utils import devices


class _Decision(NamedTuple):
    """What a player saw and did."""

    obs: Leaves
    mask: jax.Array | None
    memory: jax.Array
    action: Action
    log_prob: jax.Array

    @classmethod
    def of(cls, steps: HeldDecision | Trajectory) -> "_Decision":
        return cls(steps.observation.obs, steps.observation.mask, steps.memory, steps.action, steps.log_prob)


class _Outcome(NamedTuple):
    """What has come of each player's latest decision so far, `[agents]`."""

    row: jax.Array  # int32: 0 for the one that was held, t + 1 for that of step t, and -1 for none
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    is_open: jax.Array  # rewards still reach it


def none_held(policy: Policy, agents: AgentState) -> HeldDecision:
    """Returns the state of players that have not decided yet."""
    count, layout = len(agents.memory), policy.actions
    zeros, false = jnp.zeros(count), jnp.zeros(count, bool)
    observation = Observation(agents.observation.obs, agents.observation.mask, active=false)
    action = Action(jnp.zeros((count, len(layout.branches)), jnp.int32), jnp.zeros((count, layout.size)))
    return HeldDecision(observation, agents.memory, action, zeros, zeros, false, false, false)


def keeping_memory(observation: Observation, before: jax.Array, after: jax.Array) -> jax.Array:
    """Returns the memory after a step, in which that of a player who waits stays as it was."""
    return after if observation.waits is None else where_rows(observation.waits, before, after)


def act_for_movers(
    act: Callable[[AgentState, Noise], Sampled], agents: AgentState, noise: Noise, players: int
) -> Sampled:
    """Calls `act` with a row for each agent, or if they take turns, with one for each env of `players`.

    All players of an env then get the outputs of its mover, which nothing reads for the others. On a GPU,
    picking those rows would take more launches than it saves.
    """
    if agents.observation.waits is None or players == 1 or devices.is_gpu():
        return act(agents, noise)
    assert agents.observation.active is not None
    decides = (agents.observation.active & ~agents.observation.waits).reshape(-1, players)
    movers = players * jnp.arange(len(decides)) + decides.argmax(1)
    sampled = act(*jax.tree.map(lambda x: x[movers], (agents, noise)))
    return jax.tree.map(lambda x: x.repeat(players, 0), sampled)


def as_decisions(held: HeldDecision, played: Trajectory, unroll: int = 1) -> tuple[HeldDecision, Rollout]:
    """Returns the decisions to hold now, and a rollout whose columns begin with all earlier ones.

    The last in a column counts as truncated, and is bootstrapped from the one that is held. Where the episode
    itself was truncated the player has no next turn to be judged by, so it is judged by its last.
    """
    observation, steps = played.observation, len(played.reward)
    assert observation.waits is not None and played.env_done is not None
    assert held.observation.active is not None
    decides = played.active & ~observation.waits
    first_row = jnp.where(held.observation.active, 0, -1)
    first = _Outcome(first_row, held.reward, held.terminated, held.truncated, held.is_open)
    step_arrays = decides, played.active, played.reward, played.terminated, played.truncated, played.env_done
    last, earlier = jax.lax.scan(_add_step, first, (jnp.arange(1, steps + 1), *step_arrays), unroll=unroll)
    decisions: _Decision = jax.tree.map(
        lambda x, rest: jnp.concatenate([x[None], rest]), _Decision.of(held), _Decision.of(played)
    )

    # A decision is released at the step of the next.
    released_at, is_filled = _moved_to_front(decides & (earlier.row >= 0))
    outcome: _Outcome = _take(earlier, released_at)
    released = _take(decisions, outcome.row)
    is_last = is_filled & ~jnp.pad(is_filled[1:], ((0, 1), (0, 0)))
    terminated = is_filled & outcome.terminated
    trajectory = Trajectory(
        Observation(released.obs, released.mask, is_filled),
        released.memory,
        released.action,
        released.log_prob,
        reward=jnp.where(is_filled, outcome.reward, 0.0),
        terminated=terminated,
        truncated=is_filled & (outcome.truncated | is_last) & ~terminated,
        metrics={},
        env_done=None,
    )
    successor = _take(decisions, jnp.where(outcome.truncated, outcome.row, released_at + 1))
    latest = _take(decisions, last.row)
    seen = Observation(latest.obs, latest.mask, last.row >= 0)
    held = HeldDecision(seen, latest.memory, latest.action, latest.log_prob, *last[1:])
    return held, Rollout(trajectory, TruncationObs(successor.obs, successor.memory))


def _add_step(before: _Outcome, step: tuple[jax.Array, ...]) -> tuple[_Outcome, _Outcome]:
    """One who has left still earns its group's rewards, until it comes back or the env's episode ends."""
    row, decides, active, reward, terminated, truncated, env_done = step
    goes_on = ~decides & ~(before.terminated | before.truncated)
    has_left = ~decides & ~goes_on
    is_open = decides | before.is_open & ~(has_left & active)
    after = _Outcome(
        row=jnp.where(decides, row, before.row),
        reward=jnp.where(decides, 0.0, before.reward) + jnp.where(is_open, reward, 0.0),
        terminated=jnp.where(has_left, before.terminated, terminated),
        truncated=jnp.where(has_left, before.truncated, truncated),
        is_open=is_open & ~env_done,
    )
    return after, before


def packed(batch: TrainBatch, players: int) -> TrainBatch:
    """Returns a batch `[steps, envs * players]` as `[steps, envs]`, since one player decides at a step.

    That parts a player's decisions from each other, so it is for policies without memory.
    """
    steps = len(batch.active)
    rows, is_filled = _moved_to_front(
        batch.active.reshape(steps, -1, players).swapaxes(1, 2).reshape(steps * players, -1)
    )
    step, player = jnp.divmod(rows[:steps], players)
    column = players * jnp.arange(rows.shape[1]) + player
    return jax.tree.map(lambda x: x[step, column], batch)._replace(active=is_filled[:steps])


def _moved_to_front(is_wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the numbers of each column's wanted rows in order and then zeros, and which are not those."""
    rows, columns = jnp.indices(is_wanted.shape, sparse=True)
    places = jnp.where(is_wanted, is_wanted.cumsum(0) - 1, len(is_wanted))
    numbers = jnp.zeros(is_wanted.shape, jnp.int32).at[places, columns].set(rows, mode="drop")
    return numbers, rows < is_wanted.sum(0)


def _take(arrays: Tree, rows: jax.Array) -> Tree:
    """Returns some rows of each column of arrays `[steps, agents, ...]`, given as `[..., agents]`."""
    return jax.tree.map(lambda x: x[rows, jnp.arange(rows.shape[-1])], arrays)
