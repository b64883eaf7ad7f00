"""Runs headers under each compiler, and scripts in Godot or, without it, as Python."""

import array
import base64
import json
import re
import shutil
import subprocess
import types

import numpy as np

from bench import headers
from ppo_jax.export.source import runners

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"]


def in_c(folder, episodes, *flags):
    """Builds all headers into one program, without a warning as C99 or as C++, and returns their outputs."""
    headers.write_program(folder, episodes)
    for compiler, language, standard in (
        ("g++", "c++", "c++11"),
        ("clang", "c", "c99"),
        ("clang", "c++", "c++20"),
    ):
        if shutil.which(compiler):
            words = [compiler, "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only", "main.c"]
            subprocess.run(words, cwd=folder, check=True)
    subprocess.run(
        ["gcc", "-std=c99", *STRICT, *flags, "main.c", "-o", "main", "-lm"], cwd=folder, check=True
    )
    return headers.run_program(folder, episodes, ["./main"])


def in_godot(path, program, inputs):
    shaped = {name: inputs[name].reshape(-1, *field.shape) for name, field in program.inputs.items()}
    return runners.run_script(path, program, shaped)


class Packed(array.array):
    def resize(self, size):
        self.extend([99] * size)  # Godot does not promise zeros

    def fill(self, value):
        self[:] = array.array(self.typecode, [value] * len(self))


def _decoded(text):
    data = base64.b64decode(text)
    return types.SimpleNamespace(
        to_float32_array=lambda: Packed("f", data), to_int64_array=lambda: Packed("q", data)
    )


_SAME_IN_NUMPY = "acos acosh asin asinh atan atanh cos cosh exp fmod log pow sin sinh sqrt tan tanh"
_BUILT_INS = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{"absf": abs, "absi": abs, "ceilf": np.ceil, "floorf": np.floor, "clampf": np.clip, "is_nan": np.isnan},
    **{"maxi": max, "mini": min, "signf": np.sign, "signi": np.sign, "INF": np.inf, "NAN": np.nan},
    **{"true": True, "false": False, "Array": list},
    "roundf": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "wrapi": lambda x, low, high: low + (x - low) % (high - low),
    "PackedFloat32Array": lambda values=(): Packed("f", values),
    "PackedInt64Array": lambda values=(): Packed("q", values),
    "Marshalls": types.SimpleNamespace(base64_to_raw=_decoded),
}
_TO_PYTHON = {
    r"^(extends |\t@).*": "",
    r"^static func": "def",
    r"^(\t*)(?:static var|var|const) (\w+)(?: :=|: \w+ =)": r"\1\2 =",
    r": Dictionary\b| -> \w+": "",
    r" in (\d+):$": r" in range(\1):",
    r"(\w+)\.has\(key\)": r"key in \1",
    r'" % \[(.*)\]': r'" % (\1)',
    r"(\\ud[89a-f]..){2}": lambda pair: json.loads(f'"{pair[0]}"'),  # Godot joins surrogates
}


def as_python(text):
    """Returns a script's globals. Its loops and formulas are Python but for a few words.

    That checks its arithmetic, and not that Godot accepts it. Nor does Python divide integers as Godot does.
    """
    for pattern, replacement in _TO_PYTHON.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    errors = []
    exec(text, names := _BUILT_INS | {"push_error": errors.append, "errors": errors})
    return types.SimpleNamespace(**names)


def in_python(path, program, inputs):
    """Does what `in_godot` does."""
    script, rows = as_python(path.read_text()), len(next(iter(inputs.values())))
    steps = [
        script.act({key: inputs[key][row].ravel().tolist() for key in script.INPUTS}) for row in range(rows)
    ]
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def assert_same(actual, expected, label):
    assert list(actual) == list(expected), label
    for name, wanted in expected.items():
        tolerance = 1e-5 * (wanted.dtype.kind == "f")
        got = actual[name].reshape(wanted.shape)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"{label}: {name}")
