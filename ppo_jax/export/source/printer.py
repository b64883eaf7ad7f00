"""What printing loops has in common in all languages."""

import abc
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ppo_jax.export.source.program import (
    Array,
    Call,
    Expression,
    Index,
    Literal,
    Load,
    Loop,
    Program,
    Untranslatable,
    indices,
    terms,
)

SIGNATURE = "A policy that ppo_jax exported."  # in a file's first comment

OPERANDS = "abc"
_COMPARISONS = {
    "Equal": "({a} == {b})",
    "Greater": "({a} > {b})",
    "GreaterOrEqual": "({a} >= {b})",
    "Less": "({a} < {b})",
    "LessOrEqual": "({a} <= {b})",
    "Xor": "({a} != {b})",
}
_DESCRIBED = ("ppo_jax_version", "env_id", "behavior", "step", "dt", "sample", "score", "lean", "weights")
_NOTES = {
    "action_mask": "action_mask is true for each choice that is allowed.",
    "memory": "memory is all zeros when an episode starts, and after that the last next_memory.",
    "random_uniform": "Before each call, fill random_uniform with new random numbers from 0 to 1.",
    "random_normal": "Before each call, fill random_normal with new standard normal numbers.",
}


def quoted(value: object) -> str:
    """Returns JSON in printable ASCII, so that a user's text can end neither a comment nor a string.

    Nor has it a trigraph, with which C could join the next line to a comment.
    """
    return json.dumps(value).replace("?", "\\u003f").replace("\x7f", "\\u007f")


def introduction(usage: Iterable[str], program: Program, metadata: Mapping[str, object]) -> list[str]:
    """Returns the lines of a file's first comment: how to call it, and which policy it holds."""
    return [
        *usage,
        "Arrays are flat, with the last axis the fastest. A call keeps no state.",
        *(note for name, note in _NOTES.items() if name in program.inputs),
        "",
        *(f"{key}: {quoted(metadata[key])}" for key in _DESCRIBED if metadata.get(key) is not None),
    ]


class Printer(abc.ABC):
    """Prints loops as lines of code. A subclass gives the syntax of one language.

    Attributes:
        names: What the code calls each array.
        helpers: By name, the definition of each small function that the printed loops call.
    """

    indent: str
    end_of_statement: str
    end_of_block: tuple[str, ...]
    logic_forms: Mapping[str, str]
    float_forms: Mapping[str, str]

    def __init__(self) -> None:
        self.names: dict[Array, str] = {}
        self.helpers: dict[str, str] = {}
        self._locals: dict[Expression, str] = {}  # of the loop that is being printed
        self._local_count = 0

    @abc.abstractmethod
    def literal(self, value: float, dtype: np.dtype) -> str: ...

    @abc.abstractmethod
    def cast_form(self, source: np.dtype, target: np.dtype) -> str: ...

    @abc.abstractmethod
    def integer_form(self, op: str, dtype: np.dtype) -> str | None: ...

    @abc.abstractmethod
    def helper(self, name: str, call: Call, body: str) -> str:
        """Defines a function of the `OPERANDS` that returns `body`, and returns the function's full name."""

    @abc.abstractmethod
    def start_of_loop(self, counter: str, size: int) -> str: ...

    @abc.abstractmethod
    def declaration(self, name: str, dtype: np.dtype) -> str: ...

    def form(self, call: Call) -> str | None:
        """Returns an operator's code with `{a}`, `{b}` and `{c}` for its operands, or None if it has none."""
        dtype = call.operands[-1].dtype
        if call.op == "Cast":
            return "({a} != 0)" if call.dtype.kind == "b" else self.cast_form(dtype, call.dtype)
        if form := _COMPARISONS.get(call.op) or self.logic_forms.get(call.op):
            return form
        return self.float_forms.get(call.op) if dtype.kind == "f" else self.integer_form(call.op, dtype)

    def needs_helper(self, call: Call, form: str) -> bool:
        """Returns whether an operator is to be a function. It must be if it names an operand twice."""
        return any(form.count(f"{{{name}}}") > 1 for name in OPERANDS)

    def read(self, element: str, dtype: np.dtype) -> str:
        """Returns the value of an array's element."""
        return element

    def storable(self, value: str, dtype: np.dtype) -> str:
        """Returns a value as an array's element takes it."""
        return value

    def indented(self, lines: Iterable[str]) -> list[str]:
        return [textwrap.indent(line, self.indent) for line in lines]

    def loops(self, loops: Iterable[Loop]) -> list[str]:
        return [line for loop in loops for line in self._loop(loop)]

    def _loop(self, loop: Loop) -> list[str]:
        """Prints a loop, with a variable for whatever stays in place during the innermost one."""
        self._locals, before, after = {}, [], []
        is_sum = bool(loop.sizes) and _stays(loop.target)
        steady = _steady_parts(loop.value, loop.target) if loop.sizes else ()
        for part in dict.fromkeys([*[loop.target] * is_sum, *steady]):
            name, self._local_count = f"t{self._local_count}", self._local_count + 1
            before.append(self._statement(self.declaration(name, part.dtype), self._bare(part)))
            self._locals[part] = name
        if is_sum:
            lines = [self._statement(self._locals[loop.target], self._bare(loop.value))]
            after = [self._store(loop.target, self._locals[loop.target])]
        else:
            lines = [self._store(loop.target, self._bare(loop.value))]
        for depth, size in reversed(list(enumerate(loop.sizes))):
            block = [self.start_of_loop(f"i{depth}", size), *self.indented(lines), *self.end_of_block]
            lines, before, after = [*before, *block, *after], [], []
        return lines

    def _statement(self, target: str, value: str) -> str:
        return f"{target} = {value}{self.end_of_statement}"

    def _store(self, target: Load, value: str) -> str:
        return self._statement(self._element(target), self.storable(value, target.dtype))

    def _element(self, load: Load) -> str:
        row = "" if load.row is None else f" + {self._expression(load.row)} * {load.row_stride}"
        return f"{self.names[load.array]}[{_sum(load.index)}{row}]"

    def _bare(self, x: Expression) -> str:
        """Prints an expression without the parentheses that would enclose all of it."""
        text = self._expression(x)
        depths = np.cumsum([(letter == "(") - (letter == ")") for letter in text])
        return text[1:-1] if len(text) > 1 and depths[:-1].all() else text

    def _expression(self, x: Expression) -> str:
        if x in self._locals:
            return self._locals[x]
        match x:
            case Literal():
                return self.literal(x.value, x.dtype)
            case Index():
                return f"({_sum(x)})"
            case Load():
                return self.read(self._element(x), x.dtype)
        if (form := self.form(x)) is None:
            raise Untranslatable(f"{x.op} on {x.operands[-1].dtype}")
        if not self.needs_helper(x, form):
            return form.format_map(dict(zip(OPERANDS, map(self._expression, x.operands), strict=False)))
        name = f"to_{x.dtype}_from" if x.op == "Cast" else x.op.lower()
        body = form.format_map({operand: operand for operand in OPERANDS})
        function = self.helper(f"{name}_{x.operands[-1].dtype}", x, body)
        return f"{function}({', '.join(map(self._bare, x.operands))})"


def _sum(index: Index) -> str:
    parts = [
        f"i{depth}" + f" * {stride}" * (stride != 1) for depth, stride in enumerate(index.strides) if stride
    ]
    return " + ".join([str(index.offset), *parts] if index.offset or not parts else parts)


def _stays(x: Expression) -> bool:
    """Returns whether an expression reads the same places at every step of the innermost loop."""
    return not any(index.strides[-1] for index in indices(x))


def _steady_parts(x: Expression, target: Load) -> Iterator[Expression]:
    """Yields the largest parts of an expression that the innermost loop need compute only once."""
    if isinstance(x, Load | Call) and _stays(x) and target not in terms(x):
        yield x
    elif isinstance(x, Call):
        for operand in x.operands:
            yield from _steady_parts(operand, target)
