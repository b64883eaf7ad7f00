"""Steps Gymnasium envs one after another in this process, which is the trainer's or a worker."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.adapters.atari_wrappers import RawScore
from ppo_jax.envs.adapters.copies.commands import (
    IDLE,
    NOT_BUSY,
    REMAKE,
    RESET,
    RESTART,
    RETRY,
    STEP,
    SharedBuffers,
    half_of,
)
from ppo_jax.envs.adapters.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import (
    NON_FINITE_REWARD,
    EnvError,
    NotFinite,
    can_write,
    check_leaf,
    checked_obs,
    checked_reset,
    checked_reward,
    checked_step,
    obs_leaves,
)
from ppo_jax.envs.host.guard import Guard
from ppo_jax.envs.host.metrics import AGENT_INFOS, NESTED, MetricRecorder, MetricReport
from ppo_jax.envs.metrics import SUCCESS, Reductions


class Answer(NamedTuple):
    """What some envs have to say of their commands, beside what is in the buffers."""

    metrics: MetricReport
    failures: list[EnvError]


class EnvSlice:
    """Holds the envs of some consecutive rows of `buffers`, and carries out their commands.

    Args:
        metrics: The setting `env.metrics`.
        defers_reset: An env that ends is reset at the next step, so that its last state can be drawn.
    """

    def __init__(
        self,
        buffers: SharedBuffers,
        rows: range,
        metrics: Reductions | None = None,
        defers_reset: bool = False,
    ) -> None:
        self._buffers, self._rows, self._defers_reset = buffers, rows, defers_reset
        self._recorder = MetricRecorder(metrics or {})
        self.envs: list[gymnasium.Env] = []
        self._mask_methods: dict[int, masks.MaskMethod | None] = {}
        self._raw_scores: dict[int, RawScore] = {}
        self._spec, own = buffers.layout.spec, slice(rows.start, rows.stop)
        self._commands = buffers.command[own]
        # A memoryview takes a single number in half the time that an array does.
        scalars = (buffers.busy_row, buffers.reward, buffers.terminated, buffers.truncated, buffers.done)
        self._scalars: tuple[Any, ...] = tuple(array.data for array in scalars)
        # The buffer of an observation that is one array, with the dtype and shape that need no look.
        whole = buffers.obs.get("obs")
        self._plain_obs: tuple[Any, ...] = (
            (None, None, None) if whole is None else (whole, whole.dtype, whole.shape[1:])
        )
        # An env gets its action in the dtype in which its space would sample it.
        self._actions = {
            name: (buffers.actions[name][own], leaf.dtype)
            for name, leaf in buffers.layout.action_leaves.items()
        }

    def make_envs(self, make: Callable[[], gymnasium.Env]) -> None:
        self._make = make
        for row in self._rows:
            self._buffers.busy_row[self._rows.start] = row
            self.envs.append(self._made(row))
        self._buffers.busy_row[self._rows.start] = NOT_BUSY

    def _made(self, row: int) -> gymnasium.Env:
        env = self._make()
        if self._buffers.layout.has_own_score:
            self._raw_scores[row] = RawScore.inside(env)
        return env

    def answer(
        self, guard: Callable[[Callable[[], None]], None], half: int | None = None, after: int = NOT_BUSY
    ) -> Answer | None:
        """Calls `run`, and goes on past each env that fails. `guard` turns that into an `EnvError`."""
        failures = []
        while True:
            try:
                guard(self.run if half is None and after < 0 else functools.partial(self.run, half, after))
                break
            except EnvError as failure:
                failures.append(failure)
                after = failure.row
        self._buffers.busy_row[self._rows.start] = NOT_BUSY
        return (
            Answer(self._recorder.take_report(), failures) if failures or self._recorder.has_report else None
        )

    def run(self, half: int | None = None, after: int = NOT_BUSY) -> None:
        """Carries out each env's command. It runs for every step, so it looks up as little as it can.

        Args:
            half: Leaves out the envs that are not in this half: see `half_of`.
            after: Leaves out those up to this row.
        """
        commands = self._commands.tolist()
        if half is not None:
            for row in half_of(self._rows, 1 - half):
                commands[row - self._rows.start] = IDLE
        first, masked, raw_scores = self._rows.start, self._spec.masked, self._raw_scores
        busy_row, rewards, terminations, truncations, dones = self._scalars
        plain_obs, obs_dtype, obs_shape = self._plain_obs
        recorder, declares_metrics = self._recorder, self._recorder.declared
        # Not strict, since reading past the end of an array raises, which takes as long as an env's checks.
        for row, env, command, action in zip(self._rows, self.envs, commands, self._nested_actions()):  # noqa: B905
            if command <= IDLE or row <= after:
                continue
            busy_row[first] = row
            if command != STEP:
                self._start_episode(row, env, command)
                continue
            result = env.step(action)
            if type(result) is not tuple or len(result) != 5:
                result = checked_step(result)
            obs, reward, terminated, truncated, info = result
            rewards[row] = reward if isinstance(reward, float) else checked_reward(reward)
            if raw_scores:
                self._buffers.score[row] = raw_scores[row].take()
            if info and (declares_metrics or SUCCESS in info or NESTED in info or AGENT_INFOS in info):
                recorder.add(row, info)
            if terminated or truncated:
                terminations[row], truncations[row] = bool(terminated), not terminated
                self._end_episode(row, env, obs)
                continue
            terminations[row] = truncations[row] = dones[row] = False
            if type(obs) is np.ndarray and obs.dtype is obs_dtype and obs.shape == obs_shape:
                plain_obs[row] = obs
            else:
                self._write_obs(row, obs)
            if masked:
                self._write_mask(row, obs, info)

    def _start_episode(self, row: int, env: gymnasium.Env, command: int) -> None:
        if command == RESTART:
            self._recorder.end(row)
        self._recorder.discard(row)
        if command not in (RETRY, REMAKE):
            self._buffers.clear_outcome(slice(row, row + 1))
        if command == REMAKE:
            self._buffers.episode_steps[row] = 0
            with contextlib.suppress(Exception):  # it has failed already
                env.close()
            env = self.envs[row - self._rows.start] = self._made(row)
        self._reset(row, env)
        self._buffers.command[row], self._buffers.decides[row] = STEP, True

    def _end_episode(self, row: int, env: gymnasium.Env, last_obs: Any) -> None:
        buffers, raw_score = self._buffers, self._raw_scores.get(row)
        if not math.isfinite(buffers.reward[row]):  # found here, while the seed is still this episode's
            raise NotFinite(NON_FINITE_REWARD)
        if buffers.truncated[row]:
            for name, value in checked_obs(self._spec.observation_space, last_obs).items():
                buffers.final_obs[name][row] = value
        buffers.advance_seed(row)
        # A wrapper may end an Atari episode at a lost life, and go on with the game at its reset.
        lost_life = raw_score is not None and buffers.terminated[row] and not raw_score.has_ended
        buffers.done[row] = not lost_life
        if not lost_life:
            self._recorder.end(row)
        if self._defers_reset and not lost_life:
            buffers.command[row], buffers.decides[row] = RESET, False
        else:
            self._reset(row, env)
        if lost_life and self._raw_scores[row].has_ended:
            buffers.done[row] = True
            self._recorder.end(row)

    def close(self) -> None:
        while self.envs:
            # Whatever went wrong with an env has been reported, and training is saved or lost already.
            with contextlib.suppress(Exception):
                self.envs.pop().close()

    def _nested_actions(self) -> Iterable[Any]:
        """Returns each env's action as a copy, since an env may keep or change it."""
        if whole := self._actions.get("action"):
            return whole[0].astype(whole[1])
        flat = {name: view.astype(dtype) for name, (view, dtype) in self._actions.items()}
        space = self._spec.action_space
        return [
            spaces.unflatten(space, {name: array[i] for name, array in flat.items()}, "action")
            for i in range(len(self._rows))
        ]

    def _reset(self, row: int, env: gymnasium.Env) -> None:
        buffers = self._buffers
        buffers.episode_lesson[row], buffers.episode_steps[row] = buffers.lesson[row], 0
        if isinstance(env, ResetOptionsWrapper):
            env.lesson = int(buffers.lesson[row])
        obs, info = checked_reset(env.reset(seed=int(buffers.seed[row])))
        self._write_obs(row, obs)
        if self._spec.masked:
            self._mask_methods[row] = masks.method_of(env)
            self._write_mask(row, obs, info)

    def _write_obs(self, row: int, obs: Any) -> None:
        views = self._buffers.obs
        is_plain = type(obs) is np.ndarray and "obs" in views
        for name, value in (
            {"obs": obs} if is_plain else obs_leaves(self._spec.observation_space, obs)
        ).items():
            if value.shape != views[name].shape[1:] or not can_write(value.dtype, views[name].dtype):
                check_leaf(self._buffers.layout.obs_leaves[name], value, name)
            views[name][row] = value

    def _write_mask(self, row: int, obs: Any, info: Mapping[str, Any]) -> None:
        held = self._buffers.mask
        assert held is not None
        held[row] = masks.checked(
            self._spec.action_space, held.shape[1], masks.find(obs, info, self._mask_methods[row])
        )


class LocalEnvs:
    """Runs all copies in this process. `WorkerEnvs` has the same methods, and can step in halves."""

    halves: list[np.ndarray] = []

    def __init__(
        self, buffers: SharedBuffers, envs: EnvSlice, make: Callable[[], gymnasium.Env], timeout: float | None
    ) -> None:
        self.buffers, self.slice, self._make = buffers, envs, make
        self._guard = Guard(timeout, lambda: int(buffers.busy_row[0]))

    def open(self) -> None:
        self._guard(lambda: self.slice.make_envs(self._make))

    def run(self, half: int | None = None) -> Answer | None:
        return self.slice.answer(self._guard)

    def close(self) -> None:
        self._guard.close(self.slice.close)
