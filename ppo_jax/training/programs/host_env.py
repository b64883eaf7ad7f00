"""Training on Gymnasium envs: a rollout is collected step by step, and learned from in one call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import Rollout, TruncationObs, store_transition
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.host import episode_log
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.episode_log import EpisodeLog
from ppo_jax.envs.host.pool import EnvPool
from ppo_jax.errors import TrainingError
from ppo_jax.policy.policy import Weights
from ppo_jax.run import named_arrays
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training.envs import HostTrainingEnv
from ppo_jax.training.programs import host_evaluation
from ppo_jax.training.programs.base import CompileJob, RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.programs.host_actor import HostActor, unpack
from ppo_jax.utils.collectives import REPLICATED
from ppo_jax.utils.console import info, warn

_MAX_EVALUATION_ENVS = 16


class HostEnvProgram(TrainProgram):
    """No call donates the state, so a failure in the middle of a rollout leaves the last one whole.

    With several processes, each steps its own share of the envs, and has one device of the mesh.
    """

    asynchronous = False
    max_iterations = 1

    def __init__(self, setup: TrainingSetup, env: HostTrainingEnv) -> None:
        worker_config, splitter = env.worker_config, env.splitter
        ppo, config, mesh = setup.ppo, setup.config, setup.mesh
        self._setup, self._ppo, self._config, self._mesh = setup, ppo, config, mesh
        self._worker_config, self._splitter = worker_config, splitter
        self._traced, self._seed = mesh.place((setup.traced, np.uint32(config.seed)), REPLICATED)
        rows = ppo.num_envs // mesh.collectives.count
        self._own = slice(jax.process_index() * rows, (jax.process_index() + 1) * rows)
        self._layouts = layouts = StepLayouts(worker_config.probe.spec, rows)
        report: Any = StepLayouts(layouts.spec, ppo.num_envs).report
        report = report.views(report.zeros())
        self._first = Observation({name: report[name] for name in layouts.final.fields}, report.get("mask"))
        self._like: TrainState = jax.eval_shape(self._init, np.uint32(0), setup.traced, self._first)
        self._axes = ppo.env_axes()
        self._actor = actor = HostActor(ppo.learners, self._like.weights(), layouts, splitter)
        # Row t of the inputs holds the outcome of step t - 1, so there is one more than there are steps.
        self._inputs = actor.inputs.zeros(ppo.rollout_steps + 1)
        self._outputs = actor.outputs.zeros(ppo.rollout_steps)
        self._finals = layouts.final.zeros(ppo.rollout_steps)
        self._given = actor.inputs.views(self._inputs)
        self._history = EpisodeLog(layouts, config.seed, self._own.start)
        self._pool = EnvPool(worker_config, layouts, rows, "training", warn, ppo.num_envs)
        players = min(config.eval.episodes or 1, rows, _MAX_EVALUATION_ENVS)
        self._players = EnvPool(worker_config, layouts, players, "evaluation", lambda _: None, players)
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    # What is compiled, beside the actor's turn.

    def _init(self, seed: jax.Array, traced: TracedInputs, observation: Observation) -> TrainState:
        return self._ppo.init(jax.random.key(seed), None, self._splitter.observations(observation), traced)

    def _prepare(self, state: TrainState, traced: TracedInputs) -> Any:
        """The weights that a rollout acts with, its lesson, and its noise and first memories."""
        memories = {name: agents.memory for name, agents in state.agents.items()}
        lesson = jnp.int32(self._lesson(state))
        return (
            self._actor.bundled(state.weights()),
            lesson,
            self._ppo.sample_noise(state, traced)[1],
            memories,
        )

    def _learn(
        self, state: TrainState, traced: TracedInputs, words: tuple[jax.Array, ...]
    ) -> tuple[TrainState, Metrics]:
        actor = self._actor

        def step(agents: dict[str, AgentState], words: tuple[jax.Array, ...]) -> Any:
            report, final = unpack(actor.inputs, words[0]), unpack(self._layouts.final, words[2])
            agents, decisions, rollouts = dict(agents), actor.decisions(words[1]), {}
            for name, transition in actor.transitions(report, final).items():
                agents[name], recorded = store_transition(agents[name], decisions[name], transition)
                # Any step may truncate an episode, so each is a span of its own.
                rollouts[name] = Rollout(
                    recorded, TruncationObs(transition.final_obs, decisions[name].memory)
                )
            return agents, rollouts

        state, _ = self._ppo.sample_noise(state, traced)
        agents, rollouts = jax.lax.scan(
            step, state.agents, (words[0][1:], *words[1:]), unroll=self._ppo.unroll
        )
        state, report = self._ppo.learn(state._replace(agents=agents), rollouts, traced)
        return state, {name: row[None] for name, row in report.items()}

    def _words(self) -> Any:
        return self._mesh.from_local((self._inputs, self._outputs, self._finals), 1)

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        self._pool.launch()
        like, traced, mesh, axes = self._like, self._traced, self._mesh, self._axes
        lowered = {
            "learn": mesh.shard_map(self._learn, (axes, REPLICATED, 1), (axes, REPLICATED)).lower(
                like, traced, self._words()
            ),
            "prepare": mesh.shard_map(
                self._prepare, (axes, REPLICATED), (REPLICATED, REPLICATED, 1, 0)
            ).lower(like, traced),
            "turn": self._actor.lower(),
            "bundle": jax.jit(self._actor.bundled).lower(like.weights()),
        }
        if needs_init:
            lowered["init"] = mesh.jit(self._init, (REPLICATED, REPLICATED, 0), axes).lower(
                self._seed, traced, self._first
            )
        if mesh.collectives.count > 1:
            lowered["snapshot"] = mesh.jit(named_arrays.to_arrays, (axes,), REPLICATED).lower(like)
        return [functools.partial(self._compile, name, program) for name, program in lowered.items()]

    def _compile(self, name: str, lowered: Any) -> None:
        elsewhere = name == "turn" and self._actor.device != jax.local_devices()[0]
        self._compiled[name] = (
            lowered.compile() if elsewhere else self._setup.compile(lowered, name == "learn")
        )

    # Starting and resuming.

    def check(self, saved: Arrays) -> None:
        named_arrays.check(self._like, _without_envs(saved))

    def load(self, starts: Sequence[RunStart | None]) -> None:
        (start,) = starts
        assert start
        if start.saved is None:
            self._start(start.weights)
        else:
            self._restore(start.saved)

    def _lesson(self, state: TrainState | None) -> Any:
        """Returns the lesson as host envs count it: from 1, and 0 without a curriculum."""
        return self._ppo.env_params(state.extras if state else {}, self._setup.traced).get(LESSON, -1) + 1

    def _start(self, weights: Mapping[str, Weights]) -> None:
        with self._all_or_none():
            self._open()
            self._history.begin(self._pool, np.ones(self._pool.count, bool), False, self._lesson(None))
        state = self._compiled.pop("init")(self._seed, self._traced, self._mesh.from_local(self._seen(), 0))
        self._state = state.with_weights(self._mesh.place(weights, REPLICATED))

    def _restore(self, saved: Arrays) -> None:
        state: TrainState = named_arrays.from_arrays(
            self._like, {k: x.copy() for k, x in _without_envs(saved).items()}
        )
        self._history.load(saved)
        with self._all_or_none():
            self._open()
            lost = ~self._replay({name: agents.observation for name, agents in state.agents.items()})
            self._history.begin(self._pool, lost, True, int(self._lesson(state)))
        if lost.any():
            warn(
                f"Replaying its seed and actions did not bring {lost.sum():,} of the {len(lost):,} envs "
                "back to the saved observation, so they start new episodes. All else is restored, but the "
                "run now differs from an unbroken one. `ppo-jax check` says whether the env obeys its seed."
            )
            for name, observation in self._splitter.observations(self._seen()).items():
                agents, sums = state.agents[name], state.episodes[name]
                for kept, now in zip(
                    jax.tree.leaves(agents.observation), jax.tree.leaves(observation), strict=True
                ):
                    kept[self._rows(name)] = now
                for array in (agents.memory, sums.discounted_return, sums.running.T):
                    array[self._rows(name)][lost.repeat(self._splitter.agents[name])] = 0  # type: ignore[index]
        self._state = self._mesh.place(state, self._axes)

    def _rows(self, behavior: str) -> slice:
        """This process's agents among all."""
        agents = self._splitter.agents[behavior]
        return slice(self._own.start * agents, self._own.stop * agents)

    def _replay(self, saved: Mapping[str, Observation]) -> np.ndarray:
        """Which envs are again where they were."""
        try:
            arrived = self._history.replay(self._pool)
        except TrainingError as error:  # an env that has strayed may well refuse the old actions
            warn(f"While its episodes were replayed, {error}.")
            self._pool.close()
            self._pool.open()
            return np.zeros(self._pool.count, bool)
        for name, observation in self._splitter.observations(self._seen()).items():
            for was, now in zip(jax.tree.leaves(saved[name]), jax.tree.leaves(observation), strict=True):
                arrived &= (was[self._rows(name)] == now).reshape(len(arrived), -1).all(1)
        return arrived

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """An env's failure in one process is raised in all, before their devices wait for each other."""
        try:
            yield
        except TrainingError as error:
            self._setup.all_gather(str(error))
            raise
        for process, cause in enumerate(self._setup.all_gather(None)):
            if cause:
                raise TrainingError(f"In process {process}, {cause}")

    def _open(self) -> None:
        pool, where = self._pool, self._worker_config
        pool.open()
        if not pool.workers:
            self._players.workers = 0
        if self._config.eval.enabled and jax.process_index() == 0:
            self._players.launch()
        place = (
            f"{pool.workers} worker{'s' * (pool.workers > 1)}" if pool.workers else "the trainer's process"
        )
        slower = where.workers is None and where.obstacle and where.fastest(pool.count)
        info(
            f"The envs step in {place}.{f' Workers would be faster, but {where.obstacle}.' if slower else ''}"
        )

    def _seen(self) -> Observation:
        buffers = self._pool.buffers
        return jax.tree.map(np.copy, Observation(buffers.obs, buffers.mask))  # type: ignore[arg-type]

    # Training.

    def _turn(self, bundle: Any) -> Callable[[np.ndarray], np.ndarray]:
        turn, bundle = self._compiled["turn"], jax.device_put(bundle, self._actor.device)
        return lambda words: np.asarray(turn(words, *bundle))

    def advance(self, iterations: int) -> Sequence[Metrics]:
        bundle, *rest = self._mesh.local(self._compiled["prepare"](self._state, self._traced))
        turn, given, buffers = self._turn(bundle), self._given, self._pool.buffers
        # This waits for the last update, which may be reading the buffers until then.
        buffers.lesson[:], noise, memories = jax.device_get(rest)
        for name, memory in memories.items():
            given[f"{name}/gumbel"][:-1], given[f"{name}/normal"][:-1] = noise[name]
            given[f"{name}/memory"][0] = memory
        with self._all_or_none():
            self._collect(turn)
        self._state, report = self._compiled["learn"](self._state, self._traced, self._words())
        ended = given["terminated"][1:] | given["truncated"][1:]
        self._history.extend(self._outputs[:, : len(buffers.action_words)], ended, buffers)
        return [self._mesh.local(report)]

    def _collect(self, turn: Callable[[np.ndarray], np.ndarray]) -> None:
        buffers, step_envs, actor = self._pool.buffers, self._pool.run, self._actor
        inputs, outputs, finals = self._inputs, self._outputs, self._finals
        reports, memories = inputs[:, : len(buffers.report_words)], inputs[:, actor.memory_in]
        actions, next_memories = outputs[:, : len(buffers.action_words)], outputs[:, actor.memory_out]
        reports[0] = buffers.report_words
        for t in range(len(outputs)):
            outputs[t] = turn(inputs[t])
            buffers.action_words[:] = actions[t]
            step_envs()
            reports[t + 1], finals[t] = buffers.report_words, buffers.final_words
            memories[t + 1] = next_memories[t]

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        if self._mesh.collectives.count == 1:
            return [named_arrays.to_arrays(self._state) | self._history.arrays()]
        episodes = episode_log.combined(self._setup.all_gather(self._history.arrays()))
        return [self._mesh.local(self._compiled["snapshot"](self._state)) | episodes]

    def evaluate(self) -> Sequence[dict[str, EpisodeStats]]:
        turn = self._turn(self._compiled["bundle"](self._mesh.local(self._state.weights())))
        limit = self._worker_config.probe.max_episode_steps
        return [host_evaluation.play(self._players, self._actor, turn, self._config.eval, limit)]

    def close(self) -> None:
        self._state = None
        self._players.close()
        self._pool.close()


def _without_envs(saved: Arrays) -> Arrays:
    return {name: array for name, array in saved.items() if not name.startswith(episode_log.PREFIX)}
