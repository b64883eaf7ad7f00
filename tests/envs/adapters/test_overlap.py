"""Tests that stepping half of the envs while the policy acts for the other half changes no result."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_equal

from ppo_jax.errors import TrainingError
from ppo_jax.training.programs.host import dense
from ppo_jax.training.programs.host.metrics import HostEnvMetrics
from tests.envs import opening
from tests.training import small

DRIFT, RACE = "tests/envs/host/metric_envs.py:Drift", "tests/envs/host/metric_envs.py:Race"


@contextlib.contextmanager
def drifts(num_envs, workers):
    settings = {"id": DRIFT, "max_episode_steps": 3, "kwargs": {"tells_turn": True}, "workers": workers}
    with opening.for_training(num_envs, **settings) as env:
        env.reset(0)
        yield env


def test_halves_step_report_and_save_as_whole_steps_do_and_in_the_same_order():
    # More steps than the log has room for.
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (300, 5, 1))
    with drifts(5, 2) as whole, drifts(5, 2) as halved:
        assert [rows.tolist() for rows in halved.halves] == [[0, 2, 3], [1, 4]]
        for action in actions:
            whole.buffers["agent"].actions["action"][:] = action
            whole.step()
            episodes = []
            for half, rows in enumerate(halved.halves):
                halved.buffers["agent"].actions["action"][rows] = action[rows]
                halved.start_half(half)
            for half in (0, 1):
                halved.finish_half(half)
                episodes += halved.episode_metrics
            assert sorted(episodes) == list(whole.episode_metrics)
            assert_equal(halved.buffers["agent"].report_words, whole.buffers["agent"].report_words)
        assert_equal(halved.state_dict(), whole.state_dict())


def test_a_half_is_not_stepped_with_nan():
    with drifts(2, 1) as env:
        env.start_half(0)
        env.finish_half(0)
        env.buffers["agent"].actions["action"][1] = np.nan
        with pytest.raises(TrainingError, match=r"(?s)the policy gave.*copy 1"):
            env.start_half(1)


@pytest.mark.parametrize(
    ("env_id", "placements"), [(DRIFT, [(1, True), (3, True), (3, False)]), (RACE, [(2, True)])]
)
def test_a_run_is_the_same_with_and_without_the_overlap_and_with_any_workers(
    tmp_path, monkeypatch, env_id, placements
):
    gather = HostEnvMetrics.gather

    def train(workers, overlaps):
        asked, episodes = [], []

        def note_and_gather(metrics):
            episodes.append(metrics._ended)
            gather(metrics)

        monkeypatch.setattr(HostEnvMetrics, "gather", note_and_gather)
        monkeypatch.setattr(dense, "should_overlap", lambda *_: asked.append(1) or overlaps)
        settings = {
            "total_steps": 3 * small.BATCH,
            "env": {"id": env_id, "max_episode_steps": 5, "workers": workers},
            "network": {"memory": {"size": 4, "sequence_length": 4}},
            "eval": {"enabled": False},
        }
        small.train(run := tmp_path / f"{workers}-{overlaps}", settings)
        assert bool(asked) == bool(workers)
        return small.state(run), small.rows(run), episodes

    expected = train(0, False)
    for placement in placements:
        assert_equal(train(*placement), expected)


@pytest.mark.parametrize(("overlapping_seconds", "overlaps_later"), [(0.9, True), (1.1, False)])
def test_both_ways_are_tried_and_the_quicker_is_kept(overlapping_seconds, overlaps_later):
    in_turns, overlapping, choices = [], [], []
    for pause in [5, 7, 0, 0, 0, 0]:  # the first rollouts of either way are held up
        choices.append(overlaps := dense.should_overlap(in_turns, overlapping))
        (overlapping if overlaps else in_turns).append(pause + (overlapping_seconds if overlaps else 1))
    assert choices == [False, True] * 3
    assert dense.should_overlap(in_turns, overlapping) == overlaps_later
