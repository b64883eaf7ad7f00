"""The Acrobot-v1 task, in JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax.envs.base import Env, EnvParams, TimeStep
from ppo_jax.envs.classic import canvas
from ppo_jax.envs.classic.pendulum import wrap_angle

MAX_SHOULDER_SPIN = 4 * np.pi
MAX_ELBOW_SPIN = 9 * np.pi
_HIGH = np.array([1, 1, 1, 1, MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN], np.float32)


class State(NamedTuple):
    """The angles and angular velocities of the two joints."""

    shoulder: jax.Array  # counterclockwise from hanging down
    elbow: jax.Array  # relative to the upper link
    shoulder_spin: jax.Array
    elbow_spin: jax.Array


def _observe(state: State) -> jax.Array:
    angles = [part(angle) for angle in (state.shoulder, state.elbow) for part in (jnp.cos, jnp.sin)]
    return jnp.stack([*angles, state.shoulder_spin, state.elbow_spin])


def _time_derivative(state: State, torque: jax.Array, params: EnvParams) -> State:
    """Returns the state's time derivative, from `inertia matrix @ accelerations = torques`."""
    upper_mass, upper_length = params["upper_mass"], params["upper_length"]
    lower_mass, gravity = params["lower_mass"], params["gravity"]
    upper_arm, lower_arm = upper_length / 2, params["lower_length"] / 2  # to the centres of mass
    upper_inertia = params["link_inertia"] + upper_mass * upper_arm**2 + lower_mass * upper_length**2
    lower_inertia = params["link_inertia"] + lower_mass * lower_arm**2
    coupling = lower_mass * upper_length * lower_arm

    coupling_cos, coupling_sin = coupling * jnp.cos(state.elbow), coupling * jnp.sin(state.elbow)
    # The inertia matrix is [[total_inertia, cross_inertia], [cross_inertia, lower_inertia]].
    total_inertia = upper_inertia + lower_inertia + 2 * coupling_cos
    cross_inertia = lower_inertia + coupling_cos

    upper_gravity = gravity * (upper_mass * upper_arm + lower_mass * upper_length) * jnp.sin(state.shoulder)
    lower_gravity = gravity * lower_mass * lower_arm * jnp.sin(state.shoulder + state.elbow)
    coriolis = coupling_sin * state.elbow_spin * (state.elbow_spin + 2 * state.shoulder_spin)
    shoulder_torque = coriolis - upper_gravity - lower_gravity
    elbow_torque = torque - coupling_sin * state.shoulder_spin**2 - lower_gravity

    determinant = total_inertia * lower_inertia - cross_inertia**2
    return State(
        state.shoulder_spin,
        state.elbow_spin,
        (lower_inertia * shoulder_torque - cross_inertia * elbow_torque) / determinant,
        (total_inertia * elbow_torque - cross_inertia * shoulder_torque) / determinant,
    )


def _runge_kutta_step(state: State, torque: jax.Array, params: EnvParams) -> State:
    """Returns the state after one step of the classic fourth-order Runge-Kutta method."""
    dt = params["dt"]
    slopes = [_time_derivative(state, torque, params)]
    for ahead in (dt / 2, dt / 2, dt):
        estimate = State(*(value + ahead * slope for value, slope in zip(state, slopes[-1], strict=True)))
        slopes.append(_time_derivative(estimate, torque, params))
    return jax.tree.map(lambda value, a, b, c, d: value + dt / 6 * (a + 2 * (b + c) + d), state, *slopes)


class Acrobot(Env):
    """Swing the tip of a two-link chain above a line, with a motor at the elbow only."""

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(3)
    action_names = ("clockwise", "coast", "counterclockwise")
    max_episode_steps = 500
    dt = 0.2
    default_params = {
        "gravity": 9.8,
        "upper_mass": 1.0,
        "lower_mass": 1.0,
        "upper_length": 1.0,
        "lower_length": 1.0,
        "link_inertia": 1.0,
        "torque": 1.0,
        "goal_height": 1.0,
        "dt": dt,
    }

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[State, TimeStep]:
        state = State(*jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1))
        return state, TimeStep(_observe(state))

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: EnvParams
    ) -> tuple[State, TimeStep]:
        moved = _runge_kutta_step(state, (action - 1) * params["torque"], params)
        state = State(
            wrap_angle(moved.shoulder),
            wrap_angle(moved.elbow),
            jnp.clip(moved.shoulder_spin, -MAX_SHOULDER_SPIN, MAX_SHOULDER_SPIN),
            jnp.clip(moved.elbow_spin, -MAX_ELBOW_SPIN, MAX_ELBOW_SPIN),
        )
        elbow_height = -params["upper_length"] * jnp.cos(state.shoulder)
        tip_height = elbow_height - params["lower_length"] * jnp.cos(state.shoulder + state.elbow)
        arrived = tip_height > params["goal_height"]
        return state, TimeStep(_observe(state), reward=jnp.where(arrived, 0.0, -1.0), terminated=arrived)

    def render(self, state: State, params: EnvParams) -> np.ndarray:
        reach = float(params["upper_length"] + params["lower_length"])
        picture = canvas.Canvas(centre=(0, 0), span=3.4 * reach)
        goal, thickness = float(params["goal_height"]), 0.045 * reach
        for x in np.linspace(-1.3, 1.2, 16) * reach:
            picture.line((x, goal), (x + 0.1 * reach, goal), thickness / 6, canvas.GREEN)

        elbow = params["upper_length"] * canvas.direction(state.shoulder - np.pi / 2)
        tip = elbow + params["lower_length"] * canvas.direction(state.shoulder + state.elbow - np.pi / 2)
        picture.line((0, 0), elbow, thickness, canvas.BLUE)
        picture.line(elbow, tip, thickness, canvas.ORANGE)
        for joint in (np.zeros(2), elbow):
            picture.disc(joint, 1.3 * thickness, canvas.DARK_GREY)
            picture.disc(joint, 0.5 * thickness, canvas.OFF_WHITE)
        return picture.pixels()
