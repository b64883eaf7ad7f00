"""Records what makes an env the task that it is, so that a run can tell when that has changed.

`definition` reads the user's code and values, `trace` what the env does, and `compare` compares two records.
"""

import contextlib
import platform
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.adapters.copies.commands import SharedBuffers
from ppo_jax.envs.adapters.copies.describe import behavior_spec
from ppo_jax.envs.adapters.copies.slice import EnvSlice
from ppo_jax.envs.base import Env
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host import wrappers
from ppo_jax.envs.host.buffers import BufferLayout
from ppo_jax.envs.host.checks import EnvError
from ppo_jax.envs.host.guard import Guard
from ppo_jax.envs.identity import trace
from ppo_jax.envs.identity.definition import Definition, short_hash
from ppo_jax.envs.joint_agent import JointAgentWrapper

# The release since which our own part of a JAX env's traced program, such as `JointAgentWrapper`, has not
# changed. Programs are compared only while it is the same.
_TRACED_SINCE = "0.1.0"

Identity = dict[str, Any]  # JSON, which a run stores as `env_identity`


class _Copy(NamedTuple):
    """What one newly built copy of the env has shown."""

    definition: Definition
    program: dict[str, Any] | None = None
    steps: list[list[float]] | None = None
    steps_again: list[list[float]] | None = None  # from the same seeds, in the same copy


def identify(factory: EnvFactory, timeout: float | None) -> Identity:
    """Builds the env twice, one copy after the other, and returns what the two have in common.

    Whatever differs between them, such as a counter, the time or unseeded randomness, says nothing of the
    task.
    """
    before = Definition({"env": factory.constructor})
    first, second = _examine(factory, timeout, again=True), _examine(factory, timeout, again=False)
    if first.program:
        repeats = first.program == second.program
    else:
        repeats = bool(first.steps and second.steps and not trace.first_difference(first.steps, second.steps))
    values = {
        name: value
        for name, value in second.definition.values.items()
        if first.definition.values.get(name, ...) == value == before.values.get(name, value)
    }
    # The attributes of an env that does not repeat itself may have agreed by chance.
    by_chance = set() if repeats else values.keys() - before.values.keys()
    return {
        "versions": {
            "python": ".".join(platform.python_version_tuple()[:2]),
            "program": f"jax {jax.__version__} on {jax.default_backend()}, ppo_jax {_TRACED_SINCE}",
            "steps": f"numpy {np.__version__}, gymnasium {gymnasium.__version__}",
        },
        "in_jax": first.program is not None,
        "code": second.definition.code,
        "values": values,
        "incidental": sorted((second.definition.incidental | by_chance) & values.keys()),
        "program": first.program if repeats else None,
        "steps": first.steps if repeats else None,
        "keeps_state": bool(repeats and trace.first_difference(first.steps or [], first.steps_again or [])),
    }


def _examine(factory: EnvFactory, timeout: float | None, again: bool) -> _Copy:
    with _seeded_global_generators():
        env = factory.make()
    if isinstance(env, Env):
        inner = env.inner if isinstance(env, JointAgentWrapper) else env
        roots = {"env": factory.constructor, type(inner).__name__: inner}
        definition = Definition(roots | {"default_params": dict(env.default_params)})
        definition.values |= _outline(env, env.max_episode_steps)
        return _Copy(definition, program=trace.jax_program(env))
    guard = Guard(timeout)
    try:
        return _examine_host_env(env, factory, guard, again)
    finally:
        guard.close(env.close)


def _examine_host_env(env: gymnasium.Env, factory: EnvFactory, guard: Guard, again: bool) -> _Copy:
    with _seeded_global_generators():
        buffers = SharedBuffers(BufferLayout(behavior_spec(env, guard), 1), seed_stride=1000)
    layers = [*wrappers.layers(env), getattr(env.unwrapped, "parallel_env", None)]
    roots = {type(layer).__name__: layer for layer in layers if layer is not None}
    definition = Definition({"env": factory.constructor, **roots})  # just after a seeded reset
    definition.values |= _outline(env, wrappers.time_limit(env))
    envs = EnvSlice(buffers, range(1))
    envs.make_envs(lambda: env)
    passes: list[Any] = [None, None]
    with contextlib.suppress(EnvError):  # training meets the same failure, and reports it
        for index in range(1 + again):
            with _seeded_global_generators():
                passes[index] = trace.host_steps(envs, buffers, guard)
    return _Copy(definition, None, *passes)


def _outline(env: Any, time_limit: int | None) -> Mapping[str, Any]:
    """Returns the env's spaces and time limit as values of a `Definition`."""
    return {
        "the time limit": None if time_limit is None else int(time_limit),
        "the observation space": f"space {short_hash(spaces.to_json(env.observation_space))}",
        "the action space": f"space {short_hash(spaces.to_json(env.action_space))}",
    }


@contextlib.contextmanager
def _seeded_global_generators() -> Iterator[None]:
    """Makes an env that draws from `random` or `np.random` repeat itself, and then restores both."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
