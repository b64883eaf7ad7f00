"""The classic control tasks, with the spaces, dynamics and time limits of Gymnasium's.

States are tuples of scalars, so that a batch of them is a few contiguous vectors. In a state, `spin` is an
angular velocity. The names of the fields are checkpoint keys.
"""

from ppo_jax.envs.base import Env
from ppo_jax.envs.classic.acrobot import Acrobot
from ppo_jax.envs.classic.cartpole import CartPole
from ppo_jax.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from ppo_jax.envs.classic.pendulum import Pendulum
from ppo_jax.envs.ids import BUILT_IN_IDS

BUILT_IN: dict[str, type[Env]] = dict(
    zip(BUILT_IN_IDS, (CartPole, Pendulum, Acrobot, MountainCar, MountainCarContinuous), strict=True)
)
