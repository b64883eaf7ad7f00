"""These tests cover the envs in the top-level envs/ folder."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppo_jax import load_config
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.checker import check
from ppo_jax.envs.params import resolve_params
from ppo_jax.envs.registry import make_env

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def forager():
    return make_env(load_config(ROOT / "envs/forager.yaml").env)


@pytest.fixture(scope="module")
def corridor():
    return make_env(EnvConfig(id=f"{ROOT}/envs/corridor.py:Corridor"))


@pytest.mark.parametrize("name", ["forager", "corridor"])
def test_the_checker_raises_no_alarm(name, request):
    env = request.getfixturevalue(name)
    assert check(env, resolve_params(env, {})) == []


def steer(obs):
    """Turns to the goal, and slows down while it is not ahead. Sees only the observation."""
    ahead, left, _ = jnp.where(obs[7] > 0, obs[3:6], obs[0:3])
    bearing = jnp.arctan2(left, ahead)
    turn = jnp.digitize(bearing, jnp.array([-0.2, -0.05, 0.05, 0.2]))
    return jnp.stack([jnp.where(jnp.abs(bearing) < 0.8, 4, 2), turn])


def test_a_scripted_forager_delivers_again_and_again(forager):
    @jax.jit
    def play(params, idle):
        def episode(key):
            def advance(carry, key):
                state, obs = carry
                action = jnp.where(idle, jnp.array([1, 4]), steer(obs))
                state, time_step = forager.step(key, state, action, params)
                return (state, time_step.obs), (
                    time_step.reward,
                    time_step.metrics["pickups"],
                    time_step.metrics["deliveries"],
                )

            state, first = forager.reset(key, params)
            return jax.lax.scan(advance, (state, first.obs), jax.random.split(key, 400))[1]

        return jax.vmap(episode)(jax.random.split(jax.random.key(0), 32))

    reward, pickups, deliveries = jax.device_get(play(resolve_params(forager, {}), False))
    assert deliveries.sum(1).min() >= 8
    assert set(np.unique(pickups.cumsum(1) - deliveries.cumsum(1))) == {
        0,
        1,
    }  # pickups and deliveries alternate
    assert (reward[deliveries] > 0.95).all()

    _, _, slower = jax.device_get(play(resolve_params(forager, {"dt": 0.05}), False))
    assert slower.sum() / deliveries.sum() == pytest.approx(0.5, abs=0.1)

    reward, _, deliveries = jax.device_get(play(resolve_params(forager, {}), True))
    assert not deliveries.any()
    assert reward.sum(1).max() <= 0.5  # at most a berry that it started on


def test_walking_right_reaches_the_corridors_door(corridor):
    params, key = resolve_params(corridor, {"stride": 0.25}), jax.random.key(0)
    step, state, outcomes = jax.jit(corridor.step), np.float32(0.5), []
    for action in (0, 1, 1, 1):
        state, time_step = step(key, state, action, params)
        outcomes.append(
            (float(time_step.obs[0]), round(float(time_step.reward), 2), bool(time_step.terminated))
        )
    assert outcomes == [(0.25, -0.01, False), (0.5, -0.01, False), (0.75, -0.01, False), (1.0, 1.0, True)]
