"""What a person types and sees."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import ppo_jax as pj
from bench.scores import score
from ppo_jax.__main__ import main
from ppo_jax.config.load import preset_names
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.loggers.curves import read_curves
from tests.training import small
from tests.training.small import BATCH


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ppo.gama=0.9"], "gamma"),
        (["cartpol"], "Did you mean cartpole?"),
        (["env.id=Cartpole-v1"], "Did you mean CartPole-v1?"),
        (["ppo.minibatches=7"], "Try 4 or 8"),
        (["env.num_envs=16777216", "ppo.rollout_steps=64", "network.hidden=[4096]"], "GiB of memory"),
        (["--time-limit", "soon"], "soon"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_print_config_gives_a_config_with_every_size_chosen(tmp_path, capsys):
    assert main(["train", "pendulum", "--print-config", "total_steps=1e7"]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    config = pj.load_config(tmp_path / "printed.yaml")
    assert (config.total_steps, config.ppo.std_half_life) == (10**7, 200) and config.ppo.minibatches


def test_every_preset_loads_and_every_setting_is_documented():
    assert all(pj.load_config(name).env.id for name in preset_names())
    manual = Path("docs/settings.md").read_text()
    full = Config(
        network={"memory": {"size": 1}}, logging={"wandb": {"project": "x"}}, self_play={"pool_size": 1}
    )
    assert [key for key in dotted(full.model_dump()) if f"`{key}`" not in manual] == []


def test_status_says_what_a_rerun_would_do_and_changes_nothing(run, capsys):
    (run / f"checkpoints/{13 * BATCH}/SHA256SUMS").write_text("")
    (run / f"exports/agent/step-{12 * BATCH}.onnx").unlink()
    before = small.contents(run)
    assert main(["status", str(run)]) == 0
    said = capsys.readouterr().out
    assert (
        "set aside the damaged checkpoint 3328, then export step 3072, then continue from step 3,072" in said
    )
    assert small.contents(run) == before


def test_a_plot_has_one_line_a_run_and_a_mean_for_seeds(run, unbroken, tmp_path):
    small.train(run)
    small.train(other := tmp_path / "other", {"seed": 1})
    assert len(read_curves([unbroken, other], "episode_return", False)) == 1
    assert main(["plot", str(run), str(other), "-o", str(tmp_path / "a.png"), "--x", "time"]) == 0
    assert Image.open(tmp_path / "a.png").width > 500
    assert main(["plot", str(run), "-o", str(tmp_path / "a.svg")]) == 0
    assert "restart" in (tmp_path / "a.svg").read_text()


def test_bench_recommends_one_of_the_counts_that_it_timed(tmp_path, capsys):
    config = small.command(tmp_path / "run")[3]
    assert main(["bench", config, "--envs", "8", "--seconds", "0.2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["recommended"] == 8 and report["trials"][0]["steps_per_second"] > 0


def test_a_run_moves_between_the_fused_kernels_and_xla(run):
    small.train(run, {"kernels": "fused"}, stop_at_step=14 * BATCH)
    assert small.record(run)["kernels"] == "fused"
    fused = small.rows(run)[-1]
    shutil.rmtree(run / f"checkpoints/{14 * BATCH}")
    small.train(run, {"kernels": "xla"}, stop_at_step=14 * BATCH)
    for key in ("value_loss", "entropy", "grad_norm"):
        assert fused[key] == pytest.approx(small.rows(run)[-1][key], rel=0.02)


def test_a_run_of_format_1_opens_resumes_and_exports(tmp_path, capsys):
    shutil.unpack_archive("tests/fixtures/format-1.zip", tmp_path)
    run, obs = tmp_path / "format-1", [[0.1, -0.2, 0.03, 0.4]]
    stored = pj.load_policy(run / "policy.onnx").outputs(obs)
    assert yaml.safe_load((run / "config.yaml").read_text())["total_steps"] == 24 * BATCH
    assert main(["status", str(run)]) == 0 and "continue from step 3,328" in capsys.readouterr().out
    assert main(["export", str(run), "-o", str(tmp_path / "again.onnx")]) == 0
    for name in ("action_probs", "value"):
        np.testing.assert_allclose(
            pj.load_policy(tmp_path / "again.onnx").outputs(obs)[name], stored[name], 1e-5
        )
    earlier = small.rows(run)
    assert main(["train", "--run-dir", str(run)]) == 0
    assert small.rows(run)[:13] == earlier and len(small.rows(run)) == 24
    assert small.record(run)["kernels"] == "xla"  # as it was made, so that it continues exactly
    small.assert_tidy(run)


def test_a_script_that_trains_at_its_top_level_is_evaluated_without_training_again(tmp_path):
    script = Path("envs/corridor.py").read_text().replace('if __name__ == "__main__":', "if True:")
    (tmp_path / "mine.py").write_text(script.replace("1_000_000", "30_000"))
    python = small.command(tmp_path / "run")[0]
    subprocess.run([python, "mine.py"], cwd=tmp_path, check=True, capture_output=True)
    before = small.contents(tmp_path / "runs")
    words = [python, "-m", "ppo_jax.evaluate", "runs/corridor", "--json"]
    assert json.loads(subprocess.check_output(words, cwd=tmp_path))["episode_return"] > 0.8
    assert small.contents(tmp_path / "runs") == before


def test_the_bare_command_with_the_compiler_as_shipped_solves_gymnasiums_cartpole(tmp_path):
    env = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": os.getcwd()}
    subprocess.run(
        [sys.executable, "-m", "ppo_jax.train"], cwd=tmp_path, env=env, check=True, capture_output=True
    )
    assert score(next(tmp_path.glob("runs/cartpole-*/policy.onnx")), "CartPole-v1", 20)[0] >= 495
