"""What the host loop drives, and its form for JAX envs: one compiled program that holds all state."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.hyper import Hyper
from ppo_jax.algo.iteration import PPO, JaxPPO, Report
from ppo_jax.algo.state import TrainState, env_axes
from ppo_jax.config.schema import Config
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.evaluation import Episodes, Referee
from ppo_jax.parallel import WHOLE, Mesh
from ppo_jax.policy.policy import Weights
from ppo_jax.run import arrays as names
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training import memory

Job = Callable[[], None]


@dataclass(frozen=True)
class Setup:
    """What a program is made from.

    Attributes:
        gather: Called by every process with JSON data or a dict of arrays, it returns that of each.
        compiler_options: XLA's options for all that is compiled.
    """

    ppo: PPO
    hyper: Hyper
    config: Config
    mesh: Mesh
    gather: Callable[[Any], list[Any]]
    compiler_options: dict[str, Any]


class Program(Protocol):
    """Training as the host loop sees it. Results that are jax arrays may still be on their way.

    Attributes:
        asynchronous: `advance` returns before its work is done.
        iteration: How many have been dispatched.
    """

    asynchronous: bool
    iteration: int

    def check(self, saved: Arrays) -> None:
        """Raises `Mismatch` unless a checkpoint's arrays fit."""

    def lower(self, fresh: bool) -> list[Job]:
        """Traces all that training will need. The jobs compile it, on any threads."""

    def start(self, weights: Mapping[str, Weights]) -> None:
        """Begins at step 0, with these weights for the behaviors that have any."""

    def restore(self, saved: Arrays) -> None:
        """Continues from a `snapshot`."""

    def advance(self, count: int) -> Report:
        """Dispatches at least one iteration and at most `count`. If it raises, it has dispatched none."""

    def snapshot(self) -> Mapping[str, Any]:
        """A copy of the whole state, as named arrays."""

    def evaluate(self) -> dict[str, Episodes]:
        """Plays the evaluation's episodes with the present weights."""

    def close(self) -> None:
        """Frees whatever it holds."""


def with_weights(state: TrainState, weights: Mapping[str, Weights]) -> TrainState:
    given = {name: state.learners[name]._replace(weights=own) for name, own in weights.items()}
    return state._replace(learners=state.learners | given)


def weights_of(state: TrainState) -> dict[str, Weights]:
    return {name: learner.weights for name, learner in state.learners.items()}


def copy_by_name(state: TrainState) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.copy, names.named(state))


def evaluation(setup: Setup, env: VectorEnv) -> Callable[..., dict[str, Episodes]]:
    """As a function of the weights and the env's params."""
    ppo, settings = setup.ppo, setup.config.eval
    assert settings.episodes is not None
    referee = Referee(
        env, settings.episodes, settings.seed, ppo.self_play.behavior if ppo.self_play else None
    )
    policies = {name: learner.backend.policy for name, learner in ppo.learners.items()}
    return functools.partial(referee.play, policies, settings.sample)


def lowered_for_training(jitted: Any, setup: Setup, *arguments: Any) -> Any:
    """Lowers a program as the first behavior's backend does. Every backend's gives the same results."""
    return next(iter(setup.ppo.learners.values())).backend.lower(jitted, *arguments)


def compiled(lowered: Any, setup: Setup, checked: bool = False) -> Any:
    program = lowered.compile(setup.compiler_options)
    if checked:
        memory.check_compiled(program, setup.config)
    return program


class JaxProgram:
    """`env` is the one of training, and `fixed_env` the same without a curriculum."""

    asynchronous = True

    def __init__(self, setup: Setup, env: VectorEnv, fixed_env: VectorEnv) -> None:
        self.iteration = 0
        self._setup, self._mesh, self._fixed_env = setup, setup.mesh, fixed_env
        self._ppo, self._seed = JaxPPO(setup.ppo, env), np.uint32(setup.config.seed)
        self._hyper = setup.mesh.place(setup.hyper, WHOLE)
        self._init = jax.jit(self._ppo.init)
        self._like: TrainState = self._init.eval_shape(self._seed, setup.hyper)
        self._axes = env_axes(self._like)
        self.lowered: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    def check(self, saved: Arrays) -> None:
        names.check(self._like, saved)

    def lower(self, fresh: bool) -> list[Job]:
        like, hyper, mesh, axes = self._like, self._setup.hyper, self._mesh, self._axes
        advance = mesh.each(self._ppo.advance, (axes, WHOLE, WHOLE), (axes, WHOLE), donate_argnums=0)
        self.lowered = {"advance": lowered_for_training(advance, self._setup, like, hyper, np.int32(1))}
        if fresh:
            init = self._init if mesh.shards.count == 1 else mesh.whole(self._init, WHOLE, axes)
            self.lowered["init"] = init.lower(self._seed, hyper)
        if self._setup.config.eval.enabled and jax.process_index() == 0:
            play = jax.jit(evaluation(self._setup, self._fixed_env))
            self.lowered["evaluate"] = play.lower(weights_of(like), hyper.env_params)
        self.lowered["snapshot"] = mesh.whole(copy_by_name, (axes,), WHOLE).lower(like)
        return [functools.partial(self._compile, name) for name in self.lowered]

    def _compile(self, name: str) -> None:
        self._compiled[name] = compiled(self.lowered.pop(name), self._setup, checked=name == "advance")

    def start(self, weights: Mapping[str, Weights]) -> None:
        state = self._compiled.pop("init")(self._mesh.place(self._seed, WHOLE), self._hyper)
        self._state = with_weights(state, self._mesh.place(weights, WHOLE))

    def restore(self, saved: Arrays) -> None:
        self._state = self._mesh.place(names.filled(self._like, saved), self._axes)
        self.iteration = int(saved["iteration"])

    def advance(self, count: int) -> Report:
        self._state, report = self._compiled["advance"](self._state, self._hyper, np.int32(count))
        self.iteration += count
        return self._mesh.local(report)

    def snapshot(self) -> Mapping[str, Any]:
        return self._mesh.local(self._compiled["snapshot"](self._state))

    def evaluate(self) -> dict[str, Episodes]:
        return self._compiled["evaluate"](
            *self._mesh.local((weights_of(self._state), self._hyper.env_params))
        )

    def close(self) -> None:
        self._state = None
