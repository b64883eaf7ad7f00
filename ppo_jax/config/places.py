"""Reads the settings that say where an earlier policy's inputs and outputs lie in the env's spaces."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_NUMBER = r"\s*(-?[0-9]{1,10})\s*"
_HOW = "write a leaf and perhaps its places, as in obs.state, obs[1:4], obs[0,2,5:8] or obs.a + obs.b"


def parse_places(text: str) -> list[tuple[str, list[range]]]:
    """Returns each leaf of `obs.a + obs.b[0:2,5]`, with the ranges in its brackets. Raises ValueError."""
    pieces = []
    for piece in re.split(r"\+(?=\s*(?:obs|action)\b)", text):
        if not (found := re.fullmatch(r"\s*((?:obs|action)(?:\..*?)?)\s*(?:\[([^][]*)\])?\s*", piece)):
            raise ValueError(_HOW)
        pieces.append((found[1], [] if found[2] is None else [_range(x) for x in found[2].split(",")]))
    return pieces


def _range(text: str) -> range:
    if not (found := re.fullmatch(f"{_NUMBER}(?::{_NUMBER})?", text)):
        raise ValueError(_HOW)
    if not (places := range(int(found[1]), int(found[2] or int(found[1]) + 1))):
        raise ValueError(f"{text.strip()} is empty. The second number is the one after the last place")
    return places


def _by_dotted_name(value: Any) -> Any:
    """Lets `grow.obs.position=...` name the leaf `obs.position`."""
    if not isinstance(value, dict):
        return value
    flat: dict[Any, Any] = {}
    for key, entry in value.items():
        inner = _by_dotted_name(entry)
        flat |= {f"{key}.{name}": x for name, x in inner.items()} if isinstance(inner, dict) else {key: entry}
    return flat


def _checked(text: object) -> object:
    parse_places(str(text))
    return text


# By the name of an old leaf, where its values are now.
Places = Annotated[dict[str, Annotated[str, BeforeValidator(_checked)]], BeforeValidator(_by_dotted_name)]
