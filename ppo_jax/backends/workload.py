"""This module holds what the choice of a backend depends on, beside the policy and the device."""

from dataclasses import dataclass

from ppo_jax.config.schema import PPOConfig


@dataclass(frozen=True)
class Workload:
    """A Job is the work that a run asks of one behavior's backend.

    Attributes:
        ppo: The behavior's resolved settings.
        num_agents: The behavior's agents in all envs of one device.
        absent_agents: Whether some agents may be out of play at a step.
        vmapped: Whether several runs share the program, as seeds and sweeps do.
        previous: The name of the backend that `kernels: auto` took for the checkpoint that the run continues.
    """

    ppo: PPOConfig
    num_agents: int
    absent_agents: bool = False
    vmapped: bool = False
    previous: str | None = None
