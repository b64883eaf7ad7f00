"""Envs that fail now and then, as a real simulator does. An episode's seed decides where."""

import os
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj
from ppo_jax.envs.base import EnvParams
from ppo_jax.envs.classic import CartPole, Pendulum

FAULTS = ("nan", "exception", "death")


class Flaky(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A share `rate` of its steps has one of `faults`."""

    def __init__(self, name: str = "CartPole-v1", faults: Any = FAULTS, rate: float = 1e-4) -> None:
        super().__init__(gymnasium.make(name))
        self._faults, self._rate = faults, rate

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        if self.np_random.random() >= self._rate:
            return obs, reward, *rest
        fault = self.np_random.choice(self._faults)
        if fault == "death":
            os._exit(139)
        if fault == "exception":
            raise RuntimeError("the solver has diverged")
        return obs * np.nan, np.nan, *rest


class _BlowingUp(pj.Env):
    """Turns the state of the next env among the bases to NaN, in a share `rate` of its steps."""

    def step(self, key: jax.Array, state: Any, action: Any, params: EnvParams) -> tuple[Any, pj.TimeStep]:
        factor = jnp.where(jax.random.uniform(key) < params["rate"], jnp.nan, 1)
        return super().step(key, jax.tree.map(lambda x: x * factor, state), action, params)  # type: ignore[safe-super]


class JaxPendulum(_BlowingUp, Pendulum):
    default_params = Pendulum.default_params | {"rate": 1e-4}


class JaxCartPole(_BlowingUp, CartPole):
    default_params = CartPole.default_params | {"rate": 1e-4}
