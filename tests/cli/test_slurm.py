"""The scripts of docs/slurm.md, with mocks of `srun` and `scontrol`."""

import re
import subprocess
from pathlib import Path

import pytest

from ppo_jax import train
from ppo_jax.utils.units import parse_duration

ONE_GPU, SEVERAL_NODES = re.findall(r"#!/bin/bash\n.*?(?=```)", Path("docs/slurm.md").read_text(), re.DOTALL)
each_script = pytest.mark.parametrize("script", [ONE_GPU, SEVERAL_NODES], ids=["one_gpu", "several_nodes"])


def sbatch_options(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", script, re.MULTILINE))


def train_arguments(script):
    return train._parser().parse_intermixed_args(re.search(r"ppo_jax\.train (.*)", script)[1].split())


@each_script
@pytest.mark.parametrize(("status", "requeued"), [(75, "requeue 7\n"), (0, ""), (1, ""), (143, "")])
def test_a_script_requeues_only_for_the_time_limit(script, status, requeued):
    mocks = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7\n'
    done = subprocess.run(["bash", "-c", mocks + script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, requeued)


@each_script
def test_the_trainer_stops_before_slurm_ends_the_job(script):
    assert parse_duration(train_arguments(script).time_limit) < parse_duration(sbatch_options(script)["time"])


def test_several_nodes_get_a_task_for_each_gpu_and_let_all_tasks_exit():
    options = sbatch_options(SEVERAL_NODES)
    assert [name for name in options if name.startswith("gpus")] == ["gpus-per-node"]
    assert options["gpus-per-node"] == options["ntasks-per-node"]
    assert train_arguments(SEVERAL_NODES).launcher == "slurm" and "srun --kill-on-bad-exit=0" in SEVERAL_NODES


def test_the_launcher_without_srun_asks_for_it(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    monkeypatch.delenv("JAX_COORDINATOR_ADDRESS", raising=False)
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)  # as in a new process
    assert train.main(["--launcher", "slurm"]) == 2
    assert "Put srun before the command" in capsys.readouterr().err
