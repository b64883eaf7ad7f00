"""Prints a program as a script for Godot 4."""

import base64
import math
from collections.abc import Mapping

import numpy as np

from ppo_jax.export.source.printer import OPERANDS, SIGNATURE, Printer, introduction, quoted
from ppo_jax.export.source.program import Array, Call, Program

_LOGIC = {
    "And": "({a} and {b})",
    "Not": "(not {a})",
    "Or": "({a} or {b})",
    "Where": "({b} if {a} else {c})",
}
_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Log Sin Sinh Sqrt Tan Tanh"
_ARITHMETIC = {"Add": "({a} + {b})", "Mul": "({a} * {b})", "Neg": "(-{a})", "Sub": "({a} - {b})"}
# Max, Min and Relu pass a NaN on, as ONNX's do and maxf does not.
_FLOATS = {
    **{op: op.lower() + "({a})" for op in _SAME_NAME.split()},
    **_ARITHMETIC,
    "Abs": "absf({a})",
    "Ceil": "ceilf({a})",
    "Div": "({a} / {b})",
    "Floor": "floorf({a})",
    "Max": "({a} if {a} > {b} or is_nan({a}) else {b})",
    "Min": "({a} if {a} < {b} or is_nan({a}) else {b})",
    "Mod": "fmod({a}, {b})",
    "Pow": "pow({a}, {b})",
    "Reciprocal": "(1.0 / {a})",
    "Relu": "(0.0 if {a} < 0.0 else {a})",
    "Round": "(2.0 * roundf({a} / 2.0) if {a} - floorf({a}) == 0.5 else roundf({a}))",  # a tie goes to even
    "Sigmoid": "(1.0 / (1.0 + exp(-({a}))))",
    "Sign": "signf({a})",
}
_INTEGERS = {
    **_ARITHMETIC,
    "Abs": "absi({a})",
    "Div": "(-1 if {b} == 0 else {a} / {b})",
    "Max": "maxi({a}, {b})",
    "Min": "mini({a}, {b})",
    "Mod": "({a} if {b} == 0 else {a} % {b})",
    "Sign": "signi({a})",
}

_USAGE = (
    f"{SIGNATURE} It is plain GDScript for Godot 4.1 or later, and needs no plugin.",
    "Put the raw observation into the dictionary from blank_inputs(), call act(), and read its outputs.",
)

_CHECK_INPUTS = """\
for key in inputs:
	if not INPUTS.has(key):
		push_error("The policy has no input %s. It takes %s." % [key, ", ".join(INPUTS.keys())])
		return {}
for key in INPUTS:
	if not inputs.has(key) or len(inputs[key]) != INPUTS[key]:
		var given: int = len(inputs[key]) if inputs.has(key) else 0
		push_error("The policy needs %d numbers as %s, and was given %d." % [INPUTS[key], key, given])
		return {}"""


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type of the elements in a script's array. All integers and bools are int64."""
    return np.dtype("<f4" if dtype.kind == "f" else "<i8")


def script(program: Program, metadata: Mapping[str, object]) -> str:
    """Returns the text of a script."""
    return "\n".join(_Script(program).lines(metadata)) + "\n"


def _type(dtype: np.dtype) -> str:
    return {"f": "float", "b": "bool"}.get(dtype.kind, "int")


def _packed(dtype: np.dtype) -> str:
    return f"Packed{stored_dtype(dtype).name.title()}Array"


def _wrapped(value: str, dtype: np.dtype) -> str:
    """Returns an int as a narrower type holds it. GDScript's have 64 bits."""
    limits = np.iinfo(dtype)
    return value if dtype.itemsize == 8 else f"wrapi({value}, {limits.min}, {limits.max + 1})"


class _Script(Printer):
    indent, end_of_statement, end_of_block = "\t", "", ()
    logic_forms, float_forms = _LOGIC, _FLOATS

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        # A user's names appear only as keys, in quotes.
        self.names |= {field.array: f"input{i}" for i, field in enumerate(program.inputs.values())}
        self.names |= {field.array: f"output{i}" for i, field in enumerate(program.outputs.values())}
        self.names |= {array: f"weights{i}" for i, array in enumerate(program.constants)}
        self.names |= {array: f"{array.dtype}s" for array in program.main.scratch}

    def literal(self, value: float, dtype: np.dtype) -> str:
        if dtype.kind == "b":
            return "true" if value else "false"
        if dtype.kind != "f":
            return f"({value + 1} - 1)" if value == -(2**63) else str(value)
        if math.isfinite(value):
            return repr(value)
        return "NAN" if math.isnan(value) else "INF" if value > 0 else "-INF"

    def cast_form(self, source: np.dtype, target: np.dtype) -> str:
        if target.kind == "f" or np.can_cast(source, target):
            return _type(target) + "({a})"
        if source.kind != "f":
            return _wrapped("{a}", target)
        limits = np.iinfo(target)
        return f"(0 if is_nan({{a}}) else int(clampf({{a}}, {limits.min}.0, {limits.max}.0)))"

    def integer_form(self, op: str, dtype: np.dtype) -> str | None:
        form = _INTEGERS.get(op)
        return _wrapped(form, dtype) if form and op in _ARITHMETIC else form

    def helper(self, name: str, call: Call, body: str) -> str:
        parameters = ", ".join(
            f"{a}: {_type(x.dtype)}" for x, a in zip(call.operands, OPERANDS, strict=False)
        )
        is_integer_division = call.op == "Div" and call.dtype.kind != "f"
        lines = [*['@warning_ignore("integer_division")'] * is_integer_division, f"return {body}"]
        signature = f"static func _{name}({parameters}) -> {_type(call.dtype)}:"
        self.helpers[name] = "\n".join([signature, *self.indented(lines)])
        return f"_{name}"

    def start_of_loop(self, counter: str, size: int) -> str:
        return f"for {counter} in {size}:"

    def declaration(self, name: str, dtype: np.dtype) -> str:
        return f"var {name}: {_type(dtype)}"

    def read(self, element: str, dtype: np.dtype) -> str:
        return f"({element} != 0)" if dtype.kind == "b" else element

    def storable(self, value: str, dtype: np.dtype) -> str:
        return f"int({value})" if dtype.kind == "b" else value

    def lines(self, metadata: Mapping[str, object]) -> list[str]:
        program = self._program
        functions = [
            self._blank_inputs(),
            self._act(),
            *map(self._zeros, ("f4", "i8")),
            *self.helpers.values(),
        ]
        sizes = [
            f"{quoted(name)}: {field.array.size},  # {_type(field.array.dtype)}, shape {list(field.shape)}"
            for name, field in program.inputs.items()
        ]
        return [
            *(f"# {line}".rstrip() for line in introduction(_USAGE, program, metadata)),
            "extends RefCounted",
            "",
            '## Whether the action to take is "sampled_action", and not "action".',
            f"const SAMPLE := {quoted(bool(metadata.get('sample')))}",
            "## The size of each input.",
            "const INPUTS := {",
            *self.indented(sizes),
            "}",
            "",
            *map(self._constant, program.constants),
            *(f"\n\n{function}" for function in functions),
        ]

    def _constant(self, array: Array) -> str:
        assert array.data is not None
        dtype = stored_dtype(array.dtype)
        text = base64.b64encode(array.data.astype(dtype).tobytes()).decode()
        return f'static var _{self.names[array]} := Marshalls.base64_to_raw("{text}").to_{dtype.name}_array()'

    def _new(self, array: Array) -> str:
        return f"_{stored_dtype(array.dtype).name}_zeros({array.size})"

    def _zeros(self, code: str) -> str:
        dtype = np.dtype(code)
        body = [f"var array := {_packed(dtype)}()", "array.resize(size)", "array.fill(0)", "return array"]
        return self._function(f"_{dtype}_zeros(size: int) -> {_packed(dtype)}", body)

    def _function(self, signature: str, body: list[str]) -> str:
        return "\n".join([f"static func {signature}:", *self.indented(body)])

    def _returned(self, entries: Mapping[str, str]) -> list[str]:
        return ["return {", *self.indented(f"{quoted(key)}: {value}," for key, value in entries.items()), "}"]

    def _blank_inputs(self) -> str:
        body = self._returned({name: self._new(x.array) for name, x in self._program.inputs.items()})
        comment = "## Returns every input, filled with zeros.\n"
        return comment + self._function("blank_inputs() -> Dictionary", body)

    def _act(self) -> str:
        program, names = self._program, self.names
        written = [*program.main.scratch, *(field.array for field in program.outputs.values())]
        read = {array for loop in program.main.loops for array in loop.arrays}
        body = [
            _CHECK_INPUTS,
            *(
                f"var {names[x.array]} := {_packed(x.array.dtype)}(Array(inputs[{quoted(name)}]))"
                for name, x in program.inputs.items()
                if x.array in read
            ),
            *(f"var {names[x]} := _{names[x]}" for x in program.constants),  # a local is quicker to read
            *(f"var {names[array]} := {self._new(array)}" for array in written),
            *self.loops(program.main.loops),
            *self._returned({name: names[field.array] for name, field in program.outputs.items()}),
        ]
        comment = "## Returns the outputs for one agent, or nothing if the inputs are not those in INPUTS.\n"
        return comment + self._function("act(inputs: Dictionary) -> Dictionary", body)
