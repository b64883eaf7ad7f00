"""A pytree as a flat dict of named arrays: the form in which state is saved.

Names make a checkpoint independent of the classes that held it, and let a mismatch be told by name.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np


class Mismatch(Exception):
    """Saved arrays do not fit a pytree. The message is a clause about the first that does not."""


def _name(prefix: str, path: tuple[Any, ...]) -> str:
    parts = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return prefix + ".".join(escaped(part) for part in parts)


def escaped(part: str) -> str:
    """One part of a name. Users' keys may hold dots, slashes or anything else."""
    return quote(part, safe="").replace(".", "%2E")


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def named(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Leaves without elements are left out, since orbax refuses them. Random keys become their data."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {_name(prefix, path): jax.random.key_data(x) if _is_key(x) else x for path, x in leaves if x.size}


def check(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
    """Raises `Mismatch` unless the arrays under `prefix` are just those of `like`. orbax would cast."""
    wanted = jax.eval_shape(lambda tree: named(tree, prefix), like)
    saved = {name: array for name, array in arrays.items() if name.startswith(prefix)}
    # A layer says more to the reader than the optimizer's flat vector does.
    for name in sorted({*wanted, *saved}, key=lambda name: (".weights." not in name, name)):
        was, now = _described(saved.get(name)), _described(wanted.get(name))
        if was != now:
            shown = re.sub(r"^learners\.([^.]*)\.weights\.(params\.)?", r"behavior \1's ", name)
            raise Mismatch(f"{unquote(shown)} is {was} in the checkpoint, and {now} in this run")


def _described(x: Any) -> str:
    return "absent" if x is None else f"{np.dtype(x.dtype).name}{list(x.shape)}"


def filled(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """The inverse of `named`. Only the shapes and dtypes of `like` matter."""
    check(like, arrays, prefix)

    def leaf(path: tuple[Any, ...], x: Any) -> Any:
        if not _is_key(x):
            return arrays[_name(prefix, path)] if x.size else np.zeros(x.shape, x.dtype)
        kinds = []

        def data_of(key: jax.Array) -> jax.Array:
            kinds.append(jax.random.key_impl(key))  # which a mere shape does not tell
            return jax.random.key_data(key)

        data = jax.eval_shape(data_of, x)
        saved: Any = arrays[_name(prefix, path)] if x.size else np.zeros(data.shape, data.dtype)
        return jax.random.wrap_key_data(saved, impl=kinds[0])

    return jax.tree_util.tree_map_with_path(leaf, like)


def weights_prefix(behavior: str) -> str:
    return f"learners.{escaped(behavior)}.weights."


def witness_prefix(behavior: str) -> str:
    return f"witnesses.{escaped(behavior)}."
