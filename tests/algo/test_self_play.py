import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import ppo_jax as pj
from ppo_jax.algo.self_play.pool import Draw, OpponentPool
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.opener import ForTraining, open_env
from ppo_jax.envs.source import EnvSource
from ppo_jax.run.named_arrays import to_arrays
from ppo_jax.training.build import make_program
from ppo_jax.training.champion import Champion
from ppo_jax.training.env_settings import checked_config
from tests.known_envs import Duel
from tests.training import in_memory, small
from tests.training.features import reported, trained_twice
from tests.training.small import BATCH

SETTINGS = {
    "env": {"id": "tests/known_envs.py:Duel", "max_episode_steps": 3},
    "self_play": {"pool_size": 3, "snapshot_every_steps": 2 * BATCH},
    "checkpoint": {"every_steps": 2 * BATCH, "keep_last": 99},
    "total_steps": 10 * BATCH,
}


def test_it_resumes_exactly_with_a_pool_of_its_own_past(tmp_path, capsys):
    run = trained_twice(tmp_path, SETTINGS, stop=5)  # after its first evaluation, which chose a champion
    name = "params.actor_head.kernel"
    past = [small.state(run, n * BATCH)[f"learners.duelist.weights.{name}"] for n in (6, 8, 4)]
    np.testing.assert_equal(small.state(run)[f"league.pool.{name}"], past)
    for row in small.rows(run, "eval.jsonl"):
        assert "confirmed_score" in row and ("best_pool_return" in row) == (row["step"] > 4 * BATCH)
    assert small.rows(run)[0]["elo"] != 1200 and small.rows(run, "eval.jsonl")[-1]["episode_return"] >= 0
    report = reported(capsys, "evaluate", run, "--episodes", 20, "--no-sample")
    assert report["losses"] == 0 and report["wins"] > 10
    itself = reported(capsys, "evaluate", run, "--episodes", 20, "--no-sample", "--against", "latest")
    assert itself["wins"] < report["wins"]
    evenly = in_memory.build(small.config(**SETTINGS | {"self_play": {"pool_size": 3, "priority": 0}}))
    make_program(evenly).check(small.state(run))  # which has the arrays of a draw


def test_each_env_meets_its_snapshot_whose_transitions_are_not_trained_on_and_sets_the_rating():
    pool = {"pool_size": 2, "latest_share": 0.25, "snapshot_every_steps": 1e6, "swap_every_steps": 1e6}
    config = small.config(
        self_play=pool,
        env={"num_envs": 64, "max_episode_steps": 3},
        eval={"enabled": False},
        ppo={"stagger": False},
    )
    setup = in_memory.build(config, Duel())
    state = jax.jit(functools.partial(setup.ppo.init_with_envs, setup.env.for_training))(
        np.uint32(0), setup.traced
    )
    # The learner always picks 1. Snapshot 0 picks 1 too, and snapshot 1 picks 2.
    state.learners["duelist"].weights.params["actor_head"]["bias"] = jnp.array([0, 99.0, 0])
    state.hook_states["self_play"].snapshots.params["actor_head"]["bias"] = jnp.array(
        [[0, 99.0, 0], [0, 0, 99.0]]
    )
    after, rollouts = jax.jit(functools.partial(setup.ppo.collect, setup.env.for_training))(
        state._replace(iteration=jnp.int32(1)), setup.traced
    )
    steps = rollouts["duelist"].trajectory  # of which the first game is not rated, and the last not over
    ours, action, reward = (
        np.asarray(x[3:30]).reshape(27, 64, 2)
        for x in (steps.observation.active, steps.action.discrete, steps.reward)
    )
    assert (action[ours] == 1).all() and ours.all(2).mean() == pytest.approx(0.25, abs=0.06)
    assert ours.mean((0, 1)) == pytest.approx([0.625, 0.625], abs=0.06)
    assert set(action[:, 0::2][~ours[:, 0::2]]) == {1} and set(action[:, 1::2][~ours[:, 1::2]]) == {2}
    # Each draw is as expected, and each loss is half a point short. So many games share a K of 400.
    lost, rated = reward.sum() / -3, (~ours).sum() / 3
    assert after.hook_states["self_play"].rating == pytest.approx(1200 - 400 * 0.5 * lost / rated, abs=0.01)
    # Snapshot 0 has drawn all its games, and snapshot 1 has won all.
    draw = after.hook_states["self_play"].draw
    assert draw.games.sum() == rated and (draw.points / draw.games).tolist() == [0.5, 1]


def test_snapshots_get_lanes_by_the_square_of_their_share_of_the_points():
    draw = Draw(jnp.arange(4), jnp.array([8.0, 8, 8, 0]), jnp.array([8.0, 2, 0, 0]), jnp.zeros(()))
    pool = OpponentPool(None, jnp.zeros(4), None, None, draw)
    keys = jax.random.split(jax.random.key(0), 4000)
    lanes = jax.jit(jax.vmap(lambda key: pool.drawn_again(key, 2.0, True).lanes))(keys)
    expected = np.array([0.9, 0.3, 0.1, 0.5]) ** 2  # each is credited with one win and one loss more
    for lane in np.asarray(lanes).T:
        np.testing.assert_allclose(np.bincount(lane) / len(lane), expected / expected.sum(), atol=0.025)


def test_connect_four_is_won_by_any_line_of_four():
    game = runpy.run_path("envs/connect_four.py")
    env, step = game["ConnectFour"](), jax.jit(game["ConnectFour"]().step)
    assert len(game["LINES"]) == 69
    for columns in ([0, 1, 0, 1, 0, 1, 0], [0, 0, 1, 1, 2, 2, 3], [0, 1, 1, 2, 2, 3, 2, 3, 3, 6, 3]):
        state, rewards = game["State"](jnp.zeros((2, 6, 7), bool), jnp.int32(0)), []
        for column in columns:
            state, found = step(None, state, {"player": jnp.array([column, column])}, {})
            rewards.append(found["player"].reward.tolist())
        assert rewards == [[0, 0]] * (len(columns) - 1) + [[1, -1]] and found["player"].terminated
    assert env.render(jax.device_get(state), {}).shape == (400, 600, 3)


class HigherCard(ParallelEnv):
    """Two players each show one of three cards, and the higher one wins."""

    possible_agents, metadata = ["player_0", "player_1"], {}

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {name: {} for name in self.agents}

    def step(self, actions):
        names, self.agents = self.agents, []
        lead = float(np.sign(actions["player_0"] - actions["player_1"]))
        over = dict.fromkeys(names, True), dict.fromkeys(names, False), {name: {} for name in names}
        return dict.fromkeys(names, 0), {"player_0": lead, "player_1": -lead}, *over


def test_in_a_pettingzoo_env_snapshots_act_for_the_side_that_is_not_trained(tmp_path):
    settings = SETTINGS | {
        "env": {"id": "tests/algo/test_self_play.py:HigherCard", "max_episode_steps": None, "workers": 0}
    }
    settings["self_play"] = {"pool_size": 2, "snapshot_every_steps": 1e6, "latest_share": 0}
    rows = small.rows(run := trained_twice(tmp_path, settings, stop=3))
    # Against the first snapshot's uniform cards, the highest wins two games of three and draws the third.
    # Were the learner on both sides, or credited with the other's rewards, it would earn 0.
    assert 0.5 < rows[-1]["episode_return"] < 0.8 and rows[-1]["elo"] > 1300
    assert rows[-1]["episodes"] == BATCH and small.rows(run, "eval.jsonl")[-1]["episode_return"] >= 0


class Penalty(HigherCard):
    """The higher card wins here too, but the sides are different behaviors."""

    possible_agents = ["striker", "goalie"]

    def step(self, actions):
        lead, over = float(np.sign(actions["striker"] - actions["goalie"])), dict.fromkeys(self.agents, True)
        self.agents = []
        return dict.fromkeys(over, 0), {"striker": lead, "goalie": -lead}, over, {}, {}


class JaxPenalty(pj.MultiAgentEnv):
    behaviors = dict.fromkeys(["striker", "goalie"], pj.Behavior(Discrete(1), Discrete(3)))

    def reset(self, key, params):
        return (), dict.fromkeys(self.behaviors, pj.TimeStep(jnp.zeros(1, int)))

    def step(self, key, state, action, params):
        lead, obs = jnp.sign(action["striker"] - action["goalie"]), jnp.zeros(1, int)
        return (), {"striker": pj.TimeStep(obs, lead, True), "goalie": pj.TimeStep(obs, -lead, True)}


@pytest.mark.parametrize("name", ["Penalty", "JaxPenalty"])
@pytest.mark.usefixtures("quick_checkpoints")
def test_each_of_two_behaviors_beats_the_others_pool_and_has_a_rating_of_its_own(name, tmp_path):
    settings = SETTINGS | {"env": {"id": f"{__file__}:{name}", "max_episode_steps": None, "workers": 0}}
    settings["self_play"] = {"pool_size": 2, "snapshot_every_steps": 1e6, "latest_share": 0}
    settings |= {"eval": {"episodes": 32, "sample": False}, "ppo": {"learning_rate": 0.05}}
    settings["checkpoint"] = {"every_steps": None}
    last = small.rows(run := trained_twice(tmp_path, settings, stop=5))[-1]
    # Both earn two thirds against uniform cards. Against each other their returns would cancel.
    for side in ("striker", "goalie"):
        assert 0.5 < last[f"{side}/episode_return"] < 0.8 and last[f"{side}/elo"] > 1300
        assert small.state(run)[f"league.{side}.ratings"].tolist() == [1200, 1200]
    assert last["striker/episodes"] + last["goalie/episodes"] == BATCH
    evaluation = small.rows(run, "eval.jsonl")[-1]
    for key in ("striker/test_score", "goalie/test_score", "pool_return"):
        assert 0.5 < evaluation[key] < 0.85


def test_a_network_setting_that_fits_only_one_behavior_names_the_other():
    config = small.config(behaviors={"goalie": {"network": {"entities": ["obs"]}}})
    with pytest.raises(pj.UsageError, match=r"entities names obs, .* for the behavior goalie"):
        in_memory.build(config, JaxPenalty())


def test_the_best_is_who_does_best_against_the_same_pool_however_strong_that_has_grown():
    config = small.config(**SETTINGS | {"self_play": {"pool_size": 1}})
    setup = in_memory.build(config)
    champion, scores = Champion(setup, setup.config, kept=[]), []
    weights = jax.eval_shape(setup.ppo.learners["duelist"].policy.init, jax.random.key(0))

    def arrays(prefix, strength, *axes):
        return to_arrays(
            jax.tree.map(lambda x: np.full((*axes, *x.shape), strength, x.dtype), weights), prefix
        )

    def play(match):
        own, other = (x.return_moments.mean for x in (match.weights["duelist"], match.opponent))
        return {"duelist": EpisodeStats(np.array([own - other]), np.ones(1), {})}

    for strength, of_pool in ((5, 0), (8, 7), (6, 1), (9, 9)):
        snapshot = arrays("learners.duelist.weights.", strength) | arrays("league.pool.", of_pool, 1)
        scores.append(champion.challenge(snapshot, frozenset(), play)[0])
        champion.consider(snapshot, frozenset(), scores[-1])
    assert scores == [5, 8, 6, 9]  # where the returns were 5, 1, 5 and 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"self_play": {"sides": ["striker", "keeper"]}}, "self_play.sides: the env has no keeper"),
        ({"self_play": {"sides": ["striker", "striker"]}}, "two sides with different behaviors"),
        ({"self_play": {"sides": ["striker", "goalie"], "behavior": "goalie"}}, "Leave one out"),
        ({"self_play": {"best_by_pool": True}, "eval": {"stop_at_return": 1}}, "best_by_pool=false"),
    ],
)
def test_settings_that_contradict_the_env_or_each_other_are_refused(settings, message):
    env = open_env(small.config().env, ForTraining(small.config(), EnvSource(JaxPenalty())))
    with pytest.raises(pj.UsageError, match=message):
        checked_config(env.info, small.config(**settings))
