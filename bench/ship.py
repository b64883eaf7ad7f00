"""Whether exported source code matches its model on a board, fits there, is quick, and plays in Godot.

    python -m bench.ship [parity] [flash] [speed] [godot]

It needs the gymnax extra, Godot 4, and from Debian gcc-arm-none-eabi, libnewlib-arm-none-eabi and
qemu-system-arm.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from bench import features, headers
from bench.features import SEEDS, Claim, quietly, train_alone
from ppo_jax.export import verify
from ppo_jax.export.runtime import Session
from ppo_jax.run.logs import METRICS, read_rows
from ppo_jax.spaces import Arrays

EPISODES = 5
FLASH_BYTES, SPEED_UP = 32_000, 3
GAME_EPISODES = 8000
GAME_DECISIONS = 10  # in each episode, since every ball falls equally fast

_BREAKOUT = ("minatar_breakout", "env.num_envs=64", "total_steps=1e5", "eval.episodes=null")
NETWORKS = {
    "mlp": ("pendulum",),
    "small": (*_BREAKOUT, "network.cnn=small"),
    "resnet": (*_BREAKOUT, "network.cnn=resnet"),
    **{
        cell: ("pendulum", "total_steps=5e5", f"network.memory.cell={cell}")
        for cell in ("gru", "lstm", "mingru")
    },
}

HOST = [*shlex.split(os.environ.get("CC", "cc")), "-O2"]
CORTEX_M4 = shlex.split("arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2")
QEMU = shlex.split("qemu-system-arm -M mps2-an386 -nographic -monitor none -semihosting -kernel")

# The board starts here. It turns the FPU on, and newlib then reaches the host's files by semihosting.
_START = """
void _start(void);
static void reset(void) {
    *(volatile unsigned *)0xE000ED88 |= 0xFu << 20;
    __asm__ volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)0x20010000, reset};
"""
_FIRMWARE = """
#include "policy.h"
volatile float sensors[3];
void (*volatile send)(float);
int main(void) {
    for (;;) {
        policy_input in = {{sensors[0], sensors[1], sensors[2]}};
        policy_output out;
        policy_act(&in, &out);
        send(out.action[0]);
#ifdef READS_VALUE
        send(out.value[0]);
#endif
    }
}
"""
_LIBRARY = """
#include "policy.h"
void act(const policy_input *in, policy_output *out) { policy_act(in, out); }
void act_on_each(const policy_input *in, policy_output *out, int count) {
    for (int i = 0; i < count; i++) act(in + i, out + i);
}
"""


def _run(*words: object, folder: Path) -> str:
    return subprocess.run(
        list(map(str, words)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def _export(run: Path, name: str, *flags: str) -> headers.Episodes:
    """Writes a header and its ONNX model into the run's folder, and returns the model's episodes."""
    for suffix in (".h", ".deterministic.onnx"):
        quietly("export", run, "--deterministic", *flags, "-o", run / f"{name}{suffix}")
    return headers.in_its_env(run / f"{name}.deterministic.onnx", run, EPISODES)


def _largest_error(actual: Arrays, expected: Arrays) -> float:
    """As verification measures it: relative to an output's largest magnitude, where that exceeds 1."""
    return max(verify.gap(actual[name], x) for name, x in expected.items())


def parity(folder: Path) -> Iterator[Claim]:
    for name, words in NETWORKS.items():
        errors: dict[str, list[float]] = {"the host": [], "a Cortex-M4": []}
        for run in train_alone(folder / name, *words):
            episodes = {name: _export(run, name)}
            headers.write_program(run, episodes)
            (run / "start.c").write_text(_START)
            _run(*HOST, "main.c", "-lm", "-o", "host", folder=run)
            link = "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"
            _run(*CORTEX_M4, *link, "main.c", "start.c", "-lm", "-o", "board.elf", folder=run)
            for found, command in zip(errors.values(), (["./host"], [*QEMU, "board.elf"]), strict=True):
                outputs = headers.run_program(run, episodes, command)[name]
                found.append(_largest_error(outputs, episodes[name].outputs))
        for place, found in errors.items():
            what = f"Largest error of {name} in {EPISODES} episodes, on {place}"
            yield Claim(what, [f"{x:.1e}" for x in found], max(found) <= verify.TOLERANCE)


def flash(folder: Path) -> Iterator[Claim]:
    runs = list(train_alone(folder, "pendulum"))
    for what, flags, defines, limit in (
        ("whose caller never reads value", [], [], FLASH_BYTES),
        ("whose caller reads value", [], ["-DREADS_VALUE"], np.inf),
        ("with --lean", ["--lean"], [], FLASH_BYTES),
        ("with --lean --weights int8", ["--lean", "--weights", "int8", "--episodes", "0"], [], FLASH_BYTES),
    ):
        sizes = []
        for run in runs:
            quietly("export", run, *flags, "-o", run / "policy.h")
            (run / "main.c").write_text(_FIRMWARE)
            link = "--specs=nano.specs", "--specs=nosys.specs"
            _run(*CORTEX_M4, *link, *defines, "main.c", "-lm", "-o", "board.elf", folder=run)
            code, data = _run("arm-none-eabi-size", "board.elf", folder=run).splitlines()[1].split()[:2]
            sizes.append(int(code) + int(data))
        yield Claim(f"Bytes of flash for Pendulum, {what}", [f"{x:,}" for x in sizes], max(sizes) <= limit)


def _microseconds(run: Path) -> dict[str, float]:
    """Times one call that computes all outputs, in each way. They take turns, and each gets its median."""
    episodes = _export(run, "policy")
    (run / "library.c").write_text(_LIBRARY)
    _run(*HOST, "-shared", "-fPIC", "library.c", "-lm", "-o", "library.so", folder=run)
    library, obs = ctypes.CDLL(str(run / "library.so")), episodes.inputs["obs"]
    expected = np.hstack(list(episodes.outputs.values()))
    results = np.zeros_like(expected)
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (obs, results)]

    session, feed = Session(run / "policy.deterministic.onnx")._session, {"obs": obs[:1]}
    binding, buffers = session.io_binding(), session.run(None, feed)
    binding.bind_ortvalue_input("obs", onnxruntime.OrtValue.ortvalue_from_numpy(feed["obs"]))
    for output, buffer in zip(session.get_outputs(), buffers, strict=True):
        binding.bind_output(output.name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)

    def each(call: Callable[..., object], *args: object) -> Callable[[], float]:
        return lambda: timeit.timeit(functools.partial(call, *args), number=len(obs))

    ways = {
        "the header, from C": lambda: timeit.timeit(
            lambda: library.act_on_each(*pointers, len(obs)), number=1
        ),
        "the header, from Python by ctypes": each(library.act, *pointers),
        "onnxruntime's run": each(session.run, None, feed),
        # No Python code runs in this call, and it converts and allocates no input or output.
        "onnxruntime with bound buffers": each(session._sess.run_with_iobinding, binding._iobinding, None),
    }
    rounds = [[way() for way in ways.values()] for _ in range(51)]
    assert verify.gap(results, expected) <= verify.TOLERANCE
    return dict(zip(ways, np.median(rounds, 0) * 1e6 / len(obs), strict=True))


def speed(folder: Path) -> Iterator[Claim]:
    timings = [_microseconds(run) for run in train_alone(folder, "pendulum")]
    for way in timings[0]:
        yield Claim(f"Microseconds in one call of {way}", [f"{x[way]:.1f}" for x in timings], True)
    ratios = [x["onnxruntime with bound buffers"] / x["the header, from C"] for x in timings]
    yield Claim(
        "Times as fast as onnxruntime at its best", [f"{x:.1f}" for x in ratios], min(ratios) >= SPEED_UP
    )


def godot(folder: Path) -> Iterator[Claim]:
    game = [os.environ.get("GODOT", "godot"), "--headless", "--fixed-fps", 60, "--path", "envs/godot_catch"]
    in_training, by_model, by_script, milliseconds = [], [], [], []
    for seed, run in zip(SEEDS, train_alone(folder, "envs/godot_catch.yaml"), strict=True):
        in_training.append(read_rows(run / METRICS)[-1]["episode_return"])
        scores = features.evaluate(run, "env.kwargs.time_scale=8", "--episodes", GAME_EPISODES)
        by_model.append(scores["episode_return"])
        quietly("export", run, "-o", script := run / "policy.gd")
        flags = f"--policy={script}", f"--episodes={GAME_EPISODES}", f"--env_seed={1000 + seed}"
        began = time.perf_counter()
        by_script.append(float(_run(*game, *flags, folder=Path.cwd()).split()[-1]))
        milliseconds.append(1000 * (time.perf_counter() - began) / (GAME_EPISODES * GAME_DECISIONS))
    holds = all(own >= 0.95 * model for own, model in zip(by_script, by_model, strict=True))
    yield Claim("Return at the end of training", [f"{x:.2f}" for x in in_training], True)
    yield Claim("Return of the ONNX model, played by evaluate", [f"{x:.3f}" for x in by_model], True)
    yield Claim("Return of the script, in Godot alone", [f"{x:.3f}" for x in by_script], holds)
    yield Claim("Milliseconds for a decision, with the game", [f"{x:.2f}" for x in milliseconds], True)


if __name__ == "__main__":
    sys.exit(features.main({part.__name__: part for part in (parity, flash, speed, godot)}, __doc__))
