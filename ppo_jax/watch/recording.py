"""This module holds the viewer with a person at the keyboard, whose episodes are saved as demonstrations."""

import queue
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax import spaces
from ppo_jax.demos import files, functions
from ppo_jax.demos.keyboard import Keyboard
from ppo_jax.demos.recorder import DemoRecorder
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.video import seconds_per_step
from ppo_jax.utils.console import info
from ppo_jax.watch.models import ModelFile
from ppo_jax.watch.panel import Panel, describe
from ppo_jax.watch.playback import FRAME_SECONDS
from ppo_jax.watch.server import Controls

_ENDING_SECONDS = 1.0  # an episode's last picture stays for this long
_UNWATCHED_SECONDS = 1.0  # after the last request, playing stops


class RecordingSession:
    """A RecordingSession is the `ViewerSession` of `record keyboard`.

    An episode begins with a key press, and is on the disk once it ends.
    """

    def __init__(
        self, env: EpisodeEnv, behavior: str | None, keys: Mapping[str, Any] | None, output: Path, seed: int
    ) -> None:
        self._behavior = behavior = functions.recorded_behavior(env, behavior)
        action_space = env.splitter.specs[behavior].action_space
        self._keyboard, self._branches = Keyboard(action_space, keys), spaces.branches(action_space)
        self._action: Any = None
        players = functions.function_players(
            env, behavior, lambda obs, mask: self._action, seed, two_sided=True
        )
        self._panel, self._recorder = Panel(env, ModelFile(output, 0), players), DemoRecorder(env, behavior)
        self._output, self._dt = output, seconds_per_step(env)
        self._first_seed = self._seed = seed
        self._controls, self._posted = Controls(), queue.SimpleQueue[Controls]()
        self._pressed: list[str] = []  # since the last step, so that a short tap counts
        self._frame, self._next_step_at, self._last_request_at = 0, 0.0, 0.0
        self._scene: tuple[int, dict[str, Any]] = (-1, {})  # a frame, and its scene
        self._panel.start(seed, swap_sides=False)
        self._publish()

    def state(self, scenes: bool) -> dict[str, Any]:
        self._last_request_at = time.monotonic()
        return {key: value for key, value in self._state.items() if scenes or key != "scenes"}

    def post(self, controls: Controls) -> None:
        self._posted.put(controls)

    def curve(self) -> dict[str, Any]:
        return {"training": [], "evaluation": [], "metrics": []}

    def run(self, is_serving: Callable[[], bool], episodes: int | None) -> None:
        """Records while the server runs, or until `episodes` are saved."""
        while is_serving() and len(self._recorder) < (episodes or np.inf):
            began = time.monotonic()
            while not self._posted.empty():
                self._apply(self._posted.get())
            self._next_step_at = max(self._next_step_at, began - FRAME_SECONDS)
            is_live = not self._controls.paused and began - self._last_request_at < _UNWATCHED_SECONDS
            while is_live and self._next_step_at <= began and self._step():
                self._frame += 1
            self._publish()
            time.sleep(max(began + FRAME_SECONDS / 2 - time.monotonic(), 0.002))

    def _apply(self, posted: Controls) -> None:
        changes = posted.model_dump(include={"paused", "speed", "keys"}, exclude_unset=True)
        self._pressed += [key for key in changes.get("keys", ()) if key not in self._controls.keys]
        self._controls = self._controls.model_copy(update=changes)
        if posted.restart:
            self._recorder.discard_unfinished()
            self._start_next_episode()

    def _start_next_episode(self) -> None:
        self._seed, self._pressed, self._frame = self._seed + 1, [], self._frame + 1
        self._panel.start(self._seed, swap_sides=(self._seed - self._first_seed) % 2 == 1)

    def _step(self) -> bool:
        """Takes a step, or starts the next episode. Returns False if it has to wait for a key."""
        panel, runner = self._panel, self._panel.runner
        if panel.ended:
            self._start_next_episode()
            return True
        masks, down = runner.observations[self._behavior].mask, [*self._pressed, *self._controls.keys[::-1]]
        mask = None if masks is None else masks[runner.scored.argmax()]
        self._action, self._pressed = self._keyboard.action(down, mask), []
        is_forced = mask is not None and mask.sum() == len(self._branches)
        if self._action is None or not (runner.lengths[0] or down or is_forced):
            return False
        self._recorder.add(panel.step(sample=False))
        self._next_step_at += (self._dt + _ENDING_SECONDS * panel.ended) / self._controls.speed
        if panel.ended:
            files.write(self._output, self._recorder.arrays())
            info(f"Saved {self._output}: {self._recorder.summary()}.")
        return True

    def _publish(self) -> None:
        if self._scene[0] != self._frame:
            self._scene = self._frame, self._panel.scene()
        self._state = {
            **self._controls.model_dump(exclude={"advance", "restart"}),
            "name": self._output.name,
            "status": "recording",
            "env": None,
            "step": 0,
            "error": None,
            "kept": [],
            "frame": self._frame,
            "seed": self._seed,
            "keyboard": {
                "keys": self._keyboard.keys,
                "help": self._keyboard.help,
                "saved": self._recorder.summary(),
            },
            "seats": [describe(self._panel)],
            "scenes": [self._scene[1]],
        }
