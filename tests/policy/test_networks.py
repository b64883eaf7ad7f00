"""These tests check the networks against numpy and flax, and the settings that shape them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import ppo_jax as pj
from ppo_jax.config.schema import MemoryConfig, NetworkConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.recurrent import Memory, state_size
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import NETWORKS, OBSERVATIONS, quickly, random_obs, random_weights

NESTED = OBSERVATIONS["nested"]


def make(space=OBSERVATIONS["vector"], dtype=jnp.float32, **network):
    return Policy(BehaviorSpec(space, Discrete(3)), NetworkConfig(**network), True, dtype)


def shapes(policy):
    params = jax.eval_shape(lambda: policy.init(jax.random.key(0))).params
    paths = jax.tree_util.tree_leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x.shape for path, x in paths}


def kernels(policy, under):
    return [x for name, x in shapes(policy).items() if name.startswith(under) and name.endswith("kernel")]


def test_a_layer_with_its_norm_matches_numpy():
    policy, rng = make(hidden=[4], layer_norm=True), np.random.default_rng(0)
    weights, obs = random_weights(policy, rng), random_obs(OBSERVATIONS["vector"], rng, 2)
    value = quickly(lambda w: policy.infer(w, obs, None, policy.initial_memory(2)).value)(weights)

    moments, returns, body = weights.obs_moments["obs"], weights.return_moments, weights.params["critic"]
    x = np.clip((obs["obs"] - moments.mean) / np.sqrt(moments.var), -10, 10)
    x = x @ body["dense_0"]["kernel"] + body["dense_0"]["bias"]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    x = np.tanh(x * body["norm_0"]["scale"] + body["norm_0"]["bias"])
    x = x @ weights.params["critic_head"]["kernel"] + weights.params["critic_head"]["bias"]
    assert_allclose(value, x[:, 0] * np.sqrt(returns.var + returns.mean**2), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "cnn", "expected"),
    [
        ((4, 84, 84), "auto", [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512)]),
        ((10, 10, 4), "auto", [(3, 3, 4, 16), (1600, 128)]),
        ((40, 40, 1), "small", [(3, 3, 1, 16), (3, 3, 16, 32), (3, 3, 32, 32), (3200, 128)]),
        ((400, 600, 3), "auto", [(3, 3, 3, 16), (3, 3, 16, 32), *[(3, 3, 32, 32)] * 5, (2240, 128)]),
    ],
)
def test_the_cnn_fits_the_image(shape, cnn, expected):
    assert kernels(make(Box(0, 255, shape, np.uint8), cnn=cnn), "actor.cnn_0") == expected


def test_the_resnet_is_impalas():
    policy, rng = make(Box(0, 255, (19, 23, 3), np.uint8), cnn="resnet", hidden=[]), np.random.default_rng(0)
    weights, obs = random_weights(policy, rng), random_obs(policy.spec.observation_space, rng, 1)
    head = quickly(lambda p: policy.forward(p, policy.featurize({}, obs), policy.initial_memory(1)).head)
    layers = weights.params["actor"]["cnn_0"]

    def convolve(name, x):
        filters = np.moveaxis(layers[name]["kernel"], 3, 0)
        padded = np.pad(x, [(1, 1), (1, 1), (0, 0)])
        return np.dstack([scipy.signal.correlate(padded, f, "valid") for f in filters]) + layers[name]["bias"]

    x = obs["obs"][0] / 255
    for i, channels in enumerate((16, 32, 32)):
        x = scipy.ndimage.maximum_filter(convolve(f"conv_{i}", x), (3, 3, 1), mode="nearest")
        x = x[1 - x.shape[0] % 2 :: 2, 1 - x.shape[1] % 2 :: 2]  # an even side is padded only at its end
        assert x.shape[2] == channels
        for block in (f"block_{i}_0", f"block_{i}_1"):
            x = x + convolve(f"{block}_conv_1", convolve(f"{block}_conv_0", x.clip(0)).clip(0))
    x = (x.clip(0).ravel() @ layers["dense"]["kernel"] + layers["dense"]["bias"]).clip(0)
    last = weights.params["actor_head"]
    assert x.shape == (256,)
    assert_allclose(head(weights.params)[0], x @ last["kernel"] + last["bias"], rtol=1e-4, atol=1e-4)


def test_a_mingru_mixes_its_state_with_a_candidate_by_the_input_alone():
    # The gate's sum is log(3) with the forget bias, so it keeps 3/4 of the state. The candidate is 2x + 1.
    params = {"input": {"kernel": np.float32([[np.log(3), 2]]), "bias": np.float32([-1, 1])}}
    apply = quickly(Memory(MemoryConfig(cell="mingru", size=1), jnp.float32).apply)
    ended = np.array([[False], [True], [False]])
    outputs, last = apply({"params": params}, np.ones((3, 1)), np.full((1, 1), 7.0), ended)
    assert_allclose(outputs[:, 0], [6, 5.25, 0.75], rtol=1e-6)
    assert_allclose(last, [[0.75]], rtol=1e-6)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_cells_match_those_of_flax(cell):
    config, rng = MemoryConfig(cell=cell, size=3), np.random.default_rng(0)
    gates = "rzn" if cell == "gru" else "ifgo"
    x, state = rng.standard_normal((2, 4)), rng.standard_normal((2, state_size(config)))
    from_input, from_hidden, bias = (
        rng.standard_normal((len(gates), *shape)) for shape in [(4, 3), (3, 3), (3,)]
    )
    params = {
        "input": {"kernel": np.hstack(from_input), "bias": np.hstack(bias)},
        "kernel": np.hstack(from_hidden),
    }
    output, after = quickly(Memory(config, jnp.float32).apply)({"params": params}, x, state, None)

    flax_params = {}
    for i, gate in enumerate(gates):
        flax_params[f"i{gate}"], flax_params[f"h{gate}"] = (
            {"kernel": from_input[i]},
            {"kernel": from_hidden[i]},
        )
        flax_params[("i" if cell == "gru" else "h") + gate]["bias"] = bias[i] + (gate in "zf")
    if cell == "gru":
        flax_params["hn"]["bias"] = np.zeros(3)
        expected, _ = quickly(nn.GRUCell(3).apply)({"params": flax_params}, state, x)
    else:
        carry, _ = quickly(nn.LSTMCell(3).apply)({"params": flax_params}, (state[:, 3:], state[:, :3]), x)
        expected = np.hstack(carry[::-1])
    assert_allclose(after, expected, atol=1e-6)
    assert_array_equal(output, np.asarray(after)[:, :3])


@pytest.mark.parametrize(
    "network",
    [
        NETWORKS["gru"],
        NETWORKS["lstm"],
        NETWORKS["gru"] | {"critic_only": ["b"]},
        {"hidden": [8], "memory": {"cell": "mingru", "size": 5}},
    ],
)
def test_a_sequence_is_its_steps_with_memory_cleared_where_episodes_end(network):
    space, rng = Dict({"a": Box(-3, 3, (2,)), "b": Discrete(3)}), np.random.default_rng(0)
    policy = make(space, **network)
    weights, obs = random_weights(policy, rng), random_obs(space, rng, 4 * 3)
    ended = np.array([[0, 0, 1], [1, 0, 0], [0, 0, 1], [0, 0, 0]], bool)
    memory = rng.standard_normal((3, policy.memory_size))

    @quickly
    def forward(obs, memory, ended=None):
        return policy.forward(weights.params, policy.featurize(weights.obs_moments, obs), memory, ended)

    whole = jax.device_get(forward(obs, memory, ended))
    for t in range(4):
        rows = slice(3 * t, 3 * t + 3)
        step = forward({name: x[rows] for name, x in obs.items()}, memory)
        assert_allclose(whole.head[rows], step.head, atol=1e-5)
        assert_allclose(whole.value[rows], step.value, atol=1e-5)
        memory = np.where(ended[t, :, None], 0, step.memory)
    assert_allclose(whole.memory, memory, atol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "gru", "encoder"])
def test_only_the_value_depends_on_what_only_the_critic_sees(name):
    policy = make(NESTED, critic_only=["secret", "body.1", "camera"], **NETWORKS[name])
    assert policy.privileged and policy.actor_inputs == ("obs.body.0",)
    rng = np.random.default_rng(0)
    weights, obs, other = random_weights(policy, rng), random_obs(NESTED, rng, 8), random_obs(NESTED, rng, 8)

    @quickly
    def infer(weights, obs):
        inference = policy.infer(weights, obs, None, policy.initial_memory(8))
        return jnp.hstack([inference.distribution.probs(), inference.memory]), inference.value

    acting, value = infer(weights, obs)
    for leaf in obs:
        new_acting, new_value = infer(weights, obs | {leaf: other[leaf]})
        assert np.array_equal(new_acting, acting) == (leaf != "obs.body.0")
        assert not np.array_equal(new_value, value)


@pytest.mark.parametrize("name", NETWORKS)
def test_bfloat16_leaves_parameters_outputs_and_memory_in_float32(name):
    policy = make(NESTED, jnp.bfloat16, **NETWORKS[name])

    def run(obs):
        weights = policy.init(jax.random.key(0))
        features = policy.featurize(weights.obs_moments, obs)
        return weights, policy.forward(
            weights.params, features, policy.initial_memory(2), jnp.zeros((3, 2), bool)
        )

    results = jax.eval_shape(run, random_obs(NESTED, np.random.default_rng(0), 6))
    assert {x.dtype.name for x in jax.tree.leaves(results)} == {"float32"}


@pytest.mark.parametrize(
    ("space", "network", "message"),
    [
        (NESTED, {"critic_only": ["secrets"]}, "has no 'secrets'. Did you mean secret"),
        (NESTED, {"critic_only": ["sec"]}, "has no 'sec'"),
        (NESTED, {"critic_only": ["camera", "body", "secret"]}, "the whole observation"),
        (NESTED, {"critic_only": ["secret"], "shared": True}, "network.shared=false"),
        (Discrete(2), {"critic_only": [0]}, "a single array"),
        (NESTED, {"cnn": "nature"}, "needs 36 pixels a side, but obs.camera is 18 x 18"),
        (Box(0, 1, (9,)), {"cnn": "small"}, r"needs an image.*obs has shape \(9,\)"),
        (NESTED, {"encoder_kwargs": {"width": 2}}, "there is no network.encoder"),
    ],
)
def test_settings_that_do_not_fit_the_observation_are_refused(space, network, message):
    with pytest.raises(pj.UsageError, match=message):
        make(space, **network)
