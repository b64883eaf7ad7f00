"""A panel of the viewer: one model playing in one env."""

from typing import NamedTuple

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import OnnxActor, Players, RandomActor
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.video import Camera
from ppo_jax.watch.readout import Readout, picture, rounded


class Played(NamedTuple):
    """An episode that has ended, with the steps of the models that began and that ended it."""

    seed: int
    episode_return: float
    first_step: int
    last_step: int


def describe_last(played: Played | None) -> dict[str, object]:
    """Returns the keys of a seat that tell of its last episode."""
    return {
        "last_seed": played and played.seed,
        "last_return": played and rounded(played.episode_return),
        "last_first_step": played and played.first_step,
        "last_step": played and played.last_step,
    }


class Panel:
    """Plays one episode, and gives the page its numbers and its picture.

    Models choose as soon as a state is there, so the numbers are those of the pictured state. With several
    agents they are those of the focus's first agent that is in play and not the opponent's. A game starts its
    own episodes, so its panel goes on with the next that begins, and never ends. The page's JSON lists the
    panels as `seats`.

    Attributes:
        model_step, players: The step of the model that plays, and the players of that step.
    """

    def __init__(self, env: HostEnv, model_step: int, players: Players, seed: int) -> None:
        self.env, self.model_step, self.players = env, model_step, players
        self.last_episode: Played | None = None
        self._render_error = ""
        self.start(seed, swap_sides=False)

    @property
    def ended(self) -> bool:
        return self.runner.is_finished

    @property
    def can_switch_in_episode(self) -> bool:
        """Whether another model could take over now. It would lack a recurrent one's memory."""
        has_memory = any(actor.memory_size for actor in self.runner.players.actors.values())
        return not (self.env.info.lockstep and (self.ended or has_memory))

    @property
    def _turn(self) -> int:
        """The steps that the episode has taken. The tally counts the next one already."""
        tally, env = self.runner.tally, self._camera.env
        return int(tally.steps[env]) - int(tally.playing[env])

    def switch(self, model_step: int, players: Players) -> None:
        """Has other players take over, and choose for the pictured state."""
        self.model_step = self._others_step = model_step
        self.players = players
        self.runner.seat(players)
        self._readout.set_outputs({}, 0)
        self._choose()

    def start(
        self, seed: int, swap_sides: bool, sample: bool | None = None, others_of: "Panel | None" = None
    ) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video.

        Args:
            others_of: The panel whose models play the other behaviors, if not this one.
        """
        info, focus, others_of = self.env.info, self.players.focus, others_of or self
        spec = info.specs[focus]
        actors = {**others_of.players.actors, focus: self.players.actors[focus]}
        opponent = self.players.opponent and RandomActor(spec, seed)  # with the same draws in every panel
        episodes = 1 if info.lockstep else None
        self.runner = EpisodeRunner(self.env, Players(actors, focus, opponent), episodes, seed, swap_sides)
        self._seed, self._sample = seed, sample
        self._first_step, self._others_step = self.model_step, others_of.model_step
        self._camera = Camera(self.runner)
        self._camera.renders &= not self._render_error
        self._readout = Readout(spec, focus, info.action_names)
        self._look()

    def step(self) -> list[Episode]:
        """Takes a step, and returns the episode that it ended, if any."""
        for episode in (ended := self.runner.step(self._sample)):
            self.last_episode = Played(self._seed, episode.episode_return, self._first_step, self.model_step)
        self._look()
        return ended

    def _look(self) -> None:
        """Reads the new state, and has the model choose."""
        self._camera.look()
        if (slot := self.runner.deciding_slot()) is not None:
            self._readout.observe(self.runner.buffers.obs, slot)
        elif self.env.info.lockstep:  # in a game, an agent only waits between its decisions
            self._readout.set_outputs({}, 0)
        self._choose()

    def _choose(self) -> None:
        """Gives the readout the model's outputs. A person at the keyboard chooses only at the step."""
        runner = self.runner
        if runner.deciding_slot() is None:
            return
        if self._turn == 0:
            self._first_step = self.model_step
        if isinstance(runner.players.actors[runner.players.focus], OnnxActor):
            runner.choose(self._sample)
            assert runner.turn
            self._readout.set_outputs(runner.turn.outputs, int(runner.turn.counts.argmax()))

    def describe(self) -> dict[str, object]:
        """Returns the panel's entry in the page's `seats`."""
        tally, players = self.runner.tally, self.runner.players
        side = "first" if tally.agents == 1 or tally.scored[0] else "second"
        others = [name for name in self.env.info.behaviors if name != players.focus]
        return {
            "step": self.model_step,
            "first_step": self._first_step,
            "ended": self.ended,
            **describe_last(self.last_episode),
            "episode_step": self._turn,
            "episode_return": rounded(self._camera.episode_return),
            "scored_agents": int(tally.scored[: tally.agents].sum()) if tally.agents > 1 else 1,
            "side": side if players.opponent else None,
            "opponent": "a random player" if players.opponent else None,
            "others": {name: self._others_step if name in players.actors else None for name in others},
            "agent": self._whose_numbers(),
            **self._readout.numbers(),
        }

    def _whose_numbers(self) -> str | None:
        """Names the agent of the readout, unless the env has no other."""
        info, focus, agents = self.env.info, self.players.focus, self.runner.tally.agents
        if self._readout.agent is None:
            return None
        if agents > 1:
            return f"{focus} {self._readout.agent % agents + 1} of {agents}"
        if not info.lockstep and (info.agents_per_game or 0) > 1:
            return f"one {focus} of the game's"
        return focus if len(info.behaviors) > 1 else None

    def scene(self) -> dict[str, object]:
        """Returns the env's own picture, or the agent's, or else traces of its observations."""
        try:
            image = self._camera.picture()
        except UsageError as error:
            image, self._render_error = None, str(error)
        whose = "This is what the agent sees." if image and not self._camera.renders else ""
        note = " ".join(filter(None, [whose, self._render_error, self._readout.note]))
        return (picture(image) if image else self._readout.traces()) | {"note": note}
