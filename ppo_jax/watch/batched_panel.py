"""This module holds a panel of the viewer for a batched env. A game draws itself, in a window of its own."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.factory import PREFIXES, is_editor
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference import batched
from ppo_jax.inference.video import enlarged
from ppo_jax.watch.models import ModelFile
from ppo_jax.watch.readout import Readout, picture, rounded


def settings_to_watch(settings: EnvConfig, overrides: list[str]) -> EnvConfig:
    """Returns the settings with one env of a vector, or a game in real time. Overrides stay as given."""
    if str(settings.id).partition(":")[0] in PREFIXES and not any(
        x.startswith("env.num_envs=") for x in overrides
    ):
        settings = settings.model_copy(update={"num_envs": 1})
    if not batched.has_time_scale(settings):
        return settings
    has_display = sys.platform != "linux" or any(os.environ.get(x) for x in ("DISPLAY", "WAYLAND_DISPLAY"))
    wanted: dict[str, Any] = {"time_scale": 1} | (
        {"graphics": True} if has_display and not is_editor(settings.id) else {}
    )
    overridden = {word.partition("=")[0].removeprefix("env.kwargs.") for word in overrides}
    kwargs = settings.kwargs | {key: value for key, value in wanted.items() if key not in overridden}
    return settings.model_copy(update={"kwargs": kwargs})


class BatchedPanel:
    """A BatchedPanel has the methods of `Panel`. It follows one agent of the focus through each episode.

    The env starts its own episodes, so the panel never ends.
    """

    ended, can_switch_in_episode = False, True

    def __init__(
        self, settings: EnvConfig, model: ModelFile, policies: Mapping[str, OnnxPolicy], seed: int
    ) -> None:
        self.env = batched.open_batched_env(settings, seed)
        self.is_game, self._player = self.env.is_game, batched.BatchedPlayer(self.env, policies, seed)
        self._readout: Readout | None = None
        self._slot: int | None = None
        self._image: np.ndarray | None = None
        self.last_episode: tuple[int, float] | None = None
        self._totals = 0.0, 0
        self.model, self._focus = model, next(iter(policies))

    def switch(self, model: ModelFile, policies: Mapping[str, OnnxPolicy]) -> None:
        """Has other models play on. The first is the focus."""
        self.model, self._focus = model, next(iter(policies))
        self._player.replace_policies(policies)

    def start(self, seed: int, swap_sides: bool, sample: bool) -> None:
        self._player.restart()
        self._slot, self._readout, self._image, self._totals = None, None, None, (0.0, 0)
        self.step(sample)

    def step(self, sample: bool) -> None:
        turn, focus = self._player.turn(sample), self._focus
        if (ended := turn.episodes.get(focus)) and self._slot in ended.slots:
            self.last_episode = self.model.step, float(ended.returns[ended.slots == self._slot][0])
            self._slot = None
        if not (decisions := turn.exchange.decisions.get(focus)):
            return
        if self._slot is None or not self._readout:
            beginning = turn.beginning[focus]
            self._slot = int((beginning if len(beginning) else decisions.slots)[0])
            self._readout = Readout(self.env.specs[focus], focus, self.env.action_names)
        for row in np.flatnonzero(decisions.slots == self._slot).tolist():
            self._readout.observe(decisions.obs, row)
            self._readout.set_outputs(turn.outputs[focus], row)
            tracker = self._player.trackers[focus]
            self._totals = float(tracker.returns[self._slot]), int(tracker.lengths[self._slot])
            images = (x[row].copy() for x in decisions.obs.values() if x.dtype == np.uint8 and x.ndim == 4)
            self._image = next(images, None)

    def numbers(self) -> dict[str, Any]:
        return {
            "episode_step": self._totals[1],
            "episode_return": rounded(self._totals[0]),
            **(
                self._readout.numbers()
                if self._readout
                else {"value": None, "branches": [], "continuous": []}
            ),
        }

    def scene(self) -> dict[str, Any]:
        """Returns the image that the agent sees, in colour or else its last channel, or traces."""
        if self._image is None:
            return self._readout.traces() if self._readout else {}
        pixels = (
            np.moveaxis(self._image, 0, 2) if self._image.shape[0] < self._image.shape[2] else self._image
        )
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., -1])
        return picture(enlarged(image)) | {"note": "This is what the agent sees."}
