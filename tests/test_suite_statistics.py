"""The statistics of `bench.defaults`, against SciPy's and against values worked out separately."""

import numpy as np
import pytest
from scipy import stats

from bench.defaults import aggregate, report
from bench.defaults.tasks import REPORTED_SEEDS, TASKS, TUNING_SEEDS
from bench.defaults.trials import Trial

BY_NAME = {task.name: task for task in TASKS}


@pytest.mark.parametrize("count", [4, 8, 40])
def test_the_interquartile_mean_is_scipys_trimmed_mean(count):
    values = np.random.default_rng(count).normal(size=(3, count))
    found = aggregate.interquartile_mean(values, np.ones(count))
    np.testing.assert_allclose(found, stats.trim_mean(values, 0.25, axis=1))


def test_a_task_counts_by_its_weight_and_not_by_its_seeds():
    scores = {"a": [0.0] * 9, "b": [1.0]}
    assert aggregate.overall(scores, {"a": 1, "b": 1}) == pytest.approx((0.5, 0.5, 0.5))
    assert aggregate.overall(scores, {"a": 1, "b": 3}).value == pytest.approx(1)


def test_the_interval_of_a_mean_is_scipys():
    scores = np.random.default_rng(0).normal(size=30)
    theirs = stats.bootstrap((scores,), np.mean, method="percentile", rng=1).confidence_interval
    assert aggregate.mean(scores) == pytest.approx((scores.mean(), *theirs), abs=0.02)


def test_a_difference_within_the_noise_has_an_interval_around_0():
    scores, weights = {"a": [0.1, 0.5, 0.9]}, {"a": 1}
    same = aggregate.difference(scores, scores, weights)
    assert same.low < same.value == 0 < same.high
    assert aggregate.difference({"a": [2.1, 2.5, 2.9]}, scores, weights).low > 1


def results(**scores):
    return {
        BY_NAME[name]: [Trial(name, seed, score, 1.0) for seed, score in enumerate(x)]
        for name, x in scores.items()
    }


def test_each_kind_of_miss_is_named():
    assert not report.misses(results(Breakout=[70, 80], Pong=[900, 901]), results(Pong=[500, 501]))
    ours = results(**{"Breakout": [70, 78], "Acrobot-16": [0, 0, 0, 0, -360], "Pong": [500, 501]})
    assert report.misses(ours, results(Breakout=[76], Pong=[900, 901])) == [
        "Breakout: 74 is below 75",
        "Breakout: 74 is below the baseline's 76",
        "Acrobot-16: a seed failed to learn, at -360",
        "Pong: 500.5 is below the baseline's 900.5",
        "the tasks set aside: the gain's interval includes 0",
    ]


def test_a_third_of_the_envs_and_all_reported_seeds_are_set_aside():
    held_out, tuned_on = ({task.env for task in TASKS if task.is_held_out == x} for x in (True, False))
    assert 2 * len(held_out) >= len(tuned_on) and not held_out & tuned_on
    assert not {*REPORTED_SEEDS} & {*TUNING_SEEDS}
