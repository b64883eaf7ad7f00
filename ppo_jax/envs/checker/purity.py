"""Finds side effects of `reset` and `step`. Under jit those happen only once, while tracing."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ppo_jax.envs.base import Env, EnvParams
from ppo_jax.envs.checker.findings import EnvFinding
from ppo_jax.envs.checker.trace import step_arguments

_DEPTH = 4  # how many levels of containers are searched within an attribute; this also ends any cycle


def find_impurities(env: Env, params: EnvParams) -> Iterator[EnvFinding]:
    """Traces each method twice, and yields a warning for each kind of side effect that it had.

    Call it after a first trace, which may harmlessly fill caches.
    """
    key = jax.eval_shape(jax.random.key, 0)
    state = jax.eval_shape(lambda key, params: env.reset(key, params)[0], key, params)
    calls = {"reset": (key, params), "step": (key, *step_arguments(env, state), params)}

    keep_alive: list[Any] = []
    attributes, rng_states = _fingerprint(vars(env), keep_alive), _global_rng_states()
    unrepeatable = [
        method
        for method, arguments in calls.items()
        if _trace_program(getattr(env, method), arguments) != _trace_program(getattr(env, method), arguments)
    ]
    attributes_after = _fingerprint(vars(env), keep_alive)
    changed = [name for name in attributes_after if attributes_after[name] != attributes.get(name)]
    used_rngs = [name for name, state in _global_rng_states().items() if state != rng_states[name]]

    if changed:
        yield EnvFinding(
            "warning",
            f"reset or step changes {', '.join(f'self.{name}' for name in changed)}. Under jit that "
            "happens only once. Keep all that changes in the state, and draw with jax.random.",
        )
    if used_rngs:
        yield EnvFinding(
            "warning",
            f"reset or step draws from {' and '.join(used_rngs)}. Under jit that happens only once, and "
            "every episode gets the same number. Use jax.random with the key.",
        )
    if unrepeatable and not (changed or used_rngs):
        yield EnvFinding(
            "warning",
            f"Two calls of {' or '.join(unrepeatable)} with the same arguments compute different things. "
            "Under jit, numpy generators, clocks and globals are read only once. "
            "Use jax.random and the state.",
        )


def _trace_program(method: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, list[bytes]]:
    """Traces a method afresh, and returns the text of its jaxpr and the bytes of its constants."""
    jaxpr = jax.make_jaxpr(lambda *traced: method(*traced))(*arguments)  # a new function is not cached
    operands = [*(operand for equation in jaxpr.eqns for operand in equation.invars), *jaxpr.jaxpr.outvars]
    constants = [*jaxpr.consts, *(operand.val for operand in operands if hasattr(operand, "val"))]
    arrays = [x for x in constants if not jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)]
    return re.sub(r"0x[0-9a-fA-F]+", "", str(jaxpr)), [np.asarray(array).tobytes() for array in arrays]


def _fingerprint(value: Any, keep_alive: list[Any], depth: int = _DEPTH) -> Any:
    """Returns something that compares equal for as long as `value` is unchanged."""
    match value:
        case None | bool() | int() | float() | str() | np.generic():
            return repr(value)
        case np.ndarray():
            return hash(value.tobytes())
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case list() | tuple() | set() if depth:
            return [_fingerprint(item, keep_alive, depth - 1) for item in value]
        case dict() if depth:
            return {key: _fingerprint(item, keep_alive, depth - 1) for key, item in value.items()}
    keep_alive.append(value)  # so that no other object gets its id
    return id(value)


def _global_rng_states() -> dict[str, Any]:
    numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
    return {"numpy.random": numpy_state, "Python's random": random.getstate()}
