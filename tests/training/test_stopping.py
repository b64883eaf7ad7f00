"""Signals and limits, in real processes."""

import signal
import subprocess
import time

import pytest

from bench import kill
from ppo_jax.training.signals import Aborted, Signals
from tests.training import small

HANG = "lambda *_: (print('hanging'), time.sleep(600))"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_exports_and_exits(tmp_path, number):
    process = small.launch(small.command(run := tmp_path / "run", **small.ENDLESS))
    while not (run / "metrics.jsonl").exists() or not (run / "metrics.jsonl").stat().st_size:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number and "Traceback" not in output
    assert small.steps(run) == [small.rows(run)[-1]["step"]]
    assert (run / "policy.onnx").exists() and small.record(run)["status"] == "interrupted"


def test_a_signal_does_not_wait_for_the_compiler(run):
    saved = small.steps(run)
    process = small.patched(
        run, f"from ppo_jax.training.programs import jax_env; jax_env.JaxEnvProgram._compile = {HANG}"
    )
    next(line for line in process.stdout if "hanging" in line)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert small.steps(run) == saved


def test_a_second_signal_does_not_wait_for_the_writer_and_harms_nothing(run, unbroken):
    process = small.patched(run, f"from ppo_jax.run import index; index.write_checksums = {HANG}")
    next(line for line in process.stdout if "hanging" in line)
    process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 128 + signal.SIGINT
    small.train(run)
    small.assert_same(run, unbroken)


def test_a_time_limit_stops_with_work_left(run):
    words = small.command(run, "--time-limit", "12s", "--allow-changes", **small.ENDLESS)
    assert subprocess.run(words, capture_output=True, timeout=120).returncode == 75
    assert small.steps(run)[-1] == small.rows(run)[-1]["step"]
    small.assert_tidy(run)


def test_a_few_random_kills(tmp_path):
    report = kill.experiment(tmp_path, kills=3, seed=0)
    assert report["differences"] == [] and report["invalid_models"] == []
    assert sum(report["signals"].values()) == 3 and report["models_checked"] > 0


def test_a_signal_that_lands_in_a_finalizer_is_not_lost(capfd):
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    with Signals(print) as signals, pytest.raises(Aborted), signals.aborting():
        Unlucky()
    assert signals.received == signal.SIGUSR1 and "ignored" not in capfd.readouterr().err
