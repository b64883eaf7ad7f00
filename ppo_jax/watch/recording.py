"""The viewer with a person at the controls, whose episodes are saved as demonstrations."""

import queue
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.demos import files, players
from ppo_jax.demos.recorder import DemoRecorder
from ppo_jax.inference.actors import MultiAgentActor
from ppo_jax.inference.episodes import seconds_per_step
from ppo_jax.utils.console import info
from ppo_jax.watch.models import Model
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.playback import FRAME_SECONDS
from ppo_jax.watch.server import Controls

_ENDING_SECONDS = 1.0
_UNWATCHED_SECONDS = 1.0


class RecordingSession:
    """Serves the page as a `Theater` does. An episode begins with a key, and is on the disk once it ends."""

    def __init__(
        self,
        env: gymnasium.Env,
        behavior: str | None,
        keys: Mapping[str, Any] | None,
        output: Path,
        seed: int,
    ) -> None:
        self._name, spec = players.focus_of(env, behavior)
        self._keyboard, self._branches = (
            players.Keyboard(spec.action_space, keys),
            spaces.branches(spec.action_space),
        )
        self._action: Any = None
        self._actor = players.scripted(env, behavior, lambda obs, mask: self._action, seed, two_sided=True)
        self._seat, self._tape = (
            Panel(env, Model(output, 0), self._actor),
            DemoRecorder(env, self._name, False),
        )
        self._output, self._seed, self._dt = output, seed, seconds_per_step(None, env)
        self._controls, self._posted = Controls(), queue.SimpleQueue[Controls]()
        self._pressed: list[str] = []  # since the last step, so that a short tap counts
        self._frame, self._due, self._asked_at = 0, 0.0, 0.0
        self._scene: tuple[int, dict[str, Any]] = (-1, {})
        self._seat.begin(seed)
        self._publish()

    def state(self, scenes: bool) -> dict[str, Any]:
        self._asked_at = time.monotonic()
        return {key: value for key, value in self._state.items() if scenes or key != "scenes"}

    def post(self, controls: Controls) -> None:
        self._posted.put(controls)

    def curve(self) -> dict[str, Any]:
        return {"training": [], "evaluation": []}

    def run(self, goes_on: Callable[[], bool], episodes: int | None) -> None:
        while goes_on() and len(self._tape) < (episodes or np.inf):
            began = time.monotonic()
            while not self._posted.empty():
                self._obey(self._posted.get())
            self._due = max(self._due, began - FRAME_SECONDS)
            is_live = not self._controls.paused and began - self._asked_at < _UNWATCHED_SECONDS
            while is_live and self._due <= began and self._step():
                self._frame += 1
            self._publish()
            time.sleep(max(began + FRAME_SECONDS / 2 - time.monotonic(), 0.002))

    def _obey(self, posted: Controls) -> None:
        given = posted.model_dump(include={"paused", "speed", "keys"}, exclude_unset=True)
        self._pressed += [key for key in given.get("keys", ()) if key not in self._controls.keys]
        self._controls = self._controls.model_copy(update=given)
        if posted.restart:
            self._tape.end(keep=False)
            self._begin()

    def _begin(self) -> None:
        self._seed, self._pressed, self._frame = self._seed + 1, [], self._frame + 1
        self._seat.begin(self._seed)

    def _step(self) -> bool:
        episode, actor = self._seat.episode, self._actor
        if episode.ended:
            self._begin()
            return True
        mask, down = episode.mask, [*self._pressed, *self._controls.keys[::-1]]
        if isinstance(actor, MultiAgentActor):
            own = episode.obs[actor.focus]
            mask = own["mask"][actor.ours.argmax()] > 0 if "mask" in own else None
        self._action, self._pressed = self._keyboard.action(down, mask), []
        is_forced = mask is not None and mask.sum() == len(self._branches)
        if self._action is None or not (episode.length or down or is_forced):
            return False
        self._tape.add(self._seat.step(False), actor)
        self._due += (self._dt + _ENDING_SECONDS * episode.ended) / self._controls.speed
        if episode.ended:
            self._tape.end()
            files.write(self._output, self._tape.arrays())
            info(f"Saved {self._output}: {self._tape.summary()}.")
        return True

    def _publish(self) -> None:
        if self._scene[0] != self._frame:
            self._scene = self._frame, self._seat.scene()
        self._state = {
            **self._controls.model_dump(exclude={"advance", "restart"}),
            **{
                "name": self._output.name,
                "status": "recording",
                "env": None,
                "step": 0,
                "error": None,
                "kept": [],
            },
            "frame": self._frame,
            "seed": self._seed,
            "keyboard": {
                "keys": self._keyboard.keys,
                "help": self._keyboard.help,
                "saved": self._tape.summary(),
            },
            "seats": [self._seat.numbers()],
            "scenes": [self._scene[1]],
        }
