"""Spaces and networks through the whole trainer: learning, resuming, export and sampling."""

from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Sequence

import ppo_jax as pj
from ppo_jax import spaces
from ppo_jax.export.runtime import Session
from tests.policy.cases import ACTIONS, NETWORKS, OBSERVATIONS, assert_allowed, random_mask, random_obs
from tests.training import small


class Showcase(pj.Env):
    """Shows random observations and masks, and counts the actions that their mask forbade."""

    max_episode_steps = 5

    def __init__(self, obs, action):
        self.observation_space, self.action_space = OBSERVATIONS[obs], ACTIONS[action]
        self.sizes, rng = np.array(spaces.branches(self.action_space), int), np.random.default_rng(0)
        self.pool = random_obs(self.observation_space, rng, 16)
        self.masks = random_mask(self.action_space, rng, 16) if self.sizes.size else None

    def reset(self, key, params, **outcome):
        row = jax.random.randint(key, (), 0, 16)
        flat = {name: jnp.asarray(x)[row] for name, x in self.pool.items()}
        mask = None if self.masks is None else jnp.asarray(self.masks)[row]
        return row, pj.TimeStep(
            spaces.unflatten(self.observation_space, flat, "obs"), action_mask=mask, **outcome
        )

    def step(self, key, row, action, params):
        flat, forbidden = spaces.flatten(self.action_space, action, "action"), 0
        if self.masks is not None:
            leaves = spaces.leaves(self.action_space, "action").items()
            chosen = [
                flat[name].ravel() - spaces.choices(x)[1] for name, x in leaves if not isinstance(x, Box)
            ]
            forbidden = (
                ~jnp.asarray(self.masks)[row, jnp.concatenate(chosen) + self.sizes.cumsum() - self.sizes]
            ).sum()
        reward = sum(x.sum() for x in flat.values()) * 1.0
        return self.reset(key, params, reward=reward, metrics={"forbidden": forbidden})


@pytest.mark.parametrize(
    ("obs", "action", "network"),
    [
        ("nested", "hybrid", NETWORKS["gru"] | {"critic_only": ["secret"]}),
        ("picture", "unbounded", NETWORKS["layer_norm"]),
        ("multi_discrete", "branches", NETWORKS["lstm"]),
        ("multi_binary", "switches", NETWORKS["encoder"]),
    ],
)
def test_it_trains_resumes_exports_and_samples(tmp_path, obs, action, network):
    env, ppo = Showcase(obs, action), {"rollout_steps": 8, "noise_correlation": 0.5}
    settings = {"total_steps": 384, "env": {"max_episode_steps": 5}, "network": network, "ppo": ppo}
    settings["eval"] = {"enabled": obs == "nested"}
    settings["checkpoint"] = {"every_steps": 192}
    small.train(whole := tmp_path / "whole", settings, env)
    small.train(tmp_path / "resumed", settings, env, resume_from=whole / "checkpoints/192")
    np.testing.assert_equal(small.state(tmp_path / "resumed"), small.state(whole))
    assert {row["env/forbidden"] for row in small.rows(whole)} == {0}

    session, draws = Session(whole / "policy.onnx"), 200 if obs == "picture" else 4000
    assert ("value" in session.outputs) == ("critic_only" not in network)
    assert not any("secret" in name for name in session.inputs)
    given = env.pool | {
        "action_mask": env.masks,
        "memory": np.zeros((16, *session.inputs.get("memory", [()])[0])),
    }
    assert_allowed(env.action_space, session.run(given), "sampled_action", env.masks)
    found = session.run({name: np.repeat(given[name][:1], draws, 0) for name in session.inputs})
    column = 0
    for name, leaf in spaces.leaves(env.action_space, "sampled_action").items():
        drawn = found[name].reshape(draws, -1)
        if isinstance(leaf, Box):
            mean, std = found["action_mean"][0], found["action_std"][0]
            edge = min(mean[0] + 0.5 * std[0], leaf.high.flat[0] - 1e-3)
            assert abs((drawn[:, 0] < edge).mean() - NormalDist(mean[0], std[0]).cdf(edge)) < 2.5 / draws**0.5
            continue
        for values, count, start in zip(drawn.T, *spaces.choices(leaf), strict=True):
            shares = np.bincount(values - start, minlength=count) / draws
            np.testing.assert_allclose(shares, found["action_probs"][0, column : column + count], atol=0.04)
            column += count


def test_any_other_space_is_refused_by_name(tmp_path):
    env = Showcase("vector", "choice")
    env.observation_space = Sequence(Box(0, 1))
    with pytest.raises(pj.UsageError, match="Sequence"):
        small.train(tmp_path, env=env)
