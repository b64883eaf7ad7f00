"""Weights that go into another run act there as they did, or are refused."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax.config.places import parse_places
from ppo_jax.export.interface import model_outputs
from ppo_jax.policy.parts import Element, plain_parts
from ppo_jax.policy.policy import Policy
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import transfer
from ppo_jax.training.growth.matching import described
from ppo_jax.training.growth.policies import carried_over
from tests.policy.cases import quickly, random_obs, random_weights
from tests.training import small

OBS, TORQUE, WIDER = Box(-1, 1, (2,)), Box(-2, 2, (1,)), Box(-4, 4, (1,))
MODULE = {"module": "examples/residual.py:Residual", "hidden": [64, 64]}
PIXELS = Box(0, 255, (20, 20, 20), np.uint8)
STEPS, ROWS = 4, 6


def box(*shape):
    return Box(-3, 3, shape)


def policy(obs=OBS, action=TORQUE, frames=1, normalize=True, **network):
    config = pj.Config(network={"hidden": [4]} | network).network
    return Policy(BehaviorSpec(obs, action), config, normalize, frame_stack=frames)


def grow(old, new, stated=None):
    weights = random_weights(old, np.random.default_rng(0))
    moments = {
        name: x._replace(count=np.float32(9), var=x.var - 499) for name, x in weights.obs_moments.items()
    }
    weights, shapes = weights._replace(obs_moments=moments), jax.eval_shape(new.init, jax.random.key(0))
    grown, note = carried_over(old, weights, new, shapes, pj.Config(grow=stated or {}).grow, seed=0)
    assert jax.tree.map(jax.typeof, grown.weights) == jax.tree.map(jax.typeof, shapes)
    return weights, grown, note


def both_outputs(old, new, view=lambda obs: obs, stated=None):
    """Plays both policies, and gives the old one its `view` of the new one's random observations."""
    weights, grown, note = grow(old, new, stated)
    obs = random_obs(new.spec.observation_space, np.random.default_rng(1), STEPS, ROWS)

    def play(policy, weights, steps):
        def step(memory, obs):
            outputs = model_outputs(policy, weights, obs | {"memory": memory})
            value = policy.infer(weights, obs, None, memory).value
            return outputs.get("next_memory", memory), outputs | {"value": value}

        return jax.lax.scan(step, policy.initial_memory(ROWS), steps)[1]

    was, now = quickly(lambda: (play(old, weights, view(obs)), play(new, grown.weights, obs)))()
    return was, now, grown, note


def first(count, name="obs"):
    return lambda obs: {name: obs[name][..., :count]}


LSTM, FIRST_GRU = {"cell": "lstm", "size": 3}, {"position": "first", "size": 3}
SCENE = {
    "cam": Box(0, 1, (5, 6, 2)),
    "gear": Discrete(3),
    "near": box(3, 2),
    "secret": box(2),
    "target": box(2),
}
LARGER_SCENE = {
    "aux": Box(0, 255, (5, 5, 1), np.uint8),
    "cam": Box(0, 1, (5, 6, 3)),
    "gear": Discrete(5, start=-1),
    "near": box(3, 4),
    "new": box(1),
    "secret": box(3),
    "target": box(3),
}
OF_SCENES = {"entities": ["near"], "goal": ["target"], "critic_only": ["secret"]}


def as_in_scene(obs):
    obs["obs.gear"] = obs["obs.gear"].clip(0, 2)
    return {f"obs.{key}": obs[f"obs.{key}"][..., :2] if key != "gear" else obs["obs.gear"] for key in SCENE}


SAME_ACTIONS = {
    "sensor, width, memory, frames": (
        {"hidden": [4, 3], "frames": 2},
        {"obs": Box(-1, 1, (4,)), "hidden": [6, 5], "memory": LSTM, "frames": 3, "state_dependent_std": True},
        first(2),
    ),
    "layer norm, goal, own critic": (
        {
            "obs": Dict(a=box(2), g=box(1)),
            "hidden": [4, 3],
            "layer_norm": True,
            "shared": True,
            "memory": LSTM,
        },
        {"obs": Dict([("g", box(1)), ("a", box(2))]), "hidden": [7, 5], "layer_norm": True, "goal": ["g"]}
        | {"memory": LSTM | {"size": 5}, "critic_hidden": [4, 4]},
        lambda obs: obs,
    ),
    "every kind of leaf": (
        {"obs": Dict(SCENE), "memory": FIRST_GRU, "cnn_width": 4, **OF_SCENES},
        {"obs": Dict(LARGER_SCENE), "memory": FIRST_GRU | {"size": 4}, "cnn_width": 6, **OF_SCENES},
        as_in_scene,
    ),
    "a Box becomes a Dict": (
        {"obs": box(2, 2)},
        {"obs": Dict(lidar=box(3), state=box(2, 2))},
        lambda obs: {"obs": obs["obs.state"]},
    ),
}


@pytest.mark.parametrize(("old", "new", "view"), SAME_ACTIONS.values(), ids=SAME_ACTIONS)
def test_a_grown_policy_acts_and_values_as_the_old_one_whatever_its_new_inputs_are(old, new, view):
    was, now, grown, note = both_outputs(policy(**old), policy(**new), view)
    for name in ("action", "action_std", "value"):
        assert_allclose(now[name], was[name], atol=1e-5, err_msg=name)
    assert grown.is_critic_exact and "with no effect at first" in note and was["action"].std() > 0.01


def test_values_go_where_grow_says_with_their_statistics():
    old, new = policy(box(3), Discrete(2)), policy(Dict(pos=box(3), vel=box(2)), Discrete(3))
    stated = {"obs": "obs.vel[1] + obs.pos[0, 2:3]", "action": "action[2,0]"}

    def view(obs):
        return {"obs": np.concatenate([obs["obs.vel"][..., 1:], obs["obs.pos"][..., ::2]], -1)}

    was, now, grown, note = both_outputs(old, new, view, stated)
    assert_allclose(now["action_probs"][..., [2, 0]], was["action_probs"], atol=1e-5)
    assert_array_equal(now["action"], 2 - 2 * was["action"])
    np.testing.assert_equal(grown.growth.counts, {"obs.pos": [9, 0, 9], "obs.vel": [0, 9]})
    assert "kept  obs as obs.vel[1] + obs.pos[0,2]" in note
    assert "new   obs.pos[1]; obs.vel[0]; 1 choice of action (1)" in note


def test_new_actions_are_idle_and_old_ones_keep_their_meaning_in_the_envs_units():
    def actions(low, high, choices):
        return Tuple([Box(np.float32(low), np.float32(high)), choices])

    old = policy(action=actions([-2, 0, -np.inf, 5], [2, 10, np.inf, 5], MultiDiscrete([3])))
    choices = MultiDiscrete([5, 3], start=[0, -1])
    new = policy(action=actions([-4, -20, -8, 0, -1, 2], [4, 12, 8, 9, 3, 4], choices))
    was, now, grown, note = both_outputs(old, new)
    assert_allclose(now["action_mean"][..., :4], was["action_mean"], atol=1e-5)
    assert_allclose(now["action_std"][..., :3], was["action_std"][..., :3], rtol=1e-5)
    assert now["action_std"][..., 3:].min() > 0  # what was fixed can now be explored
    assert_allclose(now["action_probs"][..., :3], was["action_probs"], atol=1e-5)
    assert (now["action.0"][..., 4:] == np.array([0, 2])).all() and not now["action.1"][..., 1].any()
    assert_array_equal(grown.growth.lift > 0, [0, 0, 0, 1, 1, 1, 0, 1, *[0] * 6])
    assert "clipped to the new bounds" in note


def test_a_policy_that_has_not_grown_keeps_every_bit_and_needs_no_note():
    for settings in ({"layer_norm": True, "memory": LSTM}, MODULE):
        weights, grown, note = grow(policy(**settings), policy(**settings))
        jax.tree.map(assert_array_equal, grown.weights, weights)
        assert not note and not grown.growth.lift.any()


def test_a_critic_may_lose_what_only_it_saw():
    old = policy(Dict(seen=OBS, secret=box(3)), critic_only=["secret"])
    _, grown, note = grow(old, policy(Dict(seen=OBS)))
    assert not grown.is_critic_exact and "The critic has lost" in note


POSITION_AND_SPEED = Box(np.float32([-1, -8]), np.float32([1, 8]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"activation": "relu"}, 'network.activation is "tanh" in the checkpoint, and "relu"'),
        ({}, {"squash": True}, "network.squash is false"),
        ({}, {"hidden": [3]}, r"network.hidden is \[4\] in the checkpoint, and \[3\].*distill.teacher"),
        ({}, {"hidden": [4, 4]}, "network.hidden is"),
        ({}, {"shared": True}, "network.shared is false"),
        ({}, {"normalize": False}, "obs is not normalized as it was"),
        ({"memory": LSTM}, {}, "network.memory is"),
        ({"memory": LSTM}, {"memory": LSTM | {"size": 2}}, "The memory had 3 units, and now has only 2"),
        ({"frames": 2}, {}, "env.frame_stack is 2"),
        ({"squash": True}, {"squash": True, "action": WIDER}, "bounds have changed"),
        (MODULE, MODULE | {"action": WIDER}, "network.module cannot grow"),
        ({"action": Discrete(3)}, {"action": Discrete(3, start=-1)}, r"start=-1.*grow.action=action\[-1:2\]"),
        ({"action": MultiDiscrete([2, 3])}, {"action": MultiDiscrete([3, 2])}, "lacks some of those choices"),
        (
            {"action": MultiDiscrete([3, 2])},
            {"action": MultiDiscrete([3, 4, 2])},
            r"grow.action=action\[0,2\]",
        ),
        ({"obs": Discrete(3)}, {"obs": Discrete(3, start=1)}, "start=1.*lacks some"),
        ({"obs": Discrete(2)}, {}, "other weights read"),
        ({}, {"obs": box(1)}, r"is now Box.*\(1,\).*distill.teacher"),
        (
            {"obs": POSITION_AND_SPEED},
            {"obs": Box(np.float32([-1, 0, -8]), np.float32([1, 5, 8]))},
            r"not at the end.*grow.obs=obs\[0,2\], or grow.obs=obs\[0:2\]",
        ),
        ({}, {"obs": Dict(a=OBS, b=OBS)}, "become obs.a or obs.b.*grow.obs=obs.a"),
        ({"obs": Dict(a=OBS)}, {"obs": Dict(b=OBS)}, "grow.obs.a=obs.b"),
        ({"obs": Dict(a=OBS, b=OBS)}, {"obs": Dict(a=OBS)}, "has no obs.b.*distill.teacher"),
        ({"obs": Dict(a=OBS, b=OBS)}, {"obs": Dict(a=OBS, b=OBS), "critic_only": ["b"]}, "actor has lost"),
        ({"obs": PIXELS}, {"obs": Box(0, 255, PIXELS.shape)}, "bytes.*floats"),
        ({"obs": PIXELS}, {"obs": PIXELS, "channels": "first"}, "axis 0.*axis 1"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(old, new, message):
    with pytest.raises(pj.UsageError, match=message):
        grow(policy(**old), policy(**new))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"ob": "obs"}, "grow.ob is not a leaf of the old policy"),
        ({"obs": "obs.a"}, "names obs.a, which the env does not have"),
        ({"obs": "obs[1]"}, "gives 1 places, and obs had 2"),
        ({"obs": "obs[2:4]"}, "count from 0 to 2"),
        ({"obs": "obs[1,1]"}, r"both go to obs\[1\]"),
        ({"obs": "obs[2:1]"}, "2:1 is empty"),
        ({"obs": "state"}, "write a leaf and perhaps its places"),
    ],
)
def test_a_wrong_grow_is_refused(stated, message):
    with pytest.raises(pj.UsageError, match=message):
        grow(policy(), policy(box(3)), stated)


@given(st.lists(st.tuples(st.sampled_from(["obs.a", "obs.b+c"]), st.integers(0, 5)), min_size=1, unique=True))
def test_places_are_read_as_they_are_printed(values):
    text = described([Element(*value) for value in values], plain_parts({"obs.a": box(6), "obs.b+c": box(6)}))
    assert [(leaf, i) for leaf, own in parse_places(text) for x in own or [range(6)] for i in x] == values


def test_a_run_does_not_continue_with_other_action_bounds_or_another_order():
    stored = {"agent": BehaviorSpec(OBS, TORQUE)}
    transfer.check_same_spaces(stored, {"agent": BehaviorSpec(Box(-9, 9, (2,)), TORQUE)})
    with pytest.raises(Mismatch, match="action space"):
        transfer.check_same_spaces(stored, {"agent": BehaviorSpec(OBS, WIDER)})
    orders = ([("gas", TORQUE), ("steer", TORQUE)], [("steer", TORQUE), ("gas", TORQUE)])
    with pytest.raises(Mismatch, match="order of the action's parts"):
        transfer.check_same_spaces(*({"agent": BehaviorSpec(OBS, Dict(x))} for x in orders))


class Pole(pj.Env):
    """Has CartPole's spaces, with a thermometer and a third choice. Only that choice is rewarded."""

    observation_space, action_space, max_episode_steps = Box(-np.inf, np.inf, (5,)), Discrete(3), 8

    def reset(self, key, params):
        return jnp.zeros(()), pj.TimeStep(jax.random.normal(key, (5,)) * jnp.array([0, 0, 0, 0, 30]) + 0.01)

    def step(self, key, state, action, params):
        return state, pj.TimeStep(self.reset(key, params)[1].obs, (action == 2) * 1.0, False)


def test_a_grown_run_starts_as_its_parent_warms_up_and_continues_exactly(
    unbroken, tmp_path, caplog, quick_checkpoints
):
    settings = {
        "env": {"id": None, "max_episode_steps": None},
        "network": {"hidden": [12]},
        "eval": {"enabled": False},
    }
    settings |= {"total_steps": 40 * small.BATCH, "checkpoint": {"every_steps": None, "keep_last": 9}}
    run, whole = tmp_path / "run", tmp_path / "whole"
    logging.getLogger("ppo_jax").addHandler(caplog.handler)
    try:
        small.train(run, settings, Pole(), init_from=unbroken, stop_at_step=0)
    finally:
        logging.getLogger("ppo_jax").removeHandler(caplog.handler)
    assert "kept  obs as obs[0:4]" in caplog.text and "new   obs[4]; 1 choice of action (2)" in caplog.text
    obs = np.random.default_rng(0).normal(0, 0.1, (50, 5)).astype(np.float32)
    was, now = pj.load_policy(unbroken).outputs(obs[:, :4]), pj.load_policy(run).outputs(obs)
    assert_allclose(now["action_probs"], np.pad(was["action_probs"], ((0, 0), (0, 1))), atol=1e-5)

    with pytest.raises(pj.UsageError, match="grow places a run's first weights"):
        small.train(run, settings | {"grow": {"obs": "obs[1:5]"}}, Pole(), allow_changes=True)
    small.train(run, settings, Pole(), stop_at_step=2 * small.BATCH)
    before, after, prefix = small.state(run, 0), small.state(run), "learners.agent.weights."
    changed = {
        name.split(".")[4] for name in before if "params" in name and (before[name] != after[name]).any()
    }
    assert changed == {"critic", "critic_head"}  # for a fifth of a warm-up of 20 iterations
    variances = [x[f"{prefix}obs_moments.obs.var"] for x in (before, after)]
    assert variances[1][4] == pytest.approx(900, rel=0.2)
    assert_allclose(variances[1][:4], variances[0][:4], rtol=1e-3)  # although this env's never vary

    small.train(run, settings, Pole())
    small.train(whole, settings, Pole(), init_from=unbroken)
    np.testing.assert_equal(small.state(run), small.state(whole))
    rows = small.rows(run)
    rates = [row["learning_rate"] / (1 - i / 40) for i, row in enumerate(rows)]
    assert rates[4] < 0.0001 and rates[4:21] == sorted(rates[4:21]) and rates[20] == pytest.approx(0.01)
    assert rows[3]["episode_return"] == 0 and rows[-1]["episode_return"] > 4
