"""Plays the chosen models in real time, and owns all that the page shows.

It has the main thread, since some renderers work on no other. The server's thread only reads `state` and
posts `Controls`.
"""

import time
from collections.abc import Callable
from typing import Any

import psutil

from ppo_jax.config.schema import EnvConfig
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.watch.agents import Agent
from ppo_jax.watch.curve import CurveChoice, CurveReader
from ppo_jax.watch.models import ModelFile, ModelIndex
from ppo_jax.watch.panels import Panels
from ppo_jax.watch.server import Controls, Inbox

FRAME_SECONDS = 1 / 30
_REFRESH_SECONDS = 0.2
_UNWATCHED_SECONDS = 5.0  # after the last request, playing stops
_ABANDONED_SECONDS = 120.0  # with neither a trainer nor a page, the viewer of `train --watch` exits
_ENDING_SECONDS = 0.5  # an episode's last picture stays for this long
_EVENTS = ("advance", "restart", "move")  # the controls that happen once, and are not kept


class PlaybackSession:
    """The `ViewerSession` of `watch`. Its arguments are those of `Panels`."""

    def __init__(self, index: ModelIndex, settings: Callable[[OnnxPolicy], EnvConfig], seed: int) -> None:
        self._index = index
        self._panels = Panels(index, settings, seed)
        self._curve = CurveReader(index.source)
        self._controls, self.inbox, self.open_pages = Controls(), Inbox(), 0
        self._run_id = index.facts.get("run_id")
        self._error = self._notice = ""  # what stops the playing, and what has changed by itself
        self._failed_models: list[ModelFile | None] | None = None  # not tried again until the choice changes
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
        state = self._state
        return self._curve.read(
            CurveChoice(state["behavior"], tuple(state.get("behaviors", ())), state["metric"])
        )

    def run(self, is_serving: Callable[[], bool], trainer_pid: int | None) -> None:
        """Plays while the server runs. With a `trainer_pid`, it also ends once that and the page are gone."""
        needed_at = time.monotonic()
        while is_serving() and time.monotonic() - max(needed_at, self._last_request_at) < _ABANDONED_SECONDS:
            began = time.monotonic()
            if trainer_pid is None or self.open_pages or psutil.pid_exists(trainer_pid):
                needed_at = began
            try:
                self._tick(began)
            except (UsageError, TrainingError) as error:
                self._error, self._failed_models = str(error), self._chosen_models()
                self._panels.close()
            self._publish()
            pause = FRAME_SECONDS if self._is_watched(began) else _REFRESH_SECONDS
            time.sleep(max(began + pause - time.monotonic(), 0.005))

    def close(self) -> None:
        self._panels.close()

    def _is_watched(self, now: float) -> bool:
        """Returns whether the page is open, or a game's own window may be."""
        return now - self._last_request_at < _UNWATCHED_SECONDS or self._panels.keeps_own_pace

    def _chosen_models(self) -> list[ModelFile | None]:
        return [self._index.find(choice) for choice in self._controls.models]

    def _tick(self, now: float) -> None:
        for posted in self.inbox.take_all():
            self._last_request_at = now
            self._apply(posted)
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            self.refresh()
        if (duel := self._panels.duel) and duel.is_models_turn and self._is_watched(now):
            duel.advance(FRAME_SECONDS)
            self._panels.frame += 1
        if duel or self._controls.paused or not self._panels or not self._is_watched(now):
            self._next_step_at = now
            return
        # A machine that cannot keep up plays more slowly, and does not race to make up for it later.
        self._next_step_at = max(self._next_step_at, now - 4 * FRAME_SECONDS)
        while self._panels and self._next_step_at <= now and time.monotonic() - now < FRAME_SECONDS:
            self._step()
            self._next_step_at += (
                self._panels.dt + _ENDING_SECONDS * self._panels.ended
            ) / self._controls.speed

    def _apply(self, posted: Controls) -> None:
        before = self._controls
        changes = {key: getattr(posted, key) for key in posted.model_fields_set - {*_EVENTS, "behavior"}}
        self._controls = self._controls.model_copy(update=changes)
        self._next_step_at = min(self._next_step_at, time.monotonic())
        self._check_side()
        has_other_behavior = self._index.select_behavior(posted.behavior)
        has_other_models = has_other_behavior or self._controls.models != before.models
        if has_other_behavior and "agent" not in changes:
            self._controls.agent = None
        if (agent := self._controls.agent) != before.agent:
            self._panels.show_agent(Agent(agent.behavior, agent.slot) if agent else None)
        has_other_rules = (self._controls.sample, self._controls.side) != (before.sample, before.side)
        if plays_otherwise := has_other_models or has_other_rules:
            self._panels.forget_results()
        if plays_otherwise or posted.restart:
            self._failed_models, self._notice = None, ""
            self._index.refresh()
            self._replace_pruned_choices(playing=[] if has_other_behavior else self._panels.steps)
            self.refresh(restart=True)
        if duel := self._panels.duel:
            if posted.move:
                duel.play(posted.move)
                self._panels.frame += 1
        elif posted.advance and self._panels:
            self._step()

    def _check_side(self) -> None:
        """Drops a side that the env lacks. A person meets one model, so none plays beside it."""
        if self._panels and self._controls.side not in self._panels.sides:
            self._controls.side = None
        if self._controls.side:
            self._controls.models = self._controls.models[:1]

    def _replace_pruned_choices(self, playing: list[int]) -> None:
        """Chooses the nearest model in place of one that is neither on the disk nor in its panel."""
        choices, steps = list(self._controls.models), [model.step for model in self._index.models]
        for position, choice in enumerate(choices):
            if (
                isinstance(choice, int)
                and steps
                and choice not in (*steps, *playing[position : position + 1])
            ):
                choices[position] = nearest = min((abs(step - choice), step) for step in steps)[1]
                self._notice = f"The run no longer has step {choice:,}, so step {nearest:,} plays."
        self._controls = self._controls.model_copy(update={"models": choices})

    def refresh(self, restart: bool = False) -> None:
        """Follows the run. Newer models take over at once where that is harmless, and else at a restart."""
        self._index.refresh()
        self._follow_folder()
        if (models := self._chosen_models()) == self._failed_models:
            return
        self._error, self._failed_models, panels = "", None, self._panels
        env_settings = panels.env_settings
        switch = restart or (panels.can_switch_in_episode and not self._controls.paused)
        if panels.show(models, switch) or restart:
            self._check_side()
            panels.start(self._controls.sample, self._controls.side)
            self._publish()
        if env_settings and panels.env_settings not in (None, env_settings):
            self._notice = (
                f"Step {max(panels.steps):,} was trained with other env settings, and the env now has those."
            )

    def _follow_folder(self) -> None:
        """Drops what was playing, if the folder no longer holds that run."""
        if (run_id := self._index.facts.get("run_id")) != self._run_id:
            has_shown_a_run, self._run_id = bool(self._panels.env_id), run_id
            self._panels.close()
            if has_shown_a_run:
                self._controls = self._controls.model_copy(update={"models": ["latest"], "side": None})
                self._panels.outcomes.clear()
                self._notice = (
                    "The run in this folder was replaced, and the page follows the new one." * bool(run_id)
                )

    def _step(self) -> None:
        if self._panels.ended:
            self._panels.seed += 1
            self.refresh(restart=True)
        else:
            self._panels.step()

    def _publish(self) -> None:
        """Replaces the state that the server's thread reads, as a whole."""
        index, panels = self._index, self._panels
        if self._scenes[0] != panels.frame and time.monotonic() - self._scenes_asked_at < 1:
            self._scenes = panels.frame, panels.scenes()
        self._state = {
            **self._controls.model_dump(exclude={*_EVENTS, "keys"}),
            **index.facts,
            "env": panels.env_id if panels else None,
            "is_game": panels.keeps_own_pace,
            "sides": list(panels.sides),
            "step": panels.steps[0] if panels else None,
            "controls_taken": self.inbox.taken,
            "frame": panels.frame,
            "seed": panels.seed,
            "error": self._error or None,
            "notice": self._notice or None,
            "kept": [index.describe(model.step) for model in index.models],
            "seats": panels.seats(),
            "scenes": self._scenes[1],
        }
