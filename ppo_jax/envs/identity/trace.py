"""Records what an env does: a JAX env's traced program, or a host env's first steps."""

import hashlib
import itertools
import re
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from ppo_jax import spaces
from ppo_jax.envs.base import Env, abstract_action
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.identity.task import FirstSteps, Program, Steps, short_hash
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import TrainingError

# The release since which our own part of a JAX env's traced program, such as `JointAgentWrapper`, has not
# changed.
_TRACED_SINCE = "0.1.0"
_CALLS_OUT = r"\b(pure_callback|io_callback|ffi_call)\["

_EPISODES, _STEPS, _SECONDS, _SLOTS = 3, 12, 1.0, 8
_GOLDEN_RATIO = 0.6180339887498949


def program_of(env: Env) -> Program:
    def reset_and_step(key: jax.Array, action: Any, params: Any) -> Any:
        state, first = env.reset(key, params)
        return first, env.step(key, state, action, params)

    key, params = jax.eval_shape(jax.random.key, 0), resolve_params(env, {})
    traced = jax.make_jaxpr(reset_and_step)(key, abstract_action(env.action_space), params)
    text = re.sub(r" at \S+", "", str(traced.jaxpr))  # without addresses and paths
    constants = [x for x in _constants(traced) if hasattr(x, "dtype")]
    is_key = [jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in constants]
    numbers = [np.asarray(x) for x, skipped in zip(constants, is_key, strict=True) if not skipped]
    keys = [np.asarray(jax.random.key_data(x)) for x in itertools.compress(constants, is_key)]
    # Stored runs rely on this order: 0.1.0 has only the first part.
    arrays = [*(x for x in numbers if x.ndim), *keys, *map(np.asarray, params.values())]
    arrays.append(np.array([x.astype(float) for x in numbers if not x.ndim]))
    exact = hashlib.sha256()
    for array in arrays:
        exact.update(array.tobytes())
    return Program(
        traced_by=f"jax {jax.__version__} on {jax.default_backend()}, ppo_jax {_TRACED_SINCE}",
        operations=short_hash(text),
        constants=list(map(_summary, arrays)),
        exact=None if re.search(_CALLS_OUT, text) else exact.hexdigest()[:16],
    )


def _constants(part: Any) -> Iterator[Any]:
    """Yields the arrays that a jaxpr holds at any depth, which its text leaves out."""
    if isinstance(part, tuple | list):
        yield from itertools.chain.from_iterable(map(_constants, part))
    if isinstance(part, ClosedJaxpr):
        yield from part.consts
    for equation in getattr(part, "eqns", ()):
        yield from (variable.val for variable in equation.invars if isinstance(variable, Literal))
        yield from _constants(list(equation.params.values()))


def _summary(array: np.ndarray) -> list[float]:
    """Returns an array's size, its total magnitude and a weighted sum, to be compared with a tolerance."""
    flat = np.clip(np.nan_to_num(array.astype(np.float64).ravel()), -1e30, 1e30)
    return [flat.size, float(np.abs(flat).sum()), float(flat @ np.cos(np.arange(flat.size)))]


def first_steps(env: HostEnv) -> FirstSteps:
    """Plays a few steps from each of a few seeds, for about a second at most, and until any failure.

    The actions follow a formula, so that no upgrade of a library changes them.
    """
    episodes: Steps = []
    deadline = time.monotonic() + _SECONDS
    fractions = (count * _GOLDEN_RATIO % 1 for count in itertools.count(1))
    seeds = range(_EPISODES if env.info.seeds_episodes else 1)  # a vector env may be made again for another
    try:
        for seed, step in itertools.product(seeds, range(1 + _STEPS)):
            if step:
                for buffers in env.buffers.values():
                    _write_actions(buffers, fractions)
                env.step()
            else:
                env.reset(seed)
                episodes.append([])
            episodes[-1].append(_row(list(env.buffers.values())))
            if time.monotonic() > deadline:
                break
    except TrainingError:
        pass  # training deals with it
    return FirstSteps(
        libraries=f"numpy {np.__version__}, gymnasium {gymnasium.__version__}", episodes=episodes
    )


def _row(behaviors: list[AgentBuffers]) -> list[float]:
    leaves = [leaf[:_SLOTS].ravel() for buffers in behaviors for leaf in buffers.obs.values()]
    _, *obs = _summary(np.concatenate(leaves))
    _, _, reward = _summary(np.concatenate([buffers.reward[:_SLOTS] for buffers in behaviors]))
    ending = sum(int(np.sum(x.terminated[:_SLOTS] + 2 * x.truncated[:_SLOTS])) for x in behaviors)
    return [float(f"{x:.6g}") for x in (reward, ending, *obs)]


def _write_actions(buffers: AgentBuffers, fractions: Iterator[float]) -> None:
    """Gives each slot the same action, as far as its mask allows."""
    offset = 0
    for name, leaf in buffers.layout.action_leaves.items():
        actions = buffers.actions[name].reshape(len(buffers), -1)
        if isinstance(leaf, gymnasium.spaces.Box):
            low, high = (bound.ravel().astype(float) for bound in (leaf.low, leaf.high))
            centre = np.clip(0, low, high)
            low, high = np.maximum(low, centre - 1), np.minimum(high, centre + 1)
            actions[:] = low + (high - low) * (0.01 + 0.98 * np.fromiter(fractions, float, len(low)))
            continue
        for branch, (count, start) in enumerate(zip(*spaces.choices(leaf), strict=True)):
            mask = np.ones((1, count)) if buffers.mask is None else buffers.mask[:, offset : offset + count]
            allowed_so_far = np.cumsum(mask, axis=1)
            actions[:, branch] = start + np.argmax(
                allowed_so_far > next(fractions) * allowed_so_far[:, -1:], 1
            )
            offset += count
