"""A panel of the viewer: one model playing in one env."""

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import OnnxActor, Players, RandomActor
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.video import Camera
from ppo_jax.watch.models import ModelFile
from ppo_jax.watch.readout import Readout, picture, rounded


class Panel:
    """Plays one episode, and gives the page its numbers and its picture.

    Models choose as soon as a state is there, so the numbers are those of the pictured state. With several
    agents they are those of the focus's first agent that is in play and not the opponent's. A game starts its
    own episodes, so its panel goes on with the next that begins, and never ends. The page's JSON lists the
    panels as `seats`.

    Attributes:
        last_episode: The step of the model that ended the last episode, and its return.
    """

    def __init__(self, env: HostEnv, model: ModelFile, players: Players, seed: int) -> None:
        self.env, self.model = env, model
        self.last_episode: tuple[int, float] | None = None
        self._render_error = ""
        self._start(players, seed, swap_sides=False, sample=False)

    @property
    def ended(self) -> bool:
        return self.runner.is_finished

    @property
    def can_switch_in_episode(self) -> bool:
        """Whether another model could take over now. It would lack a recurrent one's memory."""
        has_memory = any(actor.memory_size for actor in self.runner.players.actors.values())
        return not (self.env.info.lockstep and (self.ended or has_memory))

    def switch(self, model: ModelFile, players: Players) -> None:
        """Has other players choose, from the next step on."""
        self.model = model
        self.runner.seat(players)

    def start(self, seed: int, swap_sides: bool, sample: bool = False) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video."""
        self._start(self.runner.players, seed, swap_sides, sample)

    def _start(self, players: Players, seed: int, swap_sides: bool, sample: bool) -> None:
        info = self.env.info
        spec = info.specs[players.focus]
        if players.opponent:  # so that it draws the same numbers in every panel
            players = players._replace(opponent=RandomActor(spec, seed))
        self.runner = EpisodeRunner(self.env, players, 1 if info.lockstep else None, seed, swap_sides)
        self._camera = Camera(self.runner)
        self._camera.renders &= not self._render_error
        self._readout = Readout(spec, players.focus, info.action_names)
        self._look(sample)

    def step(self, sample: bool) -> list[Episode]:
        """Takes a step, and returns the episode that it ended, if any."""
        for episode in (ended := self.runner.step(sample)):
            self.last_episode = self.model.step, episode.episode_return
        self._look(sample)
        return ended

    def _look(self, sample: bool) -> None:
        """Reads the new state, and has a model choose. A person at the keyboard chooses only at the step."""
        runner = self.runner
        self._camera.look()
        if (slot := runner.deciding_slot()) is None:
            if self.env.info.lockstep:  # in a game, an agent only waits between its decisions
                self._readout.set_outputs({}, 0)
            return
        self._readout.observe(runner.buffers.obs, slot)
        if isinstance(runner.players.actors[runner.players.focus], OnnxActor):
            runner.choose(sample)
            assert runner.turn
            self._readout.set_outputs(runner.turn.outputs, int(runner.turn.counts.argmax()))

    def describe(self) -> dict[str, object]:
        """Returns the panel's entry in the page's `seats`."""
        tally, env = self.runner.tally, self._camera.env
        has_opponent = self.runner.players.opponent is not None
        side = "first" if tally.agents == 1 or tally.scored[0] else "second"
        last_step, last_return = self.last_episode or (None, None)
        return {
            "step": self.model.step,
            "ended": self.ended,
            "last_step": last_step,
            "last_return": rounded(last_return),
            "episode_step": int(tally.steps[env]) - int(tally.playing[env]),  # the next is counted already
            "episode_return": rounded(self._camera.episode_return),
            "side": side if has_opponent else None,
            "opponent": "a random player" if has_opponent else None,
            **self._readout.numbers(),
        }

    def scene(self) -> dict[str, object]:
        """Returns the env's own picture, or the agent's, or else traces of its observations."""
        try:
            image = self._camera.picture()
        except UsageError as error:
            image, self._render_error = None, str(error)
        whose = "This is what the agent sees." if image and not self._camera.renders else ""
        note = " ".join(filter(None, [whose, self._render_error, self._readout.note]))
        return (picture(image) if image else self._readout.traces()) | {"note": note}
