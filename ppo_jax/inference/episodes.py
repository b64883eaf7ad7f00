"""Plays episodes outside a compiled program, in any env.

Use `run_episodes` for scores, and an `EpisodeRunner` to set the pace yourself. Both follow
`envs.episode_rules`, as the compiled evaluator does.
"""

import collections
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppo_jax.envs import episode_rules
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.buffers import AgentBuffers
from ppo_jax.envs.host.episodes import Episode, EpisodeTracker, Tally
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import Actor, Players, RandomActor
from ppo_jax.spaces import Arrays
from ppo_jax.utils.console import warn

_warned_of_cut: weakref.WeakSet[HostEnv] = weakref.WeakSet()  # training evaluates in one env many times


class Turn(NamedTuple):
    """What a behavior's own actor was given before a step, and what it returned. Arrays are `[rows, ...]`.

    Attributes:
        slots: Each row's. In lockstep all slots have a row, so that the batch keeps its size.
        counts: The rows that decided, on the side that is scored, in one of the wanted episodes.
        episodes, steps: For those, the number of the episode, and of the step in it. Both count from 0.
    """

    slots: np.ndarray
    counts: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    obs: Arrays
    mask: np.ndarray | None
    memory: np.ndarray
    outputs: Arrays


class EpisodeRunner:
    """Resets an env, and plays the first `episodes` episodes that the focus begins, a step at a time.

    Args:
        episodes: None follows one episode after another, without end.
        swap_sides: Gives an opponent the side that it would not have in these episodes.

    Attributes:
        turns: Those of the behaviors that were asked before the last step, or once chosen before the next.
        ended: By behavior, the episodes so far, in the order in which they ended.
        has_met_opponent: Whether an opponent has had an agent to play.
    """

    def __init__(
        self, env: HostEnv, players: Players, episodes: int | None, seed: int, swap_sides: bool = False
    ) -> None:
        env.reset(seed)
        self.env = env
        self.tracker = EpisodeTracker(env)
        self.turns: dict[str, Turn] = {}
        self.ended: dict[str, list[Episode]] = collections.defaultdict(list)
        self.has_met_opponent = False
        self._episodes, self._seed, self._swap_sides = episodes, seed, swap_sides
        self._step_limit = episode_rules.step_limit(env.info.max_episode_steps, env.info.declared_limit)
        self._own_team: int | None = None
        self._idle_steps = 0
        self.seat(players)
        self._begin()

    def seat(self, players: Players) -> None:
        """Has these players choose from now on. They start with no memory, and choose the next step anew."""
        self.players, self._has_chosen = players, False
        self._actors = dict(players.actors)  # and random ones for the other behaviors, as they appear
        self._memories: dict[tuple[str, Actor], np.ndarray] = {}  # by behavior and actor, `[slots, size]`

    @property
    def turn(self) -> Turn | None:
        """The focus's, if it was asked."""
        return self.turns.get(self.players.focus)

    @property
    def buffers(self) -> AgentBuffers:
        """The focus's."""
        return self.env.buffers[self.players.focus]

    @property
    def tally(self) -> Tally:
        """The focus's."""
        return self.tracker[self.players.focus]

    @property
    def is_finished(self) -> bool:
        return len(self.ended[self.players.focus]) >= self.tracker.limit

    def deciding_slot(self) -> int | None:
        """Returns the first of the focus's slots whose next action counts, if there is one."""
        counts = self._counts(self.players.focus)
        return int(counts.argmax()) if counts.any() else None

    def choose(self, sample: bool | None = None) -> None:
        """Has the actors choose the next step's actions, unless they have. Their memory advances."""
        if self._has_chosen:
            return
        self._has_chosen = True
        is_asked = any(buffers.decides.any() for buffers in self.env.buffers.values())
        turns = {name: self._act(name, sample) for name in self.env.info.behaviors if is_asked}
        self.turns = {name: turn for name, turn in turns.items() if turn}

    def step(self, sample: bool | None = None) -> list[Episode]:
        """Takes one step, and returns the focus's episodes that it ended or cut."""
        focus = self.players.focus
        count = len(self.ended[focus])
        self.choose(sample)
        self._has_chosen = False
        self.env.step()
        for name, episodes in self.tracker.end().items():
            self.ended[name] += episodes
        for (name, _), memory in self._memories.items():
            buffers = self.env.buffers[name]
            memory[: len(buffers)][buffers.terminated | buffers.truncated] = 0
        if (overdue := self.tracker.overdue(focus, self._step_limit)).any():
            self._cut(overdue)
        self._begin()
        return self.ended[focus][count:]

    def _begin(self) -> None:
        focus = self.players.focus
        if self.players.opponent:
            self._choose_sides()
        self.tracker.limit = self._episodes or len(self.ended[focus]) + 1
        self.tracker.begin()
        if self.env.info.lockstep:
            self.env.pause(self.tally.numbers >= self.tracker.limit)
            return
        self._idle_steps = 0 if self.tally.playing.any() else self._idle_steps + 1
        if self._idle_steps > episode_rules.MAX_EPISODE_STEPS:
            raise UsageError(
                f"No agent of {focus} has begun an episode in {episode_rules.MAX_EPISODE_STEPS:,} steps of "
                "the game. Ask for fewer --episodes, or name another --behavior."
            )

    def _choose_sides(self) -> None:
        """In lockstep the sides alternate by episode. In a game the focus keeps the first team to decide."""
        tally, buffers = self.tally, self.buffers
        if self.env.info.lockstep:
            tally.scored[:] = ~episode_rules.opponent_agents(tally.numbers + self._swap_sides, tally.agents)
        elif buffers.decides.any():
            if self._own_team is None:
                self._own_team = int(buffers.team[buffers.decides].min())
            tally.scored[: len(buffers)] = buffers.team == self._own_team

    def _counts(self, name: str) -> np.ndarray:
        """Returns `Turn.counts` for all of a behavior's slots."""
        tally, decides = self.tracker[name], self.env.buffers[name].decides
        return decides & (tally.scored & tally.playing.repeat(tally.agents))[: len(decides)]

    def _act(self, name: str, sample: bool | None) -> Turn | None:
        tally, buffers = self.tracker[name], self.env.buffers[name]
        slots = np.arange(len(buffers)) if self.env.info.lockstep else np.flatnonzero(buffers.decides)
        if not len(slots):
            return None
        obs = {path: leaf[slots] for path, leaf in buffers.obs.items()}
        mask = None if buffers.mask is None else buffers.mask[slots]

        def ask(actor: Actor, rows: np.ndarray) -> tuple[np.ndarray, Arrays]:
            if (name, actor) not in self._memories:
                self._memories[name, actor] = np.zeros((len(tally.scored), actor.memory_size), np.float32)
            memory = self._memories[name, actor][slots]
            outputs = actor.act(obs, mask, memory, sample)
            if actor.memory_size:  # an agent that is absent joins with none, and one that waits keeps its own
                after = outputs["next_memory"] * buffers.decides[slots, None]
                self._memories[name, actor][slots] = np.where(buffers.waits[slots, None], memory, after)
            for path, actions in buffers.actions.items():
                actions[slots[rows]] = outputs[path][rows]
            return memory, outputs

        if name not in self._actors:
            place = list(self.env.info.behaviors).index(name)
            self._actors[name] = RandomActor(buffers.layout.spec, self._seed + place)
        is_own, envs = tally.scored[slots], slots // tally.agents
        memory, outputs = ask(self._actors[name], is_own)
        if self.players.opponent and not is_own.all():
            self.has_met_opponent = True
            ask(self.players.opponent, ~is_own)
        counts = self._counts(name)[slots]
        return Turn(slots, counts, tally.numbers[envs], tally.steps[envs] - 1, obs, mask, memory, outputs)

    def _cut(self, envs: np.ndarray) -> None:
        if self.env not in _warned_of_cut and not self.env.info.declared_limit:
            _warned_of_cut.add(self.env)
            warn(episode_rules.cut_warning())
        cut = self.tracker.cut(self.players.focus, envs)
        for name, episodes in cut.items():
            self.ended[name] += episodes
        for (name, _), memory in self._memories.items():
            if name in cut:
                memory[envs.repeat(self.tracker[name].agents)] = 0


def run_episodes(
    env: HostEnv,
    players: Players,
    episodes: int,
    seed: int,
    sample: bool | None = None,
    on_step: Callable[[EpisodeRunner, list[Episode]], None] | None = None,
) -> dict[str, list[Episode]]:
    """Plays the first `episodes` episodes of `seed`, and returns each behavior's, in their order.

    In a game, a behavior beside the focus gets its first episodes up to one that is still running.

    Args:
        on_step: Called after each step, with the focus's episodes that it ended.
    """
    runner = EpisodeRunner(env, players, episodes, seed)
    while not runner.is_finished:
        ended = runner.step(sample)
        if on_step:
            on_step(runner, ended)
    in_order = {name: enumerate(sorted(runner.ended[name])) for name in env.info.behaviors}
    return {
        name: [episode for _, episode in itertools.takewhile(lambda x: x[0] == x[1].number, numbered)]
        for name, numbered in in_order.items()
    }
