"""Training on Gymnasium envs: a rollout is collected step by step, and learned from in one call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import devices
from ppo_jax.algo import rollout
from ppo_jax.algo.hyper import Hyper
from ppo_jax.algo.iteration import PPO, Report
from ppo_jax.algo.rollout import Finals, Rollout
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.config.schema import Config
from ppo_jax.envs.host import history
from ppo_jax.envs.host.board import Layouts
from ppo_jax.envs.host.history import History
from ppo_jax.envs.host.pool import Placement, Pool
from ppo_jax.envs.vector import Observation
from ppo_jax.errors import TrainingError
from ppo_jax.evaluation import Episodes
from ppo_jax.run import arrays as names
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.progress import say, warn
from ppo_jax.spaces import AGENT
from ppo_jax.training import host_evaluation, memory
from ppo_jax.training.host_acting import Actor, unpack
from ppo_jax.training.program import Job, check_state, on_device, with_weights

_MAX_EVALUATION_ENVS = 16


class HostProgram:
    """No call donates the state, so a failure in the middle of a rollout leaves the last one whole."""

    asynchronous = False

    def __init__(self, ppo: PPO, placement: Placement, hyper: Hyper, config: Config) -> None:
        self.iteration = 0
        self._ppo, self._placement, self._config = ppo, placement, config
        self._hyper, self._seed = jax.device_put(hyper), np.uint32(config.seed)
        self._layouts = layouts = Layouts(placement.probe.spec, ppo.num_envs)
        report: Any = layouts.report.views(layouts.report.zeros())
        self._first = Observation({name: report[name] for name in layouts.final.fields}, report.get("mask"))
        self._init = jax.jit(lambda seed, seen: ppo.init(jax.random.key(seed), None, {AGENT: seen}))
        self._like: TrainState = self._init.eval_shape(self._seed, self._first)
        learner = ppo.learners[AGENT]
        self._actor = actor = Actor(
            learner.backend, self._like.learners[AGENT].weights, layouts, learner.ppo.normalize_obs
        )
        # Row t of the inputs holds the outcome of step t - 1, so there is one more than there are steps.
        self._inputs = actor.inputs.zeros(ppo.rollout_steps + 1)
        self._outputs = actor.outputs.zeros(ppo.rollout_steps)
        self._finals = layouts.final.zeros(ppo.rollout_steps)
        self._given = actor.inputs.views(self._inputs)
        self._history = History(layouts, config.seed)
        self._pool = Pool(placement, layouts, ppo.num_envs, "training", warn)
        players = min(config.eval.episodes or 1, ppo.num_envs, _MAX_EVALUATION_ENVS)
        self._players = Pool(placement, layouts, players, "evaluation", lambda _: None)
        self._compiled: dict[str, Any] = {}
        self._state: Any = None

    # What is compiled, beside the actor's turn.

    def _prepare(self, state: TrainState, hyper: Hyper) -> Any:
        """The weights that a rollout acts with, and those of its inputs that do not come from the envs."""
        bundle = self._actor.bundled(state.learners[AGENT].weights)
        return bundle, self._ppo.explore(state, hyper)[1][AGENT], state.agents[AGENT].memory

    def _learn(
        self, state: TrainState, hyper: Hyper, inputs: jax.Array, outputs: jax.Array, finals: jax.Array
    ) -> tuple[TrainState, Report]:
        actor = self._actor

        def step(agents: AgentState, words: tuple[jax.Array, ...]) -> tuple[AgentState, Rollout]:
            transition, decision = actor.transition(unpack(actor.inputs, words[0])), actor.decision(words[1])
            agents, recorded = rollout.record(agents, decision, transition)
            # Any step may truncate an episode, so each is a span of its own.
            return agents, Rollout(recorded, Finals(unpack(self._layouts.final, words[2]), decision.memory))

        state, _ = self._ppo.explore(state, hyper)
        agents, collected = jax.lax.scan(
            step, state.agents[AGENT], (inputs[1:], outputs, finals), unroll=self._ppo.unroll
        )
        state, report = self._ppo.learn(state._replace(agents={AGENT: agents}), {AGENT: collected}, hyper)
        return state, {AGENT: report[AGENT][None]}

    def lower(self, fresh: bool) -> list[Job]:
        self._pool.launch()
        like, hyper = self._like, self._hyper
        lowered = {
            "learn": jax.jit(self._learn).lower(like, hyper, self._inputs, self._outputs, self._finals),
            "prepare": jax.jit(self._prepare).lower(like, hyper),
            "turn": self._actor.lower(),
        }
        if fresh:
            lowered["init"] = self._init.lower(self._seed, self._first)
        return [functools.partial(self._compile, name, program) for name, program in lowered.items()]

    def _compile(self, name: str, lowered: Any) -> None:
        elsewhere = name == "turn" and self._actor.device != jax.local_devices()[0]
        self._compiled[name] = lowered.compile({} if elsewhere else devices.compiler_options(self._config))
        if name == "learn":
            memory.check_compiled(self._compiled[name], self._config)

    # Starting and resuming.

    def check(self, saved: Arrays, weights_only: bool) -> None:
        check_state(self._like, _without_envs(saved), weights_only)

    def start(self, weights: Arrays | None) -> None:
        self._open()
        self._history.begin(self._pool, np.ones(self._ppo.num_envs, bool), moved_on=False)
        state = self._compiled.pop("init")(self._seed, self._seen())
        self._state = state if weights is None else with_weights(state, weights)

    def restore(self, saved: Arrays) -> None:
        state: TrainState = names.filled(self._like, _without_envs(saved))
        self._history.load(saved)
        self._open()
        lost = ~self._replay(state.agents[AGENT].seen)
        self._history.begin(self._pool, lost, moved_on=True)
        if lost.any():
            warn(
                f"Replaying its seed and actions did not bring {lost.sum():,} of the {len(lost):,} envs "
                "back to the saved observation, so they start new episodes. All else is restored, but the "
                "run now differs from an unbroken one. `ppo-jax check` says whether the env obeys its seed."
            )
            agents, sums = state.agents[AGENT], state.episodes[AGENT]
            state.agents[AGENT] = agents._replace(
                seen=self._seen(), memory=jnp.where(lost[:, None], 0.0, agents.memory)
            )
            state.episodes[AGENT] = sums._replace(
                discounted_return=jnp.where(lost, 0.0, sums.discounted_return),
                running=jnp.where(lost, 0.0, sums.running),
            )
        self._state, self.iteration = on_device(state), int(saved["iteration"])

    def _replay(self, saved: Observation) -> np.ndarray:
        """Which envs are again where they were."""
        try:
            arrived = self._history.replay(self._pool)
        except TrainingError as error:  # an env that has strayed may well refuse the old actions
            warn(f"While its episodes were replayed, {error}.")
            self._pool.close()
            self._pool.open()
            return np.zeros(self._ppo.num_envs, bool)
        for was, now in zip(jax.tree.leaves(saved), jax.tree.leaves(self._seen()), strict=True):
            arrived &= (was == now).reshape(len(arrived), -1).all(1)
        return arrived

    def _open(self) -> None:
        pool, where = self._pool, self._placement
        pool.open()
        if not pool.workers:
            self._players.workers = 0
        if self._config.eval.enabled:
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
        return Observation(*jax.tree.map(np.copy, (board.obs, board.mask)))

    # Training.

    def _policy(self) -> tuple[Callable[[np.ndarray], np.ndarray], Any]:
        """A turn with the present weights, and the next rollout's noise and first memory."""
        bundle, *rest = self._compiled["prepare"](self._state, self._hyper)
        turn, bundle = self._compiled["turn"], jax.device_put(bundle, self._actor.device)
        return lambda words: np.asarray(turn(words, *bundle)), rest

    def advance(self, count: int) -> Report:
        turn, rest = self._policy()
        # This waits for the last update, which may be reading the buffers until then.
        noise, first_memory = jax.device_get(rest)
        given, board = self._given, self._pool.board
        given["gumbel"][:-1], given["normal"][:-1] = noise
        given["memory"][0] = first_memory
        self._collect(turn)
        self._state, report = self._compiled["learn"](
            self._state, self._hyper, self._inputs, self._outputs, self._finals
        )
        ended = given["terminated"][1:] | given["truncated"][1:]
        self._history.extend(self._outputs[:, : len(board.action_words)], ended, board.seed)
        self.iteration += 1
        return report

    def _collect(self, turn: Callable[[np.ndarray], np.ndarray]) -> None:
        board, step_envs, actor = self._pool.board, self._pool.run, self._actor
        inputs, outputs, finals = self._inputs, self._outputs, self._finals
        reports, memories = (
            inputs[:, : len(board.report_words)],
            inputs[:, actor.inputs.fields["memory"].words],
        )
        actions, next_memories = (
            outputs[:, : len(board.action_words)],
            outputs[:, actor.outputs.fields["memory"].words],
        )
        reports[0] = board.report_words
        for t in range(len(outputs)):
            outputs[t] = turn(inputs[t])
            board.action_words[:] = actions[t]
            step_envs()
            reports[t + 1], memories[t + 1], finals[t] = (
                board.report_words,
                next_memories[t],
                board.final_words,
            )

    def snapshot(self) -> Mapping[str, Any]:
        return names.named(self._state) | self._history.arrays()

    def evaluate(self) -> dict[str, Episodes]:
        limit = self._placement.probe.max_episode_steps
        return {
            AGENT: host_evaluation.play(
                self._players, self._actor, self._policy()[0], self._config.eval, limit
            )
        }

    def close(self) -> None:
        self._state = None
        self._players.close()
        self._pool.close()


def _without_envs(saved: Arrays) -> Arrays:
    return {name: array for name, array in saved.items() if not name.startswith(history.PREFIX)}
