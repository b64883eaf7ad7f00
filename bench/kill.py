"""Kills a run at random moments with mixed signals, and compares its end with an unbroken run's.

python -m bench.kill [--kills 100] [--seed 0] [--env gymnasium:CartPole-v1] [--mirror]

With --mirror, the run has a mirror on a local S3 server, and its directory is often deleted after a kill.
The envs bench.flaky_envs:Flaky and bench.flaky_envs:JaxCartPole have seeded faults.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench import children, s3_server
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.run import checkpoints, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.logs import EVALUATIONS, METRICS, read_rows

BATCH = 2048
SETTINGS = [
    "cartpole",
    "total_steps=1e9",  # so that the schedules are the same wherever the comparison ends
    "env.num_envs=64",
    "ppo.rollout_steps=32",
    "logging.every_iterations=1",
    f"eval.every_steps={7 * BATCH}",
    "eval.episodes=4",
    "eval.sample=true",  # or every score would be 500, and the best checkpoint always the last
    "checkpoint.keep_last=2",
]
BLOWS = [["SIGKILL"]] * 3 + [["SIGTERM"], ["SIGINT"], ["SIGUSR1"], ["SIGHUP"], ["SIGTERM", "SIGINT"]]


class Inspector(threading.Thread):
    """Opens and runs every model that appears in a run, for as long as the run is being killed."""

    def __init__(self, run: Path) -> None:
        super().__init__(daemon=True)
        self.folder, self.done = run, threading.Event()
        self.seen: set[int] = set()
        self.invalid: list[str] = []

    def run(self) -> None:
        while not self.done.wait(0.01):
            try:
                paths = [*self.folder.glob("*.onnx"), *self.folder.glob("exports/*/*.onnx")]
            except FileNotFoundError:  # wiped
                continue
            for path in paths:
                try:
                    self._inspect(path, path.read_bytes())
                except FileNotFoundError:  # pruned
                    continue
                except (UsageError, AssertionError, KeyError) as error:
                    self.invalid.append(f"{path.name}: {error!r}")

    def _inspect(self, path: Path, model: bytes) -> None:
        if hash((path.name, model)) not in self.seen:
            self.seen.add(hash((path.name, model)))
            policy = OnnxPolicy(model, path)
            assert float(policy.metadata["parity_error"]) <= 1e-4  # past 1e-5 only by measured rounding
            assert abs(policy.outputs(np.zeros(4))["action_probs"].sum() - 1) < 1e-5
            assert not path.stem.startswith("step-") or path.stem == f"step-{policy.step}"


def _start(run: Path, *words: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "ppo_jax.train", *SETTINGS, *words, "--run-dir", str(run)]
    return children.start(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def _wait_for_new_rows(process: subprocess.Popen[str], run: Path) -> None:
    """Waits until the log grows in place. A resumed run may first download it, and then drops rows."""
    previous = None
    while process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            status = (run / METRICS).stat()
            if previous and os.path.samestat(status, previous) and status.st_size > previous.st_size:
                return
            previous = status
        time.sleep(0.005)


def _strike(
    run: Path, words: list[str], blow: list[str], chance: random.Random, start_seconds: float
) -> float:
    """Starts the trainer and ends it. Returns the seconds from the first signal to its exit."""
    process = _start(run, *words, f"checkpoint.every_steps={3 * BATCH}")
    if chance.random() < 0.25:  # while it imports, cleans up, traces or compiles
        time.sleep(chance.uniform(0.3, start_seconds))
    else:
        _wait_for_new_rows(process, run)
        time.sleep(chance.uniform(0, 1.0))
    began = time.monotonic()
    for name in blow:
        process.send_signal(signal.Signals[name])
        time.sleep(chance.uniform(0, 0.2) * (len(blow) > 1))
    try:
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()  # one that missed the signal would train on for a billion steps
    expected = [status for name in blow for status in (128 + signal.Signals[name], -signal.Signals[name])]
    has_crashed = errors.count("Traceback") > errors.count("raised an error:\n\nTraceback")  # not the env's
    if process.returncode not in expected or has_crashed:
        raise RuntimeError(f"After {blow} the trainer ended with status {process.returncode}:\n{errors}")
    return time.monotonic() - began


def _finish(run: Path, words: list[str], step: int) -> None:
    process = _start(run, *words, "--stop-at-step", str(step))
    errors = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(errors)


def differences(run: Path, other: Path) -> list[str]:
    def facts(path: Path) -> dict[str, Any]:
        arrays = checkpoints.read(RunDirectory.open(path).checkpoint())
        found: dict[str, Any] = {name: array.tobytes() for name, array in arrays.items()}
        for log in (METRICS, EVALUATIONS):
            rows = read_rows(path / log)
            found[log] = [{key: x for key, x in row.items() if "second" not in key} for row in rows]
        return found | {
            name: (path / name).read_bytes() for name in ("policy.onnx", "exports/agent/best.onnx")
        }

    ours, theirs = facts(run), facts(other)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def experiment(
    folder: Path, kills: int, seed: int, env: str = "CartPole-v1", mirror: str | None = None
) -> dict[str, Any]:
    chance, killed, unbroken = random.Random(seed), folder / "killed", folder / "unbroken"
    plain = [f"env.id={env}"]
    words = [*plain, f"checkpoint.mirror={mirror}"] if mirror else plain
    _finish(folder / "cold", plain, 1)
    began = time.monotonic()
    _finish(folder / "warm", plain, 1)
    start_seconds = time.monotonic() - began
    inspector = Inspector(killed)
    inspector.start()
    blows, seconds, wipes, cut_evaluations = [chance.choice(BLOWS) for _ in range(kills)], [], 0, 0
    for blow in blows:
        seconds.append(_strike(killed, words, blow, chance, start_seconds))
        cut_evaluations += any(c.record.evaluation_due for c in index.intact(killed / "checkpoints"))
        if mirror and chance.random() < 0.4:
            shutil.rmtree(killed, ignore_errors=True)
            wipes += 1
    _finish(killed, words, 1)  # which downloads the run, if it was wiped
    last = max((row["step"] for row in read_rows(killed / METRICS)), default=0) + 10 * BATCH
    _finish(killed, words, last)
    assert inspector.is_alive(), "The models were not checked to the end."
    inspector.done.set()
    inspector.join()
    _finish(unbroken, plain, last)
    return {
        "signals": collections.Counter("+".join(blow) for blow in blows),
        "wipes": wipes,
        "stops_with_an_evaluation_due": cut_evaluations,
        "restarts": len(RunDirectory.open(killed).record.restarts),
        "steps": last,
        "env_faults": read_rows(killed / METRICS)[-1]["env_faults"],
        "longest_exit_seconds": round(max(seconds), 2),
        "models_checked": len(inspector.seen),
        "invalid_models": inspector.invalid,
        "differences": differences(killed, unbroken),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", default="CartPole-v1", help="or gymnasium:CartPole-v1")
    parser.add_argument("--mirror", action="store_true", help="needs rclone 1.65 or later")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        mirror = None
        if args.mirror:
            server = s3_server.S3Server(Path(folder, "s3"))
            cleanup.callback(server.stop)
            os.environ.update(server.environment)
            mirror = f"s3://{s3_server.BUCKET}/killed"
        report = experiment(Path(folder), args.kills, args.seed, args.env, mirror)
    print(json.dumps(report, indent=1))
    return 1 if report["differences"] or report["invalid_models"] else 0


if __name__ == "__main__":
    sys.exit(main())
