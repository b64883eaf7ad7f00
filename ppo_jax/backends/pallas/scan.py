"""The kernel that scans over a rollout's steps, for advantages and episode sums.

Agents do not depend on each other, so each program takes a block of them through all the steps.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from ppo_jax.backends.pallas import triton
from ppo_jax.backends.pallas.ops import Ref, block_index
from ppo_jax.backends.pallas.tuning import Tuning

_AGENTS = 128  # of a program, one for each thread
_STEPS = 8  # the most that are read at once, so that their reads overlap


def scan_steps(
    step: Callable[[Any, Any], Any], start: Any, inputs: Any, reverse: bool, interpret: bool
) -> tuple[Any, Any]:
    """Returns what `jax.lax.scan` does, in one launch. `Backend.scan_steps` says what `step` may do."""
    first = jax.tree.leaves(inputs)[0]
    steps, agents = first.shape[0], first.shape[-1]
    at_once = math.gcd(steps, _STEPS)
    # A kernel may not close over arrays, so the scalars that `step` closes over become arguments.
    traced, result = jax.make_jaxpr(step, return_shape=True)(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(_block(x.shape), x.dtype), start),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(_block(x.shape[1:]), x.dtype), inputs),
    )

    def rollout_scan(
        scalar_refs: list[Ref], start_refs: Any, input_refs: Any, end_refs: Any, out_refs: Any
    ) -> None:
        scalars, first_agent = [ref[0] for ref in scalar_refs], pl.program_id(0) * _AGENTS

        def index(ref: Ref, *time: jax.Array) -> tuple[jax.Array, ...]:
            rows = _block(ref.shape[len(time) :])[:-1]
            return *time, *block_index(*((0, size) for size in rows), (first_agent, _AGENTS))

        def load(refs: Any, *time: jax.Array) -> Any:
            return jax.tree.map(lambda ref: triton.load(ref, index(ref, *time), interpret), refs)

        def store(refs: Any, values: Any, *time: jax.Array) -> None:
            jax.tree.map(lambda ref, x: triton.store(ref, index(ref, *time), x, interpret), refs, values)

        def some_steps(trip: jax.Array, carry: Any) -> Any:
            times = [trip * at_once + i for i in range(at_once)]
            times = [steps - 1 - time for time in times] if reverse else times
            for time, x in [(time, load(input_refs, time)) for time in times]:
                flat = jax.core.eval_jaxpr(traced.jaxpr, scalars, *jax.tree.leaves((carry, x)))
                carry, output = jax.tree.unflatten(jax.tree.structure(result), flat)
                store(out_refs, output, time)
            return carry

        store(end_refs, lax.fori_loop(0, steps // at_once, some_steps, load(start_refs)))

    shapes = jax.eval_shape(lambda: lax.scan(step, start, inputs))
    kernel = triton.launch(rollout_scan, (-(-agents // _AGENTS),), shapes, Tuning(), interpret)
    return kernel([scalar.reshape(1) for scalar in traced.consts], start, inputs)


def _block(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of one program's part of an array. Triton's sizes are powers of two."""
    return *map(pl.next_power_of_2, shape[:-1]), _AGENTS
