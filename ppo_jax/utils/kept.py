"""Keeps compiled programs on disk by the settings that decide them, so that a later start does not trace.

jax's own cache finds a program by its lowered text, and getting that text takes most of a warm start.
"""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled, Lowered
from jaxlib import lapack

from ppo_jax.utils.cache import Entry

T = TypeVar("T")


@dataclass(frozen=True)
class Kept:
    """The results of tracing that earlier starts have left, for one set of inputs.

    Attributes:
        inputs: All that decides the results, as for a cache's `Entry`. With None, nothing is kept.
    """

    inputs: tuple[object, ...] | None

    def under(self, *inputs: object) -> "Kept":
        """Returns the results that depend on these inputs too."""
        return self if self.inputs is None else Kept((*self.inputs, *inputs))

    def value(self, name: str, compute: Callable[[], T]) -> T:
        """Returns what `compute` gives, or gave at an earlier start if pickle could store it."""
        if self.inputs is None:
            return compute()
        entry = Entry(name, self.inputs)
        if (data := entry.read()) is not None:
            return pickle.loads(data)
        value = compute()
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            entry.write(pickle.dumps(value))
        return value

    def program(
        self, name: str, lower: Callable[[], Lowered], options: Mapping[str, Any] | None = None
    ) -> Callable[[], Compiled]:
        """Loads a program, or else traces it. Returns a function that gives it compiled, on any thread.

        The settings lead to a digest of the lowered program, and that to the machine code. So a changed
        setting compiles only the programs that it changes.
        """
        options = dict(options or {})
        if self.inputs is None:
            return functools.partial(lower().compile, options)
        pointer = Entry(name, self.inputs, options)
        if (digest := pointer.read()) and (known := _load(Entry("program", digest))):
            return _ready(known)
        lowered = lower()
        text = lowered.as_text()
        digest = hashlib.sha256(repr((text, _interface(lowered), options)).encode()).digest()
        pointer.write(digest)
        if loaded := _load(entry := Entry("program", digest)):
            return _ready(loaded)
        _leave_jax_cache()
        return functools.partial(_compile_and_store, lowered, options, entry, "lapack_" in text)


NOTHING_KEPT = Kept(None)


def _ready(compiled: Compiled) -> Callable[[], Compiled]:
    return lambda: compiled


def _interface(lowered: Lowered) -> tuple[object, ...]:
    """Returns a program's arguments and results, and the names of the arguments that jax has not dropped."""
    signature = lowered.as_text(debug_info=True).partition("@main(")[2].partition("\n")[0]
    return lowered.args_info, lowered.out_info, re.findall(r'loc\("(.*?)"\)', signature)


def _leave_jax_cache() -> None:
    """Turns jax's cache off. A CPU program that comes from there lacks its machine code when stored again."""
    if jax.config.values["jax_enable_compilation_cache"]:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _compile_and_store(
    lowered: Lowered, options: dict[str, Any], entry: Entry, uses_lapack: bool
) -> Compiled:
    compiled = lowered.compile(options)
    with contextlib.suppress(Exception):  # jax, XLA and pickle each refuse some programs in their own way
        entry.write(pickle.dumps((uses_lapack, serialize_executable.serialize(compiled))))
    return compiled


def _load(entry: Entry) -> Compiled | None:
    if (data := entry.read()) is None:
        return None
    with contextlib.suppress(Exception):  # whatever the cause, compiling is the way out
        uses_lapack, serialized = pickle.loads(data)
        if uses_lapack:  # lowering loads LAPACK, and a call without it crashes the process
            lapack.prepare_lapack_call("geqrf_ffi", np.dtype(np.float32))
        return serialize_executable.deserialize_and_load(*serialized)
    return None
