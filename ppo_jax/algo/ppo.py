"""One iteration of PPO: collect a rollout, annotate it, update each behavior from it, and record metrics.

`init` makes the state of all envs. Everything else sees one device's share of them.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo import faults, metrics, obs_samples, rollout, space_check, turns
from ppo_jax.algo.faults import FirstFault
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.learner import Learner, Stats
from ppo_jax.algo.metrics import FAULT_COUNTS, NAN_COLUMN, RUN_METRICS, Metrics
from ppo_jax.algo.state import AgentState, AnnotatorState, EpisodeState, LearnerState, TrainState, stream_key
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.envs.batch import EnvBatch, EnvParams
from ppo_jax.envs.behaviors import Observation
from ppo_jax.policy import outliers
from ppo_jax.policy.distributions import Noise
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import FIRST_AXIS, REPLICATED, SECOND_AXIS, SINGLE_DEVICE, Collectives

MAX_ITERATIONS_PER_DISPATCH = 512


@dataclass(frozen=True)
class PPO:
    """The static parts of the algorithm. Its methods are pure functions of a `TrainState`.

    JAX envs go through `init_with_envs` and `advance`. Host envs are stepped from Python, between
    `sample_noise` and `learn`.

    Attributes:
        learners, env_metric_names: By behavior. Each name of a metric maps to its reduction.
        num_envs: On all devices together.
        unroll: The steps in one trip of each loop over the rollout.
        stagger: The setting `ppo.stagger`.
    """

    learners: Mapping[str, Learner]
    env_metric_names: Mapping[str, Mapping[str, str]]
    num_envs: int
    rollout_steps: int
    unroll: int = 1
    collectives: Collectives = SINGLE_DEVICE
    hooks: Sequence[IterationHook] = ()
    stagger: bool = False

    def iterate(
        self, env: EnvBatch, state: TrainState, traced: TracedInputs, fault: FirstFault
    ) -> tuple[TrainState, Metrics, FirstFault]:
        """Runs one iteration. It replaces `fault` only if that is none yet."""
        played, rollouts = self.collect(env, state, traced)
        counts = faults.count(rollouts, len(state.env.steps), self.collectives)
        begun_with = state, self._env_keys(state), self.env_params(state.hook_states, traced)
        is_first = (counts[0] > 0) & (fault.iteration == faults.NEVER)
        fault = devices.rarely(is_first, lambda: faults.first(*begun_with, rollouts, self.collectives), fault)
        state, rows = self.learn(played, rollouts, traced)
        misfits = space_check.misfits(env, state.env, self.collectives)
        return state, rows | misfits | {FAULT_COUNTS: counts}, fault

    def learn(
        self, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[TrainState, Metrics]:
        """Runs the rest of an iteration, given each behavior's rollout: annotate, update and record."""
        state, rollouts = _as_decisions(state, rollouts, self.unroll)
        annotated, rewarded, episodes = self._annotate_rewards(state, rollouts, traced)
        updates = {
            name: self._annotate_and_update(name, annotated, rewarded[name], traced) for name in self.learners
        }
        state, updates = self._undo_non_finite(state, annotated, rewarded, updates)
        return self._record(state, rollouts, episodes, updates, traced)

    def _annotate_and_update(
        self, name: str, state: TrainState, rollout: Rollout, traced: TracedInputs
    ) -> tuple[LearnerState, Stats]:
        """Trains one behavior. One that is frozen, has spent its budget or has not played skips both."""
        learner, old, inputs = self.learners[name], state.learners[name], traced.at(name, state.iteration)
        key = stream_key(state, "shuffle", list(self.learners).index(name))

        def train() -> tuple[LearnerState, Stats]:
            return learner.train(key, old, rollout, state.agents[name], inputs)

        def skip() -> tuple[LearnerState, Stats]:
            stats = dict.fromkeys(learner.stat_names, jnp.float32(jnp.nan))
            return old, stats | dict.fromkeys(("learning_rate", "grad_norm"), jnp.zeros(()))

        if learner.frozen:
            return skip()
        budget = inputs.settings.iteration_budget
        conditions = [] if budget is None else [state.iteration < budget]
        if rollout.episodes or rollout.played or learner.may_sit_out:  # it may have made no decision
            conditions.append(self.collectives.psum(rollout.trajectory.active.sum()) > 0)
        return (
            jax.lax.cond(functools.reduce(jnp.logical_and, conditions), train, skip)
            if conditions
            else train()
        )

    def collect(
        self, env: EnvBatch, state: TrainState, traced: TracedInputs
    ) -> tuple[TrainState, dict[str, Rollout]]:
        """Draws all the random numbers of a rollout, and then steps the envs through it."""
        state, noise = self.sample_noise(state, traced)
        params = self.env_params(state.hook_states, traced)
        randomness = env.sample_randomness(self._env_keys(state), self.rollout_steps, params)
        state, hook_inputs = self.begin_rollout(state)
        inputs = rollout.StepInputs(noise, randomness, hook_inputs)
        return rollout.collect(env, self.learners, self.hooks, state, inputs, params, self.unroll)

    def _env_keys(self, state: TrainState) -> jax.Array:
        return self.collectives.keys(stream_key(state, "env"), len(state.env.steps))

    def _annotate_rewards(
        self, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[TrainState, dict[str, Rollout], dict[str, EpisodeState]]:
        """Gives the rollouts the rewards to learn from, reward signals included, and their running returns.

        Also returns the new sums over episodes for the log, which come from the same scan as the returns.
        """
        episodes, rewarded, hook_states = {}, {}, {}
        for name, learner in self.learners.items():
            played, gamma = rollouts[name].trajectory, traced.behaviors[name].hyperparams.gamma
            returns = state.learners[name].weights.return_moments
            reward = outliers.limited_rewards(
                returns, played.reward, played.ended, played.active, gamma, self.collectives
            )
            update = functools.partial(
                metrics.update_episode_stats,
                gamma=gamma,
                collectives=self.collectives,
                unroll=self.unroll,
                scan=learner.backend.scan_steps,
                reductions=self.env_metric_names[name],
            )
            episodes[name], rewarded[name] = metrics.add_rollout(
                state.episodes[name], rollouts[name], reward, update
            )
        for hook in self.hooks:
            hook_states[hook.name], rewarded = hook.shape_rewards(
                state.hook_states[hook.name], state, rewarded, traced
            )
        return state._replace(hook_states=hook_states), rewarded, episodes

    def _undo_non_finite(
        self,
        before: TrainState,
        annotated: TrainState,
        rewarded: Mapping[str, Rollout],
        updates: Mapping[str, tuple[LearnerState, Stats]],
    ) -> tuple[TrainState, dict[str, tuple[LearnerState, Stats]]]:
        """Takes back each update that has a NaN or an infinity, and then what the reward signals learned too.

        It adds to the statistics the code of what went wrong.
        """

        def new_unless(is_bad: jax.Array, old: Any, new: Any) -> Any:
            return jax.tree.map(lambda x, y: y if x is y else jnp.where(is_bad, x, y), old, new)

        checked = {}
        for name, (learner, stats) in updates.items():
            code = metrics.nan_check(rewarded[name], stats["grad_norm"], learner.weights, self.collectives)
            checked[name] = new_unless(code > 0, before.learners[name], learner), stats | {NAN_COLUMN: code}
        is_any_bad = jnp.stack([stats[NAN_COLUMN] for _, stats in checked.values()]).any()
        hook_states = new_unless(is_any_bad, before.hook_states, annotated.hook_states)
        return annotated._replace(hook_states=hook_states), checked

    def _record(
        self,
        state: TrainState,
        rollouts: Mapping[str, Rollout],
        episodes: Mapping[str, EpisodeState],
        updates: Mapping[str, tuple[LearnerState, Stats]],
        traced: TracedInputs,
    ) -> tuple[TrainState, Metrics]:
        """Returns the next iteration's state, and this one's metrics. `state` is from before the updates."""
        is_logged = (state.iteration + 1) % traced.log_every == 0
        hook_states, rows = self._end_hooks(state, rollouts, traced)
        learners, unlogged, samples = {}, {}, {}
        for name, learner in self.learners.items():
            learners[name], stats = updates[name]
            trajectory, sums = rollouts[name].trajectory, episodes[name]
            space = learner.policy.spec.observation_space
            outside = space_check.values_outside(space, trajectory.observation, self.collectives)
            rows[name] = metrics.row(
                stats[NAN_COLUMN], sums, [*(stats[stat] for stat in learner.stat_names), *outside]
            )
            unlogged[name] = sums._replace(ended=jnp.where(is_logged, 0.0, sums.ended))
            samples[name] = obs_samples.update(
                state.obs_samples[name], state.iteration, trajectory, self.collectives
            )
        state = state._replace(
            learners=learners, episodes=unlogged, obs_samples=samples, hook_states=hook_states
        )
        return state._replace(iteration=state.iteration + 1), rows

    def advance(
        self, env: EnvBatch, state: TrainState, traced: TracedInputs, count: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Runs `count` iterations, and returns a row of metrics for each.

        The count is traced, so that results cannot depend on it.
        """

        def iteration(i: jax.Array, carry: tuple[TrainState, Metrics, FirstFault]) -> Any:
            state, rows, fault = self.iterate(env, carry[0], traced, carry[2])
            tables = {name: table.at[i].set(rows[name]) for name, table in carry[1].items()}
            return state, tables, fault

        tables = {
            name: jnp.zeros((MAX_ITERATIONS_PER_DISPATCH, len(columns)))
            for name, columns in self.metric_columns().items()
        }
        tables[FAULT_COUNTS] = jnp.zeros((MAX_ITERATIONS_PER_DISPATCH, 2), jnp.int32)
        for leaf in env.narrowed.values():
            tables[space_check.PREFIX + leaf] = jnp.zeros(MAX_ITERATIONS_PER_DISPATCH)
        policies = {name: learner.policy for name, learner in self.learners.items()}
        no_fault = faults.no_fault(policies, state, self.rollout_steps)
        state, tables, fault = jax.lax.fori_loop(0, count, iteration, (state, tables, no_fault))
        return state, tables | faults.as_metrics(fault, policies, self.collectives)

    def sample_noise(self, state: TrainState, traced: TracedInputs) -> tuple[TrainState, dict[str, Noise]]:
        """Draws the exploration noise of the next rollout, for each behavior."""
        agents, noise = {}, {}
        for index, (name, learner) in enumerate(self.learners.items()):
            correlation = traced.behaviors[name].hyperparams.noise_correlation
            keys = self.collectives.keys(stream_key(state, "noise", index), len(state.agents[name].memory))
            agents[name], noise[name] = rollout.sample_noise(
                learner.policy,
                keys,
                state.agents[name],
                self.rollout_steps,
                correlation if learner.config.noise_correlation else None,
            )
        return state._replace(agents=agents), noise

    def begin_rollout(self, state: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """Calls each hook's `begin_rollout`. Returns the state, and each hook's inputs for the steps."""
        hook_states, inputs = {}, {}
        for hook in self.hooks:
            hook_states[hook.name], inputs[hook.name] = hook.begin_rollout(
                state.hook_states[hook.name], state, self.rollout_steps
            )
        return state._replace(hook_states=hook_states), inputs

    def env_params(self, hook_states: Mapping[str, Any], traced: TracedInputs) -> EnvParams:
        """Returns the params that the envs get: the run's, and those that hooks add."""
        params = dict(traced.env_params)
        for hook in self.hooks:
            params |= hook.env_params(hook_states.get(hook.name))
        return params

    def init_with_envs(self, env: EnvBatch, seed: jax.Array, traced: TracedInputs) -> TrainState:
        """Resets JAX envs, and returns the state of a new run."""
        env_key, key = jax.random.split(jax.random.key(seed))
        env_keys = jax.random.split(env_key, self.num_envs)
        state = self.init(key, *env.start(env_keys, self.env_params({}, traced)), traced)
        return (
            state._replace(env=env.staggered(stream_key(state, "stagger"), state.env))
            if self.stagger
            else state
        )

    def init(
        self, key: jax.Array, env_state: Any, observations: Mapping[str, Observation], traced: TracedInputs
    ) -> TrainState:
        """Returns the state of a new run, given each behavior's first observations."""
        state = TrainState({}, {}, {}, {}, env_state, key, jnp.zeros((), jnp.int32), {}, {})
        for index, (name, learner) in enumerate(self.learners.items()):
            policy, observation = learner.policy, observations[name]
            num_agents = len(jax.tree.leaves(observation)[0])
            weights_key, noise_key = jax.random.split(stream_key(state, "init", index))
            memory = policy.initial_memory(num_agents)
            noise = policy.draw_noise(noise_key, (num_agents,)).normal
            state.learners[name] = learner.init(weights_key, traced.aux_data.get(name, {}), num_agents)
            state.agents[name] = AgentState(observation, memory, noise)
            state.episodes[name] = metrics.empty_episode_state(
                num_agents, self.env_metric_names[name], self.stagger
            )
            state.obs_samples[name] = obs_samples.empty(observation, memory)
            if observation.waits is not None:
                state.held[name] = turns.none_held(policy, state.agents[name])
        return state._replace(hook_states={hook.name: hook.init(state) for hook in self.hooks})

    def env_axes(self) -> TrainState:
        """Returns, for each part of the state, the axis that follows the envs. Devices split it there."""
        episode_axes = EpisodeState(
            discounted_return=FIRST_AXIS, running=SECOND_AXIS, ended=REPLICATED, is_staggered=FIRST_AXIS
        )
        of_any_learner = dict.fromkeys(LearnerState._fields, REPLICATED)
        annotator_axes = AnnotatorState(shared=REPLICATED, by_agent=FIRST_AXIS)
        return TrainState(
            learners={
                name: LearnerState(**of_any_learner)._replace(
                    annotators={annotator.name: annotator_axes for annotator in learner.annotators}
                )
                for name, learner in self.learners.items()
            },
            agents=FIRST_AXIS,
            episodes=dict.fromkeys(self.learners, episode_axes),
            obs_samples=REPLICATED,
            env=FIRST_AXIS,
            key=REPLICATED,
            iteration=REPLICATED,
            hook_states={hook.name: hook.env_axes() for hook in self.hooks},
            held=FIRST_AXIS,
        )

    def metric_columns(self) -> dict[str, list[str]]:
        """Returns the names of the columns in each array of `Metrics`."""
        columns = {
            name: metrics.columns(self.env_metric_names[name], learner.stat_names)
            + space_check.columns(learner.policy.spec.observation_space)
            for name, learner in self.learners.items()
        }
        of_hooks = [name for hook in self.hooks for name in hook.metric_names]
        return columns | ({RUN_METRICS: of_hooks} if of_hooks else {})

    def _end_hooks(
        self, state: TrainState, rollouts: Mapping[str, Rollout], traced: TracedInputs
    ) -> tuple[dict[str, Any], Metrics]:
        hook_states, values = {}, []
        for hook in self.hooks:
            hook_states[hook.name], stats = hook.end_iteration(
                state.hook_states[hook.name], state, rollouts, traced
            )
            values += [stats[name] for name in hook.metric_names]
        return hook_states, {RUN_METRICS: jnp.array(values, jnp.float32)} if values else {}


def _as_decisions(
    state: TrainState, rollouts: Mapping[str, Rollout], unroll: int
) -> tuple[TrainState, dict[str, Rollout]]:
    """Returns the rollouts with only the decisions to learn from `active`: no fault, and no waiting."""
    held, decided = {}, {}
    for name, played in rollouts.items():
        decided[name] = faults.without_void_steps(played)
        if name in state.held:
            held[name], decisions = turns.as_decisions(state.held[name], played.trajectory, unroll)
            decided[name] = faults.without_void_steps(decisions)._replace(played=decided[name].trajectory)
    return state._replace(held=held), decided
