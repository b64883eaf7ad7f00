"""Whole runs end where XLA's do, on the interpreted kernels."""

from unittest import mock

import gymnasium
import numpy as np
import pytest

from ppo_jax.backends import self_check
from ppo_jax.backends.pallas import update
from tests.training import small


def resets_on_the_next_step():
    return gymnasium.make_vec("CartPole-v1", 8, vectorization_mode="sync")


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"id": f"{__file__}:resets_on_the_next_step", "max_episode_steps": None}},
        {
            "env": {"id": "envs/connect_four.py:ConnectFour", "max_episode_steps": None},
            "self_play": {"pool_size": 3},
        },
    ],
    ids=["vector env", "self-play"],
)
def test_an_iteration_gives_the_gradients_of_xla(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)  # it has its own tests
    # With no clipping, Adam's first moment has the scale of the raw gradients.
    ppo = {"max_grad_norm": None, "learning_rate": 1e-4}
    settings = settings | {"total_steps": small.BATCH, "ppo": ppo, "eval": {"enabled": False}}
    for kernels in ("fused", "xla"):
        small.train(tmp_path / kernels, settings | {"kernels": kernels})
    fused, xla = small.state(tmp_path / "fused"), small.state(tmp_path / "xla")
    (moment,) = (name for name in xla if name.endswith("adam.mu"))
    assert np.linalg.norm(fused[moment] - xla[moment]) < 0.02 * np.linalg.norm(xla[moment])


def test_a_run_with_muon_takes_xlas_steps_in_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    monkeypatch.setattr(update, "muon_step", spy := mock.Mock(wraps=update.muon_step))
    settings = {"total_steps": small.BATCH, "ppo": {"optimizer": "muon"}, "eval": {"enabled": False}}
    for kernels in ("fused", "xla"):
        small.train(tmp_path / kernels, settings | {"kernels": kernels})
    fused, xla = small.state(tmp_path / "fused"), small.state(tmp_path / "xla")
    assert spy.called and fused.keys() == xla.keys()
    # The steps move a weight by about 0.02.
    for name in (name for name in xla if name.startswith("learners")):
        np.testing.assert_allclose(fused[name], xla[name], rtol=1e-4, atol=1e-3)
