"""This module holds a panel of the viewer: one model playing in one env."""

from typing import Any

from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import OnnxActor, Players, random_actor
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import Choice, EpisodeRunner, Step
from ppo_jax.inference.video import render_image
from ppo_jax.watch.models import ModelFile
from ppo_jax.watch.readout import Readout, picture, rounded


class Panel:
    """A Panel plays in a batch of one env, and gives the page its numbers and its picture.

    Models choose as soon as a state is there, so the numbers are those of the pictured state. With several
    agents they are those of the focus's first agent that is in play and not the opponent's. The page's JSON
    lists the panels as `seats`.

    Attributes:
        last_episode: The step of the model that ended the last episode, and its return.
    """

    is_game = False

    def __init__(self, env: EpisodeEnv, model: ModelFile, players: Players) -> None:
        self.env, self.model, self.runner = env, model, EpisodeRunner(env, players)
        self._renders, self._render_error = env.can_render, ""
        self._readout = self._new_readout()
        self._choice: Choice | None = None
        self.last_episode: tuple[int, float] | None = None

    @property
    def ended(self) -> bool:
        return not self.runner.playing[0]

    @property
    def episode_return(self) -> float:
        return float(self.runner.totals[self.runner.players.focus].returns[0])

    @property
    def can_switch_in_episode(self) -> bool:
        """Returns whether another model could take over now. It would lack a recurrent one's memory."""
        actors = self.runner.players.actors.values()
        return not (
            self.ended or any(isinstance(x, OnnxActor) and "memory" in x.policy.inputs for x in actors)
        )

    def switch(self, model: ModelFile, players: Players) -> None:
        """Has other players choose, from the next step on."""
        self.model, self.runner.players = model, players

    def start(self, seed: int, swap_sides: bool, sample: bool = False) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video."""
        if (players := self.runner.players).opponent:  # so that it draws the same numbers in every panel
            self.runner.players = players._replace(
                opponent=random_actor(self.env.splitter.specs[players.focus], seed)
            )
        self.runner.start(seed, swap_sides=swap_sides)
        self._readout = self._new_readout()
        self._look(sample)

    def step(self, sample: bool) -> Step:
        step = self.runner.step(sample, self._choice)
        if self.ended:
            self.last_episode = self.model.step, self.episode_return
        self._look(sample)
        return step

    def _new_readout(self) -> Readout:
        focus = self.runner.players.focus
        return Readout(self.env.splitter.specs[focus], focus, self.env.action_names)

    def _look(self, sample: bool) -> None:
        """Reads the new state, and has a model choose. A person at the keyboard chooses only at the step."""
        runner, focus = self.runner, self.runner.players.focus
        obs, _, active = runner.observations[focus]
        in_play = runner.scored if active is None else runner.scored & active
        self._readout.observe(obs, agent := int(in_play.argmax()))
        is_model = isinstance(runner.players.actors[focus], OnnxActor)
        self._choice = runner.choose(sample) if is_model and not self.ended else None
        if self._choice and in_play.any():
            self._readout.set_outputs(self._choice.outputs[focus], agent)

    def numbers(self) -> dict[str, Any]:
        """Returns what the panel's entry in the page's `seats` says of the episode."""
        has_opponent = self.runner.players.opponent is not None
        return {
            "episode_step": int(self.runner.lengths[0]),
            "episode_return": rounded(self.episode_return),
            "side": ("first" if self.runner.scored[0] else "second") if has_opponent else None,
            "opponent": "a random player" if has_opponent else None,
            **self._readout.numbers(),
        }

    def scene(self) -> dict[str, Any]:
        """Returns the env's own picture, or else traces of its observations."""
        if self._renders:
            try:
                return picture(render_image(self.env)) | {"note": self._readout.note}
            except UsageError as error:
                self._renders, self._render_error = False, str(error)
        return self._readout.traces() | {"note": f"{self._render_error} {self._readout.note}".strip()}


def describe(panel: Any) -> dict[str, Any]:
    """Returns the entry of a `Panel` or a `BatchedPanel` in the page's `seats`."""
    last_step, last_return = panel.last_episode or (None, None)
    return {
        "step": panel.model.step,
        "ended": panel.ended,
        "last_step": last_step,
        "last_return": rounded(last_return),
        **panel.numbers(),
    }
