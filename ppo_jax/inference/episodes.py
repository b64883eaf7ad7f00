"""This module holds the one loop that plays episodes outside a compiled program.

Use `run_episodes` for scores, `iter_steps` to see each step, and an `EpisodeRunner` to set the pace
yourself. All follow `envs.episode_rules`, as the compiled evaluator does.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.evaluate import AgentMetrics, EpisodeStats, step_stats
from ppo_jax.envs import episode_rules
from ppo_jax.envs.behaviors import Observation, Transition
from ppo_jax.envs.host.metrics import EpisodeMetrics, total_and_count
from ppo_jax.envs.metrics import Reductions
from ppo_jax.inference.actors import Arrays, Players
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.utils.console import warn

_warned_of_cut: weakref.WeakSet[EpisodeEnv] = weakref.WeakSet()  # training evaluates in one env many times


class Step(NamedTuple):
    """A Step is one step of all envs. Its dicts are by behavior, and their agents lie env by env.

    Attributes:
        episodes: The number of each env's episode, `[envs]`.
        playing: Which envs took part, bool `[envs]`. The others' rows mean nothing.
        observations, first: What the actors were given.
        outputs: What they returned, without any opponent's.
        scored: Which agents of the focus were its own actor's and not the opponent's, bool `[agents]`.
        ended: The envs whose episode ended here, or was cut, bool `[envs]`.
        cut: Those of them that were cut at `episode_rules.step_limit`.
        totals: The figures of each env's episode, up to and including this step.
        host_metrics: A host env's metrics, of the agents whose episode ended here.
    """

    episodes: np.ndarray
    playing: np.ndarray
    observations: dict[str, Observation]
    first: dict[str, np.ndarray]
    outputs: dict[str, Arrays]
    scored: np.ndarray
    transitions: dict[str, Transition]
    ended: np.ndarray
    cut: np.ndarray
    totals: dict[str, EpisodeStats]
    host_metrics: Sequence[EpisodeMetrics]


class Choice(NamedTuple):
    """A Choice holds, by behavior, what its actor returned and the actions that its agents are to take."""

    outputs: dict[str, Arrays]
    actions: dict[str, Arrays]


class EpisodeRunner:
    """An EpisodeRunner plays one episode in each env of a batch, a step at a time.

    Attributes:
        players: May be replaced between steps.
        episodes, playing, observations, scored, totals: As in `Step`, for the step that comes next.
        lengths: The steps taken in each env's episode, `[envs]`.
    """

    def __init__(self, env: EpisodeEnv, players: Players) -> None:
        self.env, self.players = env, players
        splitter, num_envs = env.splitter, env.num_envs
        self.episodes, self.lengths = np.zeros(num_envs, int), np.zeros(num_envs, int)
        self.playing = np.zeros(num_envs, bool)
        self.observations: dict[str, Observation] = {}
        self.scored = np.ones(0, bool)
        zeros = np.zeros(num_envs, env.sum_dtype)
        self.totals = {
            name: EpisodeStats(zeros, zeros, dict.fromkeys(metrics, zeros))
            for name, metrics in splitter.metric_names.items()
        }
        self._agent_metrics = {
            name: AgentMetrics.empty(reductions, zeros.repeat(splitter.agents[name]))
            for name, reductions in splitter.metric_names.items()
        }
        self._first = {name: np.ones(num_envs * agents, bool) for name, agents in splitter.agents.items()}
        self._step_limit = episode_rules.step_limit(env.max_episode_steps)
        self._action_dtypes = {
            name: {
                path: spaces.dtype_of(leaf)
                for path, leaf in spaces.leaves(spec.action_space, "action").items()
            }
            for name, spec in splitter.specs.items()
        }

    def start(
        self,
        seed: int,
        episodes: np.ndarray | int = 0,
        rows: np.ndarray | None = None,
        swap_sides: bool = False,
    ) -> None:
        """Starts these episodes of `seed` in the envs where `rows`, by default in all.

        Args:
            swap_sides: Gives an opponent the side that it would not have in these episodes.
        """
        rows = np.ones(self.env.num_envs, bool) if rows is None else rows
        agents = self.env.splitter.agents
        self.episodes, self.lengths = np.where(rows, episodes, self.episodes), np.where(rows, 0, self.lengths)
        self.observations = self.env.start(seed, self.episodes, rows)
        self.playing = self.playing | rows
        self.totals = jax.tree.map(lambda total: np.where(rows, 0, total), self.totals)
        self._agent_metrics = jax.tree.map(
            lambda x: np.where(rows.repeat(len(x) // len(rows)), 0, x), self._agent_metrics
        )
        self._first = {name: first | rows.repeat(agents[name]) for name, first in self._first.items()}
        opposing = episode_rules.opponent_agents(self.episodes + swap_sides, agents[self.players.focus])
        self.scored = ~opposing if self.players.opponent else np.ones_like(opposing)

    def choose(self, sample: bool = False) -> Choice:
        """Asks the actors about the present observations. Their memory advances, so ask once a step."""
        choice = Choice({}, {})
        for name in self.players.actors:
            choice.outputs[name], choice.actions[name] = self._act(name, sample)
        return choice

    def step(self, sample: bool = False, choice: Choice | None = None) -> Step:
        """Takes one step in the envs that are playing, by `choice` or else by `choose(sample)`."""
        playing, observations, first = self.playing, self.observations, self._first
        outputs, actions = choice or self.choose(sample)
        transitions = self.env.step(actions, playing)

        self.observations = {name: transition.next for name, transition in transitions.items()}
        self._first = {
            name: episode_rules.clears_memory(transition) for name, transition in transitions.items()
        }
        self.totals = {name: self._add_to_totals(name, transitions[name]) for name in self.totals}
        self.lengths = self.lengths + (playing & self._has_stepped(transitions))
        has_ended = episode_rules.episode_ended(transitions[self.players.focus], len(playing))
        cut = playing & ~has_ended & (self.lengths >= self._step_limit)
        if cut.any() and self.env not in _warned_of_cut:
            _warned_of_cut.add(self.env)
            warn(episode_rules.cut_warning())
        ended = playing & has_ended | cut
        self.playing = playing & ~ended
        return Step(
            self.episodes,
            playing,
            observations,
            first,
            outputs,
            self.scored,
            transitions,
            ended,
            cut,
            self.totals,
            self.env.episode_metrics(cut),
        )

    def _act(self, name: str, sample: bool) -> tuple[Arrays, Arrays]:
        """Returns the outputs of a behavior's actor, and the actions that its agents take."""
        obs, mask, _ = self.observations[name]
        if mask is not None:  # after its episode has ended, an env's mask may allow nothing
            mask = mask | ~self.playing.repeat(self.env.splitter.agents[name])[:, None]
        outputs = self.players.actors[name].act(obs, mask, self._first[name], sample)
        actions = {path: outputs[path] for path in self._action_dtypes[name]}
        if self.players.opponent and name == self.players.focus:
            opposing = self.players.opponent.act(obs, mask, self._first[name], sample)
            actions = {
                path: np.where(self.scored, leaf.T, opposing[path].T).T for path, leaf in actions.items()
            }
        return outputs, {
            path: np.asarray(actions[path], dtype) for path, dtype in self._action_dtypes[name].items()
        }

    def _add_to_totals(self, name: str, transition: Transition) -> EpisodeStats:
        scored = self.scored if self.players.opponent and name == self.players.focus else None
        totals, gains = self.totals[name], step_stats(transition, self.env.num_envs, scored)

        def add(total: np.ndarray, gain: Any) -> np.ndarray:
            return np.add(total, gain, out=total.copy(), where=self.playing)

        metrics = {key: add(total, gains.metrics[key]) for key, total in totals.metrics.items()}
        reductions = self.env.splitter.metric_names[name]
        self._agent_metrics[name] = self._agent_metrics[name].after(transition, self.playing, reductions, np)
        metrics |= self._agent_metrics[name].by_env(self.env.num_envs, scored, reductions, np)
        return EpisodeStats(add(totals.returns, gains.returns), add(totals.lengths, gains.lengths), metrics)

    def _has_stepped(self, transitions: dict[str, Transition]) -> Any:
        """Returns in which envs any agent acted. An env may spend a step on its reset."""
        acted = [transition.acted for transition in transitions.values() if transition.acted is not None]
        return np.hstack([flags.reshape(self.env.num_envs, -1) for flags in acted]).any(1) if acted else True


def iter_steps(
    env: EpisodeEnv, players: Players, episodes: int, seed: int, sample: bool = False
) -> Iterator[Step]:
    """Yields the steps of the first `episodes` episodes of `seed`. Of n envs, env i plays i, i + n, ..."""
    assert env.num_envs <= episodes
    runner = EpisodeRunner(env, players)
    runner.start(seed, np.arange(env.num_envs))
    while runner.playing.any():
        step = runner.step(sample)
        yield step
        if step.ended.any():
            following = step.episodes + env.num_envs
            if (rows := step.ended & (following < episodes)).any():
                runner.start(seed, following, rows)


def run_episodes(
    env: EpisodeEnv,
    players: Players,
    episodes: int,
    seed: int,
    sample: bool = False,
    on_step: Callable[[Step], None] | None = None,
) -> dict[str, EpisodeStats]:
    """Plays the first `episodes` episodes of `seed`, and returns each behavior's figures, `[episodes]`."""
    results = None
    # A host env's metrics, by behavior and episode: those of each agent that is scored.
    reported: dict[str, dict[int, list[dict[str, float]]]] = {name: {} for name in env.splitter.agents}
    for step in iter_steps(env, players, episodes, seed, sample):
        if on_step:
            on_step(step)
        for row, name, agent, values in step.host_metrics:
            if name != players.focus or step.scored[row * env.splitter.agents[name] + agent]:
                reported[name].setdefault(int(step.episodes[row]), []).append(values)
        if step.ended.any():
            results = results or jax.tree.map(lambda total: np.zeros(episodes, total.dtype), step.totals)
            for result, total in zip(jax.tree.leaves(results), jax.tree.leaves(step.totals), strict=True):
                result[step.episodes[step.ended]] = total[step.ended]
    assert results
    for name, by_episode in reported.items():
        if by_episode:
            in_order = [by_episode.get(episode, [{}]) for episode in range(episodes)]
            results[name] = results[name]._replace(metrics=_mean_over_agents(in_order, env.declared_metrics))
    return {name: results[name] for name in players.actors}


def _mean_over_agents(
    episodes: Sequence[Sequence[Mapping[str, float]]], declared: Reductions
) -> dict[str, np.ndarray]:
    """Returns each metric's value in every episode that has one, from the values of the episode's agents."""
    metrics = {}
    for name in sorted({name for agents in episodes for values in agents for name in values}):
        totals = (total_and_count(name, agents, len(agents), declared) for agents in episodes)
        metrics[name] = np.array([total / count for total, count in totals if count])
    return metrics
