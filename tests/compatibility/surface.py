"""Prints the part of ppo_jax's surface that the manual names, with one fact on each line.

    python -m tests.compatibility.surface > tests/compatibility/surface.txt

Run it at each release. A later release may add lines, and must keep all that the file has.
"""

import contextlib
import dataclasses
import inspect
import io
import re
import typing
from pathlib import Path

import pydantic

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.watch.server import Controls, make_app


def _parameters(name, function):
    """A parameter's position counts only where it can be given by position."""
    yield f"function {name}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        yield f"parameter {name}({parameter.name})"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"position {name}({parameter.name}) {position}"
        if parameter.default is not parameter.empty:
            default = "made for each" if "factory" in repr(parameter.default) else repr(parameter.default)
            yield f"default {name}({parameter.name}) {default}"


def python_api():
    public = {name: getattr(pj, name) for name in pj.__all__} | {"load_policy()": OnnxPolicy}
    for name, thing in public.items():
        yield f"name {name}"
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            yield from (f"base {name} {base.__name__}" for base in thing.__mro__[1:-1])
        elif inspect.isclass(thing) and not issubclass(thing, pydantic.BaseModel):
            if thing is pj.Trainer or dataclasses.is_dataclass(thing):
                yield from _parameters(name, thing)
            for member, value in inspect.getmembers(thing):
                if member == "__call__" or not member.startswith("_"):
                    is_method = inspect.isfunction(value)
                    yield from (
                        _parameters(f"{name}.{member}", value)
                        if is_method
                        else [f"attribute {name}.{member}"]
                    )


def _help(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return text.getvalue()


def commands():
    for command in re.findall(r"^  ([a-z-]+) ", _help(), re.MULTILINE):
        yield f"command {command}"
        for names in re.findall(r"^  (-\S.*?)(?:  |$)", _help(command), re.MULTILINE):
            yield from (f"flag {command} {flag}" for flag in re.findall(r"(?<!\S)--?[a-z][a-z-]*", names))


def fields(kind, model, prefix=""):
    """Yields each key, and each word that a key takes. Defaults may change, since a run stores its own."""

    def inside(annotation, key):
        if typing.get_origin(annotation) is typing.Literal:
            yield from (f"choice {key} {word}" for word in typing.get_args(annotation))
        elif inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
            yield from fields(kind, annotation, f"{key}.")
        else:
            for argument in typing.get_args(annotation):
                yield from inside(argument, key)

    for name, field in model.model_fields.items():
        yield f"{kind} {prefix}{name}"
        yield from inside(field.annotation, prefix + name)


def routes():
    for route in make_app(None, "localhost").routes:
        yield from (f"route {method} {route.path}" for method in route.methods)


def surface():
    return {
        *python_api(),
        *commands(),
        *fields("setting", pj.Config),
        *routes(),
        *fields("control", Controls),
    }


def in_manual(facts):
    """Returns the facts whose names all stand in the manual as code. development.md is no part of it."""
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.name != "development.md")]
    texts = (page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(span for text in texts for span in re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    known = set(re.findall(r"[\w-]+", code))

    def names(fact):
        kind, subject, *details = fact.split()
        return re.findall(
            r"[\w-]+", subject if kind in ("position", "default") else " ".join([subject, *details])
        )

    def is_named(fact):
        return known.issuperset(names(fact)) and (not fact.startswith("route ") or fact.split()[2] in code)

    return set(filter(is_named, facts))


if __name__ == "__main__":
    print("\n".join(sorted(in_manual(surface()))))
