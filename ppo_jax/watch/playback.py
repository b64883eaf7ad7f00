"""This module holds the loop that plays the chosen models in real time.

It has the main thread, since some renderers work on no other. The server's thread only reads `state` and
posts `Controls`.
"""

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

import psutil

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.batched.vector import NotSingle
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.envs import open_episode_env
from ppo_jax.inference.players import model_players, policies_by_behavior
from ppo_jax.inference.video import seconds_per_step
from ppo_jax.watch.batched_panel import BatchedPanel
from ppo_jax.watch.models import ModelFile, ModelIndex
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.server import Controls

FRAME_SECONDS = 1 / 30
_REFRESH_SECONDS = 0.2
_UNWATCHED_SECONDS = 5.0  # after the last request, playing stops
_ABANDONED_SECONDS = 120.0  # with neither a trainer nor a request, the viewer of `train --watch` exits
_ENDING_SECONDS = 0.5  # an episode's last picture stays for this long


class PlaybackSession:
    """A PlaybackSession is the `ViewerSession` of `watch`. It plays one or two models on the same seed.

    Args:
        settings: Returns the env that a policy is played in.
        seed: That of the first episode. Each later one adds 1.
    """

    def __init__(self, index: ModelIndex, settings: Callable[[OnnxPolicy], EnvConfig], seed: int) -> None:
        self._index, self._settings = index, settings
        self._first_seed = self._seed = seed
        self._controls, self._panels = Controls(), list[Panel | BatchedPanel]()
        self._posted: queue.SimpleQueue[Controls] = queue.SimpleQueue()
        self._frame, self._error, self._dt = 0, "", FRAME_SECONDS
        self._failed_models: list[ModelFile | None] | None = None  # not tried again until the choice changes
        self._env_id: str | None = None
        self._last_request_at = time.monotonic()
        self._scenes_asked_at = -_UNWATCHED_SECONDS
        self._next_step_at = self._refreshed_at = 0.0
        self._scenes: tuple[int | None, list[dict[str, Any]]] = (None, [])  # a frame, and its scenes
        self._publish()

    def state(self, scenes: bool) -> dict[str, Any]:
        self._last_request_at = time.monotonic()
        self._scenes_asked_at = self._last_request_at if scenes else self._scenes_asked_at
        return {key: value for key, value in self._state.items() if scenes or key != "scenes"}

    def curve(self) -> dict[str, Any]:
        return self._index.curve()

    def post(self, controls: Controls) -> None:
        self._last_request_at = time.monotonic()
        self._posted.put(controls)

    def run(self, is_serving: Callable[[], bool], trainer_pid: int | None) -> None:
        """Plays while the server runs. With a `trainer_pid`, it also ends once that and the page are gone."""
        needed_at = time.monotonic()
        while is_serving() and time.monotonic() - max(needed_at, self._last_request_at) < _ABANDONED_SECONDS:
            began = time.monotonic()
            if trainer_pid is None or psutil.pid_exists(trainer_pid):
                needed_at = began
            try:
                self._tick(began)
            except (UsageError, TrainingError) as error:
                self._error, self._failed_models = str(error), self._chosen_models()
            self._publish()
            pause = FRAME_SECONDS if self._is_watched(began) else _REFRESH_SECONDS
            time.sleep(max(began + pause - time.monotonic(), 0.005))

    def close(self) -> None:
        while self._panels:
            self._panels.pop().env.close()

    def _is_watched(self, now: float) -> bool:
        """Returns whether the page is open, or a game's own window may be."""
        return now - self._last_request_at < _UNWATCHED_SECONDS or any(
            panel.is_game for panel in self._panels
        )

    def _chosen_models(self) -> list[ModelFile | None]:
        return [self._index.find(choice) for choice in self._controls.models]

    def _tick(self, now: float) -> None:
        while not self._posted.empty():
            self._apply(self._posted.get())
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            self.refresh()
        if self._error or self._controls.paused or not self._panels or not self._is_watched(now):
            self._next_step_at = now
            return
        # A machine that cannot keep up plays more slowly, and does not race to make up for it later.
        self._next_step_at = max(self._next_step_at, now - 4 * FRAME_SECONDS)
        while self._next_step_at <= now and time.monotonic() - now < FRAME_SECONDS:
            self._step()
            ended = all(panel.ended for panel in self._panels)
            self._next_step_at += (self._dt + _ENDING_SECONDS * ended) / self._controls.speed

    def _apply(self, posted: Controls) -> None:
        previous_models = self._controls.models
        changes = posted.model_dump(exclude_unset=True, exclude={"advance", "restart"})
        self._controls = self._controls.model_copy(update=changes)
        self._next_step_at = min(self._next_step_at, time.monotonic())
        if (
            self._index.select_behavior(posted.behavior)
            or self._controls.models != previous_models
            or posted.restart
        ):
            self._failed_models = None
            self.refresh()
            self._start_episode()
        if posted.advance and self._panels:
            self._step()

    def refresh(self) -> None:
        """Loads the models that the controls now stand for. One that was pruned plays on from memory."""
        self._index.refresh()
        if (models := self._chosen_models()) == self._failed_models:
            return
        restart, self._error, self._failed_models = bool(self._error), "", None
        while len(self._panels) > len(models):
            self._panels.pop().env.close()
        for position, model in enumerate(models):
            if model and position <= len(self._panels):
                restart |= self._show(model, position)
        if restart:
            self._start_episode()
            self._publish()

    def _show(self, model: ModelFile, position: int) -> bool:
        """Puts a model in a panel, which may be a new one. Returns whether the episode must restart."""
        panel = self._panels[position] if position < len(self._panels) else None
        if (panel and panel.model == model) or not (policy := self._index.load(model)):
            return False
        if isinstance(panel, BatchedPanel):
            with contextlib.suppress(
                UsageError
            ):  # it was pruned before the other behaviors' models were read
                panel.play(model, policies_by_behavior(self._index.source, policy))
            return False
        try:
            env = panel.env if panel else open_episode_env(self._settings(policy), render=True)
        except NotSingle:
            policies = policies_by_behavior(self._index.source, policy)
            self._panels.append(added := BatchedPanel(self._settings(policy), model, policies, self._seed))
            self._dt, self._env_id = 0 if added.is_game else FRAME_SECONDS, policy.metadata.get("env_id")
            return True
        try:
            players = model_players(env, self._index.source, policy, self._seed)
        except UsageError:
            if not panel:
                env.close()
            if model.path.exists():
                raise
            return False  # it was pruned before the other behaviors' models were read
        if panel:
            panel.model, panel.runner.players = model, players
            # The new model lacks the old one's memory, and with several agents any of them may have had one.
            return bool(env.splitter.agent_spec) or "memory" in policy.inputs
        self._panels.append(Panel(env, model, players))
        self._dt, self._env_id = seconds_per_step(env, policy), policy.metadata.get("env_id")
        return True

    def _start_episode(self) -> None:
        for panel in self._panels:
            panel.start(self._seed, swap_sides=(self._seed - self._first_seed) % 2 == 1)
        self._frame += 1

    def _step(self) -> None:
        if all(panel.ended for panel in self._panels):
            self._seed += 1
            return self._start_episode()
        for panel in self._panels:
            if not panel.ended:
                panel.step(self._controls.sample)
        self._frame += 1

    def _publish(self) -> None:
        """Replaces the state that the server's thread reads, as a whole."""
        index, panels = self._index, self._panels
        if self._scenes[0] != self._frame and time.monotonic() - self._scenes_asked_at < 1:
            self._scenes = self._frame, [panel.scene() for panel in panels]
        kept, best = {model.step for model in index.models}, index.find("best")
        self._state = {
            **self._controls.model_dump(exclude={"advance", "restart", "keys"}),
            **index.facts,
            "env": self._env_id,
            "step": panels[0].model.step if panels else None,
            "frame": self._frame,
            "seed": self._seed,
            "error": self._error or None,
            "kept": [
                {"step": model.step, "score": model.score, "best": model is best and model.score is not None}
                for model in index.models
            ],
            "seats": [panel.numbers() | {"pruned": panel.model.step not in kept} for panel in panels],
            "scenes": self._scenes[1],
        }
