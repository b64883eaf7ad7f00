"""Prints a program as one C99 header, which is also valid C++."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.export.source.operators import COMPARISONS
from ppo_jax.export.source.printer import OPERANDS, SIGNATURE, Printer, introduction, quoted
from ppo_jax.export.source.program import Array, Call, Field, Program, Routine

_INCLUDES = ("math", "stdbool", "stdint")
# The stack that is allowed for libm and saved registers, and for the variables of each loop.
_FRAME_BYTES, _LOOP_BYTES = 1024, 16
_NUMBERS_IN_A_LINE = 8

_LOGIC = {
    "And": "({a} && {b})",
    "Not": "(!{a})",
    "Or": "({a} || {b})",
    "Where": "({a} ? {b} : {c})",
}
_LIBM = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Sin Sinh Sqrt Tan"
# Max, Min and Relu pass a NaN on, as ONNX's do and fmaxf does not.
_FLOATS = {
    **{op: op.lower() + "f({a})" for op in _LIBM.split()},
    "Abs": "fabsf({a})",
    "Add": "({a} + {b})",
    "Div": "({a} / {b})",
    "Max": "({a} > {b} || {a} != {a} ? {a} : {b})",
    "Min": "({a} < {b} || {a} != {a} ? {a} : {b})",
    "Mod": "fmodf({a}, {b})",
    "Mul": "({a} * {b})",
    "Neg": "(-{a})",
    "Pow": "powf({a}, {b})",
    "Reciprocal": "(1.0f / {a})",
    "Relu": "({a} < 0.0f ? 0.0f : {a})",
    "Round": "rintf({a})",
    "Sigmoid": "(1.0f / (1.0f + expf(-({a}))))",
    "Sign": "({a} > 0.0f ? 1.0f : {a} < 0.0f ? -1.0f : {a})",
    "Sub": "({a} - {b})",
    # libm's tanhf would take most of a small network's time. This fit of least relative error is within 4e-7
    # of it, and compilers vectorize it. The lines before the last are statements.
    "Tanh": """\
float x = fabsf({a}) > 9.0f ? copysignf(9.0f, {a}) : {a}, s = x * x;
float p = 1.0f + s * (0.1338398f + s * (3.4989961e-3f + s * (2.0661264e-5f + s * 1.34198235e-8f)));
float q = 1.0f + s * (0.467173f + s * (2.5890207e-2f + s * (3.2910384e-4f + s * 7.80473e-7f)));
float y = x * p / q;
fabsf(y) > 1.0f ? copysignf(1.0f, y) : y""",
}
# T is the type, and U its unsigned form, in which an overflow wraps around and is not undefined.
_INTEGERS = {
    "Abs": "({a} < 0 ? (T)(0 - (U){a}) : {a})",
    "Add": "(T)((U){a} + (U){b})",
    "Div": "({b} == 0 ? -1 : {b} == -1 ? (T)(0 - (U){a}) : {a} / {b})",
    "Max": "({a} > {b} ? {a} : {b})",
    "Min": "({a} < {b} ? {a} : {b})",
    "Mod": "({b} == 0 ? {a} : {b} == -1 ? 0 : {a} % {b})",
    "Mul": "(T)((U){a} * (U){b})",
    "Neg": "(T)(0 - (U){a})",
    "Sign": "(({a} > 0) - ({a} < 0))",
    "Sub": "(T)((U){a} - (U){b})",
}


def prefix_of(path: Path) -> str:
    """Returns what all names in a header begin with: the file's name, as an identifier."""
    prefix = _identifier(path.stem)
    if not prefix[0].isalpha():
        raise UsageError(
            f"The names in a header begin with the file's, and {path.name} does not begin with a letter from "
            "a to z. Give -o a name such as policy.h."
        )
    if path.stem.lower() in _INCLUDES:
        raise UsageError(f"{path.name} would hide the standard header. Give -o a name such as policy.h.")
    return prefix


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", text)


def field_names(names: Iterable[str]) -> dict[str, str]:
    """Returns the field for each of a model's inputs, or for each of its outputs.

    All begin with a word of ours, such as `obs`, so none is a keyword. Of those that would be equal, the one
    with the fewest changed characters keeps its name, and the others are numbered from 2.
    """
    plain = {name: _identifier(name) for name in names}
    fields: dict[str, str] = {}
    for name in sorted(plain, key=lambda name: sum(map(str.__ne__, name, plain[name]))):
        field, number = plain[name], 1
        while field in fields.values() or (number > 1 and field in plain.values()):
            number += 1
            field = f"{plain[name]}_{number}"
        fields[name] = field
    return {name: fields[name] for name in plain}


def stack_bytes(program: Program) -> int:
    """Returns the stack to allow for one call, without the caller's two structs."""
    loops = sum(len(routine.loops) for routine in program.routines)
    return program.scratch_bytes + _FRAME_BYTES + _LOOP_BYTES * loops


def header(program: Program, prefix: str, metadata: Mapping[str, object]) -> str:
    """Returns the text of a header whose names begin with `prefix`."""
    return "\n".join(_Header(program, prefix).lines(metadata)) + "\n"


def _type(dtype: np.dtype) -> str:
    return {"f": "float", "b": "bool"}.get(dtype.kind, f"{dtype}_t")


class _Header(Printer):
    indent, end_of_statement, end_of_block = "    ", ";", ("}",)
    logic_forms, float_forms = _LOGIC, _FLOATS

    def __init__(self, program: Program, prefix: str) -> None:
        super().__init__()
        self._program, self._prefix = program, prefix
        for struct, fields in (("in", program.inputs), ("out", program.outputs)):
            self.names |= {fields[name].array: f"{struct}->{x}" for name, x in field_names(fields).items()}
        self.names |= {array: f"{prefix}_weights_{i}" for i, array in enumerate(program.constants)}
        self.names |= {array: f"shared{i}" for i, array in enumerate(program.shared)}
        self.names |= {array: f"{array.dtype}s" for routine in program.routines for array in routine.scratch}
        if program.critic:
            self.names[program.outputs["value"].array] = "value"

    def literal(self, value: float, dtype: np.dtype) -> str:
        if dtype.kind == "b":
            return "true" if value else "false"
        if dtype.kind != "f":
            return f"{dtype.name.upper()}_MIN" if value == np.iinfo(dtype).min != 0 else str(value)
        if math.isfinite(value):
            return str(np.float32(value)) + "f"  # the fewest digits that give these bits
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"

    def cast_form(self, source: np.dtype, target: np.dtype) -> str:
        cast = f"({_type(target)}){{a}}"
        if source.kind != "f":
            return cast
        # C leaves the conversion of NaN, or of a float that does not fit, undefined.
        limits, name = np.iinfo(target), target.name.upper()
        low = f"{name}_MIN" if limits.min else "0"
        fits = f"{{a}} > {limits.min}.0f ? {cast} : {{a}} < 0 ? {low} : 0"
        return f"({{a}} >= {limits.max + 1}.0f ? {name}_MAX : {fits})"

    def integer_form(self, op: str, dtype: np.dtype) -> str | None:
        if dtype.kind != "i" or op not in _INTEGERS:
            return None
        return _INTEGERS[op].replace("T", _type(dtype)).replace("U", f"u{_type(dtype)}")

    def needs_helper(self, call: Call, form: str) -> bool:
        # Where it can see the operands, a compiler warns of a comparison that always has one result.
        return call.op in COMPARISONS or super().needs_helper(call, form)

    def helper(self, name: str, call: Call, body: str) -> str:
        name = f"{self._prefix}_{name}"
        parameters = ", ".join(f"{_type(x.dtype)} {a}" for x, a in zip(call.operands, OPERANDS, strict=False))
        *statements, result = body.splitlines()
        lines = self.indented([*statements, f"return {result};"])
        self.helpers[name] = "\n".join(
            [f"static inline {_type(call.dtype)} {name}({parameters}) {{", *lines, "}\n"]
        )
        return name

    def start_of_loop(self, counter: str, size: int) -> str:
        return f"for (int32_t {counter} = 0; {counter} < {size}; {counter}++) {{"

    def declaration(self, name: str, dtype: np.dtype) -> str:
        return f"{_type(dtype)} {name}"

    def lines(self, metadata: Mapping[str, object]) -> list[str]:
        program, prefix, macro = self._program, self._prefix, self._prefix.upper()
        functions = self._functions()  # which finds the helpers
        usage = [
            f"{SIGNATURE} It is C99 and C++, allocates nothing and needs only libm.",
            f"Put the raw observation into a {prefix}_input, call {prefix}_act, and read its output.",
        ]
        return [
            *(f"// {line}".rstrip() for line in introduction(usage, program, metadata)),
            "",
            f"#ifndef {prefix}_INCLUDED",
            f"#define {prefix}_INCLUDED",
            "",
            *(f"#include <{name}.h>" for name in _INCLUDES),
            "",
            "// The stack to allow for one call, without the caller's two structs.",
            f"#define {macro}_STACK_BYTES {stack_bytes(program)}",
            "// 1 if the action to take is sampled_action, and 0 if it is action.",
            f"#define {macro}_SAMPLE {int(bool(metadata.get('sample')))}",
            "",
            *self._struct("input", program.inputs),
            *self._struct("output", program.outputs),
            *(line for array in program.constants for line in self._constant(array)),
            "",
            *self.helpers.values(),
            *functions,
            "",
            "#endif",
        ]

    def _struct(self, kind: str, fields: Mapping[str, Field]) -> list[str]:
        members = [
            f"{self._array(fields[name].array, field)};  // {quoted(name)}, shape {list(fields[name].shape)}"
            for name, field in field_names(fields).items()
        ]
        name = f"{self._prefix}_{kind}"
        return [f"typedef struct {name} {{", *self.indented(members), f"}} {name};", ""]

    def _array(self, array: Array, name: str | None = None) -> str:
        return f"{_type(array.dtype)} {name or self.names[array]}[{array.size}]"

    def _constant(self, array: Array) -> list[str]:
        assert array.data is not None
        numbers = [self.literal(value, array.dtype) for value in array.data.tolist()]
        rows = (numbers[i : i + _NUMBERS_IN_A_LINE] for i in range(0, len(numbers), _NUMBERS_IN_A_LINE))
        return [f"static const {self._array(array)} = {{", *(f"    {', '.join(row)}," for row in rows), "};"]

    def _function(self, signature: str, routine: Routine, first: str = "", last: str = "") -> list[str]:
        scratch = [f"{self._array(array)};" for array in routine.scratch]
        body = [*scratch, first, *self.loops(routine.loops), last]
        return [f"{signature} {{", *self.indented(filter(None, body)), "}"]

    def _functions(self) -> list[str]:
        program, prefix = self._program, self._prefix
        source, result = f"const {prefix}_input *in", f"{prefix}_output *out"
        act = f"static inline void {prefix}_act({source}, {result})"
        if not program.critic:
            return self._function(act, program.main, "(void)in;")
        shared = [f"{_type(array.dtype)} *{self.names[array]}" for array in program.shared]
        actor = f"static inline void {prefix}_actor({', '.join([source, result, *shared])})"
        critic = f"static float {prefix}_critic({', const '.join([source, result, *shared])})"
        arguments = ", ".join(["in", "out", *(self.names[array] for array in program.shared)])
        calls = [
            *(f"{self._array(array)};" for array in program.shared),
            f"{prefix}_actor({arguments});",
            f"out->value[0] = {prefix}_critic({arguments});",
        ]
        return [
            *self._function(actor, program.main, "(void)in;"),
            "",
            "// Only value needs this part. A compiler that sees that nobody reads value leaves it out.",
            *_if_gnu("__attribute__((pure, noinline))"),
            *self._function(
                critic, program.critic, "float value[1];\n(void)in;\n(void)out;", "return value[0];"
            ),
            "",
            *_if_gnu("__attribute__((always_inline))"),
            f"{act} {{",
            *self.indented(calls),
            "}",
        ]


def _if_gnu(line: str) -> list[str]:
    return ["#ifdef __GNUC__", line, "#endif"]
