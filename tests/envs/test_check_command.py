import subprocess
import sys
from pathlib import Path

import pytest

from ppo_jax.check import main

SOURCE = """
import gymnasium as gym
import ppo_jax as pj

class Flat(pj.Env):
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = 5
    default_params = {"level": 0.5}

    def __init__(self, size=1):
        self.observation_space = gym.spaces.Box(0.0, 1.0, (size,))

    def reset(self, key, params):
        return 0, pj.TimeStep([params["level"]])

    def step(self, key, state, action, params):
        return state, pj.TimeStep([params["level"]], reward=action)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/flat.py").write_text(SOURCE)
    (tmp_path / "sub/flat.yaml").write_text("env: {id: flat.py:Flat, params: {level: 2}}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_warnings_alone_pass(capsys):
    assert main(["sub/flat.py:Flat"]) == 0
    assert capsys.readouterr().out.endswith("flat.py:Flat: 1 warning.\n")


def test_errors_fail_and_overrides_reach_the_env(capsys):
    assert main(["sub/flat.py:Flat", "--steps", "5", "env.kwargs.size=3"]) == 1
    assert "its space has shape (3,)" in capsys.readouterr().out


def test_a_config_names_the_env_and_its_params(capsys):
    assert main(["sub/flat.yaml"]) == 1
    assert "obs[0] is 2 after reset" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["Cartpole"], "Did you mean CartPole-v1?"),
        (["sub/flat.py:Flat", "env.params.levle=1"], "Did you mean level?"),
        (["sub/flat.py:Flat", "--steps", "0"], "--steps is 0"),
        (["missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_input(argv, words, capsys):
    assert main(argv) == 2
    assert words in capsys.readouterr().err


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "ppo_jax.check", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "ENV_ID" in done.stdout
    assert "argparse" in imported
    assert "jax" not in imported
