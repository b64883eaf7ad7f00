"""Trains one run on a `HostEnv`, and knows nothing of it but its `info`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered

from ppo_jax.algo.curriculum import with_new_count
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.state import TrainState
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import BufferLayout
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.opener import training_seed
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.scoring import Round, round_episodes
from ppo_jax.spaces import Arrays
from ppo_jax.training.programs.base import CompileJob, Match, RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.programs.host import evaluation
from ppo_jax.training.programs.host.actor import Act, HostActor, WeightBundle
from ppo_jax.training.programs.host.decisions import DecisionCollector
from ppo_jax.training.programs.host.dense import DenseCollector
from ppo_jax.training.programs.host.episodes import TrainingEpisodes
from ppo_jax.training.programs.host.faults import HostFaults
from ppo_jax.training.programs.host.metrics import STATE_PREFIX, HostEnvMetrics
from ppo_jax.training.programs.host.opponents import Opponents
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, SECOND_AXIS
from ppo_jax.utils.console import info, warn

_ENV_PREFIX = "env."  # of the checkpoint's arrays that hold the env's `state_dict`, and its metrics'
_MISSED = (".seen.mask", ".seen.group")


class _Prepared(NamedTuple):
    """What a rollout needs of the state."""

    bundles: dict[str, WeightBundle]  # by behavior
    lesson: Any  # counted from 1, and 0 without a curriculum
    drawn: Any  # from `Collector.draw`
    self_play: Any  # from `Opponents.draw`


class HostProgram(TrainProgram):
    """Alternates between a rollout in Python and one compiled update.

    No call donates the state, so a failure in the middle of a rollout leaves the last iteration's whole.
    With several processes, each steps its own share of the envs, and has one device of the mesh.
    """

    asynchronous = False
    max_iterations = 1
    is_scored_by_training = False

    def __init__(self, setup: TrainingSetup, env: HostEnv) -> None:
        ppo, config, mesh, facts = setup.ppo, setup.config, setup.mesh, env.info
        self._setup, self._ppo, self._mesh, self._env = setup, ppo, mesh, env
        self._traced, self._seed = mesh.place((setup.traced, np.uint32(config.seed)), REPLICATED)
        self._num_envs = ppo.num_envs // mesh.collectives.count  # of this process
        shared, self._actors = env.share_arrays(jax.local_devices()[0]), {}
        for name, learner in ppo.learners.items():
            agents = facts.agents[name]
            slots = self._num_envs * agents if facts.lockstep else len(env.buffers[name])
            roster = facts.behaviors[name] if facts.lockstep else None
            layout = BufferLayout(learner.policy.spec, slots, agents, facts.has_own_score, roster)
            self._actors[name] = HostActor(learner, learner.policy.weight_shapes(), layout, shared)
        self._opponents = None
        if hook := setup.self_play:
            max_slots = {
                name: actor.layout.slots if facts.lockstep else env.max_slots(name)
                for name, actor in self._actors.items()
            }
            self._opponents = Opponents(hook, self._actors, max_slots, facts.lockstep, config.seed)
        self._metrics = HostEnvMetrics(config, facts, self._num_envs, setup.all_gather)
        layout_class = DenseCollector if facts.lockstep else DecisionCollector
        self._collector = layout_class(setup, env, self._actors, self._metrics, self._opponents)
        # As shapes of all processes' agents, since several cannot shard a numpy array.
        self._observation_shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x) * mesh.collectives.count, *x.shape[1:]), x.dtype),
            self._collector.observations(),
        )
        self._abstract_state: TrainState = jax.eval_shape(
            self._init, np.uint32(0), setup.traced, self._observation_shapes
        )
        self._faults = HostFaults(env, config.env.allowed_fault_rate(), setup.all_gather)
        self._compiled: dict[str, Compiled] = {}
        self._evaluation_env: HostEnv | None = None
        self._state: TrainState
        self._prepared: _Prepared  # for `_state`, as are the next two
        self._iteration = 0  # to be read without waiting for the device
        self._env_state: Arrays = {}  # whatever has happened to the env since

    # Training.

    def advance(self, iterations: int) -> Sequence[Metrics]:
        prepared, collector = self._mesh.local(self._prepared), self._collector
        # This waits for the last update, which may be reading the rollout until then.
        lesson, drawn = jax.device_get((prepared.lesson, prepared.drawn))
        self._env.set_lesson(int(lesson))
        if collector.episodes:
            collector.episodes.begin_rollout(int(lesson))
        if self._opponents:
            self._opponents.begin_rollout(prepared.self_play, self._iteration)
        self._metrics.begin_rollout()
        with self._failing_together():
            collector.collect(self._bind(prepared.bundles), drawn, self._iteration)
        self._metrics.gather()
        faults = self._faults.take_metrics()
        state, metrics = self._compiled["learn"](self._state, self._traced, self._experience())
        self._take(state, self._iteration + 1)  # Python does the rest while the update runs
        is_logged = self._iteration % int(self._setup.traced.log_every) == 0
        return [self._mesh.local(metrics) | self._metrics.end_iteration(is_logged) | faults]

    def _take(self, state: TrainState, iteration: int) -> None:
        self._prepared = self._compiled["prepare"](state, self._traced)
        self._state, self._iteration, self._env_state = state, iteration, self._env.state_dict()

    def _bind(self, bundles: Mapping[str, WeightBundle]) -> dict[str, Act]:
        return {name: actor.bind(bundles[name]) for name, actor in self._actors.items()}

    def _experience(self) -> Any:
        return self._mesh.from_local(self._collector.experience(), SECOND_AXIS)

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        env_state = {name: array.copy() for name, array in self._env_state.items()}
        if self._mesh.collectives.count == 1:
            arrays = named_arrays.to_arrays(self._state)
        else:
            env_state = self._env.merge_state_dicts(self._setup.all_gather(env_state))
            arrays = self._mesh.local(self._compiled["snapshot"](self._state))
        return [
            arrays | {_ENV_PREFIX + name: x for name, x in (env_state | self._metrics.state_dict()).items()}
        ]

    def evaluate(self, which: Round, sampled: frozenset[str]) -> Sequence[dict[str, EpisodeStats]]:
        if self._evaluation_env:
            acts = self._bind(self._mesh.local(self._prepared.bundles))
            seed, count = round_episodes(self._setup.config.eval, which)
            env, two_sided = self._evaluation_env, self._setup.two_sided

            def play(at_random: tuple[str, ...]) -> dict[str, EpisodeStats]:
                trained = {name: act for name, act in acts.items() if name not in at_random}
                return evaluation.evaluate(env, seed, count, sampled, self._actors, trained, two_sided)

            played = self._setup.each_side(play)
        else:
            assert self._collector.episodes
            played = self._collector.episodes.scores(which)
        return [self._metrics.completed(played)]

    def play(self, run: int, match: Match) -> dict[str, EpisodeStats]:
        assert self._evaluation_env
        two_sided, count = self._setup.two_sided, self._setup.config.eval.episodes or 1
        acts = self._bind({name: self._bundle(name, weights) for name, weights in match.weights.items()})
        opponent = None
        if two_sided and match.opponent:
            opponent = self._actors[two_sided].bind(self._bundle(two_sided, match.opponent))
        return evaluation.evaluate(
            self._evaluation_env, match.seed, count, match.sampled, self._actors, acts, two_sided, opponent
        )

    def _bundle(self, behavior: str, weights: Weights) -> WeightBundle:
        return self._compiled[f"bundle {behavior}"](weights)

    def close(self) -> None:
        if self._evaluation_env:
            self._evaluation_env.close()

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

    # What is compiled, beside the actors.

    def _init(
        self, seed: jax.Array, traced: TracedInputs, observations: dict[str, Observation]
    ) -> TrainState:
        return self._ppo.init(jax.random.key(seed), None, observations, traced)

    def _prepare(self, state: TrainState, traced: TracedInputs) -> _Prepared:
        bundles = {name: actor.bundle(state.learners[name].weights) for name, actor in self._actors.items()}
        self_play = self._opponents and self._opponents.draw(*self._ppo.begin_rollout(state))
        return _Prepared(
            bundles,
            jnp.int32(self._lesson(state.hook_states)),
            self._collector.draw(state, traced),
            self_play,
        )

    def _learn(self, state: TrainState, traced: TracedInputs, experience: Any) -> tuple[TrainState, Metrics]:
        state, rollouts = self._collector.rollouts(state, traced, experience)
        state, metrics = self._ppo.learn(state, rollouts, traced)
        return state, {name: row[None] for name, row in metrics.items()}

    def _lesson(self, hook_states: Mapping[str, Any]) -> Any:
        return self._ppo.env_params(hook_states, self._setup.traced).get(LESSON, -1) + 1

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        state, traced, mesh, axes = self._abstract_state, self._traced, self._mesh, self._ppo.env_axes()
        self._env.launch(self._num_envs, jax.process_index(), mesh.collectives.count)
        learn = mesh.shard_map(self._learn, (axes, REPLICATED, SECOND_AXIS), (axes, REPLICATED))
        prepared_axes = _Prepared(REPLICATED, REPLICATED, (SECOND_AXIS, FIRST_AXIS, REPLICATED), REPLICATED)  # type: ignore[arg-type]
        prepare = mesh.shard_map(self._prepare, (axes, REPLICATED), prepared_axes)
        backend = next(iter(self._ppo.learners.values())).backend  # every one's lowering gives the same bits
        lowered = {
            "learn": backend.lower(learn, state, traced, self._experience()),
            "prepare": backend.lower(prepare, state, traced),
        }
        if needs_init or not self._env.info.lockstep:  # a game may have gained a behavior
            init = mesh.jit(self._init, (REPLICATED, REPLICATED, FIRST_AXIS), axes)
            lowered["init"] = init.lower(self._seed, traced, self._observation_shapes)
        for name, actor in self._actors.items() if self._setup.plays_the_pool else ():
            lowered[f"bundle {name}"] = jax.jit(actor.bundle).lower(state.learners[name].weights)
        if mesh.collectives.count > 1:
            lowered["snapshot"] = mesh.jit(named_arrays.to_arrays, (axes,), REPLICATED).lower(state)
        return [
            *(functools.partial(self._compile, name, function) for name, function in lowered.items()),
            *(actor.compile_job(self._setup.compile) for actor in self._actors.values()),
        ]

    def _compile(self, name: str, lowered: Lowered) -> None:
        self._compiled[name] = self._setup.compile(lowered, check_memory=name == "learn")

    # Starting and resuming.

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._abstract_state, self._state_arrays(saved, self._array_shapes))

    @functools.cached_property
    def _array_shapes(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """Those of the state's arrays, by their names in a checkpoint."""
        return jax.eval_shape(named_arrays.to_arrays, self._abstract_state)

    def load(self, starts: Sequence[RunStart | None]) -> None:
        (start,) = starts
        assert start
        config = self._setup.config
        if start.saved is None:
            self._env.set_lesson(int(self._lesson({})))
            with self._failing_together():
                self._env.reset(training_seed(config.seed, 0))
            trained = self._mesh.place((start.weights, start.growth), REPLICATED)
            self._take(self._initial_state().with_weights(*trained), 0)
        else:
            self._restore(start.saved)
        is_scored_here = config.eval.enabled and jax.process_index() == 0
        if is_scored_here and self._env.info.can_copy:
            self._open_evaluation_env()
        self.is_scored_by_training = is_scored_here and not self._evaluation_env
        if not self._env.info.lockstep or self.is_scored_by_training:
            self._collector.episodes = TrainingEpisodes(self._env, config.eval)
            if self._env.info.lockstep:
                self._collector.episodes.begin(None)

    def _open_evaluation_env(self) -> None:
        config = self._setup.config
        try:
            self._evaluation_env = self._env.copy(min(config.eval.episodes or 1, self._num_envs))
        except UsageError as error:
            warn(
                "The env could not be made again for evaluations, so the run is scored by its episodes of "
                f"training. Set env.exclusive=true if it can exist only once. {error}"
            )
            return
        self._evaluation_env.survive_faults(config.env.allowed_fault_rate())
        # To the env, `eval.params` are one more lesson.
        self._evaluation_env.set_lesson(len(config.curriculum) + 1 if config.eval.params else 0)

    def _initial_state(self) -> TrainState:
        observations = self._mesh.from_local(self._collector.observations(), FIRST_AXIS)
        return devices.initialized(
            self._setup.config, lambda: self._compiled["init"](self._seed, self._traced, observations)
        )

    def _state_arrays(self, saved: Arrays, initial: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint's arrays of the state, with `initial` ones for what is new in a game."""
        stored = {x for x in self._actors for key in saved if key.startswith(named_arrays.weights_prefix(x))}
        new = () if self._env.info.lockstep else self._actors.keys() - stored
        parts = {part for name in new for part in (named_arrays.escaped(name), f"rewards_{name}")}
        parts |= set() if self._env.info.lockstep else {"group_critic"}
        added = {key: array for key, array in initial.items() if parts & set(key.split(".")[:3])}
        arrays = added | {key: x for key, x in saved.items() if not key.startswith(_ENV_PREFIX)}
        return _fit_format_1(named_arrays.with_draws(arrays, self._abstract_state), self._array_shapes)

    def _restore(self, saved: Arrays) -> None:
        env = self._env
        initial = {} if env.info.lockstep else named_arrays.to_arrays(self._initial_state())
        writable = {name: np.array(array) for name, array in self._state_arrays(saved, initial).items()}
        state: TrainState = named_arrays.from_arrays(self._abstract_state, writable)
        env_state = {
            name.removeprefix(_ENV_PREFIX): x for name, x in saved.items() if name.startswith(_ENV_PREFIX)
        }
        self._metrics.load_state_dict(env_state)
        env.set_lesson(int(self._lesson(state.hook_states)))
        seed = training_seed(
            self._setup.config.seed, int(state.iteration) * self._ppo.num_envs * self._ppo.rollout_steps
        )
        with self._failing_together():
            restored = env.load_state_dict(
                {x: a for x, a in env_state.items() if not x.startswith(STATE_PREFIX)}, seed
            )
            lost = np.ones(self._num_envs, bool)
            if restored is not None and (lost := ~(restored & self._shows_saved_observation(state))).any():
                env.restart(lost)
        if restored is None:
            info("The env's running episodes cannot be saved, so it starts new ones. All else is restored.")
        elif lost.any():
            warn(
                f"Replaying its seed and actions did not bring {lost.sum():,} of the {len(lost):,} envs "
                "back to the saved observation, so they start new episodes. All else is restored, but the "
                "run now differs from an unbroken one. Unless you have changed the env, `ppo-jax check` says "
                "whether it is deterministic given its seed."
            )
        if lost.any():
            self._forget_episodes(state, lost)
        if any(self._setup.all_gather(bool(lost.any()))):
            state = state._replace(hook_states=with_new_count(state.hook_states))
        self._take(self._mesh.place(state, self._ppo.env_axes()), int(state.iteration))

    def _shows_saved_observation(self, state: TrainState) -> np.ndarray:
        """Returns which of this process's envs show what `state` last saw of them, bool `[envs]`."""
        pairs = self._observation_pairs(state)
        return np.all(
            [(saved == current).reshape(self._num_envs, -1).all(1) for saved, current in pairs], axis=0
        )

    def _forget_episodes(self, state: TrainState, lost: np.ndarray) -> None:
        """Changes `state` in place, so that the agents of the `lost` envs begin their new episodes."""
        for saved, current in self._observation_pairs(state):
            saved[...] = current
        for name, count in self._env.info.agents.items():
            sums = state.episodes[name]
            held = [state.held[name].observation.active] if name in state.held else []
            memories = [
                state.agents[name].memory,
                [x.by_agent for x in state.learners[name].annotators.values()],
            ]
            for array in (*jax.tree.leaves(memories), sums.discounted_return, sums.running.T, *held):
                array[self._local_agents(name)][lost.repeat(count)] = 0  # type: ignore[index]

    def _observation_pairs(self, state: TrainState) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each leaf of this process's observations: a view into `state`, and what the envs show."""
        for name, observation in self._collector.observations().items():
            saved_leaves = jax.tree.leaves(state.agents[name].observation)
            for saved, current in zip(saved_leaves, jax.tree.leaves(observation), strict=True):
                yield saved[self._local_agents(name)], current

    def _local_agents(self, behavior: str) -> slice:
        """Returns the place of this process's agents among those of all."""
        count = self._num_envs * self._env.info.agents[behavior]
        return slice(jax.process_index() * count, (jax.process_index() + 1) * count)


def _fit_format_1(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored `active` for every vector env, read no groups, and missed some action masks."""
    missed = {key: np.ones(x.shape, x.dtype) for key, x in wanted.items() if key.endswith(_MISSED)}
    return missed | {key: x for key, x in saved.items() if key in wanted or not key.endswith(".seen.active")}
