"""This module trains on host envs: a rollout is collected step by step, and learned from in one call."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import hooks
from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.self_play import SelfPlay
from ppo_jax.algo.state import TrainState
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.host.base import StateDict
from ppo_jax.envs.host.buffers import StepBuffers, StepLayouts
from ppo_jax.errors import TrainingError
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training.envs import HostTrainingEnv
from ppo_jax.training.programs.base import CompileJob, RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.programs.host_actor import HostActor, acting_device
from ppo_jax.training.programs.host_evaluation import HostEvaluator
from ppo_jax.training.programs.host_metrics import STATE_PREFIX, EndedEpisodes, HostEnvMetrics, Measures
from ppo_jax.training.programs.host_rollout import HostRollout, RolloutArrays, as_rollouts
from ppo_jax.training.programs.host_self_play import SelfPlayActor
from ppo_jax.utils.collectives import REPLICATED
from ppo_jax.utils.console import warn

_ENV_PREFIX = "env."  # of the checkpoint's arrays that hold the envs' `state_dict`


class HostEnvProgram(TrainProgram):
    """A HostEnvProgram trains one run on a `HostVectorEnv`, and knows nothing else of its envs.

    No call donates the state, so a failure in the middle of a rollout leaves the last iteration's whole.
    With several processes, each steps its own share of the envs, and has one device of the mesh.
    """

    asynchronous = False
    max_iterations = 1

    def __init__(self, setup: TrainingSetup, env: HostTrainingEnv) -> None:
        ppo, config, mesh = setup.ppo, setup.config, setup.mesh
        self._setup, self._ppo, self._mesh, self._splitter = setup, ppo, mesh, env.splitter
        self._traced, self._seed = mesh.place((setup.traced, np.uint32(config.seed)), REPLICATED)
        # Hashed, or runs with neighboring seeds would share episodes.
        self._env_seed = int(np.random.SeedSequence(config.seed).generate_state(1)[0])
        num_hosts = mesh.collectives.count
        self._env = env.make_vector_env(ppo.num_envs // num_hosts, jax.process_index(), num_hosts)

        self._blank_observation = _copy_observation(StepBuffers(StepLayouts(self._env.spec, ppo.num_envs)))
        self._abstract_state: TrainState = jax.eval_shape(
            self._init, np.uint32(0), setup.traced, self._blank_observation
        )
        self._axes, weight_shapes = ppo.env_axes(), self._abstract_state.weights()
        layouts = StepLayouts(self._env.spec, self._env.num_envs)
        agents = {name: layouts.num_envs * count for name, count in env.splitter.agents.items()}
        self._self_play = next((hook for hook in ppo.hooks if isinstance(hook, SelfPlay)), None)
        if self._self_play:
            actor: HostActor = SelfPlayActor(
                self._self_play, ppo.learners, self._abstract_state, layouts, env.splitter
            )
        else:
            device = acting_device(ppo.learners, weight_shapes, agents)
            actor = HostActor(ppo.learners, weight_shapes, layouts, env.splitter, device)
        self._actor = actor
        self._evaluator = None
        if config.eval.enabled and jax.process_index() == 0:
            self._evaluator = HostEvaluator(
                config.eval,
                ppo.learners,
                weight_shapes,
                actor,
                self._self_play.behavior if self._self_play else None,
            )

        self._env_metrics = HostEnvMetrics(config, env.splitter, layouts.num_envs, setup.all_gather)
        self._rollout = HostRollout(self._env, actor, ppo.rollout_steps)
        self._compiled: dict[str, Any] = {}
        self._state: Any = None
        self._prepared: Any = None  # what `_prepare` gives for `_state`, if that has been dispatched
        self._iteration = 0  # that of `_state`, to be read without waiting for the device
        self._env_state: StateDict = {}  # as of `_state`, whatever has happened to the envs since

    # Training.

    def advance(self, iterations: int) -> Sequence[Metrics]:
        episodes = self._collect()
        outcomes = self._rollout.arrays.outcomes
        totals = self._env_metrics.add_rollout(episodes, outcomes["terminated"] | outcomes["truncated"])
        state, metrics = self._compiled["learn"](self._state, self._traced, *self._experience())
        # Python does the rest while the update runs.
        self._prepared = self._compiled["prepare"](state, self._traced)
        self._state = state
        self._env_state = self._env.state_dict()
        self._iteration += 1
        is_logged = self._iteration % int(self._setup.traced.log_every) == 0
        return [self._mesh.local(metrics) | self._env_metrics.end_iteration(totals, is_logged)]

    def _collect(self) -> EndedEpisodes:
        prepared, self._prepared = self._prepared, None
        bundle, *prepared = self._mesh.local(prepared or self._compiled["prepare"](self._state, self._traced))
        # This waits for the last update, which may be reading the rollout until then.
        lesson, noise, memories, more_inputs = jax.device_get(prepared)
        self._env.set_lesson(int(lesson))
        inputs = self._rollout.inputs
        for name, memory in memories.items():
            inputs[f"{name}/gumbel"][:-1], inputs[f"{name}/normal"][:-1] = noise[name]
            inputs[f"{name}/memory"][0] = memory
        for name, rows in more_inputs.items():
            inputs[name][: len(rows)] = rows
        with self._failing_together():
            return self._rollout.collect(self._actor.bind(bundle))

    def _experience(self) -> tuple[RolloutArrays, Measures]:
        """Returns the last arguments of `_learn`."""
        return self._mesh.from_local((self._rollout.arrays, self._env_metrics.measures), 1)

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        env_state: StateDict = {name: array.copy() for name, array in self._env_state.items()}
        if self._mesh.collectives.count == 1:
            arrays = named_arrays.to_arrays(self._state)
        else:
            env_state = self._env.merge_state_dicts(self._setup.all_gather(env_state))
            arrays = self._mesh.local(self._compiled["snapshot"](self._state))
        env_state = {**env_state, **self._env_metrics.state_dict()}
        return [arrays | {_ENV_PREFIX + name: array for name, array in env_state.items()}]

    def evaluate(self) -> Sequence[dict[str, EpisodeStats]]:
        assert self._evaluator
        played = self._evaluator.evaluate(self._mesh.local(self._state.weights()))
        return [self._env_metrics.with_zeros(played)]

    def close(self) -> None:
        self._state = self._prepared = None
        if self._evaluator:
            self._evaluator.close()
        self._env.close()

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raises an env's failure in every process, before their devices can wait for each other."""
        try:
            yield
        except TrainingError as error:
            self._setup.all_gather(str(error))
            raise
        for process, cause in enumerate(self._setup.all_gather(None)):
            if cause:
                raise TrainingError(f"In process {process}, {cause}")

    # What is compiled, beside the actor.

    def _init(self, seed: jax.Array, traced: TracedInputs, observation: Observation) -> TrainState:
        return self._ppo.init(jax.random.key(seed), None, self._splitter.observations(observation), traced)

    def _prepare(self, state: TrainState, traced: TracedInputs) -> Any:
        """Returns a rollout's acting weights, lesson, noise, first memories and any other inputs."""
        _, noise = self._ppo.sample_noise(state, traced)
        memories = {name: agents.memory for name, agents in state.agents.items()}
        weights, more_inputs = state.weights(), {}
        if isinstance(self._actor, SelfPlayActor):
            state, draws = self._ppo.begin_rollout(state)
            weights = self._actor.weights_of(state)
            more_inputs = self._actor.rollout_inputs(state.hook_states[SelfPlay.name], draws[SelfPlay.name])
        return self._actor.bundle(weights), jnp.int32(self._lesson(state)), noise, memories, more_inputs

    def _learn(
        self, state: TrainState, traced: TracedInputs, arrays: RolloutArrays, measures: Measures
    ) -> tuple[TrainState, Metrics]:
        def after_step(hook_states: dict[str, Any], scanned: Any) -> Any:
            hook_states, *stacked = hooks.after_step(self._ppo.hooks, hook_states, *scanned)
            return hook_states, stacked

        # `_prepare` drew the same, and kept no state.
        state, hook_inputs = self._ppo.begin_rollout(self._ppo.sample_noise(state, traced)[0])
        agents, rollouts = as_rollouts(self._actor, state.agents, arrays)
        hook_states = state.hook_states
        steps = {name: x.trajectory._replace(metrics=measures[name]) for name, x in rollouts.items()}
        if self._ppo.hooks:
            hook_states, (steps, hook_outputs) = jax.lax.scan(
                after_step, hook_states, (steps, hook_inputs), unroll=self._ppo.unroll
            )
            hook_states = hooks.end_rollout(self._ppo.hooks, hook_states, hook_outputs)
        rollouts = {name: x._replace(trajectory=steps[name]) for name, x in rollouts.items()}
        state, metrics = self._ppo.learn(
            state._replace(agents=agents, hook_states=hook_states), rollouts, traced
        )
        return state, {name: row[None] for name, row in metrics.items()}

    def _lesson(self, state: TrainState | None) -> Any:
        """Returns the lesson as host envs count it: from 1, and 0 without a curriculum."""
        return (
            self._ppo.env_params(state.hook_states if state else {}, self._setup.traced).get(LESSON, -1) + 1
        )

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        self._env.launch()
        state, traced, mesh, axes = self._abstract_state, self._traced, self._mesh, self._axes
        learn = mesh.shard_map(self._learn, (axes, REPLICATED, 1, 1), (axes, REPLICATED))
        prepare = mesh.shard_map(self._prepare, (axes, REPLICATED), (REPLICATED, REPLICATED, 1, 0, 1))
        backend = next(iter(self._ppo.learners.values())).backend  # every one's lowering gives the same bits
        lowered = {
            "learn": backend.lower(learn, state, traced, *self._experience()),
            "prepare": backend.lower(prepare, state, traced),
        }
        if needs_init:
            init = mesh.jit(self._init, (REPLICATED, REPLICATED, 0), axes)
            # As shapes, since several processes cannot shard a numpy array.
            observation = jax.eval_shape(lambda blank: blank, self._blank_observation)
            lowered["init"] = init.lower(self._seed, traced, observation)
        if mesh.collectives.count > 1:
            lowered["snapshot"] = mesh.jit(named_arrays.to_arrays, (axes,), REPLICATED).lower(state)
        return [
            *(functools.partial(self._compile, name, function) for name, function in lowered.items()),
            self._actor.compile_job(self._setup.compile),
            *(self._evaluator.compile_jobs(self._setup.compile) if self._evaluator else ()),
        ]

    def _compile(self, name: str, lowered: Any) -> None:
        self._compiled[name] = self._setup.compile(lowered, check_memory=name == "learn")

    # Starting and resuming.

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._abstract_state, _split_checkpoint(saved)[0])

    def load(self, starts: Sequence[RunStart | None]) -> None:
        (start,) = starts
        assert start
        if start.saved is None:
            self._start(start.weights)
        else:
            self._restore(start.saved)
        self._env_state = self._env.state_dict()
        if self._evaluator:
            self._evaluator.open(self._env, len(self._setup.config.curriculum))

    def _start(self, weights: Mapping[str, Weights]) -> None:
        self._env.set_lesson(int(self._lesson(None)))
        with self._failing_together():
            self._env.reset(self._env_seed)
        observation = self._mesh.from_local(_copy_observation(self._env.buffers), 0)
        state = self._compiled.pop("init")(self._seed, self._traced, observation)
        self._state = state.with_weights(self._mesh.place(weights, REPLICATED))

    def _restore(self, saved: Arrays) -> None:
        arrays, env_state = _split_checkpoint(saved)
        writable = {name: array.copy() for name, array in arrays.items()}
        state: TrainState = named_arrays.from_arrays(self._abstract_state, writable)
        self._iteration = int(state.iteration)
        self._env_metrics.load_state_dict(env_state)
        env_state = {name: array for name, array in env_state.items() if not name.startswith(STATE_PREFIX)}
        self._env.set_lesson(int(self._lesson(state)))
        with self._failing_together():
            restored = self._env.load_state_dict(env_state, self._env_seed)
            lost = ~(restored & self._shows_saved_observation(state))
            self._env.restart(lost)
        if lost.any():
            warn(
                f"Replaying its seed and actions did not bring {lost.sum():,} of the {len(lost):,} envs "
                "back to the saved observation, so they start new episodes. All else is restored, but the "
                "run now differs from an unbroken one. `ppo-jax check` says whether the env is "
                "deterministic given its seed."
            )
            self._forget_episodes(state, lost)
        self._state = self._mesh.place(state, self._axes)

    def _shows_saved_observation(self, state: TrainState) -> np.ndarray:
        """Returns which of this process's envs show what `state` last saw of them, bool `[envs]`."""
        matches = np.ones(self._env.num_envs, bool)
        for saved, current in self._observation_pairs(state):
            matches &= (saved == current).reshape(len(matches), -1).all(1)
        return matches

    def _forget_episodes(self, state: TrainState, lost: np.ndarray) -> None:
        """Changes `state` in place, so that the agents of the `lost` envs begin their new episodes."""
        for saved, current in self._observation_pairs(state):
            saved[...] = current
        for name, count in self._splitter.agents.items():
            sums = state.episodes[name]
            for array in (state.agents[name].memory, sums.discounted_return, sums.running.T):
                array[self._local_agents(name)][lost.repeat(count)] = 0  # type: ignore[index]

    def _observation_pairs(self, state: TrainState) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each leaf of this process's observations: a view into `state`, and what the envs show."""
        for name, observation in self._splitter.observations(_copy_observation(self._env.buffers)).items():
            saved_leaves = jax.tree.leaves(state.agents[name].observation)
            for saved, current in zip(saved_leaves, jax.tree.leaves(observation), strict=True):
                yield saved[self._local_agents(name)], current

    def _local_agents(self, behavior: str) -> slice:
        """Returns the place of this process's agents among those of all."""
        count = self._env.num_envs * self._splitter.agents[behavior]
        return slice(jax.process_index() * count, (jax.process_index() + 1) * count)


def _copy_observation(buffers: StepBuffers) -> Observation:
    return jax.tree.map(np.copy, Observation(buffers.obs, buffers.mask))  # type: ignore[arg-type]


def _split_checkpoint(saved: Arrays) -> tuple[Arrays, StateDict]:
    """Returns the arrays of the `TrainState`, and the envs' `state_dict`."""
    arrays = {name: array for name, array in saved.items() if not name.startswith(_ENV_PREFIX)}
    return arrays, {
        name.removeprefix(_ENV_PREFIX): array for name, array in saved.items() if name not in arrays
    }
