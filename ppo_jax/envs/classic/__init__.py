"""This package holds the classic control tasks, with the spaces, dynamics and time limits of Gymnasium's.

States are tuples of scalars, so that a batch of them is a few contiguous vectors. In a state, `spin` is an
angular velocity. The names of the fields are checkpoint keys.
"""

from ppo_jax.envs.base import Env
from ppo_jax.envs.classic.acrobot import Acrobot
from ppo_jax.envs.classic.cartpole import CartPole
from ppo_jax.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from ppo_jax.envs.classic.pendulum import Pendulum

BUILT_IN: dict[str, type[Env]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
}
