"""These tests check which env a model is played in, from its metadata or from a config file."""

import math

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


def test_a_configs_curriculum_is_not_left_out_in_silence(tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text("env: {id: CartPole-v1, params: {gravity: 5}}\n")
    assert env_settings("model.onnx", None, str(path)).params == {"gravity": 5}
    assert not capsys.readouterr().err
    path.write_text(path.read_text() + "curriculum: [{params: {force: {uniform: [5, 15]}}}]\n")
    assert env_settings("model.onnx", None, str(path)).params == {"gravity": 5}
    assert "samplers for force are not used" in capsys.readouterr().err
