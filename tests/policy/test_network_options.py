"""These tests compare the critic's widths, squashing and a state-dependent std with numpy and calculus."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

from ppo_jax.algo.imitation import CloningLoss, Demos
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.export.interface import model_outputs
from ppo_jax.policy.distributions import Action, Distribution
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly, random_weights

PUSH = Box(2, 6, (1,))


def make_policy(actions=PUSH, **network):
    return Policy(BehaviorSpec(Box(-9, 9, (3,)), actions, False), NetworkConfig(**network), False)


def test_the_outputs_are_those_of_numpy():
    policy = make_policy(hidden=[4], critic_hidden=[7, 2], squash=True, state_dependent_std=True)
    rng = np.random.default_rng(0)
    weights = random_weights(policy, rng)
    obs, normal, params = *(np.float32(rng.normal(size=(5, n))) for n in (3, 1)), weights.params
    noise = {"uniform": np.zeros((5, 0)), "normal": normal}
    outputs = quickly(lambda weights: model_outputs(policy, weights, {"obs": obs}, noise))(weights)

    def dense(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    assert [layer["kernel"].shape for layer in params["critic"].values()] == [(3, 7), (7, 2)]
    actor = np.tanh(dense(obs, params["actor"]["dense_0"]))
    critic = np.tanh(dense(np.tanh(dense(obs, params["critic"]["dense_0"])), params["critic"]["dense_1"]))
    mean = dense(actor, params["actor_head"])
    std = np.exp(params["log_std"] + 5 * np.tanh(dense(actor, params["log_std_head"]) / 5))
    _, return_mean, return_var = weights.return_moments
    expected = {
        "value": dense(critic, params["critic_head"])[:, 0] * np.sqrt(return_var + return_mean**2),
        "action": 4 + 2 * np.tanh(mean),
        "sampled_action": 4 + 2 * np.tanh(mean + std * normal),
        "action_mean": 4 + 2 * mean,
        "action_std": 2 * std,
    }
    for name, values in expected.items():
        assert_allclose(outputs[name], values, rtol=1e-5, atol=1e-6, err_msg=name)


@quickly
def squashed(mean, std, before_tanh):
    distribution = Distribution((), jnp.full((len(before_tanh), 1), mean), jnp.log(std)[None], squash=True)
    action = Action(jnp.zeros((len(before_tanh), 0), jnp.int32), before_tanh[:, None])
    return distribution.log_prob(action), distribution.entropy()[0]


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (0.7, 0.2), (-2.0, 2.0), (12.0, 0.5)])
def test_a_squashed_density_integrates_to_1_and_has_the_stated_entropy(mean, std):
    points = np.linspace(mean - 8 * std, mean + 8 * std, 2001)
    log_prob, entropy = jax.device_get(squashed(mean, std, np.float32(points)))
    # Each point stands for so wide a range of actions, which float32 could not tell from the bound.
    mass = np.exp(np.float64(log_prob)) * (points[1] - points[0]) / np.cosh(points) ** 2
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert entropy == pytest.approx(-(mass * log_prob).sum(), abs=1e-3)


def test_cloning_undoes_the_tanh_and_holds_the_std_at_its_floor():
    policy = make_policy(hidden=[], squash=True, state_dependent_std=True)
    action = policy.actions.from_env({"action": np.float32([[5.0], [6.0], [2.0]])})
    assert_allclose(np.tanh(action.continuous[:, 0]), [0.5, 0.99, -0.99], rtol=1e-6)
    demos = Demos({"obs": np.zeros((3, 3), np.float32)}, None, action, np.ones(3, bool), np.int32([0]))
    weights = jax.tree.map(np.zeros_like, random_weights(policy, np.random.default_rng(0)))

    @quickly
    @jax.value_and_grad
    def loss(log_std, demos):
        changed = weights._replace(params=weights.params | {"log_std": log_std[None]})
        return CloningLoss(policy, 1, 2, True)(changed, None, demos, jax.random.key(0))

    def negative_log_density(std):
        return -np.log(np.exp(-0.5 * (np.arctanh(0.5) / std) ** 2) / (std * np.sqrt(2 * np.pi)) / 0.75)

    assert loss(0.0, demos)[0] == pytest.approx(negative_log_density(1.0), rel=1e-5)
    assert_allclose(loss(-3.6, demos), [negative_log_density(np.exp(-1.6)) + 2**2, -2 * 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("actions", "network", "message"),
    [
        (PUSH, {"shared": True, "critic_hidden": [8]}, "critic_hidden needs a critic of its own"),
        (Discrete(2), {"squash": True}, "squash is for continuous actions"),
        (Discrete(2), {"state_dependent_std": True}, "state_dependent_std is for continuous actions"),
        (Box(0, np.inf, (2,)), {"squash": True}, "action has an element without both"),
        (PUSH, {"module_kwargs": {"width": 2}}, "there is no network.module"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(actions, network, message):
    with pytest.raises(UsageError, match=message):
        make_policy(actions, **network)
