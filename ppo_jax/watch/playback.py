"""The loop that plays the chosen models in real time.

It has the main thread, since some renderers work on no other. The server's thread only reads `state` and
posts `Controls`.
"""

import queue
import time
from collections.abc import Callable
from typing import Any

import psutil

from ppo_jax.config.schema import EnvConfig
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.episodes import actor_for, open_env, seconds_per_step
from ppo_jax.watch.models import ModelIndex
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.server import Controls

FRAME_SECONDS = 1 / 30
_REFRESH_SECONDS = 0.2
_UNWATCHED_SECONDS = 5.0  # after the last request, playing stops
_ABANDONED_SECONDS = 120.0  # with neither a trainer nor a request, the viewer of `train --watch` exits
_ENDING_SECONDS = 0.5  # an episode's last picture stays for this long


class PlaybackSession:
    def __init__(self, library: ModelIndex, settings: Callable[[OnnxPolicy], EnvConfig], seed: int) -> None:
        self._library, self._settings, self._seed = library, settings, seed
        self._controls, self._seats = Controls(), list[Panel]()
        self._posted: queue.SimpleQueue[Controls] = queue.SimpleQueue()
        self._frame, self._error, self._dt = 0, "", FRAME_SECONDS
        self._failed_with: Any = None
        self._env_id: str | None = None
        self._asked_at = time.monotonic()
        self._drawn_for = -_UNWATCHED_SECONDS  # when scenes were last asked for
        self._due = self._refreshed_at = 0.0
        self._scenes: tuple[Any, list[dict[str, Any]]] = (None, [])
        self._publish()

    def state(self, scenes: bool) -> dict[str, Any]:
        self._asked_at = time.monotonic()
        self._drawn_for = self._asked_at if scenes else self._drawn_for
        return {key: value for key, value in self._state.items() if scenes or key != "scenes"}

    def post(self, controls: Controls) -> None:
        self._asked_at = time.monotonic()
        self._posted.put(controls)

    def run(self, goes_on: Callable[[], bool], trainer: int | None) -> None:
        needed_at = time.monotonic()
        while goes_on() and time.monotonic() - max(needed_at, self._asked_at) < _ABANDONED_SECONDS:
            began = time.monotonic()
            if trainer is None or psutil.pid_exists(trainer):
                needed_at = began
            try:
                self._tick(began)
            except (UsageError, TrainingError) as error:
                self._error, self._failed_with = str(error), self._wishes()
            self._publish()
            pause = FRAME_SECONDS if began - self._asked_at < _UNWATCHED_SECONDS else _REFRESH_SECONDS
            time.sleep(max(began + pause - time.monotonic(), 0.005))

    def _wishes(self) -> Any:
        return [self._library.find(choice) for choice in self._controls.models]

    def _tick(self, now: float) -> None:
        while not self._posted.empty():
            self._obey(self._posted.get())
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            self.refresh()
        if (
            self._error
            or self._controls.paused
            or not self._seats
            or now - self._asked_at > _UNWATCHED_SECONDS
        ):
            self._due = now
            return
        # A machine that cannot keep up plays more slowly, and does not race to make up for it later.
        self._due = max(self._due, now - 4 * FRAME_SECONDS)
        while self._due <= now and time.monotonic() - now < FRAME_SECONDS:
            self._step()
            ended = all(seat.episode.ended for seat in self._seats)
            self._due += (self._dt + _ENDING_SECONDS * ended) / self._controls.speed

    def _obey(self, posted: Controls) -> None:
        before, given = self._controls, posted.model_dump(exclude_unset=True, exclude={"advance", "restart"})
        self._controls = before.model_copy(update=given)
        self._due = min(self._due, time.monotonic())
        if self._library.focus(posted.behavior) or self._controls.models != before.models or posted.restart:
            self._failed_with = None
            self.refresh()
            self._begin()
        if posted.advance and self._seats:
            self._step()

    def refresh(self) -> None:
        """Seats the models that the choices now stand for. One that was pruned plays on from memory."""
        self._library.refresh()
        if (wishes := self._wishes()) == self._failed_with:
            return
        restart, self._error, self._failed_with = bool(self._error), "", None
        while len(self._seats) > len(wishes):
            self._seats.pop().env.close()
        for place, model in enumerate(wishes):
            seat = self._seats[place] if place < len(self._seats) else None
            if not model or (seat and seat.model == model) or not (policy := self._library.load(model)):
                continue
            if not seat and place != len(self._seats):
                continue
            env = seat.env if seat else open_env(policy, self._settings(policy), pictures=True)
            try:
                actor = actor_for(env, self._library.source, policy, None, self._seed)
            except UsageError:
                if model.path.exists():
                    raise
                continue  # it was pruned before the other behaviors' models were read
            if seat:
                seat.model, seat.actor = model, actor
                restart |= actor is not policy or "memory" in policy.inputs  # the old memory means nothing
            else:
                self._seats.append(seat := Panel(env, model, actor))
                seat.begin(self._seed)
                self._dt, self._env_id, restart = (
                    seconds_per_step(policy, env),
                    policy.metadata.get("env_id"),
                    True,
                )
        if restart:
            self._begin()
            self._publish()

    def _begin(self) -> None:
        for seat in self._seats:
            seat.begin(self._seed)
        self._frame += 1

    def _step(self) -> None:
        if all(seat.episode.ended for seat in self._seats):
            self._seed += 1
            return self._begin()
        for seat in (seat for seat in self._seats if not seat.episode.ended):
            seat.step(self._controls.sample)
        self._frame += 1

    def _publish(self) -> None:
        library, seats = self._library, self._seats
        if self._scenes[0] != self._frame and time.monotonic() - self._drawn_for < 1:
            self._scenes = self._frame, [seat.scene() for seat in seats]
        kept, best = {model.step for model in library.models}, library.find("best")
        self._state = {
            **self._controls.model_dump(exclude={"advance", "restart", "keys"}),
            **library.facts,
            "env": self._env_id,
            "step": seats[0].model.step if seats else None,
            "frame": self._frame,
            "seed": self._seed,
            "error": self._error or None,
            "kept": [
                {"step": model.step, "score": model.score, "best": model is best and model.score is not None}
                for model in library.models
            ],
            "seats": [seat.numbers() | {"pruned": seat.model.step not in kept} for seat in seats],
            "scenes": self._scenes[1],
        }
