"""`evaluate --round-robin`, against games that are played here without it."""

import itertools
import json

import pytest
from pettingzoo.classic import tictactoe_v3

import ppo_jax as pj
from ppo_jax import evaluate
from ppo_jax.algo.self_play.sides import Sides
from ppo_jax.inference.standings import Record, Standings
from tests.inference.runs import chase, tic_tac_toe  # noqa: F401
from tests.training import small

# ruff: noqa: F811


@pytest.fixture
def report(capsys):
    def run(*words):
        capsys.readouterr()
        assert evaluate.main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def results(side):
    return {
        (row["step"], x["step"]): (x["wins"], x["draws"], x["losses"])
        for row in side["ranking"]
        for x in row["against"]
    }


def reward_of_first(run, *steps):
    env = tictactoe_v3.env()
    env.reset()
    policies = dict(zip(env.agents, (pj.load_policy(run, step) for step in steps), strict=True))
    while not any(env.terminations.values()):
        obs = env.observe(env.agent_selection)
        env.step(int(policies[env.agent_selection](obs, obs["action_mask"], sample=False)))
    return env.rewards["player_1"]


def test_each_pair_plays_both_sides(tic_tac_toe, report):
    (side,) = report(tic_tac_toe, "--round-robin", "--no-sample", "--episodes", 6)["sides"]
    pairs = list(itertools.permutations(small.steps(tic_tac_toe), 2))
    rewards = {pair: reward_of_first(tic_tac_toe, *pair) for pair in pairs}
    expected = {(a, b): [rewards[a, b], -rewards[b, a]] * 3 for a, b in pairs}
    assert results(side) == {pair: tuple(map(games.count, (1, 0, -1))) for pair, games in expected.items()}


def test_games_are_sampled_by_default_and_follow_the_seed(tic_tac_toe, report):
    first, *_, last = small.steps(tic_tac_toe)
    words = [tic_tac_toe, "--round-robin", "--episodes", 21]
    sampled = report(*words, "--max-models", 2)
    assert sampled["sample"] and sampled == report(*words, "--models", f"latest,{first}")
    games = results(sampled["sides"][0])[first, last]
    assert sum(games) == 21 and set(games) - {0, 10, 11, 21}  # which two repeated games would give


def test_one_sides_models_meet_those_of_the_other(chase, report):
    first, *_, last = small.steps(chase)
    words = [chase, "--no-sample", "--episodes", 1, "--seed", 3, "env.params.reach=0.3"]
    hunters, runners = report(*words, "--round-robin", "--models", f"{first},{last}")["sides"]
    assert (hunters["behaviors"], runners["behaviors"]) == (["hunter"], ["runner"])
    assert set(results(hunters)) == set(itertools.product([first, last], repeat=2))
    assert results(runners) == {(b, a): games[::-1] for (a, b), games in results(hunters).items()}
    scores = report(*words, "--behavior", "hunter", "--step", last, "--against", first)["behaviors"]
    lead = 2 * scores["hunter"]["episode_return"] - 3 * scores["runner"]["episode_return"]
    assert results(hunters)[last, first] == (lead > 0, lead == 0, lead < 0)


def test_the_table():
    records = {(1, 20): Record(1, 1, 2), (1, 3000): Record(0, 1, 3), (20, 3000): Record(3, 0, 0)}
    marks = {"latest": 3000, "best": 20}
    table = Standings(Sides(("a",), ("a",)), [1, 20, 3000], marks, 5, records, 4, True, 0).as_text()
    assert table.splitlines()[:4] == [
        "#   step  points  won  drawn  lost   #1    #2   #3",
        "1     20   78.6%    5      1     1    -  100%  62%  best",
        "2  3,000   50.0%    3      1     3   0%     -  88%  latest",
        "3      1   25.0%    1      2     5  38%   12%    -",
    ]
    assert all(x in table for x in ("with sampled actions", "1 games ended in a fault", "3 of 5 models"))


def test_what_has_no_round_robin_is_refused(taxi_run, tic_tac_toe, capsys):
    for words, message in [
        ([taxi_run, "--round-robin"], "needs two sides"),
        ([tic_tac_toe / "policy.onnx", "--round-robin"], "Give a run"),
        ([tic_tac_toe, "--round-robin", "--against", "random"], "--against is for one model"),
        ([tic_tac_toe, "--round-robin", "--models", "latest,7"], "'7', which the run lacks"),
        ([tic_tac_toe, "--round-robin", "--models", "latest"], "needs two models"),
        ([tic_tac_toe, "--max-models", "3"], "Add that flag"),
    ]:
        assert evaluate.main(list(map(str, words))) == 2 and message in capsys.readouterr().err
