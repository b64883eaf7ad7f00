"""A run's settings for its Unity game also say how to read its `.demo` files."""

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

import ppo_jax as pj
from bench.unity_game import observation
from bench.unity_sensors import Package, Picture
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import build
from ppo_jax.training.extensions import rewards
from ppo_jax.utils.collectives import SINGLE_DEVICE
from tests.demos.test_ml_agents import demo


@pytest.mark.parametrize("use", ["imitation", "gail"])
def test_both_uses_of_demonstrations_get_the_order_of_their_images(tmp_path, use):
    picture, package = Picture("camera", 0, False, False), Package("3.0.0")
    (path := tmp_path / "a.demo").write_bytes(demo(sensor=observation("Camera", picture.sent(package))))
    section = {"demos": [str(path)]}
    config = pj.Config(
        env={"id": "unity:editor", "kwargs": {"demo_pixel_order": "interleaved"}},
        **({"imitation": section} if use == "imitation" else {"rewards": {"gail": section}}),
    )
    spec = BehaviorSpec(Box(0, 1, (3, 20, 20)), MultiDiscrete([3]), True)
    arguments = config, "Walker", {"Walker": Policy(spec, config.network, False)}
    _, data = (
        build._aux_losses(*arguments)
        if use == "imitation"
        else rewards.reward_mixer(*arguments, SINGLE_DEVICE)
    )
    (demos,) = data.values()
    np.testing.assert_allclose(demos.obs["obs"][0], picture.fed(package))
