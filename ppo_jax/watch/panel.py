"""This module holds a panel of the viewer: one model playing in one env."""

from typing import Any

from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import Players
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import EpisodeRunner, Step
from ppo_jax.inference.video import render_image
from ppo_jax.watch.models import ModelFile
from ppo_jax.watch.readout import Readout, picture, rounded


class Panel:
    """A Panel plays in a batch of one env, and gives the page its numbers and its picture.

    With several agents, it shows the outputs of the focus's first agent that is in play and not the
    opponent's. The page's JSON lists the panels as `seats`.
    """

    is_game = False

    def __init__(self, env: EpisodeEnv, model: ModelFile, players: Players) -> None:
        self.env, self.model, self.runner = env, model, EpisodeRunner(env, players)
        self._renders, self._render_error = env.can_render, ""
        self._readout = Readout(env.splitter.specs[players.focus])
        self._last_return: float | None = None

    @property
    def ended(self) -> bool:
        return not self.runner.playing[0]

    @property
    def _episode_return(self) -> float:
        return float(self.runner.totals[self.runner.players.focus].returns[0])

    def start(self, seed: int, swap_sides: bool) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video."""
        self.runner.start(seed, swap_sides=swap_sides)
        self._readout = Readout(self.env.splitter.specs[self.runner.players.focus])

    def step(self, sample: bool) -> Step:
        step, focus = self.runner.step(sample), self.runner.players.focus
        obs, _, active = step.observations[focus]
        self._readout.add(
            obs, step.outputs[focus], 0 if active is None else int((step.scored & active).argmax())
        )
        if self.ended:
            self._last_return = self._episode_return
        return step

    def numbers(self) -> dict[str, Any]:
        """Returns the panel's entry in the page's `seats`."""
        return {
            "step": self.model.step,
            "episode_step": int(self.runner.lengths[0]),
            "episode_return": rounded(self._episode_return),
            "last_return": rounded(self._last_return),
            "ended": self.ended,
            **self._readout.numbers(),
        }

    def scene(self) -> dict[str, Any]:
        """Returns the env's own picture, or else traces of its observations."""
        if self._renders:
            try:
                return picture(render_image(self.env))
            except UsageError as error:
                self._renders, self._render_error = False, str(error)
        return self._readout.traces() | {"note": self._render_error}
