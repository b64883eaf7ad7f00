"""These tests compare the reward signals and their mixer with values worked out in numpy."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.algo.imitation import Demos
from ppo_jax.algo.rewards import baseline
from ppo_jax.algo.rewards.curiosity import Curiosity
from ppo_jax.algo.rewards.gail import Gail
from ppo_jax.algo.rewards.rnd import Rnd
from ppo_jax.algo.rewards.signal import SignalInputs, Transitions
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import EpisodeSums, Rollout, Trajectory
from ppo_jax.config.extensions import BuiltInSignalConfig, GailConfig
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy import normalizer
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
    params, reward, loss = outputs(Gail(settings, INPUTS, True), demos)
    ours, theirs = (
        1 / (1 + np.exp(-linear(params, np.hstack(parts))[:, 0]))
        for parts in ([OBS, ACTION_VECTOR], [NEXT[:1], ACTION_VECTOR[:1]])
    )
    penalty = np.square(params["params"]["Dense_0"]["kernel"]).sum()  # a linear logit has one gradient
    assert_allclose(reward, -np.log(1 - ours), rtol=1e-5)
    assert_allclose(loss, -np.log(1 - ours).mean() - np.log(theirs[0]) + 0.3 * penalty, rtol=1e-5)


def mixed(rewards, **settings):
    """Returns the mixer's state and rollout, after three steps. The episode ends at the second."""
    config = pj.Config(rewards=rewards, **settings)
    mixer, data = reward_mixer(config, "agent", {"agent": POLICY}, SINGLE_DEVICE)
    obs, ended = jnp.array([[1.0, 0], [2, 0], [4, 0], [8, 0]])[:, None], jnp.array([[False], [True], [False]])
    action = jax.tree.map(lambda x: jnp.array(x[:, None]), ACTION)
    trajectory = Trajectory(
        Observation({"obs": obs[:3]}, None, jnp.ones((3, 1), bool)),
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
    learner = SimpleNamespace(weights=SimpleNamespace(return_moments=normalizer.empty_moments(())))
    state = TrainState({"agent": learner}, agents, {}, {}, None, KEY, jnp.int32(0), {})
    traced = SimpleNamespace(
        aux_data={"agent": jax.tree.map(jnp.asarray, data)},
        behaviors={"agent": SimpleNamespace(hyperparams=SimpleNamespace(gamma=0.5))},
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


def test_only_a_signal_that_learns_logs_a_loss():
    mixer, _ = reward_mixer(pj.Config(rewards={progress: {}, "rnd": {}}), "a", {"a": POLICY}, SINGLE_DEVICE)
    assert mixer.metric_names == ("progress_reward", "rnd_reward", "rnd_loss")


def test_gail_pays_nothing_on_average_for_episodes_as_long_as_the_demonstrated(tmp_path):
    """The rollout's three steps are in two episodes, and so are the three that are demonstrated."""
    arrays = {"obs": OBS, "action.a": [0, 1, 1], "action.b": np.ones((3, 1)), "ended": [0, 1, 1]}
    np.savez(tmp_path / "d.npz", **arrays)
    gail = {"demos": str(tmp_path / "d.npz"), "hidden": [], "updates": 1}
    (state, rollout), (stored_state, as_stored) = (
        mixed({"extrinsic": {"strength": 0}, "gail": gail}, imitation={"gail_baseline": has_baseline})
        for has_baseline in (True, False)
    )
    positive = as_stored.trajectory.reward
    assert positive.min() > 0 and stored_state.recent is None
    assert_allclose(rollout.trajectory.reward, positive - positive.mean(), atol=1e-6)
    assert state.signals["gail"].stats[0] == pytest.approx(positive.mean())


@pytest.mark.parametrize(
    ("length", "demonstrated", "step_reward", "last_reward", "env_strength", "expected"),
    [
        (50, 6, -0.01, None, 1, 3),  # it never finishes, so no step pays more than the goal does
        (50, 6, 0, None, 0, 3),
        (12, 6, -0.01, 1, 1, 2),
        (3, 6, -0.01, -1, 1, 0.5),  # it ends too soon, so time pays
        (500, np.inf, 1, 1, 0, 0),  # no demonstration ends, so every step pays
        (400, 40, 1, 1, 1, 1),  # the env pays for outliving the demonstrations, so time costs nothing
        (400, 40, 0, -1, 1, 1),
        (400, 40, 1, 1, 0, 3),
    ],
)
def test_gails_baseline_follows_the_lengths_of_episodes(
    length, demonstrated, step_reward, last_reward, env_strength, expected
):
    """GAIL's mean reward is 1, and its highest is 3."""
    ends = last_reward is not None
    recent = baseline.RecentEpisodes(1, length, int(ends), last_reward or 0, step_reward * (length - ends))
    found = baseline.baseline(1.0, 3.0, jax.tree.map(float, recent), 1 / demonstrated, env_strength, 0.99)
    assert found == pytest.approx(expected)


def test_the_totals_keep_four_episodes_for_each_agent_and_count_a_games_own():
    reward, terminated, truncated, active = np.array([[2, 5, 3, 9], [0, 1, 0, 1], [0, 0, 1, 0], [1, 1, 1, 0]])
    flags = terminated[:, None] > 0, truncated[:, None] > 0
    rollout = Rollout(Trajectory(None, None, None, None, 1.0 * reward[:, None], *flags, {}, None), None)
    game = rollout._replace(episodes=EpisodeSums(np.ones(3), {}, np.zeros(())))

    @jax.jit
    def totals():
        add = functools.partial(baseline.add_rollout, active=active[:, None] > 0, collectives=SINGLE_DEVICE)
        first = baseline.first_episodes(1)
        return add(first, rollout), add(first, game), add(add(first, rollout), rollout)

    assert_allclose(totals(), [[3, 3, 1, 5, 5], [2, 3, 1, 5, 5], [4, 4.8, 1.6, 8, 8]], rtol=1e-6)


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
