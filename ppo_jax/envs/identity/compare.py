"""Compares the identity that a run stored with that of its env today."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppo_jax.envs.identity import trace

Difference = tuple[str, Any, Any]  # what differs, and its old and new value


class Comparison(NamedTuple):
    """Lists the differences between two envs.

    Attributes:
        changes: Those that make it another task, as far as anything can tell.
        doubts: Those that may well be harmless.
        is_complete: Whether the code could be compared. Bytecode differs between versions of Python.
    """

    changes: list[Difference]
    doubts: list[Difference]
    is_complete: bool


def compare(old: Mapping[str, Any], new: Mapping[str, Any]) -> Comparison:
    def is_comparable(part: str) -> bool:
        return old["versions"][part] == new["versions"][part]

    values = [
        (name, value, new["values"][name])
        for name, value in old["values"].items()
        if not _agree(value, new["values"].get(name, value))
    ]
    incidental = {*old["incidental"], *new["incidental"]}
    changes = [difference for difference in values if difference[0] not in incidental]
    doubts = [difference for difference in values if difference[0] in incidental]
    if is_comparable("python"):
        changes += [
            (f"the code of {name}", old["code"].get(name), new["code"].get(name))
            for name in {**old["code"], **new["code"]}
            if old["code"].get(name) != new["code"].get(name)
        ]
    if old["program"] and new["program"] and is_comparable("program"):
        return Comparison(_jax_changes(old["program"], new["program"], changes + doubts), [], True)
    if step := trace.first_difference(old["steps"] or [], new["steps"] or []):
        (changes if is_comparable("steps") else doubts).append(step)
    return Comparison(changes, doubts, is_comparable("python"))


def _jax_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], suspects: list[Difference]
) -> list[Difference]:
    """Lets a JAX env's program decide, since it is all of `reset` and `step`. Suspects name a cause."""
    if old["operations"] != new["operations"]:
        return suspects or [("what reset and step compute", old["operations"], new["operations"])]
    for before, after in zip(old["constants"], new["constants"], strict=False):
        if not _agree(before, after):
            return suspects or [("an array that reset or step reads", before, after)]
    outside_the_program = ("the time limit", "the observation space", "the action space", "default_params")
    return [suspect for suspect in suspects if suspect[0].startswith(outside_the_program)]


def _agree(old: Any, new: Any) -> bool:
    """Compares two values of a `Definition`. Floats may have been rounded by another machine."""
    if isinstance(old, list) and isinstance(new, list):
        return old[0] == new[0] and all(abs(a - b) <= 1e-6 * old[1] for a, b in zip(old, new, strict=True))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-6)
    return old == new
