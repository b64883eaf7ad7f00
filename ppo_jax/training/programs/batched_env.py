"""This module trains on a batched env: exchanges fill the rollouts, and one call learns from them."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.self_play import SelfPlay
from ppo_jax.algo.state import TrainState
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.envs.batched.base import Exchange
from ppo_jax.envs.batched.episodes import Statistics
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.metrics import PREFIX
from ppo_jax.errors import TrainingError
from ppo_jax.run import named_arrays
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.training.batched import BatchedTrainingEnv, BehaviorAppeared
from ppo_jax.training.programs.base import CompileJob, RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.programs.batched_actor import BatchedActor
from ppo_jax.training.programs.collector import Collector, RolloutSettings
from ppo_jax.training.programs.decision_log import DecisionLog
from ppo_jax.training.programs.host_metrics import HostEnvMetrics
from ppo_jax.training.programs.teams import Teams
from ppo_jax.utils.console import info, warn

_ENV_PREFIX = "env."  # of the checkpoint's arrays that hold the totals of the env's metrics


class BatchedEnvProgram(TrainProgram):
    """A BatchedEnvProgram trains one run on a `BatchedEnv`.

    An iteration ends when any behavior's rollout is full. The rest of the others' rows are absent. No call
    donates the state, so a failure in the middle of a rollout leaves the last iteration's whole.
    """

    asynchronous = False
    max_iterations = 1

    def __init__(self, setup: TrainingSetup, env: BatchedTrainingEnv) -> None:
        ppo, config = setup.ppo, setup.config
        self._setup, self._ppo, self._env = setup, ppo, env.env
        self._traced = jax.device_put(setup.traced)
        self._self_play = next((hook for hook in ppo.hooks if isinstance(hook, SelfPlay)), None)
        self._env_metrics = HostEnvMetrics(config, env.splitter, ppo.num_envs, setup.all_gather)
        self._logged_statistics, self._scored_statistics = Statistics(), Statistics()

        logs = {name: self._make_log(name) for name in ppo.learners}
        self._blank_rollouts = {
            name: self._with_measures(name, x.take_rollout()[0]) for name, x in logs.items()
        }
        self._blank_observations = {
            name: jax.tree.map(lambda x: x[0], rollout.trajectory.observation)
            for name, rollout in self._blank_rollouts.items()
        }
        self._abstract_state: TrainState = jax.eval_shape(self._init, np.uint32(0), setup.traced)
        self._actors, self._collectors = {}, dict[str, Collector]()
        for name, learner in ppo.learners.items():
            width = env.concurrent_agents[name]
            self._actors[name] = actor = BatchedActor(learner, self._abstract_state.weights()[name], width)
            teams = None
            if self._self_play and self._self_play.behavior == name:
                teams = Teams(self._env.max_agents, self._self_play.latest_share)
            self._collectors[name] = Collector(
                name,
                learner.policy,
                actor,
                logs[name],
                self._env.max_agents,
                config.eval.episodes or 1,
                teams,
            )
        self._compiled: dict[str, Any] = {}
        self._state: Any = None
        self._iteration = 0  # that of `_state`, to be read without waiting for the device
        self._exchange: Exchange | None = None  # the last one, whose decisions are not answered yet
        self._has_warned_of_teams = False

    def _make_log(self, behavior: str) -> DecisionLog:
        env, policy, steps = self._env, self._ppo.learners[behavior].policy, self._ppo.rollout_steps
        # A vector env's agent gets a column to itself. A game's agents start where memory is read afresh.
        alignment = policy.sequence_length if env.is_game else steps
        return DecisionLog(policy, (steps, self._ppo.num_envs), alignment, env.max_agents, env.clips_rewards)

    def _with_measures(self, behavior: str, rollout: Rollout) -> Rollout:
        measures: Any = {name: array.copy() for name, array in self._env_metrics.measures[behavior].items()}
        return rollout._replace(trajectory=rollout.trajectory._replace(metrics=measures))

    # Training.

    def advance(self, iterations: int) -> Sequence[Metrics]:
        state, bundles, lesson = self._compiled["prepare"](self._state, self._traced)
        self._begin_rollout(state, bundles, int(lesson))
        self._collect()
        rollouts, episodes, results = {}, list[Any](), np.zeros((1, 2, 1), np.float32)
        for name, collector in self._collectors.items():
            rollouts[name], ended = collector.take_rollout()
            episodes += ended
            if collector.teams:
                results = collector.teams.results()
                self._warn_of_one_team(name, collector.teams)
        totals = self._env_metrics.add_rollout(episodes, np.zeros(0, bool))
        rollouts = {name: self._with_measures(name, rollout) for name, rollout in rollouts.items()}
        self._state, metrics = self._compiled["learn"](state, self._traced, rollouts, results)
        self._iteration += 1
        is_logged = self._iteration % int(self._setup.traced.log_every) == 0
        first = next(iter(self._collectors))
        statistics = {
            f"{first}/{PREFIX}{k}": np.array([x]) for k, x in self._logged_statistics.values().items()
        }
        if is_logged:
            self._logged_statistics.clear()
        return [metrics | statistics | self._env_metrics.end_iteration(totals, is_logged)]

    def _begin_rollout(self, state: TrainState, bundles: Mapping[str, Any], lesson: int) -> None:
        config = self._setup.config
        random = np.random.default_rng([config.seed, self._iteration])
        self._env.set_lesson(lesson)
        for name, collector in self._collectors.items():
            ppo, actor = config.for_behavior(name)[1], self._actors[name]
            collector.settings = RolloutSettings(
                actor.bind(bundles[name]), ppo.gamma, ppo.noise_correlation, lesson, random
            )
            if collector.teams:
                pool = state.hook_states[SelfPlay.name]
                bind = functools.partial(self._bind_snapshot, actor, pool.snapshots)
                rating, ratings = jax.device_get((pool.rating, pool.ratings))
                collector.teams.begin_rollout(self._iteration, rating, ratings, bind, random)

    def _bind_snapshot(self, actor: BatchedActor, snapshots: Any, slot: int) -> Any:
        return actor.bind(self._compiled["snapshot_bundle"](snapshots, np.int32(slot)))

    def _collect(self) -> None:
        """Plays until a rollout is full. This loop sets the speed of training."""
        collectors = self._collectors
        exchange = self._exchange or self._observe(self._env.reset())
        for name, collector in collectors.items():
            if collector.log.is_full():
                raise TrainingError(self._too_many_agents(name))
        while not any(collector.log.is_full() for collector in collectors.values()):
            actions = {name: collectors[name].act(asking) for name, asking in exchange.decisions.items()}
            exchange = self._observe(self._env.step(actions))

    def _observe(self, exchange: Exchange) -> Exchange:
        if new := sorted(exchange.decisions.keys() - self._collectors.keys()):
            raise BehaviorAppeared(new[0])
        for name, collector in self._collectors.items():
            collector.observe(exchange.endings.get(name), exchange.decisions.get(name))
        self._logged_statistics.add(exchange.statistics)
        self._scored_statistics.add(exchange.statistics)
        self._exchange = exchange
        return exchange

    def _too_many_agents(self, behavior: str) -> str:
        agents, ppo = self._collectors[behavior].log.open_records(), self._ppo
        needed = math.ceil(agents / ppo.num_envs) * ppo.learners[behavior].policy.sequence_length
        return (
            f"{behavior} has {agents:,} agents at once, and a rollout of "
            f"{ppo.num_envs * ppo.rollout_steps:,} steps has no room for all. Raise ppo.rollout_steps well "
            f"above {needed:,}, with --allow-changes"
        )

    def _warn_of_one_team(self, behavior: str, teams: Teams) -> None:
        if len(teams.seen) == 1 and not self._has_warned_of_teams:
            self._has_warned_of_teams = True
            warn(
                f"self_play is set, but all agents of {behavior} have been on one team, so no snapshot "
                "plays. Give the two sides different team ids."
            )

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        totals = {_ENV_PREFIX + name: array for name, array in self._env_metrics.state_dict().items()}
        return [named_arrays.to_arrays(self._state) | totals]

    def evaluate(self) -> Sequence[dict[str, EpisodeStats]]:
        """Returns the latest episodes of training, since there is no second env to play others in."""
        declared = self._env.declared_metrics
        played = {name: collector.recent_episodes(declared) for name, collector in self._collectors.items()}
        statistics = {name: np.array([value]) for name, value in self._scored_statistics.values().items()}
        self._scored_statistics.clear()
        first = next(iter(played))
        played[first] = played[first]._replace(metrics={**played[first].metrics, **statistics})
        return [self._env_metrics.with_zeros(played)]

    def close(self) -> None:
        self._state = None

    # What is compiled, beside the actors.

    def _init(self, seed: jax.Array, traced: TracedInputs) -> TrainState:
        return self._ppo.init(jax.random.key(seed), None, self._blank_observations, traced)

    def _prepare(self, state: TrainState, traced: TracedInputs) -> Any:
        """Returns the state with any new snapshot, the weights that a rollout acts with, and its lesson."""
        state, _ = self._ppo.begin_rollout(state)
        bundles = {name: actor.bundle(state.weights()[name]) for name, actor in self._actors.items()}
        lesson = self._ppo.env_params(state.hook_states, traced).get(LESSON, -1) + 1
        return state, bundles, jnp.int32(lesson)

    def _learn(
        self, state: TrainState, traced: TracedInputs, rollouts: dict[str, Rollout], results: jax.Array
    ) -> tuple[TrainState, Metrics]:
        if hook := self._self_play:
            pool = hook.end_rollout(state.hook_states[hook.name], results)
            state = state._replace(hook_states=state.hook_states | {hook.name: pool})
        state, metrics = self._ppo.learn(state, rollouts, traced)
        return state, {name: row[None] for name, row in metrics.items()}

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        state, traced = self._abstract_state, self._traced
        rollouts, self._blank_rollouts = self._blank_rollouts, {}
        lowered = {
            "learn": jax.jit(self._learn).lower(state, traced, rollouts, np.zeros((1, 2, 1), np.float32)),
            "prepare": jax.jit(self._prepare).lower(state, traced),
            "init": jax.jit(self._init).lower(np.uint32(0), traced),  # a resumed run may have a new behavior
        }
        if hook := self._self_play:

            def snapshot_bundle(snapshots: Any, slot: jax.Array) -> Any:
                return self._actors[hook.behavior].bundle(jax.tree.map(lambda x: x[slot], snapshots))

            snapshots = state.hook_states[hook.name].snapshots
            lowered["snapshot_bundle"] = jax.jit(snapshot_bundle).lower(snapshots, np.int32(0))
        return [
            *(functools.partial(self._compile, name, function) for name, function in lowered.items()),
            *(actor.compile_job(self._setup.compile) for actor in self._actors.values()),
        ]

    def _compile(self, name: str, lowered: Any) -> None:
        self._compiled[name] = self._setup.compile(lowered, check_memory=name == "learn")

    # Starting and resuming.

    def check(self, saved: Arrays) -> None:
        shapes = jax.eval_shape(named_arrays.to_arrays, self._abstract_state)
        named_arrays.check(self._abstract_state, self._completed(saved, shapes))

    def load(self, starts: Sequence[RunStart | None]) -> None:
        (start,) = starts
        assert start
        state = self._compiled.pop("init")(start.seed, self._traced)
        if start.saved is None:
            self._state = state.with_weights(jax.device_put(start.weights))
            return
        arrays = self._completed(start.saved, named_arrays.to_arrays(state))
        self._state = jax.device_put(named_arrays.from_arrays(self._abstract_state, arrays))
        self._iteration = int(self._state.iteration)
        self._env_metrics.load_state_dict({x.removeprefix(_ENV_PREFIX): a for x, a in start.saved.items()})
        info("The env's running episodes cannot be saved, so it starts new ones. All else is restored.")

    def _completed(self, saved: Arrays, initial: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint's arrays of the state, with `initial` ones for any behavior that it lacks."""
        new = [
            x
            for x in self._collectors
            if not any(k.startswith(named_arrays.weights_prefix(x)) for k in saved)
        ]
        parts = {part for name in new for part in (named_arrays.escaped(name), f"rewards_{name}")}
        added = {key: array for key, array in initial.items() if parts & set(key.split(".")[:3])}
        return added | {key: array for key, array in saved.items() if not key.startswith(_ENV_PREFIX)}
