"""What the choice of a backend depends on, and what a backend says about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ppo_jax.algo.backend import Backend
from ppo_jax.config.schema import PPOConfig
from ppo_jax.policy.policy import Policy


@dataclass(frozen=True)
class Workload:
    """The work that a run asks of one behavior's backend.

    Attributes:
        ppo: The behavior's resolved settings.
        num_agents: The behavior's agents in all envs of one device.
        vmapped: Whether several runs share the program, as seeds and sweeps do.
        previous: The name of the backend that `kernels: auto` took for the checkpoint that the run continues.
    """

    ppo: PPOConfig
    num_agents: int
    vmapped: bool = False
    previous: str | None = None

    @property
    def with_muon(self) -> bool:
        """Whether the optimizer is the Muon that kernels compute. With arguments, it is optax's."""
        return self.ppo.optimizer == "muon" and not self.ppo.optimizer_kwargs


class Unusable(Exception):
    """Says why kernels cannot serve a run, as a clause in which "they" are the kernels."""


@dataclass(frozen=True)
class BackendOption:
    """One value of the setting `kernels`. Its functions take a jax device.

    Attributes:
        platform: Where `kernels: auto` tries it.
        unsupported: Returns why it cannot serve a run, as for `Unusable`, or None if it can. It is quick.
        create: Builds the backend and checks it on the device, or raises `Unusable`. Its last argument is
            whether the user asked for these kernels by name.
        warning: Returns what a user should know about running it on a device, if anything.
    """

    name: str
    platform: str
    unsupported: Callable[[Policy, Workload, Any], str | None]
    create: Callable[[Policy, Workload, Any, bool], Backend]
    warning: Callable[[Any], str | None] = lambda device: None
