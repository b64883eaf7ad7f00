"""A decision earns all that comes before its player's next, wherever the rollouts are cut."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo import AECEnv

import ppo_jax as pj
from ppo_jax.algo import turns
from ppo_jax.algo.minibatches import TrainBatch
from ppo_jax.algo.state import HeldDecision
from ppo_jax.algo.trajectory import Trajectory
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action
from tests.training import small
from tests.training.features import reported, trained_twice

STEPS, PLAYERS = 5, 3
as_decisions = jax.jit(turns.as_decisions)
MOVE = st.tuples(
    st.integers(-1, PLAYERS - 1),
    st.tuples(*[st.integers(-3, 3)] * PLAYERS),
    st.sampled_from(["", "", "", "terminated", "truncated"]),
)


def played(moves, first):
    """Each move is its mover, all players' rewards, and how the game ends. An observation is its number."""
    movers, rewards, endings = (np.array(x) for x in zip(*moves, strict=True))
    numbers = np.tile(np.arange(first, first + len(moves), dtype=np.float32)[:, None], PLAYERS)
    terminated, truncated = (np.tile((endings == x)[:, None], PLAYERS) for x in ("terminated", "truncated"))
    observation = Observation({"obs": numbers}, None, numbers >= 0, movers[:, None] != np.arange(PLAYERS))
    chosen = -numbers[..., None], Action(numbers[..., None].astype(np.int32), numbers[..., None]), numbers
    return Trajectory(
        observation, *chosen, np.float32(rewards), terminated, truncated, {}, terminated | truncated
    )


def by_hand(moves):
    """Returns by its number each decision that its player has followed with another."""
    found = {}
    for number, (mover, _, _) in enumerate(moves):
        later = [n for n in range(number + 1, len(moves)) if moves[n][0] == mover >= 0]
        reward, ending = 0, ""
        for _, rewards, ending in moves[number : later[0]] if later else ():
            reward += rewards[mover]
            if ending:
                break
        if later:
            judged_by = {"": later[0], "truncated": number, "terminated": None}[ending]
            found[number] = mover, reward, judged_by
    return found


@given(st.lists(MOVE, min_size=3 * STEPS, max_size=3 * STEPS))
def test_each_decision_is_released_once_with_its_rewards_and_its_successor(moves):
    blank = jax.tree.map(lambda x: np.zeros_like(x[0]), played(moves, 0))
    held = HeldDecision(blank.observation._replace(waits=None), *blank[1:7], is_open=blank.terminated)
    found = {}
    for first in range(0, len(moves), STEPS):
        held, (steps, (final, final_memory), *_) = jax.device_get(
            as_decisions(held, played(moves[first : first + STEPS], first))
        )
        numbers = steps.observation.obs["obs"]
        for row, player in zip(*np.nonzero(steps.active), strict=True):
            number, at = numbers[row, player], (row, player)
            assert number not in found and steps.action.discrete[at] == steps.log_prob[at] == number
            assert steps.memory[at] == -number and final_memory[at] == -final["obs"][at]
            assert steps.ended[at] or steps.active[row + 1, player]
            following = final["obs"][at] if steps.ended[at] else numbers[row + 1, player]
            found[number] = player, steps.reward[at], None if steps.terminated[at] else following
    assert found == by_hand(moves)


def test_packing_keeps_each_decision_in_its_env():
    active = np.array([[1, 1, 0, 1], [1, 0, 0, 1], [0, 0, 0, 0]], bool)  # two envs of two players
    numbers = jnp.arange(12).reshape(3, 4)
    packed = turns.packed(TrainBatch(*[numbers] * 8, active=jnp.array(active)), players=2)
    assert np.where(packed.active, packed.advantage, -1).T.tolist() == [[0, 1, 4], [3, 7, -1]]


class Bargain(pj.MultiAgentEnv):
    """Each player is shown a number at its first turn, and must name it at its second.

    It is paid for that a step later, while it waits. The last step only pays.
    """

    behaviors = {"trader": pj.Behavior(Box(-1, 1, (1,)), Discrete(2), 2)}

    def reset(self, key, params):
        state = jax.random.randint(key, (2,), 0, 2), jnp.int32(0), jnp.zeros(2)
        return state, self._shown(state)

    def step(self, key, state, action, params):
        numbers, moves, owed = state
        is_right = (action["trader"] == numbers) & (jnp.arange(2) + 2 == moves)
        state = numbers, moves + 1, jnp.float32(is_right)
        return state, self._shown(state, reward=owed, terminated=moves == 4)

    def _shown(self, state, **outcome):
        numbers, moves, _ = state
        obs = jnp.where(jnp.arange(2) == moves % 2, (moves < 2) * (2.0 * numbers - 1), jnp.nan)
        return {"trader": pj.TimeStep(obs[:, None], to_move=jnp.where(moves < 4, moves % 2, -1), **outcome)}


class HostBargain(AECEnv):
    """The same, with a state. Its last step is a third move of the first player, which has no effect."""

    possible_agents, metadata = ["trader_0", "trader_1"], {}

    def observation_space(self, agent):
        return Box(-1, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "trader_0"
        self.numbers, self.moves = np.random.default_rng(seed).integers(2, size=2), 0
        self.rewards, self.owed, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {name: {} for name in self.agents}

    def observe(self, agent):
        assert agent == self.agent_selection
        return np.float32([(self.moves < 2) * (2 * self.numbers[self.moves % 2] - 1)])

    def state(self):
        return np.float32([*self.numbers, self.moves])

    def step(self, action):
        is_right = self.moves in (2, 3) and action == self.numbers[self.moves % 2]
        self.rewards, self.owed = self.owed, dict.fromkeys(self.agents, 0) | {self.agent_selection: is_right}
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)
        self.moves += 1
        self.agent_selection = self.agents[self.moves % 2]


@pytest.mark.parametrize("name", ["Bargain", "HostBargain"])
def test_players_remember_while_they_wait_earn_late_rewards_and_resume_exactly(name, tmp_path, capsys):
    settings = {
        "total_steps": 16 * small.BATCH,
        "env": {"id": f"{__file__}:{name}", "max_episode_steps": None, "workers": 0},
        "network": {"memory": {"size": 8, "sequence_length": 4}},
        "ppo": {"learning_rate": 0.03},
        "self_play": None,
        "eval": {"sample": False, "every_steps": 16 * small.BATCH},
    }
    run = trained_twice(tmp_path, settings)
    assert ("group_critic_loss" in small.rows(run)[-1]) == (name == "HostBargain")
    # Without memory, or without the reward, a player is right half of the time.
    assert small.rows(run)[-1]["episode_return"] > 0.9 and small.rows(run)[-1]["episode_length"] == 5
    assert small.rows(run, "eval.jsonl")[-1]["episode_return"] == 1
    assert reported(capsys, "evaluate", run, "--episodes", 8)["episode_return"] == 1


class Showdown(pj.MultiAgentEnv):
    """Three players in turn show one of three cards. Each wins what its own is above their mean."""

    behaviors = {"player": pj.Behavior(Discrete(1), Discrete(3), 3)}

    def reset(self, key, params):
        return (jnp.zeros(3), jnp.int32(0)), {"player": pj.TimeStep(jnp.zeros(3, int), to_move=0)}

    def step(self, key, state, action, params):
        cards, mover = state
        cards, is_over = cards.at[mover].set(action["player"][mover]), mover == 2
        reward = is_over * (cards - cards.mean())
        step = pj.TimeStep(jnp.zeros(3, int), reward, is_over, to_move=(mover + 1) % 3)
        return (cards, mover + 1), {"player": step}


@pytest.mark.usefixtures("quick_checkpoints")
def test_three_players_whose_rewards_cancel_are_scored_against_others(tmp_path, capsys):
    settings = {
        "total_steps": 8 * small.BATCH,
        "env": {"id": f"{__file__}:Showdown", "max_episode_steps": None},
        "ppo": {"learning_rate": 0.05},
        "eval": {"sample": False, "episodes": 128},
    }
    small.train(run := tmp_path / "run", settings)
    # The highest card is 1 above a random one. That gains 2/3 in one seat, and 1/3 in each of two.
    assert small.rows(run, "eval.jsonl")[-1]["test_score"] == pytest.approx(0.5, abs=0.1)
    assert reported(capsys, "evaluate", run, "--episodes", 128)["episode_return"] == pytest.approx(
        0.5, abs=0.1
    )
    assert small.rows(run)[-1]["elo"] > 1200


class FromOne(Bargain):
    def _shown(self, state, **outcome):
        return {
            "trader": replace(
                super()._shown(state, **outcome)["trader"], obs=jnp.zeros((2, 1)), to_move=state[1] % 2 + 1
            )
        }


def test_a_mover_that_the_behavior_lacks_stops_the_run(tmp_path):
    with pytest.raises(pj.TrainingError, match="gave trader's to_move = 2, outside its space"):
        small.train(tmp_path / "run", {"eval": {"enabled": False}, "self_play": None}, FromOne())
