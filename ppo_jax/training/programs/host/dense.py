"""Collects the rollout of an env in lockstep: a column for each slot, and a row for each step."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo import hooks
from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import AgentState, TrainState
from ppo_jax.algo.trajectory import Rollout, Score, Trajectory, TruncationObs
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.layout import Layout, aligned_zeros
from ppo_jax.envs.info import EnvInfo
from ppo_jax.policy.distributions import Action
from ppo_jax.training.programs.host.actor import Act, HostActor
from ppo_jax.training.programs.host.collector import Collector

_TRIALS = 3  # rollouts that are timed with the overlap, and as many without it


class Experience(NamedTuple):
    """What the update reads of one behavior's rollout. Every array is `[steps, agents, ...]`."""

    obs: dict[str, Any]  # before each step
    last_obs: dict[str, Any]  # after the last step, so its first axis is 1
    reports: dict[str, Any]  # the rest of the env's report, before each step and after the last
    final_obs: dict[str, Any]  # only the rows of truncated episodes mean anything
    outputs: dict[str, Any]  # of the actor
    measures: dict[str, Any]  # see `HostEnvMetrics`


class Half(NamedTuple):
    """Some of a behavior's slots, and as masks their bytes of a report and their words of the outputs."""

    slots: np.ndarray
    report_bytes: np.ndarray
    output_words: np.ndarray


class Columns:
    """One behavior's part of a rollout. Its methods set the speed in a quick env, so they only copy words.

    Each leaf of the observations is stored as one aligned array, which an update on a CPU reads in place.

    Attributes:
        inputs: The actor's inputs but the observations, `[steps + 1, ...]`. Row t is what step t starts from.
    """

    def __init__(self, actor: HostActor, steps: int) -> None:
        self.actor, obs = actor, actor.layout.obs
        rest = Layout({name: shape for name, shape in actor.inputs.shapes.items() if name not in obs.fields})
        self._rest = rest
        self._input_words, self._output_words = rest.zeros(steps + 1), actor.outputs.zeros(steps)
        self.inputs = rest.views(self._input_words)
        self._memories = self._input_words[:, rest.fields["memory"].words]
        self._next_memories = self._output_words[:, actor.outputs.fields["memory"].words]
        self._reports = self._input_words[:, : actor.layout.report.size - obs.size]
        self._actions = self._output_words[:, : actor.layout.action.size]
        self._step_words = aligned_zeros((actor.inputs.size,), np.uint32)  # what the actor is called with
        self._step_obs, self._step_rest = np.split(self._step_words, [actor.inputs.size - rest.size])
        self._step_leaves = {} if actor.shared else obs.views(self._step_obs)
        # Rows take no memory until they are written.
        self._obs = {
            name: aligned_zeros((steps + 1, *shape), kind) for name, (shape, kind) in obs.shapes.items()
        }
        self._final_obs = {
            name: aligned_zeros((steps, *shape), kind) for name, (shape, kind) in obs.shapes.items()
        }
        self._experience = Experience(
            obs={name: leaf[:-1] for name, leaf in self._obs.items()},
            last_obs={name: leaf[-1:] for name, leaf in self._obs.items()},
            reports={name: leaf for name, leaf in self.inputs.items() if name in actor.layout.report.fields},
            final_obs=self._final_obs,
            outputs={
                x: leaf
                for x, leaf in actor.outputs.views(self._output_words).items()
                if x not in actor.layout.action.fields
            },
            measures={},
        )

    def attach(self, buffers: AgentBuffers) -> None:
        """Takes the env's buffers, before a rollout."""
        self._buffers = buffers
        obs_size = buffers.layout.obs.size
        self._obs_words = buffers.report_words[: len(self._step_obs)]
        self._report_words = buffers.report_words[obs_size:]
        self._obs_leaves = (
            [] if self.actor.shared else [(self._obs[name], x) for name, x in buffers.obs.items()]
        )

    def store(self, t: int) -> None:
        """Stores the report that step t starts from."""
        self._reports[t] = self._report_words
        for stored, leaf in self._obs_leaves:
            stored[t] = leaf
        if t and 1 in self._buffers.truncated.tobytes():  # which is many times faster than `any`
            self._store_final_obs(t - 1, np.flatnonzero(self._buffers.truncated))

    def act(self, t: int, act: Act) -> None:
        self._step_obs[...] = self._obs_words
        self._step_rest[...] = self._input_words[t]
        self._output_words[t] = act(self._step_words)
        self._buffers.action_words[...] = self._actions[t]
        if self._memories.size:
            self._memories[t + 1] = self._next_memories[t]

    def half_of(self, envs: np.ndarray) -> Half:
        slots, owned = self._buffers.slots_of(envs), self._rest.zeros()
        for name in self._experience.reports:
            self._rest.views(owned)[name].reshape(len(self._buffers), -1).view(np.uint8)[slots] = 1
        report_bytes = owned[: self._reports.shape[1]].view(bool)
        return Half(slots, report_bytes, self.actor.output_words_of(slots))

    def store_half(self, t: int, half: Half) -> None:
        np.copyto(self._reports[t].view(np.uint8), self._report_words.view(np.uint8), where=half.report_bytes)
        for stored, leaf in self._obs_leaves:
            stored[t, half.slots] = leaf[half.slots]
        if t and 1 in self._buffers.truncated.tobytes():
            self._store_final_obs(t - 1, half.slots[self._buffers.truncated[half.slots]])

    def act_for_half(self, t: int, act: Act, half: Half) -> None:
        """Acts for some slots.

        The policy gets the whole batch, and the other rows are dropped. XLA may round otherwise for a batch
        of another size, but no row depends on the values of the rest.
        """
        owned = half.output_words
        for name, leaf in self._step_leaves.items():
            leaf[...] = self._obs[name][t]
        self._step_rest[...] = self._input_words[t]
        np.copyto(self._output_words[t], act(self._step_words), where=owned)
        np.copyto(self._buffers.action_words, self._actions[t], where=owned[: self._actions.shape[1]])
        self._memories[t + 1] = self._next_memories[t]

    def experience(self) -> Experience:
        return self._experience

    def _store_final_obs(self, step: int, slots: np.ndarray) -> None:
        for name, leaf in self._buffers.final_obs.items():
            self._final_obs[name][step, slots] = leaf[slots]


class DeviceColumns(Columns):
    """Keeps the observations on the device, for an env that lives there."""

    def attach(self, buffers: AgentBuffers) -> None:
        super().attach(buffers)
        self.actor.seen.clear()
        self._given_final_obs: dict[int, Any] = {}  # by step

    def experience(self) -> Experience:
        assert self.actor.shared
        if not (seen := self.actor.seen):
            return self._experience
        final = [self._given_final_obs.get(t, obs) for t, obs in enumerate(seen)]
        obs, final_obs, last_obs = (
            jax.tree.map(lambda *x: jnp.stack(x), *x) for x in (seen, final, [self.actor.shared.obs])
        )
        return self._experience._replace(
            obs=obs, final_obs=final_obs, last_obs=jax.block_until_ready(last_obs)
        )

    def _store_final_obs(self, step: int, slots: np.ndarray) -> None:
        if self.actor.shared and (final_obs := self.actor.shared.final_obs):
            self._given_final_obs[step] = jax.block_until_ready(jax.tree.map(jnp.copy, final_obs))


class DenseCollector(Collector):
    """Steps all slots together. Its random numbers come from the state, so a resumed run draws the same."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._columns = {
            name: (DeviceColumns if actor.shared else Columns)(actor, self._ppo.rollout_steps)
            for name, actor in self._actors.items()
        }
        self._seconds: dict[bool, list[float]] = {False: [], True: []}  # of the trials, by overlap

    def observations(self) -> dict[str, Observation]:
        by_behavior = {
            name: self._env.buffers.get(name) or AgentBuffers(x.layout) for name, x in self._actors.items()
        }
        return {
            name: jax.tree.map(np.copy, _observation(x.obs, x.report, self._env.info))
            for name, x in by_behavior.items()
        }

    def draw(self, state: TrainState, traced: TracedInputs) -> tuple[Any, Any, Any]:
        memories = {name: agents.memory for name, agents in state.agents.items()}
        return self._ppo.sample_noise(state, traced)[1], memories, None

    def collect(self, acts: Mapping[str, Act], drawn: Any, iteration: int) -> None:
        """The envs and the policy take turns, or overlap. The results are the same."""
        env, (noise, memories, _) = self._env, drawn
        for name, columns in self._columns.items():
            columns.attach(env.buffers[name])
            columns.inputs["gumbel"][:-1], columns.inputs["normal"][:-1] = noise[name]
            columns.inputs["memory"][0] = memories[name]
        if opponents := self._opponents:
            acts = {**acts, **{name: opponents.joined_with(name, acts[name]) for name in opponents.players}}
        acting = [(columns, acts[name]) for name, columns in self._columns.items()]
        if env.halves and not (self._opponents or self.episodes):
            overlaps, began = should_overlap(self._seconds[False], self._seconds[True]), time.perf_counter()
            (self._collect_overlapping if overlaps else self._collect_in_turns)(acting)
            if len(self._seconds[overlaps]) < _TRIALS:
                self._seconds[overlaps].append(time.perf_counter() - began)
        else:
            self._collect_in_turns(acting)
        self._metrics.end_rollout({name: self._count_episodes(x) for name, x in self._columns.items()})

    def _count_episodes(self, columns: Columns) -> int:
        """Counts the episodes that metrics are reduced over: each agent's own, or the one that is scored."""
        flags = ("terminated", "truncated") if self._env.info.has_several_agents else ("done",)
        is_sound = ~columns.inputs["faulted"][1:]
        return sum(int(np.count_nonzero(columns.inputs[flag][1:] & is_sound)) for flag in flags)

    def _collect_in_turns(self, acting: Sequence[tuple[Columns, Act]]) -> None:
        env, observes_all = self._env, bool(self._opponents or self.episodes)
        for columns, _ in acting:
            columns.store(0)
        for t in range(self._ppo.rollout_steps):
            for columns, act in acting:
                columns.act(t, act)
            env.step()
            for columns, _ in acting:
                columns.store(t + 1)
            if observes_all or env.episode_metrics:
                self.observe(t)

    def _collect_overlapping(self, acting: Sequence[tuple[Columns, Act]]) -> None:
        """Acts for each half of the envs while the other half steps."""
        env, steps = self._env, self._ppo.rollout_steps
        halves = [[columns.half_of(envs) for columns, _ in acting] for envs in env.halves]
        for t in range(steps + 1):
            for half in (0, 1):
                if t:
                    env.finish_half(half)
                    if env.episode_metrics:
                        self.observe(t - 1)
                for (columns, act), part in zip(acting, halves[half], strict=True):
                    columns.store_half(t, part)
                    if t < steps:
                        columns.act_for_half(t, act, part)
                if t < steps:
                    env.start_half(half)

    def experience(self) -> dict[str, Experience]:
        return {
            name: x.experience()._replace(measures=self._metrics.measures[name])
            for name, x in self._columns.items()
        }

    def rollouts(
        self, state: TrainState, traced: TracedInputs, experience: dict[str, Experience]
    ) -> tuple[TrainState, dict[str, Rollout]]:
        ppo = self._ppo

        def after_step(hook_states: dict[str, Any], scanned: Any) -> Any:
            hook_states, *stacked = hooks.after_step(ppo.hooks, hook_states, *scanned)
            return hook_states, stacked

        # The same was drawn before the rollout, where no state was kept.
        state, hook_inputs = ppo.begin_rollout(ppo.sample_noise(state, traced)[0])
        agents, rollouts = {}, {}
        for name, played in experience.items():
            agents[name], rollouts[name] = _as_rollout(state.agents[name], played, self._env.info)
        hook_states, steps = state.hook_states, {name: x.trajectory for name, x in rollouts.items()}
        if ppo.hooks:
            hook_states, (steps, outputs) = jax.lax.scan(
                after_step, hook_states, (steps, hook_inputs), unroll=ppo.unroll
            )
            hook_states = hooks.end_rollout(ppo.hooks, hook_states, outputs)
        rollouts = {name: x._replace(trajectory=steps[name]) for name, x in rollouts.items()}
        return state._replace(agents=agents, hook_states=hook_states), rollouts


def should_overlap(in_turns: Sequence[float], overlapping: Sequence[float]) -> bool:
    """Returns whether the next rollout overlaps, given the seconds of those so far in either way.

    Overlapping calls the policy twice as often, so whether it pays depends on the machine, the network and
    the env. The first rollouts try both ways, and the quickest of them decides.
    """
    if len(overlapping) < _TRIALS:
        return len(overlapping) < len(in_turns)
    return min(overlapping) < min(in_turns)


def _observation(obs: Mapping[str, Any], report: Mapping[str, Any], env: EnvInfo) -> Observation:
    active = report["decides"] | report["waits"] if "waits" in report else report["decides"]
    active = active if env.has_absent_agents else None
    return Observation(dict(obs), report.get("mask"), active, report.get("waits"), report.get("group"))


def _as_rollout(agents: AgentState, played: Experience, env: EnvInfo) -> tuple[AgentState, Rollout]:
    """Returns a behavior's agents after a rollout, given them before it, and its experience."""
    before, after, last = (
        jax.tree.map(lambda x, rows=rows: x[rows], played.reports) for rows in (np.s_[:-1], np.s_[1:], -1)
    )
    outputs = played.outputs
    memories = jnp.where((after["terminated"] | after["truncated"])[..., None], 0.0, outputs["memory"])
    observation, reward = _observation(played.obs, before, env), after["reward"]
    if observation.active is not None:
        reward = jnp.where(observation.active, reward, after.get("group_reward", 0.0))
    trajectory = Trajectory(
        observation=observation,
        memory=jnp.concatenate([agents.memory[None], memories[:-1]]),
        action=Action(outputs["discrete"], outputs["continuous"]),
        log_prob=outputs["log_prob"],
        reward=jnp.where(after["faulted"], jnp.nan, reward),
        terminated=after["terminated"],
        truncated=after["truncated"],
        metrics=played.measures,
        env_done=after["done"] if env.has_several_agents else None,
        group_reward=after.get("group_reward"),
    )
    # Any step may truncate an episode, so each is a span of its own.
    final = TruncationObs(played.final_obs, outputs["memory"])
    score = Score(after["score"], after["done"]) if env.has_own_score else None
    observation = _observation({name: x[0] for name, x in played.last_obs.items()}, last, env)
    agents = agents._replace(observation=observation, memory=memories[-1])
    return agents, Rollout(trajectory, final, score=score)
