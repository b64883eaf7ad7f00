"""Reads and draws random values such as `{uniform: [1, 3]}`, for curricula and sweeps."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppo_jax.config.values import format_value
from ppo_jax.errors import suggest

FORMS = {
    "uniform": "[low, high]",
    "log_uniform": "[low, high]",
    "normal": "[mean, std]",
    "choice": "[a, b, ...]",
}


class Sampler(NamedTuple):
    """A distribution over the values of one setting. A constant is a choice of one."""

    kind: str
    arguments: list[Any]

    @classmethod
    def of(cls, written: Any) -> "Sampler":
        """Parses a sampler as a config writes it. Raises ValueError with a clause that says what is wrong."""
        if not isinstance(written, Mapping):
            return cls("choice", [written])
        if len(written) != 1:
            raise ValueError(f"a sampler has one key, as in {{uniform: [1, 3]}}. {suggest('', FORMS)}")
        ((name, arguments),) = written.items()
        if (kind := name.replace("-", "_")) not in FORMS:
            raise ValueError(f"there is no sampler {format_value(name)}. {suggest(name, FORMS)}")
        is_list = isinstance(arguments, list) and len(arguments) > 0
        is_pair = (
            is_list
            and len(arguments) == 2
            and all(type(x) in (int, float) and math.isfinite(x) for x in arguments)
        )
        if not (is_list if kind == "choice" else is_pair):
            raise ValueError(f"write {{{kind}: {FORMS[kind]}}}")
        if kind == "normal" and arguments[1] < 0:
            raise ValueError("the standard deviation is negative. Write {normal: [mean, std]}")
        if kind.endswith("uniform") and arguments[0] > arguments[1]:
            raise ValueError(f"the bounds are reversed. Write {{{kind}: [{arguments[1]}, {arguments[0]}]}}")
        if kind == "log_uniform" and arguments[0] <= 0:
            raise ValueError("log_uniform takes bounds above 0")
        return cls(kind, arguments)

    def number(self, uniform: Any, normal: Any) -> Any:
        """Returns a sample of any kind but `choice`, from a draw in [0, 1) and a standard normal one."""
        if self.kind == "normal":
            mean, std = self.arguments
            return mean + std * normal
        low, high = self.arguments
        return low + (high - low) * uniform if self.kind == "uniform" else low * (high / low) ** uniform

    def draw(self, random: Any) -> Any:
        """Draws one value with the numpy Generator `random`."""
        if self.kind == "choice":
            return self.arguments[random.integers(len(self.arguments))]
        return float(self.number(random.random(), random.standard_normal()))
