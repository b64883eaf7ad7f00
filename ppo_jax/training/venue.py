"""Where a run's program lives: the seam for several hosts, and for several runs in one program."""

from collections.abc import Callable
from typing import Any, TypeVar

from ppo_jax.config.schema import Config
from ppo_jax.envs.source import EnvSource
from ppo_jax.run.callbacks import Result
from ppo_jax.training.mesh import EnvMesh
from ppo_jax.training.programs.base import ProgramSpec, TrainProgram
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.world import World, open_world

T = TypeVar("T")


class Venue:
    """One run in one process.

    Attributes:
        impatient: The run may give up in the middle of its start, since no other process would wait for it.
        vmapped: Several runs share the program.
    """

    impatient = True
    vmapped = False

    def open(self, source: EnvSource, plan: ResumePlan) -> World:
        return open_world(source, plan.config)

    def mesh(self, world: World, config: Config) -> EnvMesh:
        return EnvMesh.of(config.devices, one_a_process=world.on_host)

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Something that runs of the same shapes may share."""
        return make()

    def program(self, world: World, setup: ProgramSpec) -> TrainProgram:
        return world.program(setup)

    def close(self, outcome: Result | BaseException) -> None:
        """The run has ended, and will dispatch nothing more."""

    def gather(self, message: Any) -> list[Any]:
        """See `ProgramSpec`."""
        return [message]
