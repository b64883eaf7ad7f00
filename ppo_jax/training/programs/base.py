"""What the host loop drives, and its form for JAX envs: one compiled program that holds all state."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from ppo_jax.algo.evaluate import EpisodeStats, Evaluator
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.ppo import PPO, Metrics
from ppo_jax.algo.state import TrainState
from ppo_jax.config.schema import Config
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training import memory
from ppo_jax.training.mesh import EnvMesh

CompileJob = Callable[[], None]


@dataclass(frozen=True)
class ProgramSpec:
    """What a program is made from.

    Attributes:
        gather: Called by every process with JSON data or a dict of arrays, it returns that of each.
        compiler_options: XLA's options for all that is compiled.
    """

    ppo: PPO
    traced: TracedInputs
    config: Config
    mesh: EnvMesh
    gather: Callable[[Any], list[Any]]
    compiler_options: dict[str, Any]


class TrainProgram(Protocol):
    """Training as the host loop sees it. Results that are jax arrays may still be on their way.

    Attributes:
        asynchronous: `advance` returns before its work is done.
        iteration: How many have been dispatched.
    """

    asynchronous: bool
    iteration: int

    def check(self, saved: Arrays) -> None:
        """Raises `Mismatch` unless a checkpoint's arrays fit."""

    def lower(self, fresh: bool) -> list[CompileJob]:
        """Traces all that training will need. The jobs compile it, on any threads."""

    def start(self, weights: Mapping[str, Weights]) -> None:
        """Begins at step 0, with these weights for the behaviors that have any."""

    def restore(self, saved: Arrays) -> None:
        """Continues from a `snapshot`."""

    def advance(self, count: int) -> Metrics:
        """Dispatches at least one iteration and at most `count`. If it raises, it has dispatched none."""

    def snapshot(self) -> Mapping[str, Any]:
        """A copy of the whole state, as named arrays."""

    def evaluate(self) -> dict[str, EpisodeStats]:
        """Plays the evaluation's episodes with the present weights."""

    def close(self) -> None:
        """Frees whatever it holds."""


def with_weights(state: TrainState, weights: Mapping[str, Weights]) -> TrainState:
    given = {name: state.learners[name]._replace(weights=own) for name, own in weights.items()}
    return state._replace(learners=state.learners | given)


def weights_of(state: TrainState) -> dict[str, Weights]:
    return {name: learner.weights for name, learner in state.learners.items()}


def copy_by_name(state: TrainState) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.copy, named_arrays.to_arrays(state))


def evaluation(setup: ProgramSpec, env: VectorEnv) -> Callable[..., dict[str, EpisodeStats]]:
    """As a function of the weights and the env's params."""
    ppo, settings = setup.ppo, setup.config.eval
    assert settings.episodes is not None
    referee = Evaluator(
        env, settings.episodes, settings.seed, ppo.self_play.behavior if ppo.self_play else None
    )
    policies = {name: learner.backend.policy for name, learner in ppo.learners.items()}
    return functools.partial(referee.play, policies, settings.sample)


def lowered_for_training(jitted: Any, setup: ProgramSpec, *arguments: Any) -> Any:
    """Lowers a program as the first behavior's backend does. Every backend's gives the same results."""
    return next(iter(setup.ppo.learners.values())).backend.lower(jitted, *arguments)


def compiled(lowered: Any, setup: ProgramSpec, checked: bool = False) -> Any:
    program = lowered.compile(setup.compiler_options)
    if checked:
        memory.check_compiled(program, setup.config)
    return program
