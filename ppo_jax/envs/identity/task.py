"""What a run stores of its task. It holds digests, numbers and the names of files, and no text of theirs."""

import hashlib

import pydantic

Steps = list[list[list[float]]]  # [episode, step]: the reward, the ending, and two sums of the observation


class _Part(pydantic.BaseModel, frozen=True, extra="allow"):
    """Keys that a later release has added are kept."""


class Program(_Part, frozen=True):
    """The traced `reset` and `step` of a JAX env.

    Attributes:
        traced_by: Programs are compared only while this is the same.
        constants: A summary of each array, which allows for another machine's rounding.
        exact: A digest of those arrays. None if the program calls Python, and so is not all of the env.
    """

    traced_by: str
    operations: str
    constants: list[list[float]]
    exact: str | None


class FirstSteps(_Part, frozen=True):
    """What a host env gives for fixed seeds and actions. `libraries` may decide its random numbers."""

    libraries: str
    episodes: Steps


class Parent(_Part, frozen=True):
    """A checkpoint that a run has started from. `alias` is `RUN_ID/latest` or `RUN_ID/best`, if so named."""

    weights: str
    alias: str | None


class Task(_Part, frozen=True):
    """All that is known of a task, beside its settings and its spaces.

    Attributes:
        files: A digest of each file that defines it, by name. None for a run of 0.1.0.
        older_digests: What such a run has instead, of the `env` and of each `encoder of BEHAVIOR`.
        written: The `paths.marks` of files that the env writes itself, which never count.
        facts: Other things that must stay the same, by their name in messages.
        can_be_tried: Whether a copy of the env could be made just to look at it.
        program, steps: None where copies of the env differ from each other.
        parents: By the argument or setting that named each.
    """

    files: dict[str, str] | None = None
    older_digests: dict[str, str] = {}
    written: list[str] = []
    facts: dict[str, int | str | None] = {}
    can_be_tried: bool = False
    program: Program | None = None
    steps: FirstSteps | None = None
    parents: dict[str, Parent] = {}


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
