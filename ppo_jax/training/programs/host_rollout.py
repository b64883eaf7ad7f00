"""Plays a rollout in host envs, and holds it in numpy arrays until the update has read them."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.algo.state import AgentState
from ppo_jax.algo.trajectory import Rollout, TruncationObs, store_transition
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.host.base import HostVectorEnv
from ppo_jax.envs.host.buffers import Layout, aligned_zeros
from ppo_jax.envs.host.metrics import EpisodeMetrics
from ppo_jax.envs.host.transitions import split_step
from ppo_jax.training.programs.host_actor import ActFunction, HostActor
from ppo_jax.training.programs.host_metrics import EndedEpisodes

Arrays = dict[str, Any]  # numpy's, or jax's inside the update

_TRIALS = 3  # rollouts that are timed with the overlap, and as many without it


class RolloutArrays(NamedTuple):
    """What the update reads of a rollout. Every array is `[steps, envs or agents, ...]`."""

    obs: Arrays  # before each step
    last_obs: Arrays  # after the last step, so its first axis is 1
    outcomes: Arrays  # the rest of the envs' report, after each step
    final_obs: Arrays  # only the rows of truncated episodes mean anything
    outputs: Arrays  # of the actor


class HostRollout:
    """Steps `env` with `actor`'s actions, and stores each step. The next rollout overwrites the last.

    Each leaf of the observations is stored as one aligned array, which an update on a CPU reads in place.

    Attributes:
        inputs: The actor's other inputs, `[steps + 1, ...]`. Row t holds the outcome of step t - 1. Before a
            rollout, the caller fills in the noise of all steps and the memories of the first.
        arrays: Views of the rollout, for the update.
    """

    def __init__(self, env: HostVectorEnv, actor: HostActor, steps: int) -> None:
        self._env = env
        self._actor = actor
        self._seconds: dict[bool, list[float]] = {False: [], True: []}  # of the trials, by overlap
        obs, report = actor.layouts.final, actor.layouts.report
        rest = Layout({name: shape for name, shape in actor.inputs.shapes.items() if name not in obs.fields})

        def obs_arrays(length: int) -> Arrays:
            return {name: aligned_zeros((length, *shape), kind) for name, (shape, kind) in obs.shapes.items()}

        self._obs = obs_arrays(steps + 1)
        self._input_words = rest.zeros(steps + 1)
        self._output_words = actor.outputs.zeros(steps)
        self._memories = self._input_words[
            :, actor.memory_in.start - obs.size : actor.memory_in.stop - obs.size
        ]
        self._step_words = aligned_zeros((actor.inputs.size,), np.uint32)  # what the actor is called with
        self.inputs = rest.views(self._input_words)
        self.arrays = RolloutArrays(
            obs={name: leaf[:-1] for name, leaf in self._obs.items()},
            last_obs={name: leaf[-1:] for name, leaf in self._obs.items()},
            outcomes={name: leaf[1:] for name, leaf in self.inputs.items() if name in report.fields},
            final_obs=obs_arrays(steps),  # whose rows take no memory until they are written
            outputs=actor.outputs.views(self._output_words),
        )

    def collect(self, act: ActFunction) -> EndedEpisodes:
        """Plays a rollout, with the envs and the policy in turns or overlapping. The results are the same."""
        if not self._env.halves:
            return self._collect_in_turns(act)
        overlaps, began = should_overlap(self._seconds[False], self._seconds[True]), time.perf_counter()
        episodes = self._collect_overlapping(act) if overlaps else self._collect_in_turns(act)
        if len(self._seconds[overlaps]) < _TRIALS:
            self._seconds[overlaps].append(time.perf_counter() - began)
        return episodes

    def _collect_in_turns(self, act: ActFunction) -> EndedEpisodes:
        """This loop sets the speed of training in a quick env, so it only copies words."""
        env, buffers = self._env, self._env.buffers
        inputs, outputs, step_words = self._input_words, self._output_words, self._step_words
        obs_size = self._actor.layouts.final.size
        obs_words, outcome_words = buffers.report_words[:obs_size], buffers.report_words[obs_size:]
        step_obs, step_rest = step_words[:obs_size], step_words[obs_size:]
        outcomes, actions = inputs[:, : len(outcome_words)], outputs[:, : len(buffers.action_words)]
        memories, next_memories = self._memories, outputs[:, self._actor.memory_out]
        obs_leaves = [(self._obs[name], leaf) for name, leaf in buffers.obs.items()]
        episodes: list[tuple[int, EpisodeMetrics]] = []
        for t in range(len(inputs)):
            outcomes[t] = outcome_words
            for stored, leaf in obs_leaves:
                stored[t] = leaf
            if t == len(outputs):
                break
            step_obs[...] = obs_words
            step_rest[...] = inputs[t]
            outputs[t] = act(step_words)
            buffers.action_words[...] = actions[t]
            env.step()
            if memories.size:
                memories[t + 1] = next_memories[t]
            if 1 in buffers.truncated.tobytes():  # which is many times faster than `any`
                self._store_final_obs(t, np.flatnonzero(buffers.truncated))
            if env.episode_metrics:
                episodes += [(t, episode) for episode in env.episode_metrics]
        return episodes

    def _collect_overlapping(self, act: ActFunction) -> EndedEpisodes:
        """Acts for each half of the envs while the other half steps.

        The policy gets the whole batch each time, and the other half's rows are dropped. XLA may round
        otherwise for a batch of another size, but no row depends on the values of the rest.
        """
        env, actor, buffers = self._env, self._actor, self._env.buffers
        inputs, outputs, step_words = self._input_words, self._output_words, self._step_words
        report, stored = actor.layouts.report.views(buffers.report_words), self._obs | self.inputs
        step_obs, num_actions = actor.layouts.final.views(step_words), len(buffers.action_words)
        owned_words = [self._outputs_of(rows) for rows in env.halves]
        episodes: list[tuple[int, EpisodeMetrics]] = []
        for t in range(len(inputs)):
            for half, (rows, owned) in enumerate(zip(env.halves, owned_words, strict=True)):
                if t > 0:
                    env.finish_half()
                    if len(truncated := rows[buffers.truncated[rows]]):
                        self._store_final_obs(t - 1, truncated)
                    episodes += [(t - 1, episode) for episode in env.episode_metrics]
                for name, leaf in report.items():
                    stored[name][t][rows] = leaf[rows]
                if t == len(outputs):
                    continue
                for name, leaf in step_obs.items():
                    leaf[...] = stored[name][t]
                step_words[actor.layouts.final.size :] = inputs[t]
                np.copyto(outputs[t], act(step_words), where=owned)
                np.copyto(buffers.action_words, outputs[t, :num_actions], where=owned[:num_actions])
                env.start_half(half)
                self._memories[t + 1] = outputs[t, actor.memory_out]
        # In the order of whole steps, since sums of metrics round by it.
        return sorted(episodes, key=lambda ended: (ended[0], ended[1].row))

    def _outputs_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns which words of the actor's outputs belong to these envs, bool `[words]`."""
        owned = np.zeros(self._actor.outputs.size, bool)
        for field in self._actor.outputs.fields.values():
            owned[field.words].reshape(self._env.num_envs, -1)[rows] = True
        return owned

    def _store_final_obs(self, step: int, rows: np.ndarray) -> None:
        for name, leaf in self._env.buffers.final_obs.items():
            self.arrays.final_obs[name][step, rows] = leaf[rows]


def should_overlap(in_turns: Sequence[float], overlapping: Sequence[float]) -> bool:
    """Returns whether the next rollout overlaps, given the seconds of those so far in either way.

    Overlapping calls the policy twice as often, so whether it pays depends on the machine, the network and
    the env. The first rollouts try both ways, and the quickest of them decides.
    """
    if len(overlapping) < _TRIALS:
        return len(overlapping) < len(in_turns)
    return min(overlapping) < min(in_turns)


def as_rollouts(
    actor: HostActor, agents: Mapping[str, AgentState], arrays: RolloutArrays
) -> tuple[dict[str, AgentState], dict[str, Rollout]]:
    """Returns each behavior's agents after a rollout, and its experience. It is traced.

    All steps are read at once, so a single agent's observations reach the update as they were passed in.

    Args:
        agents: As they began the rollout.
    """

    def before_each_step(first: Any, after_each_step: Any) -> Any:
        return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), first, after_each_step)

    next_obs = {name: jnp.concatenate([x[1:], arrays.last_obs[name]]) for name, x in arrays.obs.items()}
    split = jax.vmap(functools.partial(split_step, actor.splitter))
    transitions = split(next_obs | arrays.outcomes, arrays.final_obs)
    observations = jax.vmap(actor.splitter.observations)(Observation(arrays.obs, None))
    last_agents, rollouts = {}, {}
    for name, step in actor.policy_steps(arrays.outputs).items():
        first, transition = agents[name], transitions[name]
        after, trajectory = jax.vmap(store_transition, (None, 0, 0))(first, step, transition)
        observation = before_each_step(first.observation, after.observation)
        trajectory = trajectory._replace(
            observation=observation._replace(obs=observations[name].obs),
            memory=before_each_step(first.memory, after.memory),
        )
        # Any step may truncate an episode, so each is a span of its own.
        rollouts[name] = Rollout(trajectory, TruncationObs(transition.final_obs, step.memory))
        last_agents[name] = jax.tree.map(lambda x: x[-1], after)
    return last_agents, rollouts
