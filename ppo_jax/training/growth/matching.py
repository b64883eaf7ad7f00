"""Finds where each element of an old space lies in a new one, or says how the user can state it."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from gymnasium.spaces import Box

from ppo_jax.config.places import parse_places
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.parts import Element, Part

Match = dict[Element, Element]  # from old to new
Parts = Mapping[str, Part]


class NoPlace(UsageError):
    """Says that an old part is gone from the new space, or has shrunk."""


def match(
    old: Parts, new: Parts, stated: Mapping[str, str], setting: str, optional: Iterable[str] = ()
) -> Match:
    """Returns the new place of each old element.

    A part goes where `stated` says, or else to the part of its name, or, if it was the whole space, to the
    only part that is like it. In a longer part, the old values come first.

    Args:
        setting: The name of the setting that gave `stated`.
        optional: Old parts that are left out if they have no place.
    """
    found: Match = {}
    for name, part in sorted(old.items(), key=lambda item: (item[0] not in stated, item[0] not in new)):
        key = f"{setting}.{name}"
        with contextlib.suppress(*[NoPlace] * (name in optional)):
            if name in stated:
                found |= _as_stated(part, new, stated[name], key)
            elif part.size:
                taken = {x.leaf for x in found.values()}
                target = new.get(name) or _only_one_like(
                    part, [x for x in new.values() if x.name not in taken], key
                )
                found |= _placed(part, [(target, i) for i in _leading_places(part, target, key)], key)
    if len(set(found.values())) < len(found):
        twice = next(x for x, y in itertools.pairwise(sorted(found.values(), key=str)) if x == y)
        raise UsageError(
            f"Two of the old values would both go to {twice.leaf}[{twice.place}]. Give each its own place "
            f"in {setting}."
        )
    return found


def refuse_unknown(stated: Iterable[str], old: Parts, setting: str) -> None:
    for name in stated:
        if name not in old:
            raise UsageError(f"{setting}.{name} is not a leaf of the old policy. {suggest(name, old)}")


def described(elements: Iterable[Element], parts: Parts) -> str:
    """Writes the values of some elements as the setting `grow` takes them, as in `obs.a + obs.b[0:2, 5]`."""
    pieces = []
    values = dict.fromkeys((x.leaf, x.place) for x in elements)
    for leaf, own in itertools.groupby(values, lambda value: value[0]):
        places = [place for _, place in own]
        pieces.append(leaf if places == list(range(parts[leaf].size)) else f"{leaf}[{_as_slices(places)}]")
    return " + ".join(pieces)


def _as_slices(places: Sequence[int]) -> str:
    runs = [[x for _, x in run] for _, run in itertools.groupby(enumerate(places), lambda x: x[1] - x[0])]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs)


def _is_readable_as(part: Part, other: Part) -> bool:
    return (part.kind, part.reading) == (other.kind, other.reading)


def _only_one_like(part: Part, free: Sequence[Part], key: str) -> Part:
    """Returns the part that a whole space has become. A key that is gone may be another sensor now."""
    readable = [x for x in free if _is_readable_as(part, x)]
    if sum(x.size for x in readable) < part.size:
        readable = []
    same_shape = [x for x in readable if x.shape == part.shape]
    alike = [x for x in same_shape if _ranges(x) == _ranges(part)] or same_shape
    if len(alike) == 1 and "." not in part.name:
        return alike[0]
    if names := [x.name for x in alike or readable]:
        raise NoPlace(
            f"The env has no {part.name}, and it is not clear whether that has become "
            f"{' or '.join(names[:8])}. Say where it is, as in {key}={names[0]}."
        )
    raise NoPlace(f"The env has no {part.name}, which was {part}.")


def _ranges(part: Part) -> list[object]:
    """Returns what tells the values of a vector apart: their bounds, or their choices."""
    if part.kind == "choices":
        return list(part.choices())
    if part.kind == "numbers" and isinstance(part.leaf, Box):
        return list(zip(part.leaf.low.ravel().tolist(), part.leaf.high.ravel().tolist(), strict=True))
    return [None] * part.size


def _leading_places(old: Part, new: Part, key: str) -> Sequence[int]:
    """Returns the places of the old values if new ones follow them along each axis."""
    _require_readable(old, new)
    if old.size == new.size and (old.shape == new.shape or len(old.shape) != len(new.shape)):
        return range(old.size)
    shape = old.shape or (1,)
    if len(shape) != len(new.shape) or any(np.greater(shape, new.shape)):
        hint = f" If its values are all still there, say where, as in {key}={new.name}[0:{old.size}]."
        raise NoPlace(f"{old.name} was {old}, and is now {new}.{hint * (new.size >= old.size)}")
    places = np.arange(new.size).reshape(new.shape)[tuple(map(slice, shape))].ravel().tolist()
    was, now = _ranges(old), _ranges(new)
    if was != [now[i] for i in places] and (others := _in_order_among(was, now)):
        raise UsageError(
            f"{old.name} has grown from {old.size} to {new.size} values, and their ranges suggest that the "
            "new ones are not at the end. Say where the old ones are: perhaps "
            f"{key}={new.name}[{_as_slices(others)}], or {key}={new.name}[{_as_slices(places)}] if they do "
            "come first."
        )
    return places


def _in_order_among(items: Sequence[object], among: Sequence[object]) -> list[int] | None:
    """Returns the first places at which `among` has all the items in their order, if it does."""
    left = iter(enumerate(among))
    places = [next((i for i, x in left if x == item), -1) for item in items]
    return None if -1 in places else places


def _require_readable(old: Part, new: Part) -> None:
    if not _is_readable_as(old, new):
        raise NoPlace(f"{old.name} was {old}, and {new.name} is now {new}, which other weights read.")


def _as_stated(old: Part, new: Parts, text: str, key: str) -> Match:
    places = list[tuple[Part, int]]()
    for leaf, slices in parse_places(text):
        if not (target := new.get(leaf)):
            raise UsageError(f"{key} names {leaf}, which the env does not have. {suggest(leaf, new)}")
        _require_readable(old, target)
        if old.kind == "choices" and old.shape == target.shape == () and slices:
            return _with_choices(old, target, slices, key)
        if any(own.start < 0 or own.stop > target.size for own in slices):
            raise UsageError(f"{key}={text} leaves {leaf}, whose values count from 0 to {target.size - 1}.")
        indices: Iterable[int] = itertools.chain(*slices) if slices else range(target.size)
        if not slices and target.size > old.size:
            indices = _leading_places(old, target, key)
        places += [(target, i) for i in indices]
    if len(places) != old.size:
        raise UsageError(f"{key}={text} gives {len(places)} places, and {old.name} had {old.size} values.")
    if old.reading and len({target.name for target, _ in places}) > 1:
        raise UsageError(f"{key}={text} splits {old}, which one encoder reads. Give it one leaf.")
    return _placed(old, places, key)


def _with_choices(old: Part, new: Part, slices: Sequence[range], key: str) -> Match:
    """Reads the brackets after a Discrete, which say what each old choice has become."""
    (was,), (now,) = old.choices(), new.choices()
    if sum(map(len, slices)) != len(was) or not all(x[0] in now and x[-1] in now for x in slices):
        raise UsageError(f"{key} must give {len(was)} choices of {new.name}, from {now[0]} to {now[-1]}.")
    choices = itertools.chain(*slices)
    return {x: Element(new.name, 0, choice) for x, choice in zip(old.elements(), choices, strict=True)}


def _placed(old: Part, places: Sequence[tuple[Part, int]], key: str) -> Match:
    """Returns the match for a place of each value. A choice keeps its number."""
    if old.kind == "choices":
        choices = {target.name: target for target, _ in places}
        ranges = {name: target.choices() for name, target in choices.items()}
        for was, (target, i) in zip(old.choices(), places, strict=True):
            if was[0] not in (now := ranges[target.name][i]) or was[-1] not in now:
                places_now = "..." if target.shape else f"{now[0]}:{now[0] + len(was)}"
                hint = f" If they have only moved, say where, as in {key}={target.name}[{places_now}]."
                raise NoPlace(
                    f"{old.name} was {old}, and {target.name} is now {target}, which lacks some of those "
                    f"choices.{hint * bool(target.shape or len(now) >= len(was))}"
                )
    return {x: Element(places[x.place][0].name, places[x.place][1], x.choice) for x in old.elements()}
