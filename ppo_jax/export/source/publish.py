"""Writes a checkpoint's policy as a C header or as GDScript, and verifies it before it is published."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import VERIFIED_ROWS, OnnxExporter
from ppo_jax.export.source import c, gdscript, runners
from ppo_jax.export.source.printer import SIGNATURE, quoted
from ppo_jax.export.source.program import Program, Untranslatable
from ppo_jax.export.source.translate import translate
from ppo_jax.export.verify import WrongModel
from ppo_jax.run.index import Checkpoint
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files
from ppo_jax.utils.console import warn


class Size(NamedTuple):
    """How large a policy is, or may be."""

    weights: float
    scratch_bytes: float
    operations: float


class Format(abc.ABC):
    """One language, for the file at `path`."""

    name: str
    limits: Size
    has_critic_apart = False

    def __init__(self, path: Path) -> None:
        if path.is_file() and (old := path.read_bytes()) and SIGNATURE.encode() not in old[:1000]:
            raise UsageError(f"{path} is not an exported policy, and was left alone. Give -o another file.")
        self.path = path

    @abc.abstractmethod
    def text(self, program: Program, metadata: Mapping[str, object]) -> str: ...

    @abc.abstractmethod
    def run(self, file: Path, program: Program, inputs: Arrays) -> dict[str, np.ndarray]:
        """Returns the outputs of a file with that text, or raises `runners.NoRunner`."""

    @abc.abstractmethod
    def cost(self, program: Program) -> str:
        """Says what a user must budget for, beside the weights."""


class Header(Format):
    """A C header. More weights take a compiler gigabytes, and more stack would overflow a main thread's."""

    name, limits, has_critic_apart = "C header", Size(4_000_000, 4_000_000, np.inf), True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._prefix = c.prefix_of(path)

    def text(self, program: Program, metadata: Mapping[str, object]) -> str:
        for name, field in (c.field_names(program.inputs) | c.field_names(program.outputs)).items():
            if field != name.replace(".", "_"):
                warn(f"In the header, {quoted(name)} is the field {field}.")
        return c.header(program, self._prefix, metadata)

    def run(self, file: Path, program: Program, inputs: Arrays) -> dict[str, np.ndarray]:
        return runners.run_header(file, self._prefix, program, inputs)

    def cost(self, program: Program) -> str:
        return f"{c.stack_bytes(program):,} bytes of stack"


class Script(Format):
    """A script for Godot. At the limit, one call takes longer than a frame."""

    name, limits = "GDScript file", Size(1_000_000, np.inf, 1_000_000)

    def text(self, program: Program, metadata: Mapping[str, object]) -> str:
        return gdscript.script(program, metadata)

    def run(self, file: Path, program: Program, inputs: Arrays) -> dict[str, np.ndarray]:
        return runners.run_script(file, program, inputs)

    def cost(self, program: Program) -> str:
        return f"{program.operations:,} operations in one call"


FORMATS: dict[str, type[Format]] = {".h": Header, ".gd": Script}


class Published(NamedTuple):
    """What `publish` reports.

    Attributes:
        size: The weights and the `Format.cost`, in words.
        parity_error: None if this machine cannot run the file.
        why_unverified: In that case, the cause and the way out.
    """

    size: str
    parity_error: float | None
    why_unverified: str = ""


def source_of(model: bytes, form: Format, metadata: Mapping[str, object]) -> tuple[Program, str]:
    """Returns an ONNX model's program and its text. Raises `UsageError` if the format cannot hold it."""
    try:
        program = translate(model, form.has_critic_apart)
        _check_size(program, form)
        return program, form.text(program, metadata)
    except Untranslatable as operator:
        raise UsageError(
            f"The policy uses the ONNX operator {operator}, which a {form.name} cannot hold. Write the "
            "network without it, or export an .onnx file."
        ) from None


def _size(program: Program) -> Size:
    return Size(sum(x.size for x in program.constants), program.scratch_bytes, program.operations)


def _check_size(program: Program, form: Format) -> None:
    units = ("weights", "bytes of working memory", "operations in one call")
    for size, limit, unit in zip(_size(program), form.limits, units, strict=True):
        if size > limit:
            lean = "leave out the critic with --lean, " * ("value" in program.outputs)
            raise UsageError(
                f"The policy has {size:,} {unit}, and the limit for a {form.name} is {limit:,}. Export an "
                f".onnx file, {lean}or distil the policy into a smaller network."
            )


def publish(exporter: OnnxExporter, checkpoint: Checkpoint, arrays: Arrays, form: Format) -> Published:
    """Writes the file, runs that very file if this machine can, and only then renames it to `form.path`.

    Raises `WrongModel` if it does not act as the policy does.
    """
    weights = exporter.weights(arrays)
    stored = exporter.stored_weights(weights)
    program, text = source_of(exporter.model_bytes(stored), form, exporter.metadata(checkpoint))
    exporter.check_code_unchanged(checkpoint, arrays)
    size = f"{_size(program).weights:,} weights, {form.cost(program)}"
    with files.publishing(form.path) as draft:
        draft.write_bytes(text.encode("ascii"))
        try:
            inputs = exporter.verification_inputs(arrays, checkpoint.record.iteration)
            outputs = form.run(draft, program, inputs | random_inputs(program, VERIFIED_ROWS))
            errors = exporter.errors(lambda _: outputs, weights, stored, inputs)
        except runners.NoRunner as cause:
            return Published(size, None, str(cause))
        except WrongModel as mismatch:
            raise WrongModel(
                f"The {form.name} of step {checkpoint.step} was not published: {mismatch}."
            ) from None
    return Published(size, errors["parity_error"])


def random_inputs(program: Program, rows: int) -> dict[str, np.ndarray]:
    """Returns seeded values for the inputs that a caller is to fill with random numbers."""
    rng = np.random.default_rng(0)
    return {
        name: draw(size=(rows, *program.inputs[name].shape)).astype(np.float32)
        for name, draw in (("random_uniform", rng.uniform), ("random_normal", rng.normal))
        if name in program.inputs
    }
