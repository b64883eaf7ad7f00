"""Side effects of `reset` and `step`. They happen once, while tracing, and never in training."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ppo_jax.envs.base import Env
from ppo_jax.envs.checker.findings import Finding
from ppo_jax.envs.checker.trace import step_arguments

_DEPTH = 4  # of containers within an attribute; also ends any cycle


def find_impurities(env: Env, params: Mapping[str, Any]) -> Iterator[Finding]:
    """Traces each method twice more. Call it after a first trace, which may harmlessly fill caches."""
    key = jax.eval_shape(jax.random.key, 0)
    state = jax.eval_shape(lambda key, params: env.reset(key, params)[0], key, params)
    calls = {"reset": (key, params), "step": (key, *step_arguments(env, state), params)}

    held: list[Any] = []
    attributes, generators = _mark(vars(env), held), _generators()
    fickle = [
        method
        for method, arguments in calls.items()
        if _program(getattr(env, method), arguments) != _program(getattr(env, method), arguments)
    ]
    changed = [name for name, mark in _mark(vars(env), held).items() if mark != attributes.get(name)]
    used = [name for name, state in _generators().items() if state != generators[name]]

    if changed:
        yield Finding(
            "warning",
            f"reset or step changes {', '.join(f'self.{name}' for name in changed)}. Under jit that "
            "happens only once. Keep all that changes in the state, and draw with jax.random.",
        )
    if used:
        yield Finding(
            "warning",
            f"reset or step draws from {' and '.join(used)}. Under jit that happens only once, and "
            "every episode gets the same number. Use jax.random with the key.",
        )
    if fickle and not (changed or used):
        yield Finding(
            "warning",
            f"Two calls of {' or '.join(fickle)} with the same arguments compute different things. Under "
            "jit, numpy generators, clocks and globals are read only once. Use jax.random and the state.",
        )


def _program(method: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, list[bytes]]:
    """What a new trace of a method computes: its operations, and the arrays baked into them."""
    jaxpr = jax.make_jaxpr(lambda *traced: method(*traced))(*arguments)  # a new function is not cached
    operands = [*(operand for equation in jaxpr.eqns for operand in equation.invars), *jaxpr.jaxpr.outvars]
    baked = [*jaxpr.consts, *(operand.val for operand in operands if hasattr(operand, "val"))]
    arrays = [x for x in baked if not jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)]
    return re.sub(r"0x[0-9a-fA-F]+", "", str(jaxpr)), [np.asarray(array).tobytes() for array in arrays]


def _mark(value: Any, held: list[Any], depth: int = _DEPTH) -> Any:
    """Something that compares equal for as long as `value` is unchanged."""
    match value:
        case None | bool() | int() | float() | str() | np.generic():
            return repr(value)
        case np.ndarray():
            return hash(value.tobytes())
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case list() | tuple() | set() if depth:
            return [_mark(item, held, depth - 1) for item in value]
        case dict() if depth:
            return {key: _mark(item, held, depth - 1) for key, item in value.items()}
    held.append(value)  # kept alive, so that no other object gets its id
    return id(value)


def _generators() -> dict[str, Any]:
    numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
    return {"numpy.random": numpy_state, "Python's random": random.getstate()}
