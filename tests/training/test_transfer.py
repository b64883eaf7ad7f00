"""Weights that go into another run act there as they did, or are refused."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

import ppo_jax as pj
from ppo_jax.export.interface import model_outputs
from ppo_jax.policy.policy import Policy
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import transfer
from tests.policy.cases import quickly, random_weights

OBS, TORQUE, WIDER = Box(-1, 1, (2,)), Box(-2, 2, (1,)), Box(-4, 4, (1,))
MODULE = {"module": "examples/residual.py:Residual"}


def policy(obs=OBS, action=TORQUE, **network):
    return Policy(BehaviorSpec(obs, action), pj.Config(network=network).network, False)


def converted(weights, old, new):
    config = pj.Config(network=old.config.model_dump(), ppo={"normalize_obs": False})
    return transfer.converted(weights, old.spec, config, "agent", new)


def test_with_other_bounds_the_policy_acts_the_same_in_the_envs_units():
    def with_bounds(obs, low, high):
        action = Tuple([Box(np.float32(low), np.float32(high)), Discrete(3)])
        return policy(obs, action, hidden=[4], state_dependent_std=True)

    old = with_bounds(OBS, [-2, 0, -np.inf, 5], [2, 10, np.inf, 5])
    new = with_bounds(Box(-9, 9, (2,)), [-4, -20, -8, 0], [4, 12, 8, 9])
    rng = np.random.default_rng(0)
    weights, inputs = random_weights(old, rng), {"obs": rng.standard_normal((8, 2), np.float32)}
    after = converted(weights, old, new)
    assert {x.dtype.name for x in (after.params["log_std"], *after.params["actor_head"].values())} == {
        "float32"
    }
    was, now = quickly(lambda: (model_outputs(old, weights, inputs), model_outputs(new, after, inputs)))()
    for name in ("action_mean", "action_probs", "value"):
        assert_allclose(now[name], was[name], atol=1e-5)
    assert_allclose(now["action_std"][:, :3], was["action_std"][:, :3], rtol=1e-5)
    assert now["action_std"][:, 3].min() > 0  # what was fixed can now be explored


PIXELS = Box(0, 255, (20, 20, 20), np.uint8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"activation": "relu"}, "network.activation is tanh in the checkpoint, and relu"),
        ({}, {"squash": True}, "network.squash is False"),
        ({"squash": True}, {"squash": True, "action": WIDER}, r"action space is Box\(-2.0.*Box\(-4.0"),
        (MODULE, MODULE | {"action": WIDER}, "action space is Box"),
        ({"action": Discrete(3)}, {"action": Discrete(3, start=-1)}, "action space.*start=-1"),
        ({"action": MultiDiscrete([2, 3])}, {"action": MultiDiscrete([3, 2])}, "action space"),
        ({"obs": Discrete(3)}, {"obs": Discrete(3, start=1)}, "observation space.*start=1"),
        ({"obs": Discrete(2)}, {}, "observation space"),
        (
            {"action": Dict([("gas", TORQUE), ("steer", TORQUE)])},
            {"action": Dict([("steer", TORQUE), ("gas", TORQUE)])},
            "order of the action's parts",
        ),
        ({"obs": PIXELS}, {"obs": Box(0, 255, PIXELS.shape)}, "images is.*bytes.*floats"),
        ({"obs": PIXELS}, {"obs": PIXELS, "channels": "first"}, "axis 0.*axis 1"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(old, new, message):
    with pytest.raises(Mismatch, match=message):
        converted(None, policy(**old), policy(**new))


def test_a_run_does_not_continue_with_other_action_bounds():
    stored = {"agent": BehaviorSpec(OBS, TORQUE)}
    transfer.check_same_spaces(stored, {"agent": BehaviorSpec(Box(-9, 9, (2,)), TORQUE)})
    with pytest.raises(Mismatch, match="action space"):
        transfer.check_same_spaces(stored, {"agent": BehaviorSpec(OBS, WIDER)})
