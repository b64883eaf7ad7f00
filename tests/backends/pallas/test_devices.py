"""This test trains with the interpreted kernels on two devices. Run as a script, it is that training."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np

from ppo_jax.backends import self_check
from ppo_jax.config.schema import Config
from tests.training import in_memory


def one_iteration(**settings):
    config = Config(
        env={"id": "Pendulum-v1", "num_envs": 16, "max_episode_steps": 3},
        network={"hidden": [8]},
        # With no clipping, Adam's first moment has the scale of the raw gradients.
        ppo={"rollout_steps": 4, "minibatches": 2, "epochs": 2, "max_grad_norm": None},
        eval={"enabled": False},
        **settings,
    )
    with mock.patch.object(self_check, "require_agreement"):  # it has its own tests, and takes seconds
        setup = in_memory.build(config)
    assert (setup.backend_names()["agent"], setup.mesh.collectives.count) == (config.kernels, config.devices)
    program = in_memory.started(setup)
    program.advance(1)
    return program.snapshot()[0]


def test_two_devices_with_the_kernels_end_where_one_with_xla_does(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run(
        [sys.executable, "-m", "tests.backends.pallas.test_devices", tmp_path], env=environment, check=True
    )
    fused, xla = (np.load(tmp_path / f"{name}.npz") for name in ("fused", "xla"))
    assert list(fused) == list(xla) and np.abs(xla["learners.agent.adam.mu"]).max() > 0.01
    for name, expected in xla.items():
        gap = np.linalg.norm(fused[name].astype(float) - expected)
        assert gap <= 0.02 * np.linalg.norm(expected), name


if __name__ == "__main__":
    np.savez(f"{sys.argv[1]}/fused.npz", **one_iteration(kernels="fused", devices=2, unroll=2))
    np.savez(f"{sys.argv[1]}/xla.npz", **one_iteration(kernels="xla", devices=1))
