"""These tests read Godot's model as its plugin does, and compare with the default model."""

import io

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scipy.special import softmax

import ppo_jax as pj
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import random_weights
from tests.training import small

MOVE, SEEN = Box(-1, 1, (2,)), Box(-9, 9, (3,))


class Hybrid(gymnasium.Env):
    observation_space, action_space = SEEN, Dict([("move", MOVE), ("jump", Discrete(3))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(3, np.float32), {}

    def step(self, action):
        return self.np_random.random(3, np.float32), float(action["jump"]), False, False, {}


def test_the_output_holds_each_key_in_order_with_room_after_the_means(tmp_path):
    settings = {"env": {"id": None}, "export": {"profile": "godot"}, "eval": {"enabled": False}}
    settings["eval"]["sample"] = False
    small.train(tmp_path, settings | {"total_steps": small.BATCH}, env=Hybrid)
    obs = np.random.default_rng(0).random((5, 3), np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "policy.godot.onnx")
    output, state = session.run(["output", "state_outs"], {"obs": obs, "state_ins": np.ones(5, np.float32)})
    expected = pj.load_policy(tmp_path).outputs(obs)
    assert session.get_outputs()[0].shape[1] == 2 + 2 + 3 and state.shape == (5,)
    np.testing.assert_allclose(output[:, :2], expected["action.move"], atol=1e-6)
    np.testing.assert_allclose(softmax(output[:, 4:], 1), expected["action_probs"], atol=1e-6)


def session_for(spec, profile="godot", sample=None, **network):
    exporter = OnnxExporter("agent", spec, pj.Config(network={"hidden": [4], **network}))
    weights = random_weights(exporter.policy, np.random.default_rng(0))
    engine = exporter._engine_model(profile, sample)
    (engine.template if engine else exporter._template).write(file := io.BytesIO(), weights)
    return onnxruntime.InferenceSession(file.getvalue())


def test_a_plugin_that_searches_from_0_finds_the_largest_logit_of_each_key():
    session = session_for(BehaviorSpec(SEEN, Dict([("turn", Discrete(3)), ("say", Discrete(50))])))
    obs = np.random.default_rng(0).normal(0, 3, (64, 3)).astype(np.float32)
    (output,) = session.run(["output"], {"obs": obs, "state_ins": np.ones(64, np.float32)})
    for logits in (output[:, :3], output[:, 3:]):
        assert (logits.max(1) > 0).all() and logits.argmax(1).any()


def test_a_model_that_samples_gives_the_plugin_draws_from_the_policy():
    spec = BehaviorSpec(SEEN, Dict([("move", MOVE), ("jump", Discrete(3, start=1))]))
    obs = np.ones((4000, 3), np.float32)
    expected = session_for(spec, "default").run(["action_probs", "sampled_action.move"], {"obs": obs})
    feed = {"obs": obs, "state_ins": obs[:, 0]}
    output, likeliest = session_for(spec, sample=True).run(["output", "most_likely_output"], feed)
    np.testing.assert_allclose(softmax(output[:, 4:], 1).mean(0), expected[0][0], atol=0.04)
    np.testing.assert_allclose(np.eye(3)[output[:, 4:].argmax(1)].mean(0), expected[0][0], atol=0.04)
    for figure in (np.mean, np.std):
        np.testing.assert_allclose(figure(output[:, :2], 0), figure(expected[1], 0), atol=0.08)
    np.testing.assert_array_equal(likeliest, session_for(spec).run(["output"], feed)[0])


def test_a_plugin_may_feed_the_critics_keys_or_leave_them_out():
    session = session_for(BehaviorSpec(Dict(hint=Box(0, 1, (2,)), obs=SEEN), MOVE), critic_only=["hint"])
    older = {"obs": np.ones((1, 3), np.float32), "state_ins": np.ones(1, np.float32)}
    newer = older | {"hint": np.ones((1, 2), np.float32)}
    np.testing.assert_equal(session.run(["output"], newer), session.run(["output"], older))


@pytest.mark.parametrize(
    ("spec", "network", "message"),
    [
        (BehaviorSpec(SEEN, MOVE), {"memory": {"size": 4}}, "no memory"),
        (BehaviorSpec(SEEN, Box(-2, 2, (1,))), {}, "beyond -1 to 1"),
        (BehaviorSpec(SEEN, Discrete(2), masked=True), {}, "no action masks"),
    ],
)
def test_what_godot_would_run_differently_is_refused(spec, network, message):
    with pytest.raises(pj.UsageError, match=message):
        OnnxExporter("agent", spec, pj.Config(network=network, export={"profile": "godot"}))
