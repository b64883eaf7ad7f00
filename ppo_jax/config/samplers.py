"""A value that is drawn at random, written as `{uniform: [1, 3]}`. Curricula and sweeps share these."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppo_jax.config.values import quoted
from ppo_jax.errors import suggest

_FORMS = {
    "uniform": "[low, high]",
    "log_uniform": "[low, high]",
    "normal": "[mean, std]",
    "choice": "[a, b, ...]",
}


class Sampler(NamedTuple):
    """A constant is a choice of one."""

    kind: str
    arguments: list[Any]

    @classmethod
    def of(cls, written: Any) -> "Sampler":
        """Raises ValueError, with a clause that says what is wrong."""
        if not isinstance(written, Mapping):
            return cls("choice", [written])
        if len(written) != 1:
            raise ValueError(f"a sampler has one key, as in {{uniform: [1, 3]}}. {suggest('', _FORMS)}")
        ((name, given),) = written.items()
        if (kind := name.replace("-", "_")) not in _FORMS:
            raise ValueError(f"there is no sampler {quoted(name)}. {suggest(name, _FORMS)}")
        is_list = isinstance(given, list) and len(given) > 0
        is_pair = (
            is_list and len(given) == 2 and all(type(x) in (int, float) and math.isfinite(x) for x in given)
        )
        if not (is_list if kind == "choice" else is_pair):
            raise ValueError(f"write {{{kind}: {_FORMS[kind]}}}")
        if kind == "normal" and given[1] < 0:
            raise ValueError("the standard deviation is negative. Write {normal: [mean, std]}")
        if kind.endswith("uniform") and given[0] > given[1]:
            raise ValueError(f"the bounds are reversed. Write {{{kind}: [{given[1]}, {given[0]}]}}")
        if kind == "log_uniform" and given[0] <= 0:
            raise ValueError("log_uniform takes bounds above 0")
        return cls(kind, given)

    def number(self, uniform: Any, normal: Any) -> Any:
        """For all kinds but `choice`, from a draw in [0, 1) and a standard normal one."""
        a, b = self.arguments
        if self.kind == "normal":
            return a + b * normal
        return a + (b - a) * uniform if self.kind == "uniform" else a * (b / a) ** uniform

    def draw(self, random: Any) -> Any:
        """With a numpy Generator."""
        if self.kind == "choice":
            return self.arguments[random.integers(len(self.arguments))]
        return float(self.number(random.random(), random.standard_normal()))
