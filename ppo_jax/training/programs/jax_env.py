"""TODO."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.ppo import JaxPPO, Metrics
from ppo_jax.algo.state import TrainState, env_axes
from ppo_jax.envs.vector import VectorEnv
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training.mesh import REPLICATED
from ppo_jax.training.programs.base import (
    CompileJob,
    ProgramSpec,
    compiled,
    copy_by_name,
    evaluation,
    lowered_for_training,
    weights_of,
    with_weights,
)


class JaxEnvProgram:
    """`env` is the one of training, and `fixed_env` the same without a curriculum."""

    asynchronous = True

    def __init__(self, setup: ProgramSpec, env: VectorEnv, fixed_env: VectorEnv) -> None:
        self.iteration = 0
        self._setup, self._mesh, self._fixed_env = setup, setup.mesh, fixed_env
        self._ppo, self._seed = JaxPPO(setup.ppo, env), np.uint32(setup.config.seed)
        self._traced = setup.mesh.place(setup.traced, REPLICATED)
        self._init = jax.jit(self._ppo.init)
        self._like: TrainState = self._init.eval_shape(self._seed, setup.traced)
        self._axes = env_axes(self._like)
        self.lowered: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._like, saved)

    def lower(self, fresh: bool) -> list[CompileJob]:
        like, traced, mesh, axes = self._like, self._setup.traced, self._mesh, self._axes
        advance = mesh.shard_map(
            self._ppo.advance, (axes, REPLICATED, REPLICATED), (axes, REPLICATED), donate_argnums=0
        )
        self.lowered = {"advance": lowered_for_training(advance, self._setup, like, traced, np.int32(1))}
        if fresh:
            init = self._init if mesh.collectives.count == 1 else mesh.jit(self._init, REPLICATED, axes)
            self.lowered["init"] = init.lower(self._seed, traced)
        if self._setup.config.eval.enabled and jax.process_index() == 0:
            play = jax.jit(evaluation(self._setup, self._fixed_env))
            self.lowered["evaluate"] = play.lower(weights_of(like), traced.env_params)
        self.lowered["snapshot"] = mesh.jit(copy_by_name, (axes,), REPLICATED).lower(like)
        return [functools.partial(self._compile, name) for name in self.lowered]

    def _compile(self, name: str) -> None:
        self._compiled[name] = compiled(self.lowered.pop(name), self._setup, checked=name == "advance")

    def start(self, weights: Mapping[str, Weights]) -> None:
        state = self._compiled.pop("init")(self._mesh.place(self._seed, REPLICATED), self._traced)
        self._state = with_weights(state, self._mesh.place(weights, REPLICATED))

    def restore(self, saved: Arrays) -> None:
        self._state = self._mesh.place(named_arrays.from_arrays(self._like, saved), self._axes)
        self.iteration = int(saved["iteration"])

    def advance(self, count: int) -> Metrics:
        self._state, report = self._compiled["advance"](self._state, self._traced, np.int32(count))
        self.iteration += count
        return self._mesh.local(report)

    def snapshot(self) -> Mapping[str, Any]:
        return self._mesh.local(self._compiled["snapshot"](self._state))

    def evaluate(self) -> dict[str, EpisodeStats]:
        return self._compiled["evaluate"](
            *self._mesh.local((weights_of(self._state), self._traced.env_params))
        )

    def close(self) -> None:
        self._state = None
