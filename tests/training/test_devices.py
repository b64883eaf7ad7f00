import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from bench.traffic import collectives
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.resolve import resolve
from tests.training import small
from tests.training.small import BATCH

FOUR = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


def on_four(words):
    done = subprocess.run(words, env=os.environ | FOUR, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_one_two_and_four_devices_give_the_same_raw_gradients_and_statistics(tmp_path):
    on_four([sys.executable, "-m", "tests.training.one_iteration", str(tmp_path)])
    one, *others = (np.load(tmp_path / f"{count}.npz") for count in (1, 2, 4))
    assert np.abs(one["learners.duelist.adam.mu"]).max() > 0.01 and one["lesson.window"][0] > 0
    for name in ("clerk.adam.mu", "duelist.group_critic.opt_state.mu.params.group_value_head.bias"):
        assert np.abs(one[f"learners.{name}"]).max() > 0.001
    for other in others:
        for name in one:
            np.testing.assert_allclose(other[name], one[name], 1e-4, 2e-6, err_msg=name)


def test_a_run_of_four_devices_resumes_exactly_and_goes_on_with_two_and_then_one(tmp_path):
    small.train(alone := tmp_path / "alone")
    run, branch = tmp_path / "run", tmp_path / "branch"
    assert "4 x cpu" in on_four(small.command(run, "--stop-at-step", str(8 * BATCH)))
    on_four(
        small.command(
            branch, "--resume-from", f"{run}/checkpoints/{6 * BATCH}", f"--stop-at-step={8 * BATCH}"
        )
    )
    np.testing.assert_equal(small.state(branch), small.state(run))
    on_four(small.command(run, "devices=2", "--stop-at-step", str(10 * BATCH)))
    assert small.record(run)["device_count"] == 2
    small.train(run, {"devices": 1})
    small.assert_tidy(run)
    for row, expected in zip(small.rows(run)[:12], small.rows(alone), strict=False):
        assert row == pytest.approx(expected, rel=2e-3, abs=1e-5)


def test_an_env_count_that_does_not_divide_names_the_nearest():
    with pytest.raises(
        pj.UsageError, match=r"num_envs=10 does not divide among 4 devices. Try 8 or 12, or devices=2"
    ):
        resolve(small.config(env={"num_envs": 10}), EnvTraits(False, 0, 200), {"agent": 1}, 4)


@given(st.integers(1, 64), st.integers(10**3, 10**9), st.sampled_from([1, 16]), st.integers(1, 5))
def test_automatic_sizes_fit_any_number_of_devices(collectives, steps, length, agents):
    config = resolve(
        pj.Config(total_steps=steps),
        EnvTraits(False, 0, 200, agents={"a": agents}),
        {"a": length},
        collectives,
    )
    rows, ppo = config.env.num_envs * agents, config.ppo
    assert config.env.num_envs % collectives == 0 and rows // collectives % ppo.shuffle_block == 0
    assert rows // collectives // ppo.shuffle_block * (ppo.rollout_steps // length) % ppo.minibatches == 0


def test_traffic_is_counted_through_loops():
    hlo = """%inner (p: f32[8]) -> f32[8] {
  %sum = (f32[10,2]{1,0}, s32[]) all-reduce(%a, %b), replica_groups={}
}
ENTRY %main (p: f32[8]) -> f32[8] {
  %loop = f32[8] while(%p), body=%inner, backend_config={"known_trip_count":{"n":"3"}}
  %flag = pred[4]{0} all-reduce(%c)
}"""
    assert collectives(hlo) == (4, 3 * 84 + 4)
