import jax
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_jax import Env, TimeStep
from ppo_jax.envs.batch import EnvBatch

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
