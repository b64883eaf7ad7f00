"""The rules that choose a checkpoint and its way of acting, on episodes whose true means are known."""

import numpy as np
import pytest
from scipy import stats

import ppo_jax as pj
from bench.best import simulate
from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.inference.scores import default_seed
from ppo_jax.run.scoring import EarlyStopping, round_episodes
from ppo_jax.training.selection import Judge
from ppo_jax.utils import intervals

FRESH = EarlyStopping()


def config(keep_best=1, **settings):
    return pj.Config(
        eval={"episodes": 10, "confirm_episodes": 40, **settings}, checkpoint={"keep_best": keep_best}
    )


def judge(returns, settings, standing=FRESH, behaviors=("agent",), log=None):
    """`returns` gives each behavior's, from a round, the sampling behaviors and the number of episodes."""

    def play(which, sampled):
        if log is not None:
            log.append((which, *sorted(sampled)))
        given = returns(which, sampled, round_episodes(settings.eval, which)[1])
        given = given if isinstance(given, dict) else {"agent": given}
        return {name: EpisodeStats(x, 2 * x, {"cost": 3 * x}) for name, x in given.items()}

    return Judge(settings, behaviors, play, standing)


def constant(**by_round):
    return lambda which, sampled, count: np.full(count, float(by_round[which]))


def test_the_intervals_are_students_and_wilsons():
    for count in (*range(2, 40), 128, 100_000):
        assert intervals.student_t(count) == pytest.approx(stats.t.ppf(0.975, count - 1), abs=2e-5)
    for wins in (0, 1, 17, 40):
        expected = stats.binomtest(wins, 40).proportion_ci(method="wilson")
        assert intervals.wilson_interval(wins / 40, 40) == pytest.approx(tuple(expected))


def simulated(chances, runs, **settings):
    random = np.random.default_rng(0)
    return np.mean([simulate(chances, config(**settings), random) for _ in range(runs)], 0)


def test_the_reported_score_of_the_best_among_equals_has_no_luck_in_it():
    _, reported, covers = simulated([0.4] * 8, 200)
    assert reported == pytest.approx(0.4, abs=0.015) and covers > 0.91
    assert simulated([0.4] * 8, 200, confirm_episodes=0)[1] > 0.6


def test_a_better_checkpoint_is_told_from_lucky_ones():
    chances = [0.3] * 4 + [0.6] + [0.3] * 5
    assert simulated(chances, 100)[0] > 0.56 and simulated(chances, 100, confirm_episodes=0)[0] < 0.52


@pytest.mark.parametrize(("gain", "least", "most"), [(-0.5, 0, 0.01), (0, 0.01, 0.08), (1, 0.92, 1)])
def test_sampling_is_chosen_only_where_it_is_better_beyond_luck(gain, least, most):
    random, settings = np.random.default_rng(0), config()
    noisy = lambda which, sampled, count: random.normal(gain * len(sampled), 1, count)  # noqa: E731
    chosen = [judge(noisy, settings).in_own_episodes(True).sample["agent"] for _ in range(300)]
    assert least <= np.mean(chosen) <= most


def test_a_small_gain_shows_through_the_luck_that_both_ways_share():
    shared = lambda which, sampled, count: 100.0 * np.arange(count) + len(sampled)  # noqa: E731
    verdict = judge(shared, config()).in_own_episodes(False)
    assert verdict.sample == {"agent": True} and verdict.test.sampled
    assert (verdict.figures["sampled_return"], verdict.figures["most_likely_return"]) == (451, 450)
    cost = judge(shared, config(metric="env/cost", minimize=True)).in_own_episodes(False)
    assert cost.sample == {"agent": False} and cost.test.mean == 3 * 1950


@pytest.mark.parametrize("sample", [False, True])
def test_an_explicit_way_is_the_only_one_that_is_played(sample):
    judge(constant(first=1, confirm=1, test=1), config(sample=sample), log=(log := [])).in_own_episodes(True)
    assert log == [(which, *["agent"] * sample) for which in ("first", "confirm", "test")]


def test_each_behavior_gets_the_way_that_is_better_for_itself():
    def zero_sum(which, sampled, count):
        lead = np.full(count, 5.0 * ("hunter" in sampled) + ("prey" in sampled))
        return {"hunter": lead, "prey": -lead}

    verdict = judge(zero_sum, config(), behaviors=["hunter", "prey"]).in_own_episodes(True)
    assert verdict.sample == {"hunter": True, "prey": False}
    assert (verdict.test.mean, verdict.behavior_tests["prey"].mean) == (0, -5)
    assert (verdict.figures["hunter/test_score"], verdict.figures["prey/sampled_return"]) == (5, -6)


def test_a_lucky_first_round_neither_meets_the_target_nor_takes_the_best_place():
    settings = config(stop_at_return=0.9, sample=False)
    standing = judge(constant(first=0.6, confirm=0.6, test=0), settings).in_own_episodes(False).standing
    lucky = judge(constant(first=1, confirm=0.4), settings, standing).in_own_episodes(False)
    assert lucky.score == pytest.approx(0.55) and not lucky.test
    assert not lucky.standing.stop_reason(settings.eval) and lucky.standing.leaders == standing.leaders
    good = judge(constant(first=1, confirm=1, test=0.5), settings, standing).in_own_episodes(False)
    assert good.standing.stop_reason(settings.eval) and (good.score, good.test.mean) == (1, 0.5)


@pytest.mark.parametrize(("keep_best", "rounds"), [(1, 1), (2, 3)])
def test_a_checkpoint_is_played_further_only_for_a_place_that_it_may_take(keep_best, rounds):
    settings, log = config(keep_best, sample=False), []
    standing = judge(constant(first=5, confirm=5, test=5), settings).in_own_episodes(False).standing
    verdict = judge(constant(first=4, confirm=4, test=4), settings, standing, log=log).in_own_episodes(False)
    assert len(log) == rounds and verdict.score == (4 if rounds == 3 else None)


def test_hard_first_episodes_do_not_keep_a_better_checkpoint_out():
    settings = config(sample=False)
    standing = judge(constant(first=0, confirm=8, test=8), settings).in_own_episodes(False).standing
    assert judge(constant(first=1, confirm=9, test=9), settings, standing).in_own_episodes(False).score == 7


def test_a_run_that_patience_ends_has_its_last_model_tested():
    settings = config(patience=1, sample=False)
    standing = judge(constant(first=5, confirm=5, test=5), settings).in_own_episodes(False).standing
    verdict = judge(constant(first=1, test=2), settings, standing).in_own_episodes(False)
    assert verdict.standing.stop_reason(settings.eval) and verdict.test.mean == 2


def test_the_spread_of_returns_can_be_the_score():
    returns = np.random.default_rng(0).normal(7, 2, 4000)
    settings = config(metric="episode_return_std", confirm_episodes=4000)
    test = judge(lambda which, sampled, count: returns[:count], settings).in_own_episodes(True).test
    assert test.mean == pytest.approx(returns.std())
    assert test.interval[1] - test.mean == pytest.approx(1.96 * 2 / 8000**0.5, rel=0.1)


def test_training_episodes_claim_nothing_of_the_most_likely_actions():
    settings = config(confirm_episodes=5, stop_at_return=2)

    def ended(count):
        return lambda which, sampled, _: np.full(count, {"first": 9.0, "confirm": 2.0, "test": 1.0}[which])

    few, enough = (judge(ended(count), settings).by_training() for count in (4, 5))
    assert few.is_provisional and not few.standing.stop_reason(settings.eval)
    assert not enough.is_provisional and enough.standing.stop_reason(settings.eval)
    assert (enough.score, enough.test.mean, enough.sample) == (2, 1, {"agent": True})
    assert "most_likely_return" not in enough.figures


@pytest.mark.parametrize("seed", [0, 1, 999_960, 2**32 - 5])
def test_no_two_rounds_share_an_episode_and_evaluate_plays_none_of_them(seed):
    settings = EvalConfig(seed=seed, episodes=10, confirm_episodes=40)
    rounds = [round_episodes(settings, which) for which in ("first", "confirm", "test")]
    played = [
        (x + i) % 2**31 for x, count in [*rounds, (default_seed(100, settings), 100)] for i in range(count)
    ]
    assert len(set(played)) == len(played) == 180
    assert default_seed(100, settings, seeds_overlap=False) not in dict(rounds)
