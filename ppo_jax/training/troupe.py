"""Several runs of the same shapes in one vmapped program.

Each member is an ordinary run, whose trainer has a thread of its own. Its program is a lane of the shared
one: a dispatch is sent once every member has asked for one, for as many iterations as the most modest asked.
The lane of a member that has ended or failed goes on computing, and nobody reads it.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.ppo import JaxPPO, Metrics
from ppo_jax.algo.state import TrainState
from ppo_jax.config.schema import Config
from ppo_jax.envs.source import EnvSource
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.callbacks import Result
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training.mesh import REPLICATED, EnvMesh
from ppo_jax.training.programs.base import (
    CompileJob,
    ProgramSpec,
    TrainProgram,
    compiled,
    copy_by_name,
    evaluation,
    lowered_for_training,
    weights_of,
    with_weights,
)
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import JaxWorld, World

T = TypeVar("T")


class Troupe:
    """Several devices share the members, as many as divide them, and exchange nothing."""

    def __init__(self, size: int, device_limit: int | None) -> None:
        devices = jax.local_devices()[:device_limit]
        self._mesh = EnvMesh(devices[: max(n for n in range(1, len(devices) + 1) if size % n == 0)])
        self._size, self._live = size, set(range(size))
        self._changed, self._making = threading.Condition(), threading.RLock()
        self._made: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._entries: dict[int, tuple[TrainState, TracedInputs]] = {}
        self._asked: dict[int, int] = {}
        self._results: dict[str, Any] = {}  # of the last dispatch
        self._state: Any = None
        self._traced: Any = None

    def once(self, name: str, make: Callable[[], T]) -> T:
        """The first to ask makes it, and the others wait. A failure is raised to each."""
        with self._making:
            lock = self._locks.setdefault(name, threading.Lock())
        with lock:
            if name not in self._made:
                try:
                    self._made[name] = make()
                except Exception as error:
                    self._made[name] = error
        if isinstance(self._made[name], Exception):
            raise self._made[name]
        return self._made[name]

    def lower(self, setup: ProgramSpec, world: JaxWorld, like: TrainState) -> dict[str, Any]:
        def stacked(tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self._size, *x.shape), x.dtype), tree)

        def advance(state: TrainState, traced: TracedInputs, demos: Any, count: jax.Array) -> Any:
            one = JaxPPO(setup.ppo, world.vector).advance
            return jax.vmap(lambda state, traced: one(state, traced._replace(demos=demos), count))(
                state, traced
            )

        mesh, state, traced = self._mesh, stacked(like), stacked(setup.traced._replace(demos={}))
        self._demos = mesh.place(setup.traced.demos, REPLICATED)
        jitted = mesh.shard_map(advance, (0, 0, REPLICATED, REPLICATED), 0, donate_argnums=0)
        lowered = {
            "advance": lowered_for_training(jitted, setup, state, traced, self._demos, np.int32(1)),
            "snapshot": mesh.shard_map(jax.vmap(copy_by_name), (0,), 0).lower(state),
        }
        if setup.config.eval.enabled:
            play = mesh.shard_map(jax.vmap(evaluation(setup, world.fixed)), (0, 0), 0)
            lowered["evaluate"] = play.lower(weights_of(state), traced.env_params)
        return lowered

    def enter(self, member: int, state: TrainState, traced: TracedInputs) -> None:
        self._entries[member] = state, traced._replace(demos={})

    def leave(self, member: int) -> None:
        with self._changed:
            self._live.discard(member)
            self._dispatch_if_all_ask()

    def advance(self, member: int, count: int) -> tuple[int, Metrics]:
        with self._changed:
            self._asked[member] = count
            self._dispatch_if_all_ask()
            self._changed.wait_for(lambda: member not in self._asked)
            if "error" in self._results:
                raise self._results["error"]
            return self._results["count"], _lane(self._results["report"], member)

    def _dispatch_if_all_ask(self) -> None:
        if not self._asked or set(self._asked) != self._live:
            return
        count = min(self._asked.values())
        try:
            if self._state is None:
                lanes = [self._entries.get(i, self._entries[min(self._asked)]) for i in range(self._size)]
                self._state, self._traced = self._mesh.place(jax.tree.map(_stacked, *lanes), 0)
                self._entries.clear()
            self._state, report = self._made["advance"](
                self._state, self._traced, self._demos, np.int32(count)
            )
            self._results = {"count": count, "report": report}
        except Exception as error:
            self._results = {"error": error}
        self._asked.clear()
        self._changed.notify_all()

    def result(self, name: str, member: int) -> Any:
        """A member's `snapshot` or `evaluate` after the last dispatch. Each is computed once for all."""
        with self._changed:
            if member in self._entries:
                return named_arrays.to_arrays(self._entries[member][0])
            if name not in self._results:
                arguments = (
                    (self._state,)
                    if name == "snapshot"
                    else (weights_of(self._state), self._traced.env_params)
                )
                self._results[name] = self._made[name](*arguments)
            return _lane(self._results[name], member)


def _stacked(*arrays: Any) -> Any:
    is_key = jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return jnp.stack(arrays) if is_key else np.stack(arrays)  # jax would compile once for every shape


class _Row:
    """One member's part of an array that may still be on its way. jax fetches the whole only once."""

    def __init__(self, whole: jax.Array, index: int) -> None:
        self._whole, self._index, self.nbytes = whole, index, whole.nbytes // len(whole)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(np.asarray(self._whole)[self._index], dtype)


def _lane(tree: Any, member: int) -> Any:
    return jax.tree.map(lambda x: _Row(x, member), tree)


class Seat(Venue):
    """A member's venue. `world` is its own env, since its params may differ from the others'."""

    vmapped = True

    def __init__(self, troupe: Troupe, member: int, world: JaxWorld) -> None:
        self._troupe, self._member, self._world = troupe, member, world

    def open(self, source: EnvSource, plan: ResumePlan) -> World:
        return self._world

    def mesh(self, world: World, config: Config) -> EnvMesh:
        return EnvMesh(jax.local_devices()[:1])

    def once(self, name: str, make: Callable[[], T]) -> T:
        return self._troupe.once(name, make)

    def program(self, world: World, setup: ProgramSpec) -> TrainProgram:
        return _Lane(self._troupe, self._member, setup, self._world)

    def close(self, outcome: Result | BaseException) -> None:
        self._troupe.leave(self._member)


class _Lane:
    asynchronous = True

    def __init__(self, troupe: Troupe, member: int, setup: ProgramSpec, world: JaxWorld) -> None:
        self.iteration = 0
        self._troupe, self._member, self._setup, self._world = troupe, member, setup, world
        self._arguments = np.uint32(setup.config.seed), setup.traced
        self._init = troupe.once("traced init", lambda: jax.jit(JaxPPO(setup.ppo, world.vector).init))
        self._like: TrainState = troupe.once("like", lambda: self._init.eval_shape(*self._arguments))

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._like, saved)

    def lower(self, fresh: bool) -> list[CompileJob]:
        once = self._troupe.once
        lowered = once("lowered", lambda: self._troupe.lower(self._setup, self._world, self._like))
        if fresh:
            lowered = lowered | {"init": once("lowered init", lambda: self._init.lower(*self._arguments))}
        return [
            functools.partial(once, name, functools.partial(compiled, own, self._setup, name == "advance"))
            for name, own in lowered.items()
        ]

    def start(self, weights: Mapping[str, Weights]) -> None:
        state = self._troupe.once("init", lambda: self._init)(*self._arguments)
        self._troupe.enter(self._member, with_weights(state, weights), self._setup.traced)

    def restore(self, saved: Arrays) -> None:
        self._troupe.enter(self._member, named_arrays.from_arrays(self._like, saved), self._setup.traced)
        self.iteration = int(saved["iteration"])

    def advance(self, count: int) -> Metrics:
        count, report = self._troupe.advance(self._member, count)
        self.iteration += count
        return report

    def snapshot(self) -> Mapping[str, Any]:
        return self._troupe.result("snapshot", self._member)

    def evaluate(self) -> dict[str, EpisodeStats]:
        return self._troupe.result("evaluate", self._member)

    def close(self) -> None:
        pass
