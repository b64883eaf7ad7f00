"""What the host loop drives, and its form for JAX envs: one compiled program that holds all state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import devices
from ppo_jax.algo.hyper import Hyper
from ppo_jax.algo.iteration import PPO, JaxPPO, Report
from ppo_jax.algo.state import TrainState
from ppo_jax.config.schema import Config
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.evaluation import Episodes, Referee
from ppo_jax.run import arrays as names
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training import memory

Job = Callable[[], None]


class Program(Protocol):
    """Training as the host loop sees it. Results that are jax arrays may still be on their way.

    Attributes:
        asynchronous: `advance` returns before its work is done.
        iteration: How many have been dispatched.
    """

    asynchronous: bool
    iteration: int

    def check(self, saved: Arrays, weights_only: bool) -> None:
        """Raises `Mismatch` unless a checkpoint's arrays fit."""

    def lower(self, fresh: bool) -> list[Job]:
        """Traces all that training will need. The jobs compile it, on any threads."""

    def start(self, weights: Arrays | None) -> None:
        """Begins at step 0, with a checkpoint's weights if there are any."""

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


def check_state(like: TrainState, saved: Arrays, weights_only: bool) -> None:
    if not weights_only:
        return names.check(like, saved)
    for name, learner in like.learners.items():
        names.check(learner.weights, saved, names.weights_prefix(name))


def with_weights(state: TrainState, saved: Arrays) -> TrainState:
    learners = {
        name: learner._replace(weights=names.filled(learner.weights, saved, names.weights_prefix(name)))
        for name, learner in state.learners.items()
    }
    return state._replace(learners=on_device(learners))


def on_device(tree: Any) -> Any:
    """Into buffers that may be donated. On a CPU, `device_put` alone can share numpy's."""
    return jax.tree.map(lambda x: jax.device_put(x, may_alias=False), tree)


def copy_by_name(state: TrainState) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.copy, names.named(state))


class JaxProgram:
    asynchronous = True

    def __init__(self, ppo: PPO, env: VectorEnv, hyper: Hyper, config: Config) -> None:
        self.iteration = 0
        self._ppo, self._config = JaxPPO(ppo, env), config
        self._hyper = jax.device_put(hyper)
        self._seed = np.uint32(config.seed)
        self._init = jax.jit(self._ppo.init)
        self._like: TrainState = self._init.eval_shape(self._seed, self._hyper)
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    def check(self, saved: Arrays, weights_only: bool) -> None:
        check_state(self._like, saved, weights_only)

    def lower(self, fresh: bool) -> list[Job]:
        like, hyper, settings = self._like, self._hyper, self._config.eval
        lowered = {"advance": jax.jit(self._ppo.advance, donate_argnums=0).lower(like, hyper, np.int32(1))}
        if fresh:
            lowered["init"] = self._init.lower(self._seed, hyper)
        if settings.enabled:
            assert settings.episodes is not None
            referee = Referee(self._ppo.env, settings.episodes, settings.seed)
            policies = {name: learner.backend.policy for name, learner in self._ppo.ppo.learners.items()}
            play = jax.jit(functools.partial(referee.play, policies, settings.sample))
            lowered["evaluate"] = play.lower(_weights(like), hyper.env_params)
        lowered["snapshot"] = jax.jit(copy_by_name).lower(like)
        return [functools.partial(self._compile, name, program) for name, program in lowered.items()]

    def _compile(self, name: str, lowered: Any) -> None:
        self._compiled[name] = lowered.compile(devices.compiler_options(self._config))
        if name == "advance":
            memory.check_compiled(self._compiled[name], self._config)

    def start(self, weights: Arrays | None) -> None:
        state = self._compiled.pop("init")(self._seed, self._hyper)
        self._state = state if weights is None else with_weights(state, weights)

    def restore(self, saved: Arrays) -> None:
        self._state = on_device(names.filled(self._like, saved))
        self.iteration = int(saved["iteration"])

    def advance(self, count: int) -> Report:
        self._state, report = self._compiled["advance"](self._state, self._hyper, np.int32(count))
        self.iteration += count
        return report

    def snapshot(self) -> Mapping[str, Any]:
        return self._compiled["snapshot"](self._state)

    def evaluate(self) -> dict[str, Episodes]:
        return self._compiled["evaluate"](_weights(self._state), self._hyper.env_params)

    def close(self) -> None:
        self._state = None


def _weights(state: TrainState) -> dict[str, Any]:
    return {name: learner.weights for name, learner in state.learners.items()}
