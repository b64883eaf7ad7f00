"""These tests compare the reward signals and their mixer with values worked out in numpy."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.algo.imitation import Demos
from ppo_jax.algo.rewards.curiosity import Curiosity
from ppo_jax.algo.rewards.gail import Gail
from ppo_jax.algo.rewards.rnd import Rnd
from ppo_jax.algo.rewards.signal import SignalInputs, Transitions
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import Rollout, Trajectory
from ppo_jax.config.extensions import BuiltInSignalConfig, GailConfig
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.extensions.rewards import reward_mixer
from ppo_jax.utils.collectives import SINGLE_DEVICE

POLICY = Policy(BehaviorSpec(Box(-9, 9, (2,)), Dict(a=Discrete(2), b=Box(0, 4, (1,)))), NetworkConfig(), True)
INPUTS, KEY, RANDOM = SignalInputs(POLICY), jax.random.key(0), np.random.default_rng(0)
OBS, NEXT = RANDOM.normal(size=(2, 3, 2)).astype(np.float32)
ACTION = Action(np.int32([[0], [1], [1]]), np.float32([[0.5], [-3], [0]]))
ACTION_VECTOR = np.array([[1, 0, 0.5], [0, 1, -1], [0, 1, 0]])  # the env got the second one clipped
BATCH = Transitions({"obs": OBS}, ACTION, {"obs": NEXT}, np.zeros(3), *np.zeros((2, 3), bool))


def linear(variables, x):
    layer = variables["params"]["Dense_0"]
    return x @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"])


def outputs(signal, data=None):
    def run():
        params = signal.init(KEY, moments := INPUTS.empty_moments(), BATCH)
        return params, signal.reward(params, moments, BATCH), signal.loss(params, moments, BATCH, data, KEY)

    return jax.jit(run)()


def test_rnd_pays_the_squared_error_at_the_next_observation():
    params, reward, loss = outputs(Rnd(BuiltInSignalConfig(hidden=[]), INPUTS))
    expected = np.square(linear(params["predictor"], NEXT) - linear(params["target"], NEXT)).mean(1)
    assert_allclose([*reward, loss], [*expected, expected.mean()], rtol=1e-5)


def test_curiosity_pays_the_forward_error_and_also_learns_the_inverse():
    params, reward, loss = outputs(Curiosity(BuiltInSignalConfig(hidden=[]), INPUTS, 3))
    now, later = linear(params["encoder"], OBS), linear(params["encoder"], NEXT)
    forward = 0.5 * np.square(linear(params["forward"], np.hstack([now, ACTION_VECTOR])) - later).sum(1)
    guess = linear(params["inverse"], np.hstack([now, later]))
    chosen = np.exp(guess[[0, 1, 2], [0, 1, 1]]) / np.exp(guess[:, :2]).sum(1)
    inverse = -np.log(chosen) + np.square(guess[:, 2] - ACTION_VECTOR[:, 2])
    assert_allclose([*reward, loss], [*forward, 0.2 * forward.mean() + 0.8 * inverse.mean()], rtol=1e-5)


def test_gail_pays_for_looking_like_the_demonstrations():
    demos = Demos(
        {"obs": jnp.array(NEXT[:1])}, None, jax.tree.map(lambda x: jnp.array(x[:1]), ACTION), np.ones(1), None
    )
    settings = GailConfig(demos="unread", hidden=[], use_actions=True, gradient_penalty=0.3)
    params, reward, loss = outputs(Gail(settings, INPUTS), demos)
    ours, theirs = (
        1 / (1 + np.exp(-linear(params, np.hstack(parts))[:, 0]))
        for parts in ([OBS, ACTION_VECTOR], [NEXT[:1], ACTION_VECTOR[:1]])
    )
    penalty = np.square(params["params"]["Dense_0"]["kernel"]).sum()  # a linear logit has one gradient
    assert_allclose(reward, -np.log(1 - ours), rtol=1e-5)
    assert_allclose(loss, -np.log(1 - ours).mean() - np.log(theirs[0]) + 0.3 * penalty, rtol=1e-5)


def mixed(rewards):
    """Returns the mixer's state and rollout, after three steps. The episode ends at the second."""
    mixer, _ = reward_mixer(pj.Config(rewards=rewards), "agent", {"agent": POLICY}, SINGLE_DEVICE)
    obs, ended = jnp.array([[1.0, 0], [2, 0], [4, 0], [8, 0]])[:, None], jnp.array([[False], [True], [False]])
    action = jax.tree.map(lambda x: jnp.array(x[:, None]), ACTION)
    trajectory = Trajectory(
        Observation({"obs": obs[:3]}, None),
        None,
        action,
        None,
        jnp.ones((3, 1)),
        ended,
        ended & False,
        {},
        None,
    )
    agents = {"agent": AgentState(Observation({"obs": obs[3]}, None), jnp.zeros((1, 0)), None)}
    state = TrainState({}, agents, {}, {}, None, KEY, jnp.int32(0), {})
    traced = SimpleNamespace(
        aux_data={}, behaviors={"agent": SimpleNamespace(hyperparams=SimpleNamespace(gamma=0.5))}
    )
    rollouts = {"agent": Rollout(trajectory, None)}
    after, shaped = jax.jit(lambda: mixer.shape_rewards(mixer.init(state), state, rollouts, traced))()
    return after, shaped["agent"]


def progress(batch):
    return batch.next_obs[:, 0] - batch.obs[:, 0] + 0 * batch.action["b"][:, 0]


def test_the_learner_gets_the_weighted_sum_and_its_discounted_return():
    state, rollout = mixed({"extrinsic": {"strength": 3}, progress: {"strength": 10}})
    assert rollout.trajectory.reward[:, 0].tolist() == [13, 3, 43]
    assert rollout.running_returns[:, 0].tolist() == [13, 9.5, 43] and state.discounted_return == 43
    assert state.signals["progress"].stats[0] == pytest.approx(5 / 3)


def test_a_bonus_is_standardized_and_is_0_where_an_episode_ends():
    _, rollout = mixed({"extrinsic": {"strength": 0}, "rnd": {"strength": 0.5, "hidden": [], "updates": 1}})
    reward = rollout.trajectory.reward[:, 0]
    assert_allclose([*sorted(reward[::2].tolist()), reward[1]], [-0.5, 0.5, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({"curiousity": {}}, "Did you mean curiosity"),
        ({"rnd": {"strenght": 1}}, "rewards.rnd.strenght"),
        ({"gail": {}}, "rewards.gail.demos"),
        ({"extrinsic": {"strength": 0}}, "nothing to learn from"),
        ({"rnd": {"behavior": "agnet"}}, "Did you mean agent"),
        ({(lambda batch: batch.obs): {}}, r"returns an array of shape \(7, 2\)"),
        ({(lambda batch: batch.state): {}}, "test_rewards.py.*AttributeError"),
    ],
)
def test_a_mistake_is_named_before_training(rewards, message):
    with pytest.raises(pj.UsageError, match=message):
        mixed(rewards)
