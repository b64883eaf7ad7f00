"""Compares the task that a run has stored with what is found today."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ppo_jax.envs.identity import paths
from ppo_jax.envs.identity.code import module_digest
from ppo_jax.envs.identity.task import FirstSteps, Program, Task

Difference = tuple[str, object, object]  # what differs, and its old and new value


class Found(NamedTuple):
    """Today's task.

    Attributes:
        incidental: Those of its files that another start in the same task may not be seen to open.
        was_built: Whether the env has been built, so that the files which it reads are listed.
        is_complete: Whether nothing else can decide what is learned.
    """

    task: Task
    incidental: Collection[str]
    was_built: bool
    is_complete: bool


class Comparison(NamedTuple):
    """How two tasks differ.

    Attributes:
        doubts: Differences that an upgrade of a library may have caused.
        is_certain: Whether they are known to be the same, and not merely not known to differ.
        unread: The stored files that are unchanged, although the env has not read them this time.
    """

    changes: list[Difference]
    doubts: list[Difference]
    is_certain: bool
    unread: dict[str, str]


def compare(old: Task, found: Found) -> Comparison:
    new = found.task
    changes, unread, all_match = _in_files(old, found)
    changes += [(name, x, new.facts[name]) for name, x in old.facts.items() if new.facts.get(name, x) != x]
    doubts: list[Difference] = []
    if old.program and new.program and old.program.traced_by == new.program.traced_by:
        changes += _in_programs(old.program, new.program)
    if old.steps and new.steps:
        (changes if old.steps.libraries == new.steps.libraries else doubts).extend(
            in_steps(old.steps, new.steps)
        )
    is_certain = (
        found.is_complete and all_match and not changes and _exactly(old.program) == _exactly(new.program)
    )
    return Comparison(changes, doubts, is_certain, unread)


def _in_files(old: Task, found: Found) -> tuple[list[Difference], dict[str, str], bool]:
    """Returns the changes, the `unread` files, and whether every file has its match. Names may differ."""
    new, written = found.task.files or {}, set(found.task.written)
    if old.files is None:
        return [], {}, not new
    old_digests, new_digests = set(old.files.values()), set(new.values())
    own = {name for name in old.files if paths.marks(Path(os.path.abspath(name))) & written}
    changed: dict[str, str | None] = {}
    unread: dict[str, str] = {}
    all_match = True
    for name, digest in old.files.items():
        if name in own or (name not in new and digest in new_digests):
            continue
        now = new.get(name) or _digest_now(name)
        if now == digest:
            unread |= {} if name in new else {name: digest}
        elif now or (found.was_built and _is_deleted(name)):
            changed[name] = now
        else:
            all_match = False
    for name, digest in new.items():
        if name not in old.files and digest not in old_digests:
            all_match = False
            if not (name in found.incidental or own):  # an env that makes its cache again reads more for that
                changed[name] = digest
    return (
        [(f"the file {name}", old.files.get(name), now) for name, now in changed.items()],
        unread,
        all_match,
    )


def _digest_now(name: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return module_digest(Path(name)) if os.path.isfile(name) else None
    return None


def _is_deleted(name: str) -> bool:
    """A file whose whole folder is missing has rather been moved, or is on another machine."""
    return not (name.startswith("${") or os.path.exists(name)) and Path(name).parent.is_dir()


def _exactly(program: Program | None) -> object:
    return program and (program.traced_by, program.operations, program.exact)


def _in_programs(old: Program, new: Program) -> list[Difference]:
    if old.operations != new.operations:
        return [("what reset and step compute", old.operations, new.operations)]
    for before, after in zip(old.constants, new.constants, strict=False):
        if any(abs(a - b) > 1e-6 * before[1] for a, b in zip(before, after, strict=True)):
            return [("the size and sums of values that reset or step reads", before, after)]
    return []


def in_steps(old: FirstSteps, new: FirstSteps) -> list[Difference]:
    """Returns what first differs by more than rounding, if anything does."""
    for seed, episodes in enumerate(zip(old.episodes, new.episodes, strict=False)):
        for step, (before, after) in enumerate(zip(*episodes, strict=False)):
            tolerances = {
                "the reward": 1e-4 * abs(before[0]) + 1e-6,
                "the ending (1 terminated, 2 truncated)": 0,
                "the size of the observation": 1e-3 * before[2] + 1e-6,
                "a weighted sum of the observation": 1e-3 * before[2] + 1e-6,
            }
            for (what, tolerance), a, b in zip(tolerances.items(), before, after, strict=True):
                if abs(a - b) > tolerance:
                    return [(f"{what} at step {step} after reset(seed={seed})", a, b)]
    return []
