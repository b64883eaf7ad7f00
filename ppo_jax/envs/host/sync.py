"""This module steps Gymnasium envs one after another in this process, and describes their failures."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.commands import IDLE, STEP, SharedBuffers
from ppo_jax.envs.host.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.watchdog import EnvTimeout, Watchdog, describe_timeout
from ppo_jax.errors import UsageError


class EnvApiError(Exception):
    """An EnvApiError means that the env broke Gymnasium's interface. Its message is a clause on how."""


class EnvError(Exception):
    """An EnvError says what went wrong with the env in `row`, as a clause that follows the env's name.

    Attributes:
        broke_api: The cause was an `EnvApiError`.
    """

    def __init__(self, row: int, clause: str, broke_api: bool = False) -> None:
        super().__init__(clause)
        self.row, self.broke_api = row, broke_api


class EnvSlice:
    """An EnvSlice holds the envs of some consecutive rows of `buffers`, and carries out their commands."""

    def __init__(self, buffers: SharedBuffers, rows: range) -> None:
        self._buffers, self._rows = buffers, rows
        self._envs: list[gymnasium.Env] = []
        self._mask_readers: dict[int, masks.MaskReader | None] = {}
        spec, span = buffers.layouts.spec, slice(rows.start, rows.stop)
        self._spec, self._commands = spec, buffers.command[span]
        # An env gets its action in the dtype in which its space would sample it.
        self._actions = {
            name: (buffers.actions[name][span], leaf.dtype)
            for name, leaf in spaces.leaves(spec.action_space, "action").items()
        }
        self._branch_starts = np.cumsum([0, *spaces.branches(spec.action_space)[:-1]])

    def make_envs(self, make: Callable[[], gymnasium.Env]) -> None:
        for row in self._rows:
            self._buffers.busy_row[self._rows.start] = row
            self._envs.append(make())

    def run(self) -> None:
        """Carries out each env's command. It runs for every step, so it looks up as little as it can."""
        buffers, first = self._buffers, self._rows.start
        busy_row, observations, masked = buffers.busy_row, buffers.obs, self._spec.masked
        rewards, terminations, truncations = buffers.reward, buffers.terminated, buffers.truncated
        write_obs = self._write_obs
        for row, env, command, action in zip(
            self._rows, self._envs, self._commands.tolist(), self._nested_actions(), strict=True
        ):
            if command == IDLE:
                continue
            busy_row[first] = row
            if command != STEP:
                rewards[row] = terminations[row] = truncations[row] = 0
                self._reset(row, env)
                continue
            obs, reward, terminated, truncated, info = checked_step(env.step(action))
            rewards[row] = reward if isinstance(reward, float) else _as_float(reward)
            if not (terminated or truncated):
                terminations[row] = truncations[row] = False
                write_obs(observations, row, obs)
                if masked:
                    self._write_mask(row, info)
                continue
            terminations[row], truncations[row] = bool(terminated), not terminated
            if not terminated:
                write_obs(buffers.final_obs, row, obs)
            buffers.advance_seed(row)
            self._reset(row, env)

    def close(self) -> None:
        while self._envs:
            # Whatever went wrong with an env has been reported, and training is saved or lost already.
            with contextlib.suppress(Exception):
                self._envs.pop().close()

    def _nested_actions(self) -> Iterable[Any]:
        """Returns each env's action as a copy, since an env may keep or change it."""
        flat = {name: view.astype(dtype) for name, (view, dtype) in self._actions.items()}
        if "action" in flat:
            return flat["action"]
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
        self._write_obs(buffers.obs, row, obs)
        if self._spec.masked:
            self._mask_readers[row] = masks.find_reader(env, info)
            self._write_mask(row, info)

    def _write_obs(self, views: Mapping[str, np.ndarray], row: int, obs: Any) -> None:
        view = views.get("obs")
        if view is not None and getattr(obs, "shape", None) == view.shape[1:]:
            view[row] = obs
            return
        space = self._spec.observation_space
        try:
            for name, value in spaces.flatten(space, obs, "obs").items():
                if np.shape(value) != views[name].shape[1:]:  # numpy would repeat it to fit
                    raise EnvApiError(
                        f"gave {name} of shape {np.shape(value)}, and its observation_space says "
                        f"{views[name].shape[1:]}"
                    )
                views[name][row] = value
        except (LookupError, TypeError, ValueError):
            raise EnvApiError(f"gave the observation {obs!r:.200}, which does not fit {space}") from None

    def _write_mask(self, row: int, info: Mapping[str, Any]) -> None:
        assert self._buffers.mask is not None
        read_mask, destination = self._mask_readers[row], self._buffers.mask[row]
        if (raw_mask := read_mask and read_mask(info)) is None:
            raise EnvApiError("gave an action mask at its first reset and none now. Give one at every step")
        mask = masks.flattened(self._spec.action_space, raw_mask)
        if mask.shape != destination.shape:
            raise EnvApiError(
                f"gave an action mask of {mask.size} values, and {self._spec.action_space} has "
                f"{destination.size} choices"
            )
        if not np.logical_or.reduceat(mask, self._branch_starts).all():
            raise EnvApiError("gave an action mask that allows no action. Allow one, or end the episode")
        destination[:] = mask


def checked_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise EnvApiError("must return (obs, reward, terminated, truncated, info) from step")
    return result  # type: ignore[return-value]


def checked_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise EnvApiError("must return (obs, info) from reset, where info is a dict")
    return result[0], result[1]


def _as_float(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvApiError(f"gave the reward {reward!r:.200}, which is not one number") from None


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
    """SyncEnvs runs all envs of a pool in this process. `SubprocessEnvs` has the same methods."""

    def __init__(
        self, buffers: SharedBuffers, make: Callable[[], gymnasium.Env], timeout: float | None
    ) -> None:
        self.buffers = buffers
        self._envs, self._make = EnvSlice(buffers, range(buffers.layouts.num_envs)), make
        self._guard = Guard(timeout, lambda: int(buffers.busy_row[0]))

    def open(self) -> None:
        self._guard(lambda: self._envs.make_envs(self._make))

    def run(self) -> None:
        self._guard(self._envs.run)

    def close(self) -> None:
        with contextlib.suppress(EnvError):
            self._guard(self._envs.close)
        self._guard.close()
