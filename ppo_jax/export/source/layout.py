"""Drops the loops that no output needs, and lets temporary arrays share memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppo_jax.export.source.program import Array, Field, Index, Load, Loop, Program, Routine, with_loads


class Place(NamedTuple):
    """Where an array begins inside another."""

    array: Array
    offset: int = 0


def lay_out(
    inputs: dict[str, Field], outputs: dict[str, Field], loops: Sequence[Loop], critic_apart: bool
) -> Program:
    """Returns the program of these loops. See `translate` for `critic_apart`."""
    results = {x.array for x in outputs.values()}
    apart = {outputs["value"].array} if critic_apart and "value" in outputs else set()
    loops = _in_place(_needed(loops, results), results - apart)
    main = _needed(loops, results - apart)
    written = dict.fromkeys(loop.target.array for loop in main)
    critic = [loop for loop in loops if loop.target.array not in written]
    read = {array for loop in critic for array in loop.arrays}
    shared = [array for array in written if array in read and array not in results]
    kept = {*results, *shared}
    return Program(inputs, outputs, _routine(main, kept), _routine(critic, kept) if critic else None, shared)


def _needed(loops: Sequence[Loop], results: Collection[Array]) -> list[Loop]:
    live, needed = set(results), []
    for loop in reversed(loops):
        if loop.target.array in live:
            live.update(loop.arrays)
            needed.append(loop)
    return needed[::-1]


def _in_place(loops: Sequence[Loop], results: Collection[Array]) -> list[Loop]:
    """Where an output is a plain copy of a temporary array, computes that array in the output."""
    temporary = {loop.target.array for loop in loops} - set(results)
    places: dict[Array, Place] = {}
    others = []
    for loop in loops:
        output, source = loop.target.array, loop.arrays[-1]
        is_copy = loop.value == Load(source, loop.target.index) and source.size == output.size
        if is_copy and output in results and source in temporary and source not in places:
            places[source] = Place(output)
        else:
            others.append(loop)
    return _moved(others, places)


def _routine(loops: Sequence[Loop], kept: Collection[Array]) -> Routine:
    """Puts every array that the loops write, but for `kept`, into the one scratch array of its dtype."""
    temporary = dict.fromkeys(loop.target.array for loop in loops if loop.target.array not in kept)
    lives: dict[Array, range] = {}
    for step, loop in enumerate(loops):
        for array in filter(temporary.__contains__, loop.arrays):
            lives[array] = range(lives[array].start if array in lives else step, step + 1)
    scratch: dict[np.dtype, Array] = {}
    places: dict[Array, Place] = {}
    for array in sorted(temporary, key=lambda x: -x.size):  # the large ones first leave the fewest gaps
        pool, life = scratch.setdefault(array.dtype, Array(0, array.dtype)), lives[array]
        taken = [
            (place.offset, place.offset + other.size)
            for other, place in places.items()
            if place.array is pool and lives[other].start < life.stop and life.start < lives[other].stop
        ]
        offset = 0
        for start, end in sorted(taken):
            if start < offset + array.size:
                offset = max(offset, end)
        places[array] = Place(pool, offset)
        pool.size = max(pool.size, offset + array.size)
    return Routine(_moved(loops, places), list(scratch.values()))


def _moved(loops: Sequence[Loop], places: Mapping[Array, Place]) -> list[Loop]:
    def move(load: Load) -> Load:
        array, offset = places.get(load.array, Place(load.array))
        return replace(load, array=array, index=Index(load.index.offset + offset, load.index.strides))

    return [Loop(loop.sizes, move(loop.target), with_loads(loop.value, move)) for loop in loops]
