"""These tests check which env a model is played in, from its metadata or from a config file."""

import math

import pytest

from ppo_jax.errors import UsageError
from ppo_jax.inference.env_config import env_settings
from tests.export.test_runtime import FLOATS, echo


def test_a_bare_model_keeps_its_infinite_settings():
    policy = echo(
        FLOATS,
        env_id="Pendulum-v1",
        env_params='{"max_speed": "inf", "range": ["-inf", 1]}',
        env_kwargs='{"g": "inf", "mode": "info", "missing": "nan"}',
        env_wrappers='[{"gymnasium.wrappers:ClipReward": {"max_reward": "inf"}}]',
    )
    settings = env_settings("model.onnx", policy, "Pendulum-v1")
    assert settings.params == {"max_speed": math.inf, "range": [-math.inf, 1]}
    assert settings.kwargs == {"g": math.inf, "mode": "info", "missing": "nan"}
    assert settings.wrappers == [{"gymnasium.wrappers:ClipReward": {"max_reward": math.inf}}]


def test_text_that_a_model_lacks_must_be_given_and_a_model_reads_no_variable():
    policy = echo(FLOATS, env_id="sim.py:make", env_kwargs='{"key": "<withheld>", "name": "${HOME}"}')
    with pytest.raises(UsageError, match=r"text in env\.kwargs\.key.*Give env\.kwargs\.key=VALUE"):
        env_settings("model.onnx", policy, "sim.py:make")
    settings = env_settings("model.onnx", policy, "sim.py:make", ["env.kwargs.key=${KEY}"])
    assert settings.kwargs == {"key": "${KEY}", "name": "$${HOME}"}


def test_a_configs_curriculum_is_not_left_out_in_silence(tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text("env: {id: CartPole-v1, params: {gravity: 5}}\n")
    assert env_settings("model.onnx", None, str(path)).params == {"gravity": 5}
    assert not capsys.readouterr().err
    path.write_text(path.read_text() + "curriculum: [{params: {force: {uniform: [5, 15]}}}]\n")
    assert env_settings("model.onnx", None, str(path)).params == {"gravity": 5}
    assert "samplers for force are not used" in capsys.readouterr().err
