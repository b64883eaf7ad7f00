"""Plays recorded episodes through C headers and through their ONNX models, each with its own memory.

All that it knows of a header is what the manual promises: its fields are the model's inputs and outputs.
"""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ppo_jax.export.runtime import Session
from ppo_jax.inference.env_config import env_settings
from ppo_jax.inference.episodes import Turn, run_episodes
from ppo_jax.inference.evaluation import Evaluation
from ppo_jax.inference.load import load_policy
from ppo_jax.spaces import Arrays

_PLAY = """
static void play_{name}(FILE *inputs, FILE *outputs) {{
    static {name}_input in;
    static {name}_output out;
    for (int step = 0; step < {steps}; step++) {{
        int starts = fgetc(inputs);
        (void)starts;
        {body}
    }}
}}
"""
_REMEMBER = """\
if (starts) memset(in.memory, 0, sizeof in.memory);
else memcpy(in.memory, out.next_memory, sizeof in.memory);"""
_MAIN = """
int main(void) {{
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    {plays}
    return fclose(outputs);
}}
"""


class Episodes(NamedTuple):
    """A model's inputs and outputs `[steps, ...]`. `starts` is true where the memory was cleared."""

    inputs: Arrays
    outputs: Arrays
    starts: np.ndarray


def in_onnxruntime(model: bytes, given: Arrays, starts: np.ndarray) -> Episodes:
    """Plays a model one step at a time. It takes its random numbers from `given`, as a header does."""
    proto = onnx.load_from_string(model)
    for node in (node for node in proto.graph.node if node.op_type.startswith("Random")):
        name = {"RandomUniformLike": "random_uniform", "RandomNormalLike": "random_normal"}[node.op_type]
        node.op_type, node.input[0] = "Identity", name
        shape = ["batch", *given[name].shape[1:]]
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    session = Session(proto.SerializeToString())
    inputs: list[Arrays] = []
    outputs: list[Arrays] = []
    for step, is_start in enumerate(starts):
        row = {name: x[step : step + 1] for name, x in given.items()}
        if "memory" in session.inputs:
            blank = np.zeros((1, *session.inputs["memory"][0]))
            row["memory"] = blank if is_start else outputs[-1]["next_memory"]
        inputs.append({name: np.asarray(row[name], dtype) for name, (_, dtype) in session.inputs.items()})
        outputs.append(session.run(inputs[-1]))
    return Episodes(_joined(inputs), _joined(outputs), starts)


def in_its_env(model: Path, run: Path, episodes: int) -> Episodes:
    """Has a deterministic model play whole episodes in its run's env."""
    policy, turns = load_policy(model), list[Turn | None]()
    with Evaluation(str(model), policy, env_settings(run, policy, None), episodes, 0).open() as match:
        run_episodes(
            match.env, match.players, episodes, 0, on_step=lambda runner, _: turns.append(runner.turn)
        )
    given = [x.obs | ({} if x.mask is None else {"action_mask": x.mask}) for x in turns if x]
    starts = np.concatenate([x.steps == 0 for x in turns if x])
    return in_onnxruntime(
        model.read_bytes(), {key: np.concatenate([x[key] for x in given]) for key in given[0]}, starts
    )


def _joined(steps: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([step[name].ravel() for step in steps]) for name in steps[0]}


def write_program(folder: Path, episodes: Mapping[str, Episodes]) -> None:
    """Writes main.c, which plays each `<name>.h` of the folder in turn, and the file of its inputs."""
    parts = ["#include <stdio.h>\n#include <string.h>\n", *(f'#include "{name}.h"\n' for name in episodes)]
    with (folder / "inputs").open("wb") as file:
        for name, (inputs, outputs, starts) in episodes.items():
            given = {key: x for key, x in inputs.items() if key != "memory"}
            body = [
                *(f"if (!fread(in.{x}, sizeof in.{x}, 1, inputs)) return;" for x in _fields(given)),
                _REMEMBER * ("memory" in inputs),
                f"{name}_act(&in, &out);",
                *(f"fwrite(out.{x}, sizeof out.{x}, 1, outputs);" for x in _fields(outputs)),
            ]
            parts.append(_PLAY.format(name=name, steps=len(starts), body="\n".join(body)))
            file.write(np.hstack([x.view(np.uint8) for x in (starts[:, None], *given.values())]).tobytes())
    parts.append(_MAIN.format(plays=" ".join(f"play_{name}(inputs, outputs);" for name in episodes)))
    (folder / "main.c").write_text("".join(parts))


def _fields(arrays: Arrays) -> list[str]:
    return [name.replace(".", "_") for name in arrays]


def run_program(folder: Path, episodes: Mapping[str, Episodes], command: Sequence[str]) -> dict[str, Arrays]:
    """Runs the compiled main.c, and returns each header's outputs."""
    subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL)
    played: dict[str, Arrays] = {}
    with (folder / "outputs").open("rb") as file:
        for name, (_, outputs, starts) in episodes.items():
            rows = np.fromfile(file, [(key, x.dtype, x.shape[1:]) for key, x in outputs.items()], len(starts))
            played[name] = {key: rows[key] for key in outputs}
        assert not file.read(), "A header's fields are larger than its model's outputs."
    return played
