"""Runs a header or a script in a process of its own, on a batch of a model's inputs.

Rows go in and out through files, as the elements of each field in turn, with no padding.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ppo_jax.export.source import c, gdscript
from ppo_jax.export.source.program import Field, Program
from ppo_jax.export.verify import WrongModel
from ppo_jax.spaces import Arrays

_TIMEOUT_SECONDS = 600

_C_MAIN = """\
#include <stdio.h>

int main(void) {{
    static {prefix}_input in;
    static {prefix}_output out;
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    while ({reads}) {{
        {prefix}_act(&in, &out);
        {writes}
    }}
    return fclose(outputs);
}}
"""

_GODOT_PROJECT = "config_version=5\n[debug]\nfile_logging/enable_file_logging.pc=false\n"
_GODOT_MAIN = """\
extends SceneTree


func _init() -> void:
	var policy := load("res://policy.gd")
	var source := FileAccess.open("res://inputs", FileAccess.READ)
	var sink := FileAccess.open("res://outputs", FileAccess.WRITE)
	var inputs: Dictionary = policy.blank_inputs()
	while source.get_position() < source.get_length():
		for key in inputs:
			var bytes := source.get_buffer(inputs[key].to_byte_array().size())
			var is_float: bool = inputs[key] is PackedFloat32Array
			inputs[key] = bytes.to_float32_array() if is_float else bytes.to_int64_array()
		for output in policy.act(inputs).values():
			sink.store_buffer(output.to_byte_array())
	sink.close()
"""


class NoRunner(Exception):
    """Says why this machine cannot run a file, and how to change that."""


class _Failed(Exception):
    """Quotes the first error of a process."""


def run_header(header: Path, prefix: str, program: Program, inputs: Arrays) -> dict[str, np.ndarray]:
    """Compiles a header and returns its outputs. Raises `NoRunner`, or `WrongModel` if it is at fault."""
    reads = (f"fread(in.{x}, sizeof in.{x}, 1, inputs)" for x in c.field_names(program.inputs).values())
    writes = (
        f"fwrite(out.{x}, sizeof out.{x}, 1, outputs);" for x in c.field_names(program.outputs).values()
    )
    main = _C_MAIN.format(prefix=prefix, reads=" && ".join(reads), writes=" ".join(writes))
    compiler = _compiler()

    def build_and_run(folder: Path, source: str, *flags: str) -> None:
        (folder / "main.c").write_text(source)
        _call([*compiler, "-std=c99", "-O2", *flags, "main.c", "-o", "main.exe", "-lm"], folder)
        _call([str(folder / "main.exe")], folder)

    def run(folder: Path) -> str:
        try:
            build_and_run(folder, main, "-include", str(header.absolute()))
        except _Failed:
            try:  # CC often names a board's compiler
                build_and_run(folder, "#include <math.h>\nint main(void) { return 0; }\n")
            except _Failed as error:
                raise NoRunner(
                    f"{compiler[0]} cannot build a program that runs here ({error}). Name this machine's own "
                    "C compiler in the environment variable CC"
                ) from None
            raise
        return ""

    return _exchange(program, inputs, np.dtype, run)


def run_script(script: Path, program: Program, inputs: Arrays) -> dict[str, np.ndarray]:
    """Returns the outputs of a script in Godot. Raises as `run_header` does."""
    engine = _godot()

    def run(folder: Path) -> str:
        shutil.copyfile(script, folder / "policy.gd")
        (folder / "main.gd").write_text(_GODOT_MAIN)
        (folder / "project.godot").write_text(_GODOT_PROJECT)
        return _call([engine, "--headless", "--path", ".", "--script", "main.gd", "--quit"], folder)

    return _exchange(program, inputs, gdscript.stored_dtype, run)


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    if found := next(filter(None, map(shutil.which, named[:1] or ("cc", "gcc", "clang"))), None):
        return [os.path.abspath(found), *named[1:]]
    if named:
        raise NoRunner(f"CC names {named[0]}, which does not exist. Name a C compiler there")
    raise NoRunner("no C compiler was found. Install one, or name it in the environment variable CC")


def _godot() -> str:
    way_out = "Put Godot 4.1 or later on the PATH as `godot`, or its path in the environment variable GODOT"
    if not (found := shutil.which(os.environ.get("GODOT", "godot"))):
        raise NoRunner(f"Godot was not found. {way_out}")
    try:
        version = _call([found, "--headless", "--version"], Path.cwd()).strip().rpartition("\n")[2]
    except _Failed as error:
        raise NoRunner(f"{found} does not start ({error}). {way_out}") from None
    if not re.match(r"4\.[1-9]", version):
        raise NoRunner(f"{found} has the version {version!r:.40}. {way_out}")
    return os.path.abspath(found)


def _call(command: Sequence[str], folder: Path) -> str:
    """Runs a command in a folder, and returns all that it printed."""
    try:
        process = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Failed(str(error)) from None
    if process.returncode:
        raise _Failed(_first_error(process.stdout) or f"exit status {process.returncode}")
    return process.stdout


def _first_error(printed: str) -> str:
    return next((line.strip()[-200:] for line in printed.splitlines() if "error" in line.lower()), "")


def _exchange(
    program: Program, inputs: Arrays, stored: Callable[[np.dtype], np.dtype], run: Callable[[Path], str]
) -> dict[str, np.ndarray]:
    """Calls `run` on a folder that has the file `inputs`, and reads the file `outputs` that it leaves.

    Args:
        stored: The dtype in those files, for that of a field.
        run: Returns any messages that could explain missing outputs.
    """

    def row_type(fields: Mapping[str, Field]) -> np.dtype:
        return np.dtype([(name, stored(x.array.dtype), x.shape) for name, x in fields.items()])

    rows = np.zeros(len(next(iter(inputs.values()))), row_type(program.inputs))
    for name in program.inputs:
        rows[name] = inputs[name]
    with tempfile.TemporaryDirectory() as name:
        folder, result_type = Path(name), row_type(program.outputs)
        rows.tofile(folder / "inputs")
        (folder / "outputs").touch()
        try:
            printed = run(folder)
        except _Failed as error:
            raise WrongModel(f"it does not run ({error})") from None
        data = (folder / "outputs").read_bytes()
    if len(data) != len(rows) * result_type.itemsize:  # Godot exits with 0 after an error in a script
        raise WrongModel(f"it does not run ({_first_error(printed) or 'outputs are missing'})")
    results = np.frombuffer(data, result_type)
    return {name: results[name].astype(x.array.dtype) for name, x in program.outputs.items()}
