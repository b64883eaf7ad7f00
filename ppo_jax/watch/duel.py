"""One episode of a turn-based game, in which a person has one agent and a model's players the others."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import Players
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.video import Camera
from ppo_jax.watch.agents import Agent, Agents
from ppo_jax.watch.moves import Moves, can_be_played
from ppo_jax.watch.observation import observation_blocks
from ppo_jax.watch.readout import picture, rounded
from ppo_jax.watch.server import Move

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_OUTCOMES = ("won", "drawn", "lost")
_MOST_RECENT = 12  # moves that the page lists

Outcomes = Counter[tuple[int, str]]  # the person's games, by the model's step and one of `_OUTCOMES`


class Side(NamedTuple):
    """The agent that a person plays. It is told by when it first moves, since an env may draw who begins.

    Attributes:
        order: How many of its behavior's agents move before it.
    """

    behavior: str
    order: int


def sides_of(env: EnvInfo, players: Players) -> dict[str, Side]:
    """Returns, by name, the sides that a person can play and that meet a model."""
    sides = {}
    for behavior, count in env.agents.items():
        if can_be_played(env, behavior) and (count > 1 or players.actors.keys() - {behavior}):
            for order, ordinal in enumerate(_ORDINALS[:count]):
                words = [behavior] * (len(env.behaviors) > 1) + [ordinal] * (count > 1)
                sides[", ".join(words)] = Side(behavior, order)
    return sides


class Duel:
    """Plays episode 0 of `seed`, and adds its result to `outcomes`.

    The page gets nothing that the person's agent may not know: none of the models' numbers, and no picture
    from another's turn. The models choose for the person's agent too, which touches only its own memory.
    """

    def __init__(
        self,
        env: HostEnv,
        players: Players,
        model_step: int,
        side: Side,
        seed: int,
        sample: bool | None,
        outcomes: Outcomes,
    ) -> None:
        self._env, self._model_step, self._side, self._sample = env, model_step, side, sample
        self._runner = EpisodeRunner(env, players._replace(opponent=None), 1, seed)
        self._agents, self._camera = Agents(self._runner), Camera(self._runner)
        self._moves = {name: Moves(env.info, name) for name in env.buffers if can_be_played(env.info, name)}
        self._own_moves = self._moves[side.behavior]
        self._movers: list[Agent] = []  # of the side's behavior, in the order of their first moves
        self._recent: list[dict[str, object]] = []  # the person's last move, and those after it
        self._outcomes, self._refusal = outcomes, ""
        self._outcome: str | None = None
        self._scene: dict[str, object] = {}
        self._look()

    @property
    def _person(self) -> Agent | None:
        """It is known from its first turn on."""
        return self._movers[self._side.order] if len(self._movers) > self._side.order else None

    @property
    def _is_persons_turn(self) -> bool:
        return bool(self._person and self._agents.decides(self._person))

    @property
    def is_models_turn(self) -> bool:
        return not (self._is_persons_turn or self._runner.is_finished)

    def advance(self, seconds: float) -> None:
        """Has the others move, until it is the person's turn or the time is up."""
        until = time.monotonic() + seconds
        while self.is_models_turn and time.monotonic() < until:
            self._runner.choose(self._sample)
            self._step()

    def play(self, move: Move) -> None:
        """Makes the person's move, or notes why not."""
        try:
            action = self._own_moves.accept(move)
        except UsageError as refusal:
            self._refusal = str(refusal)
            return
        assert self._person
        self._refusal, self._recent = "", []
        self._runner.choose(self._sample)
        for name, actions in self._env.buffers[self._side.behavior].actions.items():
            actions[self._person.slot] = action[name]
        self._step()

    def _step(self) -> None:
        for name, moves in self._moves.items():
            for agent in filter(self._agents.decides, self._agents.in_play(name)):
                if (is_own := agent == self._person) or not self._env.info.shows_secrets:
                    move = moves.describe_action(self._env.buffers[name].actions, agent.slot)
                    self._recent.append({"agent": None if is_own else self._agents.name(agent), **move})
        del self._recent[:-_MOST_RECENT]
        self._runner.step()
        self._agents.look()
        self._look()

    def _look(self) -> None:
        in_play = self._agents.in_play(self._side.behavior)
        self._movers += [x for x in in_play if self._agents.decides(x) and x not in self._movers]
        if self._runner.is_finished:
            self._end()
        elif self._person and self._is_persons_turn:
            buffers, slot = self._env.buffers[self._side.behavior], self._person.slot
            self._own_moves.offer(None if buffers.mask is None else buffers.mask[slot])
            self._camera.renders = self._env.info.can_render and not self._env.info.shows_secrets
            self._camera.see(buffers.obs, slot)
            self._draw({"observation": observation_blocks(buffers.obs, slot)})

    def _end(self) -> None:
        """The person has won with the highest return of those who take turns, unless all have the same."""
        if self._env.info.can_render:
            self._camera = Camera(self._runner)
            self._draw({})
        else:  # an agent gets no observation of the end
            self._scene = self._scene | {"note": "This is what you saw at your last turn."}
        if not self._person:
            return
        players = [name for name, roster in self._env.info.behaviors.items() if roster.takes_turns]
        returns = np.concatenate([self._agents.returns[name] for name in players])
        own = self._agents.returns[self._person.behavior][self._person.slot]
        self._outcome = "lost" if own < returns.max() else "won" if own > returns.min() else "drawn"
        self._outcomes[self._model_step, self._outcome] += 1

    def _draw(self, without_picture: dict[str, object]) -> None:
        notes = [self._own_moves.note.strip()]
        try:
            image = self._camera.picture()
        except UsageError as error:
            image, notes = None, [str(error), *notes]
        if self._env.info.shows_secrets and not self._runner.is_finished:
            notes.insert(0, "This game has secrets, so you see only what your agent observes.")
        self._scene = picture(image) if image else without_picture
        self._scene |= {"note": " ".join(filter(None, notes)), "is_rendered": self._camera.renders}

    def scene(self) -> dict[str, object]:
        """Returns that of the person's latest turn, or of the end."""
        return self._scene

    def describe(self) -> dict[str, object]:
        """Returns the entry in the page's `seats`."""
        person, outcomes = self._person, self._outcomes
        play = {
            "agent": person and self._agents.name(person),
            "return": person and rounded(self._agents.returns[person.behavior][person.slot]),
            "outcome": self._outcome,
            "recent": list(self._recent),
            "refusal": self._refusal or None,
            "at_random": [name for name in self._env.buffers if self._is_random(name)],
            "tally": {x: outcomes[self._model_step, x] for x in _OUTCOMES},
            "tally_of_all": {x: sum(n for key, n in outcomes.items() if key[1] == x) for x in _OUTCOMES},
        }
        moves = self._own_moves.describe()
        return {"step": self._model_step, "ended": self._runner.is_finished, "play": play, "moves": moves}

    def _is_random(self, behavior: str) -> bool:
        """Returns whether a behavior has an agent that neither a model nor the person plays."""
        others = self._env.info.agents[behavior] - (behavior == self._side.behavior)
        return others > 0 and behavior not in self._runner.players.actors
