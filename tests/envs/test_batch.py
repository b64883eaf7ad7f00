import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from ppo_jax import Env, TimeStep
from ppo_jax.config.curriculum import Lesson
from ppo_jax.envs.batch import EnvBatch
from ppo_jax.envs.curriculum import CurriculumWrapper

OBS = np.zeros(1, np.float32)


def step_operations(update):
    """Returns the measured size of a step that only applies `update` to its state."""

    class Still(Env):
        observation_space = Box(0.0, 1.0, (1,))
        action_space = Discrete(2)

        def reset(self, key, params):
            return 0.0, TimeStep(OBS)

        def step(self, key, state, action, params):
            return update(state), TimeStep(OBS)

    return EnvBatch(Still(), {}).step_operations


def test_a_steps_size_counts_the_equations_inside_every_call_and_loop():
    def two_operations(x):
        return jax.lax.cos(jax.lax.sin(x))

    called = jax.jit(two_operations)
    assert step_operations(two_operations) == 2
    assert step_operations(lambda x: called(called(x))) == 2 * (1 + 2)
    assert (
        step_operations(lambda x: jax.lax.scan(lambda x, _: (called(x), None), x, length=9)[0]) == 1 + 1 + 2
    )


class Climbs(Env):
    """Each step raises its level, which it keeps, and its count, which it does not. Level 5 pays NaN."""

    observation_space, action_space, max_episode_steps = Box(0.0, 9.0, (2,)), Discrete(2), 2

    def __init__(self, ballast):
        self._ballast = ballast  # a large state is reset only when an episode ends

    def reset(self, key, params):
        return {"level": 0.0, "count": 0.0, "ballast": jnp.zeros(self._ballast)}, TimeStep(jnp.zeros(2))

    def step(self, key, state, action, params):
        level, count = state["level"] + 1, state["count"] + 1
        time_step = TimeStep(jnp.stack([level, count]), jnp.where(level == 5, jnp.nan, 0))
        return state | {"level": level, "count": count}, time_step

    def _carry_over(self, last_state, state):
        return state | {"level": last_state["level"]}


@pytest.mark.parametrize("env", [Climbs(1), CurriculumWrapper(Climbs(100), [Lesson(params={})], {})])
def test_an_env_keeps_what_it_carries_over_a_reset_unless_the_episode_had_a_fault(env):
    batch, actions = EnvBatch(env, {}), {"agent": {"action": np.zeros(1, np.int32)}}

    @jax.jit
    def play(keys):
        state, draws = batch.reset(keys, {})[0], batch.sample_randomness(keys, 6, {})
        return jax.lax.scan(lambda state, draw: batch.step(draw, state, actions, {}), state, draws)[1]

    seen = play(jax.random.split(jax.random.key(0), 1))["agent"].final_obs["obs"][:, 0]
    assert seen.T.tolist() == [[1, 2, 3, 4, 5, 1], [1, 2, 1, 2, 1, 1]]
