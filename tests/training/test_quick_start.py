"""A command reuses what an earlier one traced, gives the same bits, and never reuses what has changed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import ppo_jax
from ppo_jax.training.program_key import kept_for
from ppo_jax.utils import devices, process
from tests.training import small

on_one_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="programs are kept for one CPU device"
)


def train(run, cwd=None, **settings):
    """Runs the command, and returns the names of the programs that it lowered and of those it compiled."""
    variables = os.environ | {"JAX_LOG_COMPILES": "1"}
    done = subprocess.run(
        small.command(run, **settings), env=variables, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    steps = "MLIR module conversion", "XLA compilation of"
    return [set(re.findall(rf"{step} jit\((.*?)\)", done.stderr)) for step in steps]


@pytest.fixture(scope="module")
def cold(unbroken, tmp_path_factory):
    """It comes after `unbroken`, which has left the same programs in jax's own cache."""
    train(run := tmp_path_factory.mktemp("cold") / "run")
    return run


@on_one_cpu
def test_a_warm_command_lowers_nothing_and_gives_the_same_bits(cold, unbroken, tmp_path):
    assert train(tmp_path / "warm") == [set(), set()]
    small.assert_same(cold, unbroken)
    small.assert_same(tmp_path / "warm", unbroken)


@on_one_cpu
def test_settings_that_are_arguments_of_a_kept_program_take_effect(cold, tmp_path):
    numbers = {"learning_rate": 0.02, "gamma": 0.9, "gae_lambda": 0.8, "clip": 0.1, "entropy_coef": 0.1}
    settings = {"seed": 5, "total_steps": 8 * small.BATCH, "ppo": numbers | {"max_grad_norm": 0.1}}
    assert train(tmp_path / "warm", **settings) == [set(), set()]
    small.train(tmp_path / "traced", settings)
    small.assert_same(tmp_path / "warm", tmp_path / "traced")


@on_one_cpu
def test_an_edited_setting_compiles_only_the_program_that_it_changes(cold, tmp_path):
    lowered, compiled = train(tmp_path / "edited", ppo={"epochs": 3})
    assert {"advance", "play"} <= lowered and compiled == {"advance"}
    assert small.rows(tmp_path / "edited") != small.rows(cold)


@on_one_cpu
def test_an_edited_built_in_env_is_traced_again(cold, tmp_path):
    package = shutil.copytree(Path(ppo_jax.__file__).parent, tmp_path / "ppo_jax")
    assert train(tmp_path / "copied", cwd=tmp_path) == [set(), set()]
    path = package / "envs/classic/cartpole.py"
    path.write_text(path.read_text().replace("reward=1.0", "reward=2.0"))
    os.utime(path, (0, 0))
    train(tmp_path / "edited", cwd=tmp_path)
    assert small.rows(tmp_path / "edited")[0]["episode_return"] == 2 * small.rows(cold)[0]["episode_return"]


@pytest.fixture
def inputs_for(monkeypatch):
    monkeypatch.setattr(process, "is_command", lambda: True)
    monkeypatch.setattr(devices, "uses_own_cache", lambda: True)
    return lambda **settings: kept_for(small.config(**settings)).inputs


@on_one_cpu
@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"id": "Acrobot-v1"}},
        {"env": {"params": {"gravity": 5}}},
        {"env": {"max_episode_steps": 20}},
        {"network": {"hidden": [9]}},
        {"network": {"activation": "elu"}},
        {"ppo": {"target_kl": 0.1}},
        {"eval": {"seed": 77}},
    ],
    ids=str,
)
def test_another_env_network_or_setting_has_another_key(inputs_for, settings):
    assert inputs_for(**settings) not in (None, inputs_for())


@on_one_cpu
@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"id": "envs/forager.py:Forager"}},
        {"env": {"id": "gymnax:CartPole-v1"}},
        {"network": {"encoder": "mine.py:Encoder"}},
        {"ppo": {"optimizer": "mine:optimizer"}},
        {"imitation": {"demos": ["demos.npz"]}},
    ],
    ids=str,
)
def test_nothing_is_kept_where_a_users_code_or_file_takes_part(inputs_for, settings):
    assert inputs_for() and inputs_for(**settings) is None


def test_nothing_is_kept_in_a_users_own_process():
    devices.prepare()
    assert kept_for(small.config()).inputs is None


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train env.id=CartPol-v1", "Did you mean CartPole-v1?"),
        ("train ppo.gama=0.9", "Did you mean ppo.gamma?"),
        ("sweep --vary env.id=[Acrobot-v1,Pendulm-v1]", "Did you mean Pendulum-v1?"),
        ("bench env.id=CartPol-v1", "Did you mean CartPole-v1?"),
    ],
)
def test_a_mistyped_name_is_refused_before_jax_is_imported(words, advice):
    command = [sys.executable, "-X", "importtime", "-m", "ppo_jax", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and advice in done.stderr
    assert re.search(r"\| +pydantic\n", done.stderr) and not re.search(r"\| +jax\n", done.stderr)


def test_tensorboard_logs_do_without_tensorboardx_own_imports_and_leave_it_usable():
    script = (
        "import sys, ppo_jax.loggers.tensorboard\n"
        "assert not {'torch', 'tensorboardX.writer'} & set(sys.modules)\n"
        "sys.modules['torch'] = None\n"
        "from tensorboardX import SummaryWriter"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
