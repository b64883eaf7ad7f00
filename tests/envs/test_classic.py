import gymnasium as gym
import jax
import numpy as np
import pytest

from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.params import resolve_params

KEY = jax.random.key(0)
each_env = pytest.mark.parametrize("id", BUILT_IN)

# Gymnasium's states are drawn from these boxes, which reach the endings, walls and speed limits.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12, -20], [np.pi, np.pi, 12, 20]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
# Edges that the comparison must have touched, as (index in the observation, value).
EDGES = {
    "CartPole-v1": [],
    "Pendulum-v1": [(2, 8), (2, -8)],
    "Acrobot-v1": [(4, 4 * np.pi), (4, -4 * np.pi), (5, 9 * np.pi), (5, -9 * np.pi)],
    "MountainCar-v0": [(0, -1.2), (0, 0.6), (1, 0), (1, 0.07), (1, -0.07)],
    "MountainCarContinuous-v0": [(0, -1.2), (0, 0.6), (1, 0), (1, 0.07), (1, -0.07)],
}
# Our params, and the attributes of Gymnasium's env that say the same.
CHANGED = {
    "CartPole-v1": (
        {"gravity": 5, "cart_mass": 2, "pole_mass": 0.5, "pole_half_length": 0.8, "force": 7, "dt": 0.05},
        {
            "gravity": 5,
            "masspole": 0.5,
            "total_mass": 2.5,
            "length": 0.8,
            "polemass_length": 0.4,
            "force_mag": 7,
            "tau": 0.05,
        },
    ),
    "Pendulum-v1": (
        {"gravity": 4, "mass": 2, "length": 0.7, "dt": 0.1},
        {"g": 4, "m": 2, "l": 0.7, "dt": 0.1},
    ),
    "Acrobot-v1": (
        {"upper_mass": 2, "lower_mass": 0.5, "link_inertia": 0.7, "torque": 3, "dt": 0.05},
        {"LINK_MASS_1": 2, "LINK_MASS_2": 0.5, "LINK_MOI": 0.7, "AVAIL_TORQUE": [-3, 0, 3], "dt": 0.05},
    ),
    "MountainCar-v0": (
        {"gravity": 0.004, "force": 0.003, "goal_position": 0.2, "goal_velocity": 0.02},
        {"gravity": 0.004, "force": 0.003, "goal_position": 0.2, "goal_velocity": 0.02},
    ),
    "MountainCarContinuous-v0": (
        {"force": 0.003, "goal_position": 0.2, "goal_velocity": 0.02},
        {"power": 0.003, "goal_position": 0.2, "goal_velocity": 0.02},
    ),
}


def state_type(env):
    return type(jax.eval_shape(env.reset, KEY, resolve_params(env, {}))[0])


def compare_single_steps(id, count, overrides, attributes):
    env, reference = BUILT_IN[id](), gym.make(id).unwrapped
    vars(reference).update(attributes)
    reference.action_space.seed(0)
    low, high = STATES[id]
    states = np.random.default_rng(0).uniform(low, high, (count, len(low))).astype(np.float32)
    actions = np.array([reference.action_space.sample() for _ in states])
    expected = []
    for state, action in zip(states, actions, strict=True):
        reference.reset(seed=None)
        reference.state = state.astype(np.float64)
        expected.append(reference.step(action)[:3])
    obs, reward, terminated = map(np.array, zip(*expected, strict=True))

    step = jax.jit(jax.vmap(env.step, (None, 0, 0, None)))
    _, time_step = step(KEY, state_type(env)(*states.T), actions, resolve_params(env, overrides))
    # At its top speeds one step of the acrobot magnifies float32's rounding a thousand times.
    np.testing.assert_allclose(time_step.obs, obs, rtol=1e-5, atol=2e-3 if id == "Acrobot-v1" else 1e-6)
    assert np.median(np.abs(time_step.obs - obs)) < 2e-6
    np.testing.assert_allclose(time_step.reward, reward, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(time_step.terminated, terminated)
    return obs, terminated


@each_env
def test_spaces_and_limits_are_gymnasiums(id):
    env, reference = BUILT_IN[id](), gym.make(id)
    assert env.observation_space == reference.observation_space
    assert env.action_space == reference.action_space
    assert env.max_episode_steps == reference.spec.max_episode_steps
    assert env.dt == getattr(reference.unwrapped, "dt", getattr(reference.unwrapped, "tau", None))
    assert env.dt == env.default_params.get("dt")


@each_env
def test_single_steps_match_through_endings_walls_and_clipping(id):
    obs, terminated = compare_single_steps(id, 1500, {}, {})
    assert terminated.any() == (id != "Pendulum-v1")
    assert not terminated.all()
    for index, edge in EDGES[id]:
        assert (obs[:, index] == np.float32(edge)).any(), (index, edge)


@each_env
def test_params_change_the_physics_as_gymnasiums_attributes_do(id):
    compare_single_steps(id, 1500, *CHANGED[id])


PUMP = {
    "CartPole-v1": lambda obs: int(obs[2] > 0),
    "Pendulum-v1": lambda obs: np.float32([2]) * np.sign(obs[2]),
    "Acrobot-v1": lambda obs: 2 * int(obs[5] > 0),
    "MountainCar-v0": lambda obs: 2 * int(obs[1] > 0),
    "MountainCarContinuous-v0": lambda obs: np.float32([1 if obs[1] > 0 else -1]),
}


@each_env
def test_a_whole_episode_matches_from_the_start_alone(id):
    env, reference = BUILT_IN[id](), gym.make(id)
    params, step = resolve_params(env, {}), jax.jit(env.step)
    obs, _ = reference.reset(seed=1)
    state = state_type(env)(*np.float32(reference.unwrapped.state))
    terminated = truncated = False
    while not (terminated or truncated):
        action = PUMP[id](obs)
        obs, reward, terminated, truncated, _ = reference.step(action)
        state, time_step = step(KEY, state, action, params)
        np.testing.assert_allclose(time_step.obs, obs, atol=5e-3)
        assert time_step.reward == pytest.approx(reward, abs=5e-3)
        assert time_step.terminated == terminated
    assert terminated == (id != "Pendulum-v1")


@each_env
def test_resets_are_spread_like_gymnasiums(id):
    env, reference = BUILT_IN[id](), gym.make(id).unwrapped
    reference.reset(seed=0)
    expected = np.array([reference.reset()[0] for _ in range(3000)])
    reset = jax.jit(lambda params: jax.vmap(env.reset, (0, None))(jax.random.split(KEY, 3000), params))
    states, first = reset(resolve_params(env, {}))
    for starts, expected_starts in zip(np.array(first.obs).T, expected.T, strict=True):
        for quantile, tolerance in [(0, 0.01), (0.25, 0.06), (0.5, 0.06), (0.75, 0.06), (1, 0.01)]:
            assert abs(
                np.quantile(starts, quantile) - np.quantile(expected_starts, quantile)
            ) <= tolerance * np.ptp(expected_starts)
    varying = np.array([part for part in states if np.ptp(part) > 0])
    assert np.abs(np.corrcoef(varying) - np.eye(len(varying))).max() < 0.08


@each_env
def test_the_picture_follows_the_state(id):
    env = BUILT_IN[id]()
    low, high = np.float32(STATES[id])
    states = [state_type(env)(*(low + share * (high - low))) for share in (0, 0.4, 1)]
    frames = [env.render(state, resolve_params(env, {})) for state in states]
    assert {(frame.shape, frame.dtype.name) for frame in frames} == {((400, 600, 3), "uint8")}
    assert (frames[0] != frames[1]).any(axis=-1).sum() > 500
    assert len(np.unique(frames[1][..., 0])) > 30  # edges are blended, not one of a few flat colours
