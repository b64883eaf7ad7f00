"""This module steps Gymnasium envs one after another in this process, and describes their failures."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import (
    EnvApiError,
    check_leaf,
    checked_obs,
    checked_reset,
    checked_reward,
    checked_step,
    obs_leaves,
)
from ppo_jax.envs.host.commands import CUT, IDLE, STEP, SharedBuffers, half_of
from ppo_jax.envs.host.metrics import AGENT_INFOS, NESTED, MetricRecorder, MetricReport
from ppo_jax.envs.host.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.watchdog import EnvTimeout, Watchdog, describe_timeout
from ppo_jax.envs.metrics import SUCCESS, Reductions
from ppo_jax.errors import UsageError
from ppo_jax.utils import interrupts, space_checks

# By the kind of a buffer's dtype, the kinds of value that can be written to it and be checked there.
_CHECKED_AFTERWARDS = {"f": "fiub", "i": "iub", "u": "b"}


class EnvError(Exception):
    """An EnvError says what went wrong with the env in `row`, as a clause that follows the env's name.

    Attributes:
        broke_api: The cause was an `EnvApiError`.
    """

    def __init__(self, row: int, clause: str, broke_api: bool = False) -> None:
        super().__init__(clause)
        self.row, self.broke_api = row, broke_api


class EnvSlice:
    """An EnvSlice holds the envs of some consecutive rows of `buffers`, and carries out their commands.

    Args:
        metrics: The setting `env.metrics`.
    """

    def __init__(self, buffers: SharedBuffers, rows: range, metrics: Reductions | None = None) -> None:
        self._buffers, self._rows = buffers, rows
        self._recorder = MetricRecorder(metrics or {})
        self._envs: list[gymnasium.Env] = []
        self._mask_readers: dict[int, masks.MaskReader | None] = {}
        spec, span = buffers.layouts.spec, slice(rows.start, rows.stop)
        self._spec = spec
        self._commands = buffers.command[span]
        # A memoryview takes a single number in half the time that an array does.
        self._scalars: tuple[Any, ...] = tuple(
            array.data for array in (buffers.busy_row, buffers.reward, buffers.terminated, buffers.truncated)
        )
        # The buffer of an observation that is one array, with the dtype and shape that need no look.
        whole = buffers.obs.get("obs")
        self._plain_obs: tuple[Any, ...] = (
            (None, None, None) if whole is None else (whole, whole.dtype, whole.shape[1:])
        )
        # An env gets its action in the dtype in which its space would sample it.
        self._actions = {
            name: (buffers.actions[name][span], leaf.dtype)
            for name, leaf in spaces.leaves(spec.action_space, "action").items()
        }
        self._check_mask = masks.MaskChecker(spec.action_space)
        self._obs_leaves = spaces.leaves(spec.observation_space, "obs")
        self._continuous_actions = {
            name: (leaf, buffers.actions[name][span])
            for name, leaf in spaces.leaves(spec.action_space, "action").items()
            if isinstance(leaf, Box)
        }
        # A leaf of bytes is not among these, since it can hold nothing invalid.
        self._observations = {
            name: (
                leaf,
                buffers.obs[name][span],
                None if isinstance(leaf, Box) else space_checks.bounds(leaf),
            )
            for name, leaf in self._obs_leaves.items()
            if buffers.obs[name].dtype != np.uint8
        }

    def make_envs(self, make: Callable[[], gymnasium.Env]) -> None:
        for row in self._rows:
            self._buffers.busy_row[self._rows.start] = row
            self._envs.append(make())

    def run(self, half: int | None = None) -> MetricReport | None:
        """Carries out each env's command. It runs for every step, so it looks up as little as it can.

        Args:
            half: Leaves out the envs that are not in this half: see `half_of`.
        """
        commands = self._commands.tolist()
        if half is not None:
            for row in half_of(self._rows, 1 - half):
                commands[row - self._rows.start] = IDLE
        buffers, first, masked = self._buffers, self._rows.start, self._spec.masked
        busy_row, rewards, terminations, truncations = self._scalars
        plain_obs, obs_dtype, obs_shape = self._plain_obs
        recorder, declares_metrics = self._recorder, self._recorder.declared
        for name, (box, view) in self._continuous_actions.items():
            if np.count_nonzero(np.isfinite(view)) < view.size:
                self._raise_for_bad_row(commands, box, view, name, "was not stepped, since the policy gave")
        # Not strict, since reading past the end of an array raises, which takes as long as an env's checks.
        for row, env, command, action in zip(self._rows, self._envs, commands, self._nested_actions()):  # noqa: B905
            if command == IDLE:
                continue
            busy_row[first] = row
            if command != STEP:
                if command == CUT:
                    recorder.end(row)
                    continue
                rewards[row] = terminations[row] = truncations[row] = 0
                self._reset(row, env)
                continue
            result = env.step(action)
            if type(result) is not tuple or len(result) != 5:
                result = checked_step(result)
            obs, reward, terminated, truncated, info = result
            rewards[row] = reward if isinstance(reward, float) else checked_reward(reward)
            if info and (declares_metrics or SUCCESS in info or NESTED in info or AGENT_INFOS in info):
                recorder.add(row, info)
            if not (terminated or truncated):
                terminations[row] = truncations[row] = False
                if type(obs) is np.ndarray and obs.dtype is obs_dtype and obs.shape == obs_shape:
                    plain_obs[row] = obs
                else:
                    self._write_obs(row, obs)
                if masked:
                    self._write_mask(row, info)
                continue
            terminations[row], truncations[row] = bool(terminated), not terminated
            if not terminated:
                for name, value in checked_obs(self._spec.observation_space, obs).items():
                    buffers.final_obs[name][row] = value
            recorder.end(row)
            buffers.advance_seed(row)
            self._reset(row, env)
        for name, (leaf, view, limits) in self._observations.items():  # all envs at once, which is faster
            is_valid = np.isfinite(view) if limits is None else (limits[0] <= view) & (view <= limits[1])
            if np.count_nonzero(is_valid) < view.size:
                self._raise_for_bad_row(commands, leaf, view, name, "gave")
        return recorder.take_report() if recorder.has_report else None

    def _raise_for_bad_row(
        self, commands: list[int], leaf: spaces.Leaf, view: np.ndarray, name: str, verb: str
    ) -> None:
        for row, command, value in zip(self._rows, commands, view, strict=True):
            if command != IDLE and (problem := space_checks.invalid_value(leaf, value, name)):
                self._buffers.busy_row[self._rows.start] = row
                raise EnvApiError(f"{verb} {problem}")

    def close(self) -> None:
        while self._envs:
            # Whatever went wrong with an env has been reported, and training is saved or lost already.
            with contextlib.suppress(Exception):
                self._envs.pop().close()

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
        self._recorder.discard(row)
        if isinstance(env, ResetOptionsWrapper):
            env.lesson = int(buffers.lesson[row])
        obs, info = checked_reset(env.reset(seed=int(buffers.seed[row])))
        self._write_obs(row, obs)
        if self._spec.masked:
            self._mask_readers[row] = masks.find_reader(env, info)
            self._write_mask(row, info)

    def _write_obs(self, row: int, obs: Any) -> None:
        views = self._buffers.obs
        view = views.get("obs")
        if view is not None and type(obs) is np.ndarray and _can_write(obs, view):
            view[row] = obs
            return
        for name, value in obs_leaves(self._spec.observation_space, obs).items():
            if not _can_write(value, views[name]):
                check_leaf(self._obs_leaves[name], value, name)
            views[name][row] = value

    def _write_mask(self, row: int, info: Mapping[str, Any]) -> None:
        assert self._buffers.mask is not None
        read_mask = self._mask_readers[row]
        self._buffers.mask[row] = self._check_mask(read_mask and read_mask(info))


def _can_write(value: np.ndarray, view: np.ndarray) -> bool:
    """Returns whether a value fits a row of `view` without a cast that could hide a mistake."""
    dtype = value.dtype
    return value.shape == view.shape[1:] and (
        dtype is view.dtype or dtype.kind in _CHECKED_AFTERWARDS[view.dtype.kind] or dtype == view.dtype
    )


def describe_error(error: BaseException) -> str:
    """Returns what an env did, as a clause that may end in the env's part of the traceback."""
    if isinstance(error, EnvApiError):
        return f"{error}."
    if isinstance(error, UsageError) and error.__cause__ is None:
        return f"could not be made: {error}"
    error = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
    report = traceback.TracebackException.from_exception(error)
    env_begins = max((i + 1 for i, frame in enumerate(report.stack) if frame.filename == __file__), default=0)
    if env_begins < len(report.stack):
        del report.stack[:env_begins]
    return f"raised an error:\n\n{''.join(report.format())}"


class Guard:
    """A Guard calls into envs, and turns whatever goes wrong there, a timeout too, into an `EnvError`.

    Args:
        row: Returns the row that is being worked on.
    """

    def __init__(self, timeout: float | None, row: Callable[[], int] = lambda: 0) -> None:
        self._timeout, self._row = timeout, row
        self._calls, self._inside = 0, False
        self._watchdog = Watchdog(timeout, lambda: (self._calls, row()) if self._inside else None)

    def __call__(self, work: Callable[[], Any]) -> Any:
        self._calls += 1
        self._watchdog.should_stop = interrupts.should_stop.get()
        try:
            self._inside = True
            return work()
        except EnvTimeout as timeout:
            raise EnvError(self._row(), describe_timeout(self._timeout or 0, str(timeout))) from None
        except (Exception, SystemExit) as error:
            raise EnvError(self._row(), describe_error(error), isinstance(error, EnvApiError)) from error
        finally:
            self._inside = False

    def close(self) -> None:
        self._watchdog.close()


class SyncEnvs:
    """SyncEnvs runs all envs of a pool in this process. `SubprocessEnvs` has the same methods, and halves."""

    def __init__(
        self,
        buffers: SharedBuffers,
        make: Callable[[], gymnasium.Env],
        timeout: float | None,
        metrics: Reductions,
    ) -> None:
        self.buffers = buffers
        self._envs, self._make = EnvSlice(buffers, range(buffers.layouts.num_envs), metrics), make
        self._guard = Guard(timeout, lambda: int(buffers.busy_row[0]))

    def open(self) -> None:
        self._guard(lambda: self._envs.make_envs(self._make))

    def run(self) -> MetricReport | None:
        return self._guard(self._envs.run)

    def close(self) -> None:
        with contextlib.suppress(EnvError):
            self._guard(self._envs.close)
        self._guard.close()
