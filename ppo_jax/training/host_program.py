"""Training on Gymnasium envs: a rollout is collected step by step, and learned from in one call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import rollout
from ppo_jax.algo.hyper import Hyper
from ppo_jax.algo.iteration import Report
from ppo_jax.algo.rollout import Finals, Rollout
from ppo_jax.algo.state import AgentState, TrainState, env_axes
from ppo_jax.envs.host import history
from ppo_jax.envs.host.board import Layouts
from ppo_jax.envs.host.history import History
from ppo_jax.envs.host.pool import Placement, Pool
from ppo_jax.envs.lineup import Lineup, Observation
from ppo_jax.errors import TrainingError
from ppo_jax.evaluation import Episodes
from ppo_jax.parallel import WHOLE
from ppo_jax.policy.policy import Weights
from ppo_jax.run import arrays as names
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.progress import say, warn
from ppo_jax.training import host_evaluation
from ppo_jax.training.host_acting import Actor, unpack
from ppo_jax.training.program import Job, Setup, compiled, weights_of, with_weights

_MAX_EVALUATION_ENVS = 16


class HostProgram:
    """No call donates the state, so a failure in the middle of a rollout leaves the last one whole.

    With several processes, each steps its own share of the envs, and has one device of the mesh.
    """

    asynchronous = False

    def __init__(self, setup: Setup, placement: Placement, lineup: Lineup) -> None:
        self.iteration = 0
        ppo, config, mesh = setup.ppo, setup.config, setup.mesh
        self._setup, self._ppo, self._config, self._mesh = setup, ppo, config, mesh
        self._placement, self._lineup = placement, lineup
        self._hyper, self._seed = mesh.place((setup.hyper, np.uint32(config.seed)), WHOLE)
        rows = ppo.num_envs // mesh.shards.count
        self._own = slice(jax.process_index() * rows, (jax.process_index() + 1) * rows)
        self._layouts = layouts = Layouts(placement.probe.spec, rows)
        report: Any = Layouts(layouts.spec, ppo.num_envs).report
        report = report.views(report.zeros())
        self._first = Observation({name: report[name] for name in layouts.final.fields}, report.get("mask"))
        self._like: TrainState = jax.eval_shape(self._init, np.uint32(0), setup.hyper, self._first)
        self._axes = env_axes(self._like)
        self._actor = actor = Actor(ppo.learners, weights_of(self._like), layouts, lineup)
        # Row t of the inputs holds the outcome of step t - 1, so there is one more than there are steps.
        self._inputs = actor.inputs.zeros(ppo.rollout_steps + 1)
        self._outputs = actor.outputs.zeros(ppo.rollout_steps)
        self._finals = layouts.final.zeros(ppo.rollout_steps)
        self._given = actor.inputs.views(self._inputs)
        self._history = History(layouts, config.seed, self._own.start)
        self._pool = Pool(placement, layouts, rows, "training", warn, ppo.num_envs)
        players = min(config.eval.episodes or 1, rows, _MAX_EVALUATION_ENVS)
        self._players = Pool(placement, layouts, players, "evaluation", lambda _: None, players)
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    # What is compiled, beside the actor's turn.

    def _init(self, seed: jax.Array, hyper: Hyper, seen: Observation) -> TrainState:
        return self._ppo.init(jax.random.key(seed), None, self._lineup.seen(seen), hyper)

    def _prepare(self, state: TrainState, hyper: Hyper) -> Any:
        """The weights that a rollout acts with, its lesson, and its noise and first memories."""
        memories = {name: agents.memory for name, agents in state.agents.items()}
        lesson = state.lesson.index + 1 if state.lesson else jnp.int32(0)
        return self._actor.bundled(weights_of(state)), lesson, self._ppo.explore(state, hyper)[1], memories

    def _learn(
        self, state: TrainState, hyper: Hyper, words: tuple[jax.Array, ...]
    ) -> tuple[TrainState, Report]:
        actor = self._actor

        def step(agents: dict[str, AgentState], words: tuple[jax.Array, ...]) -> Any:
            report, final = unpack(actor.inputs, words[0]), unpack(self._layouts.final, words[2])
            agents, decisions, rollouts = dict(agents), actor.decisions(words[1]), {}
            for name, transition in actor.transitions(report, final).items():
                agents[name], recorded = rollout.record(agents[name], decisions[name], transition)
                # Any step may truncate an episode, so each is a span of its own.
                rollouts[name] = Rollout(recorded, Finals(transition.final_obs, decisions[name].memory))
            return agents, rollouts

        state, _ = self._ppo.explore(state, hyper)
        agents, rollouts = jax.lax.scan(
            step, state.agents, (words[0][1:], *words[1:]), unroll=self._ppo.unroll
        )
        state, report = self._ppo.learn(state._replace(agents=agents), rollouts, hyper)
        return state, {name: row[None] for name, row in report.items()}

    def _words(self) -> Any:
        return self._mesh.joined((self._inputs, self._outputs, self._finals), 1)

    def lower(self, fresh: bool) -> list[Job]:
        self._pool.launch()
        like, hyper, mesh, axes = self._like, self._hyper, self._mesh, self._axes
        lowered = {
            "learn": mesh.each(self._learn, (axes, WHOLE, 1), (axes, WHOLE)).lower(
                like, hyper, self._words()
            ),
            "prepare": mesh.each(self._prepare, (axes, WHOLE), (WHOLE, WHOLE, 1, 0)).lower(like, hyper),
            "turn": self._actor.lower(),
            "bundle": jax.jit(self._actor.bundled).lower(weights_of(like)),
        }
        if fresh:
            lowered["init"] = mesh.whole(self._init, (WHOLE, WHOLE, 0), axes).lower(
                self._seed, hyper, self._first
            )
        if mesh.shards.count > 1:
            lowered["snapshot"] = mesh.whole(names.named, (axes,), WHOLE).lower(like)
        return [functools.partial(self._compile, name, program) for name, program in lowered.items()]

    def _compile(self, name: str, lowered: Any) -> None:
        elsewhere = name == "turn" and self._actor.device != jax.local_devices()[0]
        self._compiled[name] = (
            lowered.compile() if elsewhere else compiled(lowered, self._setup, name == "learn")
        )

    # Starting and resuming.

    def check(self, saved: Arrays) -> None:
        names.check(self._like, _without_envs(saved))

    def start(self, weights: Mapping[str, Weights]) -> None:
        with self._all_or_none():
            self._open()
            self._history.begin(
                self._pool, np.ones(self._pool.count, bool), False, int(bool(self._ppo.curriculum))
            )
        state = self._compiled.pop("init")(self._seed, self._hyper, self._mesh.joined(self._seen(), 0))
        self._state = with_weights(state, self._mesh.place(weights, WHOLE))

    def restore(self, saved: Arrays) -> None:
        state: TrainState = names.filled(self._like, {k: x.copy() for k, x in _without_envs(saved).items()})
        self._history.load(saved)
        with self._all_or_none():
            self._open()
            lost = ~self._replay({name: agents.seen for name, agents in state.agents.items()})
            self._history.begin(self._pool, lost, True, int(state.lesson.index) + 1 if state.lesson else 0)
        if lost.any():
            warn(
                f"Replaying its seed and actions did not bring {lost.sum():,} of the {len(lost):,} envs "
                "back to the saved observation, so they start new episodes. All else is restored, but the "
                "run now differs from an unbroken one. `ppo-jax check` says whether the env obeys its seed."
            )
            for name, seen in self._lineup.seen(self._seen()).items():
                agents, sums = state.agents[name], state.episodes[name]
                for kept, now in zip(jax.tree.leaves(agents.seen), jax.tree.leaves(seen), strict=True):
                    kept[self._rows(name)] = now
                for array in (agents.memory, sums.discounted_return, sums.running.T):
                    array[self._rows(name)][lost.repeat(self._lineup.agents[name])] = 0  # type: ignore[index]
        self._state, self.iteration = self._mesh.place(state, self._axes), int(saved["iteration"])

    def _rows(self, behavior: str) -> slice:
        """This process's agents among all."""
        agents = self._lineup.agents[behavior]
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
        for name, seen in self._lineup.seen(self._seen()).items():
            for was, now in zip(jax.tree.leaves(saved[name]), jax.tree.leaves(seen), strict=True):
                arrived &= (was[self._rows(name)] == now).reshape(len(arrived), -1).all(1)
        return arrived

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """An env's failure in one process is raised in all, before their devices wait for each other."""
        try:
            yield
        except TrainingError as error:
            self._setup.gather(str(error))
            raise
        for process, cause in enumerate(self._setup.gather(None)):
            if cause:
                raise TrainingError(f"In process {process}, {cause}")

    def _open(self) -> None:
        pool, where = self._pool, self._placement
        pool.open()
        if not pool.workers:
            self._players.workers = 0
        if self._config.eval.enabled and jax.process_index() == 0:
            self._players.launch()
        place = (
            f"{pool.workers} worker{'s' * (pool.workers > 1)}" if pool.workers else "the trainer's process"
        )
        slower = where.workers is None and where.obstacle and where.fastest(pool.count)
        say(
            f"The envs step in {place}.{f' Workers would be faster, but {where.obstacle}.' if slower else ''}"
        )

    def _seen(self) -> Observation:
        board = self._pool.board
        return jax.tree.map(np.copy, Observation(board.obs, board.mask))  # type: ignore[arg-type]

    # Training.

    def _turn(self, bundle: Any) -> Callable[[np.ndarray], np.ndarray]:
        turn, bundle = self._compiled["turn"], jax.device_put(bundle, self._actor.device)
        return lambda words: np.asarray(turn(words, *bundle))

    def advance(self, count: int) -> Report:
        bundle, *rest = self._mesh.local(self._compiled["prepare"](self._state, self._hyper))
        turn, given, board = self._turn(bundle), self._given, self._pool.board
        # This waits for the last update, which may be reading the buffers until then.
        board.lesson[:], noise, memories = jax.device_get(rest)
        for name, memory in memories.items():
            given[f"{name}/gumbel"][:-1], given[f"{name}/normal"][:-1] = noise[name]
            given[f"{name}/memory"][0] = memory
        with self._all_or_none():
            self._collect(turn)
        self._state, report = self._compiled["learn"](self._state, self._hyper, self._words())
        ended = given["terminated"][1:] | given["truncated"][1:]
        self._history.extend(self._outputs[:, : len(board.action_words)], ended, board)
        self.iteration += 1
        return self._mesh.local(report)

    def _collect(self, turn: Callable[[np.ndarray], np.ndarray]) -> None:
        board, step_envs, actor = self._pool.board, self._pool.run, self._actor
        inputs, outputs, finals = self._inputs, self._outputs, self._finals
        reports, memories = inputs[:, : len(board.report_words)], inputs[:, actor.memory_in]
        actions, next_memories = outputs[:, : len(board.action_words)], outputs[:, actor.memory_out]
        reports[0] = board.report_words
        for t in range(len(outputs)):
            outputs[t] = turn(inputs[t])
            board.action_words[:] = actions[t]
            step_envs()
            reports[t + 1], finals[t] = board.report_words, board.final_words
            memories[t + 1] = next_memories[t]

    def snapshot(self) -> Mapping[str, Any]:
        if self._mesh.shards.count == 1:
            return names.named(self._state) | self._history.arrays()
        episodes = history.combined(self._setup.gather(self._history.arrays()))
        return self._mesh.local(self._compiled["snapshot"](self._state)) | episodes

    def evaluate(self) -> dict[str, Episodes]:
        turn = self._turn(self._compiled["bundle"](self._mesh.local(weights_of(self._state))))
        limit = self._placement.probe.max_episode_steps
        return host_evaluation.play(self._players, self._actor, turn, self._config.eval, limit)

    def close(self) -> None:
        self._state = None
        self._players.close()
        self._pool.close()


def _without_envs(saved: Arrays) -> Arrays:
    return {name: array for name, array in saved.items() if not name.startswith(history.PREFIX)}
