import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.loggers.curves import read_curves
from ppo_jax.run import directory
from ppo_jax.sweeps import ranking, trials
from ppo_jax.training.programs.jax_env import JaxEnvProgram
from tests.training import small
from tests.training.small import BATCH


def test_a_sweep_resumes_matches_runs_made_alone_and_outlives_a_member_that_diverges(tmp_path, capsys):
    def sweep(name, *words):
        varied = ["--vary", "ppo.learning_rate=[0.01, 3e38]", "--seeds=2", f"--run-dir={tmp_path / name}"]
        return main(["sweep", small.command(tmp_path / "unused")[3], *varied, *words])

    assert sweep("whole") == sweep("broken", f"--stop-at-step={5 * BATCH}") == 0
    small.train(tmp_path / "broken/trial-0-seed-0", stop_at_step=5 * BATCH)  # each is an ordinary run
    assert sweep("broken") == 0
    said = capsys.readouterr()
    assert "4 runs in 1 program" in said.out and "trial-1-seed-0 failed: NaN" in said.err
    for name in ("trial-0-seed-0", "trial-0-seed-1"):
        small.assert_same(tmp_path / "broken" / name, tmp_path / "whole" / name)
        small.assert_tidy(tmp_path / "broken" / name)

    small.train(alone := tmp_path / "alone", {"seed": 1}, stop_at_step=6 * BATCH)
    for expected, row in zip(small.rows(alone), small.rows(tmp_path / "whole/trial-0-seed-1"), strict=False):
        assert row == pytest.approx(expected, rel=2e-3, abs=1e-5)

    good, bad = json.loads((tmp_path / "whole/ranking.json").read_text())
    scores = [
        small.rows(tmp_path / f"whole/trial-0-seed-{i}", "eval.jsonl")[-1]["test_score"] for i in (0, 1)
    ]
    assert good["iqm"] == np.mean(scores)
    assert good["interval"] == pytest.approx(list(stats.ttest_1samp(scores, 0).confidence_interval()))
    assert [x["mean"] for x in good["tests"].values()] == scores and "in 40 test episodes" in said.out
    assert (bad["iqm"], len(bad["failed"])) == (None, 2)
    assert Image.open(tmp_path / "whole/ranking.png").width > 500
    assert len(read_curves([tmp_path / "whole"], "episode_return", False)[0].curves) == 2
    assert main(["export", str(tmp_path / "whole/trial-0-seed-1"), f"-o{tmp_path}/again.onnx"]) == 0


def test_params_and_budgets_share_a_program_and_other_shapes_get_their_own(tmp_path, capsys):
    def config(level, steps, **network):
        env = {"id": "tests/known_envs.py:Echo", "params": {"level": level}, "max_episode_steps": 20}
        return small.config(env=env, total_steps=steps * BATCH, network=network, eval={"enabled": False})

    runs = {"a": config(1.0, 2), "b": config(2.0, 5), "c": config(3.0, 1, hidden=[4])}
    results = pj.train_together({tmp_path / name: own for name, own in runs.items()})
    assert "3 runs in 2 programs" in capsys.readouterr().out
    assert [(result.step // BATCH, result.episode_return) for result in results] == [
        (2, 20),
        (5, 40),
        (1, 60),
    ]
    assert json.loads(pj.load_policy(results[1].model).metadata["env_params"])["level"] == 2


def test_runs_of_one_program_end_and_fail_on_their_own_in_the_callers_thread(tmp_path, monkeypatch, capsys):
    budgets = {"short": 2, "locked": 6, "long": 6}
    runs = {
        tmp_path / name: small.config(seed=seed, total_steps=steps * BATCH, eval={"enabled": False})
        for seed, (name, steps) in enumerate(budgets.items())
    }
    advance, seen = JaxEnvProgram.advance, []

    def watched_advance(program, iterations):
        seen.append((threading.current_thread(), (tmp_path / "short/policy.onnx").exists()))
        return advance(program, iterations)

    monkeypatch.setattr(JaxEnvProgram, "advance", watched_advance)
    with directory.locked(tmp_path / "locked"), pytest.raises(pj.UsageError, match="Another trainer"):
        pj.train_together(runs)
    assert {thread for thread, _ in seen} == {threading.current_thread()}
    assert [has_model for _, has_model in (seen[0], seen[-1])] == [False, True]
    assert "locked failed: Another trainer" in capsys.readouterr().err
    for name in ("short", "long"):
        assert (small.record(tmp_path / name)["status"], small.steps(tmp_path / name)[-1]) == (
            "finished",
            budgets[name] * BATCH,
        )


def test_the_interquartile_mean_drops_a_quarter_at_each_end_and_its_interval_covers_the_truth():
    assert ranking.interquartile_mean(np.array([900, 1, 5, 3, -70, 4, 2, 6.0])) == 3.5
    for seeds in (2, 3, 4, 5, 8, 20):
        samples = np.random.default_rng(0).normal(size=(1000, seeds))
        assert 0.91 < np.mean([low < 0 < high for low, high in map(ranking.interval, samples)]) < 0.98


def test_trials_are_a_grid_times_samples_and_more_samples_only_add():
    varied = ["ppo.epochs=[2,4]", "ppo.clip={uniform: [0.1, 0.3]}"]
    found = trials.trials(varied, 3, 1, 0)
    assert [trial["ppo.epochs"] for trial in found] == [2, 4] * 3 and found == trials.trials(varied, 5, 1, 0)[
        :6
    ]
    assert len({trial["ppo.clip"] for trial in found}) == 3 and all(
        0.1 <= t["ppo.clip"] <= 0.3 for t in found
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary=ppo.gama=[0.9]"], "gamma"),
        (["--vary=ppo.gamma=0.9,0.99"], "for a grid"),
        (["--vary=ppo.gamma=[0.9, 2]"], "at most 1"),
        (["--vary=ppo.gamma={uniform: [0, 1]}"], "--samples"),
        (["--vary=ppo.gamma=[0.5, 0.9]", "--seeds=1000"], "2,000 runs"),
        (["--vary=ppo.minibatches=[4, 7]"], "does not divide"),
    ],
)
def test_bad_input_is_refused_before_any_run_starts(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", *words]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_optuna_drives_batches(tmp_path):
    tiny = ["total_steps=1024", "env.num_envs=8", "network.hidden=[4]", "eval.episodes=2"]
    words = ["examples/optuna_search.py", *tiny, "--batches=2", "--batch-size=2", f"--folder={tmp_path}"]
    said = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout
    scores = [small.rows(tmp_path / f"trial-{i}", "eval.jsonl")[-1]["test_score"] for i in range(4)]
    assert said.count("2 runs in 1 program") == 2 and f"Best: {max(scores):.4g}" in said
