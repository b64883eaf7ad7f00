"""These tests compare the scan kernel with `jax.lax.scan`, on the sums that training asks of it."""

import functools

import jax
import numpy as np
import pytest

from ppo_jax.algo import metrics
from ppo_jax.algo.advantages import gae
from ppo_jax.algo.trajectory import Trajectory
from ppo_jax.backends.pallas.backend import FusedBackend
from ppo_jax.envs.behaviors import Observation
from ppo_jax.utils.collectives import SINGLE_DEVICE

REDUCTIONS = {"x": "sum", "y": "mean", "z": "max"}


@pytest.mark.parametrize(("steps", "agents"), [(1, 1), (7, 128), (12, 150)])
def test_advantages_and_episode_sums(make_policy, steps, agents):
    rng = np.random.default_rng(0)
    reward, value, next_value, metric = rng.standard_normal((4, steps, agents), np.float32)
    terminated, truncated = rng.random((2, steps, agents)) < 0.15
    reward[-1, -1] = np.nan
    rollout = Trajectory(
        Observation({}, None),
        None,
        None,
        None,
        reward,
        terminated,
        truncated,
        dict.fromkeys(REDUCTIONS, metric),
        None,
    )
    state = jax.tree.map(
        lambda x: rng.random(x.shape, np.float32), metrics.empty_episode_state(agents, REDUCTIONS)
    )

    @functools.partial(jax.jit, static_argnums=0)
    def sums(scan, gamma):
        advantage = gae(reward, value, next_value, terminated, truncated, gamma, 0.9, scan=scan)
        return advantage, metrics.update_episode_stats(
            state, rollout, gamma, SINGLE_DEVICE, scan=scan, reductions=REDUCTIONS
        )

    found = sums(FusedBackend(make_policy(), interpret=True).scan_steps, 0.97)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, sums(jax.lax.scan, 0.97)
    )
