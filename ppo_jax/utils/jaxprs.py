"""Walks through a jaxpr, and leaves what each equation does to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Literal

Equation = Any  # a JaxprEqn, whose own annotations give its variables no shape or dtype


def walk(
    closed: Any,
    args: Sequence[Any],
    apply: Callable[[Equation, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda data, aval: data,
) -> list[Any]:
    """Returns the results of a jaxpr, closed or not, where `apply(eqn, operands)` gives each equation's."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    bindings = dict(zip(jaxpr.invars, args, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        bindings[var] = constant(const, var.aval)

    def read(var: Any) -> Any:
        return constant(var.val, var.aval) if isinstance(var, Literal) else bindings[var]

    for eqn in jaxpr.eqns:
        bindings.update(zip(eqn.outvars, apply(eqn, [read(var) for var in eqn.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def unroll_scan(
    eqn: Equation, args: list[Any], unstack: Callable[[Any], Any], run: Callable[[Any, list[Any]], list[Any]]
) -> tuple[list[Any], list[list[Any]]]:
    """Calls `run(body, operands)` for each step of a scan. Returns the last carry, and each output's rows."""
    # The operands are (*consts, *carry, *xs) and the results (*carry, *ys). Versions of jax record the counts
    # differently, but in all of them only xs and ys have one more axis outside the body than inside.
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    num_xs = sum(var.aval.ndim > aval.ndim for var, aval in zip(eqn.invars, body.in_avals, strict=True))
    num_carry = sum(var.aval.ndim == aval.ndim for var, aval in zip(eqn.outvars, body.out_avals, strict=True))
    num_consts = len(args) - num_xs - num_carry
    consts, carry = args[:num_consts], args[num_consts : num_consts + num_carry]
    xs = [unstack(x) for x in args[num_consts + num_carry :]]
    steps = {}
    for t in reversed(range(length)) if eqn.params["reverse"] else range(length):
        steps[t] = run(body, [*consts, *carry, *(x[t] for x in xs)])
        carry = steps[t][:num_carry]
    return carry, [[steps[t][i] for t in range(length)] for i in range(num_carry, len(eqn.outvars))]
