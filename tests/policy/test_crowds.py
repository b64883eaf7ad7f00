"""Attention over lists of objects and a goal's hypernetwork, against numpy that is written out here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax.backends.pallas import eligibility
from ppo_jax.export import statistics
from ppo_jax.policy import stages
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.growth.policies import carried_over
from ppo_jax.utils.collectives import AXIS_NAME, Collectives
from tests.policy.cases import quickly, random_weights

BOTH = {"entities": ["objects"], "goal": ["target"]}


def space(slots=5, **others):
    leaves = {"objects": Box(-9, 9, (slots, 3)), "own": Box(-9, 9, (2,)), "target": Discrete(3, start=1)}
    return Dict(leaves | others)


def policy_of(observed=None, frame_stack=1, **network):
    spec = BehaviorSpec(observed or space(), Box(-1, 1, (2,)))
    return Policy(spec, pj.Config(network=network).network, True, frame_stack=frame_stack)


def weights_of(policy):
    weights = random_weights(policy, np.random.default_rng(0))
    moments = {name: x._replace(var=x.var / 400) for name, x in weights.obs_moments.items()}
    return weights._replace(obs_moments=moments)


def observations():
    """Row i has i objects, in scattered slots. Some of their features are 0."""
    rng = np.random.default_rng(1)
    present = np.stack([rng.permutation(5) < count for count in range(6)])
    objects = rng.standard_normal((6, 5, 3), np.float32) * present[..., None]
    objects[:, ::2, :2] = 0
    own = rng.standard_normal((6, 2), np.float32)
    return {"obs.objects": objects, "obs.own": own, "obs.target": np.arange(6) % 3 + 1}


def means(policy, weights, obs):
    memory = policy.initial_memory(len(obs["obs.own"]))
    return quickly(lambda weights: policy.infer(weights, obs, None, memory).distribution.mean)(weights)


def by_hand(weights, objects, own, target):
    params, moments = weights.params["actor"], weights.obs_moments

    def dense(layer, x):
        return x @ layer["kernel"].astype(float) + layer.get("bias", 0)

    def normalized(name, x):
        return (x - moments[name].mean.ravel()) / np.sqrt(moments[name].var.ravel())

    goal = np.eye(3)[target - 1]
    others = np.concatenate([normalized("obs.own", own), goal])
    shift, *queries = dense(params["entities_0_context"], others).reshape(5, 32)
    x = normalized("obs.objects", objects[objects.any(1)])
    x = np.maximum(dense(params["entities_0"]["dense_0"], x) + shift, 0)
    x = np.maximum(dense(params["entities_0"]["dense_1"], x), 0)
    powers = [np.exp(x @ query / np.sqrt(32)) for query in queries]
    x = np.concatenate([others, *(power @ x / (1 + power.sum()) for power in powers)])
    x = np.tanh(dense(params["dense_0"], x))
    code = np.append(1, np.tanh(dense(params["goal"], goal)))
    generated = {name: code @ w.reshape(*w.shape[:-1], 5, 4) for name, w in params["dense_1"].items()}
    return dense(weights.params["actor_head"], np.tanh(dense(generated, x)))


def test_the_action_is_that_of_the_objects_alone_in_any_order_and_any_number_of_slots():
    policy, obs = policy_of(hidden=[6, 4], **BOTH), observations()
    weights = weights_of(policy)
    expected = [by_hand(weights, *row) for row in zip(*obs.values(), strict=True)]
    assert_allclose(means(policy, weights, obs), expected, atol=1e-5)

    wider = policy_of(space(slots=12), hidden=[6, 4], **BOTH)
    carried = carried_over(policy, weights, wider, weights_of(wider), {}, seed=0)[0].weights
    padded = np.pad(obs["obs.objects"], [(0, 0), (0, 7), (0, 0)])[:, np.random.default_rng(2).permutation(12)]
    assert_allclose(means(wider, carried, obs | {"obs.objects": padded}), expected, atol=1e-5)


def test_weights_do_not_carry_over_to_another_goal_of_the_same_size():
    old, new = (policy_of(space(other=Discrete(3)), goal=[key]) for key in ("target", "other"))
    with pytest.raises(pj.UsageError, match=r"The actor has lost the goal.*network.goal"):
        carried_over(old, weights_of(old), new, weights_of(new), {}, seed=0)


@pytest.mark.parametrize("scale", [1, 1e3])  # with the larger, a plain softmax would overflow
def test_a_list_with_no_object_gives_finite_gradients(scale):
    policy = policy_of(Box(-9, 9, (5, 3)), entities=["obs"], hidden=[], shared=True)
    weights, obs = weights_of(policy), {"obs": observations()["obs.objects"]}

    def values(params, obs):
        return policy.infer(weights._replace(params=params), obs, None, policy.initial_memory(6)).value

    params = jax.tree.map(lambda x: scale * x, weights.params)
    by_row = quickly(jax.jacrev(values))(params, obs)["shared"]
    for gradient in jax.tree.leaves(by_row):
        assert np.isfinite(gradient).all() and not gradient[0].any()
    assert by_row["entities_0"]["dense_0"]["kernel"][1:].any()


@pytest.mark.parametrize(("devices", "axes"), [(1, None), (2, [1])])
def test_all_slots_share_statistics_that_only_objects_enter(devices, axes):
    """The lists are sparse and far from 0, where empty slots would set the limits for outliers."""
    featurize = policy_of(space(slots=200), obs_normalization={"objects": axes}, **BOTH).featurize
    rng, lists = np.random.default_rng(0), np.zeros((64, 200, 3), np.float32)
    objects = rng.normal([500, 2000, -900], 50, (64, 3))
    lists[np.arange(64), rng.integers(0, 200, 64)] = objects
    counted = np.arange(64) % 8 > 0
    lists[~counted] *= 7
    lists[1::8] = 0
    expected = objects[np.arange(64) % 8 > 1]

    def update(lists, counted):
        moments = featurize.empty_moments()
        for batch in (0 * lists, lists):
            moments = featurize.update_moments(moments, {"obs.objects": batch}, counted, Collectives(devices))
        return moments["obs.objects"]

    on_devices = quickly(jax.vmap(update, axis_name=AXIS_NAME))
    shares = lists.reshape(devices, -1, 200, 3), counted.reshape(devices, -1)
    count, mean, var = (x[0] for x in on_devices(*shares))
    expected = expected.reshape(-1, 1) if axes else expected
    assert count == len(expected)
    assert_allclose(mean, expected.mean(0, keepdims=True), rtol=1e-5)
    assert_allclose(var, expected.var(0, keepdims=True), rtol=1e-4)

    lists[2, lists[2].any(1)] = 1e30
    assert np.abs(on_devices(*shares).mean).max() < 1e4


def test_stacked_frames_are_one_list_with_ages_and_only_the_latest_goal_counts():
    observed = Dict({"objects": Box(0, 255, (2, 1), np.uint8), "target": Discrete(3)})
    policy = policy_of(observed, frame_stack=2, obs_normalization={"objects": False}, **BOTH)
    before, now = (
        {"obs.objects": np.uint8([slots]), "obs.target": np.int32([target])}
        for slots, target in (([[0], [7]], 1), ([[9], [0]], 2))
    )
    features = quickly(
        lambda: policy.features({}, now, policy.stack.next_history(before, policy.initial_memory(1)))
    )()
    assert_array_equal(features.separate["obs.objects"][0], [[0, 0, 0], [7, 1, 1], [9, 0, 1], [0, 0, 0]])
    assert [x.values(features).tolist() for x in policy.network.stages.bodies[0].goal] == [[[2]]]


def test_a_list_or_a_goal_for_the_critic_stays_out_of_the_actor():
    actor, critic = policy_of(critic_only=["objects", "target"], **BOTH).network.stages.bodies
    assert [x.width for x in actor.inputs] == [2] and not actor.goal
    assert [x.leaf for x in critic.goal] == ["obs.target"]
    assert [x.leaf for x in critic.inputs if isinstance(x, stages.EntityEncoder)] == ["obs.objects"]


def test_a_list_of_bytes_is_no_image_and_a_wide_goal_is_never_made_one_hot():
    observed = Dict({"objects": Box(0, 255, (20, 20), np.uint8), "target": Discrete(2999)})
    policy = policy_of(observed, **BOTH)
    assert not policy.featurize.images
    params = jax.eval_shape(policy.init, jax.random.key(0)).params
    traced = jax.make_jaxpr(lambda x: policy.forward(x, policy.blank_features(7), jnp.zeros((7, 0))))(params)
    assert "[2999,4]" in str(traced) and ",2999]" not in str(traced)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"entities": ["object"]}, "network.entities: the observation has no 'object'.*objects"),
        ({"goal": ["obs"]}, "network.goal: the observation has no 'obs'"),
        ({"entities": ["own"]}, r"obs.own, which is a Box of shape \(2,\).*\[slots, features\]"),
        ({"entities": ["codes"]}, "obs.codes, which is a MultiDiscrete"),
        ({"entities": ["nothing"]}, r"obs.nothing, whose shape \(0, 3\) is empty"),
        ({"entities": ["objects"], "encoder": "a:B"}, r"obs.objects.*network.encoder.*network.entities=\[\]"),
        ({"goal": ["target"], "module": "a:B"}, r"obs.target.*network.module.*network.goal=\[\]"),
        ({"goal": ["target"], "hidden": []}, "obs.target.*network.hidden is empty"),
        ({"goal": ["target"], "critic_hidden": []}, "obs.target.*network.critic_hidden is empty"),
    ],
)
def test_a_setting_that_does_not_fit_names_the_leaf(network, message):
    with pytest.raises(pj.UsageError, match=message):
        policy_of(space(codes=MultiDiscrete([[2, 2], [2, 2]]), nothing=Box(0, 1, (0, 3))), **network)


@pytest.mark.parametrize("others", [[], ["obs.own"]])
def test_a_model_has_no_statistics_by_slot_for_diagnose_to_compare(others):
    obs = {name: observations()[name] for name in ["obs.objects", *others]}
    found = statistics.describe(obs, obs, np.ones(6, bool), (), {}, lists=["obs.objects"])
    assert (found["inputs"], len(found["mean"]), found["pooled"]) == (others, 2 * len(others), {})


def test_the_gpu_kernels_leave_both_to_xla():
    for key, (leaf,) in BOTH.items():
        assert f"network.{key} names obs.{leaf}" in eligibility.unsupported(policy_of(**{key: [leaf]}))
    assert eligibility.unsupported(policy_of(entities=[], goal=[])) is None  # as a stored run has them
