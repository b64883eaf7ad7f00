"""The viewer with a person at the keyboard, whose episodes are saved as demonstrations."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from ppo_jax import spaces
from ppo_jax.demos import files, functions
from ppo_jax.demos.keyboard import Keyboard
from ppo_jax.demos.recorder import DemoRecorder
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.errors import UsageError
from ppo_jax.inference.video import seconds_per_step
from ppo_jax.utils.console import info
from ppo_jax.watch.moves import Moves, can_be_played
from ppo_jax.watch.observation import observation_blocks
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.playback import FRAME_SECONDS
from ppo_jax.watch.server import Controls, Inbox

_ENDING_SECONDS = 1.0  # an episode's last picture stays for this long
_UNWATCHED_SECONDS = 1.0  # after the last request, playing stops


class RecordingSession:
    """The `ViewerSession` of `record keyboard`.

    An episode begins with a key press, and is on the disk once it ends. In a turn-based game each move
    takes a press of its own, or a click.
    """

    def __init__(
        self, env: HostEnv, behavior: str | None, keys: Mapping[str, object] | None, output: Path, seed: int
    ) -> None:
        behavior = functions.recorded_behavior(env.info, behavior)
        self._space = env.info.specs[behavior].action_space
        self._keyboard = Keyboard(self._space, keys)
        self._down: list[str] = []  # the keys of the present step
        self._random = np.random.default_rng(seed)
        players = functions.function_players(env.info, behavior, self._choose_action, seed, two_sided=True)
        self._panel = Panel(env, 0, players, seed)
        self._recorder = DemoRecorder()
        self._moves = Moves(env.info, behavior) if can_be_played(env.info, behavior) else None
        self._clicked: object = None  # the action of a move that has yet to be played
        self._output, self._dt = output, 0 if self._moves else seconds_per_step(env)
        self._first_seed = self._seed = seed
        self._controls, self.inbox, self.open_pages = Controls(), Inbox(), 0
        self._pressed: list[str] = []  # since the last step, so that a short tap counts
        self._frame, self._next_step_at, self._last_request_at = 0, 0.0, 0.0
        self._scene: tuple[int, dict[str, object]] = (-1, {})  # a frame, and its scene
        self._offer_moves()
        self._publish()

    def state(self, scenes: bool) -> dict[str, object]:
        self._last_request_at = time.monotonic()
        return {key: value for key, value in self._state.items() if scenes or key != "scenes"}

    def curve(self) -> dict[str, object]:
        return {"training": [], "evaluation": [], "metrics": []}

    def run(self, is_serving: Callable[[], bool], episodes: int | None) -> None:
        """Records while the server runs, or until `episodes` are saved."""
        wanted = episodes or np.inf
        while is_serving() and len(self._recorder) < wanted:
            began = time.monotonic()
            for posted in self.inbox.take_all():
                self._apply(posted)
            self._next_step_at = max(self._next_step_at, began - FRAME_SECONDS)
            is_live = not self._controls.paused and began - self._last_request_at < _UNWATCHED_SECONDS
            while is_live and self._next_step_at <= began and len(self._recorder) < wanted and self._step():
                self._frame += 1
            self._publish()
            time.sleep(max(began + FRAME_SECONDS / 2 - time.monotonic(), 0.002))

    def _apply(self, posted: Controls) -> None:
        changes = posted.model_dump(include={"paused", "speed", "keys"}, exclude_unset=True)
        self._pressed += [key for key in changes.get("keys", ()) if key not in self._controls.keys]
        self._controls = self._controls.model_copy(update=changes)
        if posted.move and self._moves:
            with contextlib.suppress(UsageError):
                self._clicked = spaces.unflatten(self._space, self._moves.accept(posted.move), "action")
        if posted.restart:
            self._recorder.discard_unfinished()
            self._start_next_episode()

    def _start_next_episode(self) -> None:
        self._seed, self._pressed, self._frame = self._seed + 1, [], self._frame + 1
        self._panel.start(self._seed, swap_sides=(self._seed - self._first_seed) % 2 == 1)
        self._offer_moves()

    def _offer_moves(self) -> None:
        self._clicked, runner = None, self._panel.runner
        if not self._moves:
            return
        self._moves.withdraw()
        if (slot := runner.deciding_slot()) is not None:
            self._moves.offer(None if runner.buffers.mask is None else runner.buffers.mask[slot])

    def _step(self) -> bool:
        """Takes a step, or starts the next episode. Returns False if it has to wait for a key."""
        panel, runner = self._panel, self._panel.runner
        if panel.ended:
            self._start_next_episode()
            return True
        held = [] if self._moves else self._controls.keys[::-1]
        self._down, self._pressed = [*self._pressed, *held], []
        if (slot := runner.deciding_slot()) is not None and self._clicked is None:
            mask = None if runner.buffers.mask is None else runner.buffers.mask[slot]
            is_forced = mask is not None and mask.sum() == len(spaces.branches(self._space))
            may_begin = runner.tracker.now or self._down or is_forced
            if not may_begin or self._keyboard.action(self._down, mask) is None:
                return False
        ended = panel.step()
        self._recorder.add(runner, ended)
        self._offer_moves()
        self._next_step_at += (self._dt + _ENDING_SECONDS * panel.ended) / self._controls.speed
        if ended:
            files.write(self._output, self._recorder.arrays())
            info(f"Saved {self._output}: {self._recorder.summary()}.")
        return True

    def _choose_action(self, obs: object, mask: np.ndarray | None) -> object:
        """Returns the keys' action. An agent beside the shown one acts at random if it may not take that."""
        if self._clicked is not None:
            return self._clicked
        if (action := self._keyboard.action(self._down, mask)) is not None:
            return action
        drawn = spaces.random_action(spaces.leaves(self._space, "action"), mask, self._random)
        return spaces.unflatten(self._space, drawn, "action")

    def _new_scene(self) -> dict[str, object]:
        """In a turn-based game it stays during the others' turns, whose pictures may show their cards."""
        runner, slot = self._panel.runner, self._panel.runner.deciding_slot()
        if not self._moves:
            return self._panel.scene()
        if slot is None and not runner.is_finished:
            return self._scene[1]
        if "picture" in (scene := self._panel.scene()):
            return scene
        blocks = [] if slot is None else observation_blocks(runner.buffers.obs, slot)
        return {"observation": blocks, "note": scene["note"]}

    def _publish(self) -> None:
        if self._scene[0] != self._frame:
            self._scene = self._frame, self._new_scene()
        self._state = {
            **self._controls.model_dump(exclude={"advance", "restart", "move"}),
            "name": self._output.name,
            "status": "recording",
            "env": None,
            "step": 0,
            "error": None,
            "kept": [],
            "controls_taken": self.inbox.taken,
            "frame": self._frame,
            "seed": self._seed,
            "keyboard": {
                "keys": self._keyboard.keys,
                "help": self._keyboard.help,
                "saved": self._recorder.summary(),
            },
            "seats": [self._panel.describe() | {"moves": self._moves and self._moves.describe()}],
            "scenes": [self._scene[1]],
        }
