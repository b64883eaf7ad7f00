"""Trains on a JAX env, with whole iterations on the device."""

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered

from ppo_jax.algo.evaluate import EvalBatch, EvalState, Evaluator
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.ppo import MAX_ITERATIONS_PER_DISPATCH
from ppo_jax.algo.state import TrainState
from ppo_jax.envs import episode_rules
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.run import named_arrays
from ppo_jax.run.scoring import Round, round_episodes
from ppo_jax.spaces import Arrays
from ppo_jax.training import memory
from ppo_jax.training.mesh import EnvMesh
from ppo_jax.training.programs.base import CompileJob, Match, RunStart, TrainingSetup, TrainProgram
from ppo_jax.utils import devices, interrupts
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED
from ppo_jax.utils.console import warn

_EVALUATION_CALL_SECONDS = 0.1


class JaxEnvProgram(TrainProgram):
    """Trains one run, or several with the same shapes under `jax.vmap`.

    The devices split a single run's envs. Vmapped runs they split whole, with no communication. A vmapped
    run that has ended goes on computing, and nothing reads its results.

    Attributes:
        lowered: The functions that `compile_jobs` has traced and its jobs have not yet compiled, by name.
    """

    asynchronous = True
    max_iterations = MAX_ITERATIONS_PER_DISPATCH
    is_scored_by_training = False

    def __init__(self, setup: TrainingSetup, env: JaxEnv) -> None:
        self._setup, self._env, self._num_runs = setup, env, setup.vmapped_runs
        if self._num_runs is None:
            self._mesh, self._state_axes, self._run_axis = setup.mesh, setup.ppo.env_axes(), REPLICATED
        else:
            self._mesh = EnvMesh.dividing(self._num_runs, setup.config.devices)
            self._state_axes = self._run_axis = FIRST_AXIS
        self._init = jax.jit(functools.partial(setup.ppo.init_with_envs, env.for_training))
        self._abstract_state: TrainState = setup.kept.value(
            "state-shapes", lambda: self._init.eval_shape(np.uint32(0), setup.traced)
        )
        self.lowered: dict[str, Any] = {}
        self._to_compile: dict[str, Callable[[], Compiled]] = {}
        self._compiled: dict[str, Any] = {}
        self._state: Any = None
        self._traced: Any = None  # without `aux_data`, of which all runs share one copy
        self._aux_data: Any = None
        self._has_warned_of_cut = False
        self._evaluation_steps = 16  # in one call; it grows while calls are quick

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._abstract_state, self._completed(saved))

    def _completed(self, saved: Arrays) -> Arrays:
        """The misfits are all 0 in any state that is saved, and 0.1.0 did not have them."""
        saved = named_arrays.with_draws(saved, self._abstract_state)
        shapes, prefix = self._abstract_state.env.misfits, "env.misfits."
        zeros = {
            prefix + named_arrays.escaped(name): np.zeros(x.shape, x.dtype) for name, x in shapes.items()
        }
        return {name: x for name, x in saved.items() if not name.startswith(prefix)} | zeros

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        setup, mesh, state_axes, run_axis = self._setup, self._mesh, self._state_axes, self._run_axis
        state, traced = self._shapes_over_runs((self._abstract_state, setup.traced._replace(aux_data={})))

        def advance(state: TrainState, traced: TracedInputs, aux_data: Any, iterations: jax.Array) -> Any:
            def advance_run(state: TrainState, traced: TracedInputs) -> tuple[TrainState, Metrics]:
                return setup.ppo.advance(
                    self._env.for_training, state, traced._replace(aux_data=aux_data), iterations
                )

            return self._over_runs(advance_run)(state, traced)

        in_axes, out_axes = (state_axes, run_axis, REPLICATED, REPLICATED), (state_axes, run_axis)
        jitted = mesh.shard_map(advance, in_axes, out_axes, donate_argnums=0)
        backend = next(
            iter(setup.ppo.learners.values())
        ).backend  # every backend's lowering gives the same bits
        lowerings = {
            "advance": lambda: backend.lower(jitted, state, traced, setup.traced.aux_data, np.int32(1))
        }
        if needs_init:
            is_split = setup.mesh.collectives.count > 1
            init = setup.mesh.jit(self._init, REPLICATED, state_axes) if is_split else self._init
            lowerings["init"] = lambda: init.lower(np.uint32(0), setup.traced)
        if setup.config.eval.enabled and jax.process_index() == 0:
            start, play = self._evaluation(self._num_runs)
            batch, params = self._batch(0, 0, 0, frozenset()), traced.env_params
            lowerings["start_evaluation"] = lambda: start.lower(batch, params)
            lowerings["evaluation"] = lambda: play.lower(
                batch, state.weights(), params, jax.eval_shape(start, batch, params), np.int32(1)
            )
            lowerings |= self._match_lowerings() if setup.plays_the_pool else {}
        snapshot = mesh.jit(self._over_runs(_copy_by_name), (state_axes,), run_axis)
        lowerings["snapshot"] = lambda: snapshot.lower(state)
        for name, lower in lowerings.items():
            self._trace(name, lower)
        return [functools.partial(self._compile, name) for name in lowerings]

    def load(self, starts: Sequence[RunStart | None]) -> None:
        runs = [start and (self._first_state(start), start.traced._replace(aux_data={})) for start in starts]
        filler = next(filter(None, runs))
        state, traced = filler
        if self._num_runs is not None:
            state, traced = jax.tree.map(_stack, *(run or filler for run in runs))
            state = self._mesh.place(state, FIRST_AXIS)
        self._state, self._traced = state, self._mesh.place(traced, self._run_axis)
        self._aux_data = self._mesh.place(self._setup.traced.aux_data, REPLICATED)
        self._compiled.pop("init", None)

    def advance(self, iterations: int) -> Sequence[Metrics]:
        self._state, metrics = self._compiled["advance"](
            self._state, self._traced, self._aux_data, np.int32(iterations)
        )
        return self._by_run(metrics)

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        return self._by_run(self._compiled["snapshot"](self._state))

    def evaluate(self, which: Round, sampled: frozenset[str]) -> Sequence[dict[str, EpisodeStats]]:
        settings = self._setup.config.eval
        seed, count = round_episodes(settings, which)
        # A single run is evaluated on one device, and needs no other process.
        weights, params = self._setup.mesh.local((self._state.weights(), self._traced.env_params))

        def play(at_random: Collection[str]) -> dict[str, tuple[EpisodeStats, jax.Array]]:
            parts = []
            for first in range(0, count, settings.episodes or 1):
                batch = self._batch(seed, first, count - first, sampled, at_random)
                episodes = self._play("evaluation", batch, weights, params)
                parts.append(jax.device_get(_results(episodes)))
            return jax.tree.map(lambda *xs: np.concatenate(xs, -1)[..., :count], *parts)

        results = self._setup.each_side(play)
        return [_without_faulted(x) for x in ([results] if self._num_runs is None else self._by_run(results))]

    def play(self, run: int, match: Match) -> dict[str, EpisodeStats]:
        batch = self._batch(match.seed, 0, self._setup.config.eval.episodes or 1, match.sampled)
        params = jax.tree.map(np.asarray, self._by_run(self._traced.env_params)[run])
        episodes = self._play("match", batch, dict(match.weights), params, match.opponent)
        return _without_faulted(jax.device_get(_results(episodes)))

    def _match_lowerings(self) -> dict[str, Callable[[], Lowered]]:
        """A match is one run's, even where several share the program."""
        (start, play), batch = self._evaluation(None), self._batch(0, 0, 0, frozenset())
        weights, params = self._abstract_state.weights(), self._setup.traced.env_params
        opponent = weights[self._setup.two_sided] if self._setup.two_sided else None
        return {
            "start_match": lambda: start.lower(batch, params),
            "match": lambda: play.lower(
                batch, weights, params, jax.eval_shape(start, batch, params), np.int32(1), opponent
            ),
        }

    def _batch(
        self, seed: int, first: int, wanted: int, sampled: frozenset[str], at_random: Collection[str] = ()
    ) -> EvalBatch:
        self_play, behaviors = self._setup.self_play, self._setup.ppo.learners
        sample = {name: np.bool_(name in sampled) for name in behaviors}
        of_sides = self_play.sides.behaviors if self_play and not self._setup.two_sided else ()
        random = {name: np.bool_(name in at_random) for name in of_sides}
        return EvalBatch(np.uint32(seed), np.int32(first), np.int32(wanted), sample, random)

    def _play(self, function: str, batch: EvalBatch, weights: Any, params: Any, *opponent: Any) -> EvalState:
        episodes, goes_on = self._compiled[f"start_{function}"](batch, params), True
        while goes_on:  # in short calls, since a call cannot be interrupted
            interrupts.check()
            began = time.monotonic()
            episodes, left = self._compiled[function](
                batch, weights, params, episodes, np.int32(self._evaluation_steps), *opponent
            )
            if (
                goes_on := bool(np.asarray(left).any())
            ) and time.monotonic() - began < _EVALUATION_CALL_SECONDS:
                self._evaluation_steps = min(4 * self._evaluation_steps, 2**20)
        self._env.for_evaluation.refuse_misfits(episodes.env)
        if not self._has_warned_of_cut and np.asarray(episodes.playing).any():
            self._has_warned_of_cut = True
            warn(episode_rules.cut_warning())
        return episodes

    def close(self) -> None:
        self._state = None

    def _evaluation(self, num_runs: int | None) -> tuple[Any, Any]:
        """Returns the evaluator's `start` and `play`, jitted, and vmapped over any `num_runs`."""
        settings = self._setup.config.eval
        assert settings.episodes is not None
        evaluator = Evaluator(self._env.for_evaluation, settings.episodes, self._setup.two_sided)
        policies = {name: learner.policy for name, learner in self._setup.ppo.learners.items()}
        start = functools.partial(evaluator.start, policies)
        play = functools.partial(evaluator.play, policies)
        if num_runs is None:
            return jax.jit(start), jax.jit(play)
        start_all = jax.vmap(start, (None, 0), axis_size=num_runs // self._mesh.collectives.count)
        in_axes = (REPLICATED, FIRST_AXIS, FIRST_AXIS, FIRST_AXIS, REPLICATED)
        return (
            self._mesh.shard_map(start_all, (REPLICATED, FIRST_AXIS), FIRST_AXIS),
            self._mesh.shard_map(jax.vmap(play, (None, 0, 0, 0, None)), in_axes, FIRST_AXIS),
        )

    def _trace(self, name: str, lower: Callable[[], Lowered]) -> None:
        """Traces one function, unless an earlier start has left it compiled."""

        def lower_and_note() -> Lowered:
            self.lowered[name] = lower()
            return self.lowered[name]

        self._to_compile[name] = self._setup.kept.program(name, lower_and_note, self._setup.compiler_options)

    def _compile(self, name: str) -> None:
        self._compiled[name] = self._to_compile.pop(name)()
        self.lowered.pop(name, None)
        if name == "advance":
            memory.check_compiled(self._compiled[name], self._setup.config)

    def _first_state(self, start: RunStart) -> TrainState:
        """Returns one run's state, on the devices that share its envs."""
        mesh = self._setup.mesh
        if start.saved is not None:
            state = named_arrays.from_arrays(self._abstract_state, self._completed(start.saved))
            return mesh.place(state, self._setup.ppo.env_axes())
        arguments = mesh.place((start.seed, start.traced), REPLICATED)
        state = devices.initialized(self._setup.config, lambda: self._compiled["init"](*arguments))
        return state.with_weights(*mesh.place((start.weights, start.growth), REPLICATED))

    def _over_runs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self._num_runs is None else jax.vmap(function)

    def _shapes_over_runs(self, tree: Any) -> Any:
        if self._num_runs is None:
            return tree
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self._num_runs, *x.shape), x.dtype), tree)

    def _by_run(self, tree: Any) -> list[Any]:
        if self._num_runs is None:
            return [self._mesh.local(tree)]
        return [jax.tree.map(functools.partial(_LazySlice, run), tree) for run in range(self._num_runs)]


class _LazySlice:
    """One run's part of an array that may still be on its way. jax fetches the whole once."""

    def __init__(self, run: int, stacked: jax.Array) -> None:
        self._run, self._stacked, self.nbytes = run, stacked, stacked.nbytes // len(stacked)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(np.asarray(self._stacked)[self._run], dtype)


def _results(episodes: EvalState) -> dict[str, tuple[EpisodeStats, jax.Array]]:
    """Returns each behavior's totals, and which of those episodes ended in a fault."""
    return {name: (totals, episodes.faulted) for name, totals in episodes.totals.items()}


def _without_faulted(results: Mapping[str, tuple[EpisodeStats, jax.Array]]) -> dict[str, EpisodeStats]:
    def sound(totals: EpisodeStats, faulted: jax.Array) -> EpisodeStats:
        is_sound = ~np.asarray(faulted)
        return jax.tree.map(lambda x: np.asarray(x)[is_sound], totals)._replace(
            faulted=int((~is_sound).sum())
        )

    return {name: sound(*result) for name, result in results.items()}


def _copy_by_name(state: TrainState) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.copy, named_arrays.to_arrays(state))


def _stack(*arrays: Any) -> Any:
    is_key = jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return jnp.stack(arrays) if is_key else np.stack(arrays)  # jax would compile once for every shape
