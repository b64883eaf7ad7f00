"""Two processes on loopback, with an explicit coordinator and no cluster detection."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

from ppo_jax.cli.multihost import HEARTBEAT_SECONDS
from ppo_jax.train import main
from tests.training import small
from tests.training.small import BATCH


@contextlib.contextmanager
def pair(run, *words, second_env=None, **settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    command, env = small.command(run, *words, *flags, **settings), os.environ | {"JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    envs = env, env | (second_env or {})
    processes = [subprocess.Popen([*command, f"--process-id={i}"], env=envs[i], **pipes) for i in (0, 1)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def ended(processes, timeout=180):
    said = [process.communicate(timeout=timeout) for process in processes]
    return [process.returncode for process in processes], said


def finish(run, *words, **settings):
    with pair(run, *words, **settings) as processes:
        statuses, said = ended(processes)
    assert statuses == [0, 0], said
    return said


def wait_for_a_checkpoint(run, processes, after=0):
    while not ((run / "run.json").exists() and max(small.steps(run), default=0) > after):
        assert all(process.poll() is None for process in processes), ended(processes)
        time.sleep(0.05)


def test_a_signal_to_one_stops_both_a_kill_ends_the_other_and_a_rerun_continues_exactly(tmp_path):
    run, endless = tmp_path / "run", {"total_steps": 10**9, "eval": {"every_steps": 10 * BATCH}}
    with pair(run, **endless) as processes:
        wait_for_a_checkpoint(run, processes)
        processes[1].send_signal(signal.SIGTERM)
        statuses, said = ended(processes)
    assert statuses == [143, 143], said
    assert "2 x cpu" in said[0][0] and "Interrupted at step" in said[0][0] and "step" not in said[1][0]
    assert small.steps(run)[-1] == small.rows(run)[-1]["step"] and (run / "policy.onnx").exists()

    with pair(run, **endless) as processes:
        wait_for_a_checkpoint(run, processes, small.steps(run)[-1])
        processes[1].kill()
        statuses, said = ended(processes, timeout=2 * HEARTBEAT_SECONDS)
    assert statuses[0] != 0 and "Traceback" not in said[0][1], said

    last = f"--stop-at-step={small.steps(run)[-1] + 12 * BATCH}"
    finish(run, last, **endless)
    finish(tmp_path / "unbroken", last, **endless)
    small.assert_same(run, tmp_path / "unbroken")
    small.assert_tidy(run)


def test_host_envs_are_shared_out_and_their_episodes_resume_in_one_process(tmp_path):
    settings = {"env": {"id": "gymnasium:CartPole-v1", "workers": 0}, "total_steps": 8 * BATCH}
    small.train(alone := tmp_path / "alone", settings)
    finish(run := tmp_path / "run", f"--stop-at-step={BATCH}", **settings)
    small.train(run, settings, stop_at_step=2 * BATCH)
    said = finish(run, f"--stop-at-step={5 * BATCH}", **settings)
    assert "Replaying" not in said[0][1] and small.record(run)["process_count"] == 2
    small.train(run, settings)
    for row, expected in zip(small.rows(run), small.rows(alone), strict=True):
        assert row == pytest.approx(expected, rel=2e-3, abs=1e-5)
    np.testing.assert_equal(small.state(run)["env.seeds"], small.state(alone)["env.seeds"])


def test_bad_input_is_told_once_and_ends_both(tmp_path):
    with pair(tmp_path / "run", env={"num_envs": 7}) as processes:
        statuses, said = ended(processes)
    assert statuses == [2, 2] and "Try 6 or 8" in said[0][1] and "error" not in said[1][1]


def test_hosts_that_took_different_kernels_do_not_train(tmp_path):
    no_compiler = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with pair(tmp_path / "run", second_env=no_compiler) as processes:
        statuses, said = ended(processes)
    assert statuses == [1, 1] and not small.steps(tmp_path / "run"), said
    assert "Process 1 failed: it took the xla kernels" in said[0][1] and "no-such-compiler" in said[0][1]


@pytest.mark.parametrize(
    "flags", [["--processes=2"], ["--coordinator=here", "--processes=2", "--process-id=0"]]
)
def test_incomplete_flags_are_refused(flags):
    assert main(flags) == 2
