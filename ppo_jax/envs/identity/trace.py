"""Records what an env does: a JAX env's traced program, or a host env's first steps."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box
from jax.extend.core import ClosedJaxpr, Literal

from ppo_jax import spaces
from ppo_jax.envs.adapters.copies.commands import RESET, STEP, SharedBuffers
from ppo_jax.envs.adapters.copies.slice import EnvSlice
from ppo_jax.envs.base import Env, abstract_action
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.guard import Guard
from ppo_jax.envs.identity.definition import short_hash, summary
from ppo_jax.envs.params import resolve_params

_EPISODES, _STEPS, _SECONDS = 3, 12, 1.0
_GOLDEN_RATIO = 0.6180339887498949


def jax_program(env: Env) -> dict[str, Any]:
    """Returns a hash of the operations of `reset` and `step`, and a summary of each of their constants."""

    def reset_and_step(key: jax.Array, action: Any, params: Any) -> Any:
        state, first = env.reset(key, params)
        return first, env.step(key, state, action, params)

    key = jax.eval_shape(jax.random.key, 0)
    traced = jax.make_jaxpr(reset_and_step)(key, abstract_action(env.action_space), resolve_params(env, {}))
    numeric = [x for x in _constants(traced) if isinstance(getattr(x, "dtype", None), np.dtype)]
    return {
        "operations": short_hash(re.sub(r" at \S+", "", str(traced.jaxpr))),  # without addresses and paths
        "constants": [summary(np.asarray(x)) for x in numeric if np.ndim(x)],
    }


def _constants(part: Any) -> Iterator[Any]:
    """Yields the arrays that a jaxpr holds at any depth, which its text leaves out."""
    if isinstance(part, tuple | list):
        yield from itertools.chain.from_iterable(map(_constants, part))
    if isinstance(part, ClosedJaxpr):
        yield from part.consts
    for equation in getattr(part, "eqns", ()):
        yield from (variable.val for variable in equation.invars if isinstance(variable, Literal))
        yield from _constants(list(equation.params.values()))


def host_steps(envs: EnvSlice, buffers: SharedBuffers, guard: Guard) -> list[list[float]]:
    """Plays the start of a few seeded episodes in a batch of one env, for about a second at most.

    Returns a row for each step: the reward, how the episode ended, and a summary of the observation. The
    actions follow a formula, so that no upgrade of a library changes them.
    """
    rows, deadline = list[list[float]](), time.monotonic() + _SECONDS
    fractions = (count * _GOLDEN_RATIO % 1 for count in itertools.count(1))
    for seed, step in itertools.product(range(_EPISODES), range(1 + _STEPS)):
        if step:
            _write_action(buffers, fractions)
        else:
            buffers.seed[0] = seed
        buffers.command[0] = STEP if step else RESET
        guard(envs.run)
        buffers.check_report()
        _, *obs = summary(np.concatenate([leaf.ravel() for leaf in buffers.obs.values()]))
        ending = buffers.terminated[0] + 2 * buffers.truncated[0]
        rows.append([float(f"{x:.6g}") for x in (buffers.reward[0], ending, *obs)])
        if time.monotonic() > deadline:
            break
    return rows


def _write_action(buffers: AgentBuffers, fractions: Iterator[float]) -> None:
    offset = 0
    for name, leaf in buffers.layout.action_leaves.items():
        action = buffers.actions[name].reshape(-1)
        if isinstance(leaf, Box):
            low, high = (bound.ravel().astype(float) for bound in (leaf.low, leaf.high))
            centre = np.clip(0, low, high)
            low, high = np.maximum(low, centre - 1), np.minimum(high, centre + 1)
            action[:] = low + (high - low) * (0.01 + 0.98 * np.fromiter(fractions, float, len(action)))
            continue
        for branch, (count, start) in enumerate(zip(*spaces.choices(leaf), strict=True)):
            mask = np.ones(count) if buffers.mask is None else buffers.mask[0, offset : offset + count]
            allowed = np.flatnonzero(mask)
            action[branch] = start + allowed[int(next(fractions) * len(allowed))]
            offset += count


def first_difference(old: list[list[float]], new: list[list[float]]) -> tuple[str, float, float] | None:
    """Returns what first differs by more than rounding between two `host_steps`, and its two values."""
    for index, (before, after) in enumerate(zip(old, new, strict=False)):
        episode, step = divmod(index, 1 + _STEPS)
        tolerances = {
            "the reward": 1e-4 * abs(before[0]) + 1e-6,
            "the ending (1 terminated, 2 truncated)": 0,
            "the size of the observation": 1e-3 * before[2] + 1e-6,
            "a weighted sum of the observation": 1e-3 * before[2] + 1e-6,
        }
        for (what, tolerance), a, b in zip(tolerances.items(), before, after, strict=True):
            if abs(a - b) > tolerance:
                return f"{what} at step {step} after reset(seed={episode})", a, b
    return None
