"""Stepping some of a board's envs in this process."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.buffers import IDLE, STEP, SharedBuffers
from ppo_jax.envs.host.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.watchdog import EnvTimeout, Watchdog, hang
from ppo_jax.errors import UsageError


class EnvApiError(Exception):
    """The env broke Gymnasium's interface. The message is a clause that says how."""


class EnvSlice:
    def __init__(self, buffers: SharedBuffers, rows: range) -> None:
        self._buffers, self._rows = buffers, rows
        self._envs: list[gymnasium.Env] = []
        self._masks: dict[int, masks.Source | None] = {}
        spec, own = buffers.layouts.spec, slice(rows.start, rows.stop)
        self._spec, self._orders = spec, buffers.order[own]
        # In the dtype in which the space would sample them.
        self._actions = {
            name: (buffers.actions[name][own], leaf.dtype)
            for name, leaf in spaces.leaves(spec.action_space, "action").items()
        }
        self._branches = np.cumsum([0, *spaces.branches(spec.action_space)[:-1]])

    def add(self, make: Callable[[], gymnasium.Env]) -> None:
        """Makes an env for each row."""
        for row in self._rows:
            self._buffers.busy[self._rows.start] = row
            self._envs.append(make())

    def run(self) -> None:
        """Carries out the orders. It runs for every env step, so it looks up as little as it can."""
        buffers, first = self._buffers, self._rows.start
        busy, rewards, terminations, truncations = (
            buffers.busy,
            buffers.reward,
            buffers.terminated,
            buffers.truncated,
        )
        write, seen, masked = self._write, buffers.obs, self._spec.masked
        for row, env, order, action in zip(
            self._rows, self._envs, self._orders.tolist(), self._nested_actions(), strict=True
        ):
            if order == IDLE:
                continue
            busy[first] = row
            if order != STEP:
                rewards[row] = terminations[row] = truncations[row] = 0
                self._reset(row, env)
                continue
            obs, reward, terminated, truncated, info = stepped(env.step(action))
            rewards[row] = reward if isinstance(reward, float) else _number(reward)
            if not (terminated or truncated):
                terminations[row] = truncations[row] = False
                write(seen, row, obs)
                if masked:
                    self._write_mask(row, info)
                continue
            terminations[row], truncations[row] = bool(terminated), not terminated
            if not terminated:
                write(buffers.final, row, obs)
            buffers.next_seed(row)
            self._reset(row, env)

    def close(self) -> None:
        while self._envs:
            # Whatever went wrong with an env has been reported, and training is saved or lost already.
            with contextlib.suppress(Exception):
                self._envs.pop().close()

    def _nested_actions(self) -> Iterable[Any]:
        """Copies, since an env may keep or change its action."""
        flat = {name: view.astype(dtype) for name, (view, dtype) in self._actions.items()}
        if "action" in flat:
            return flat["action"]
        space = self._spec.action_space
        return [
            spaces.unflatten(space, {name: array[i] for name, array in flat.items()}, "action")
            for i in range(len(self._rows))
        ]

    def _reset(self, row: int, env: gymnasium.Env) -> None:
        if isinstance(env, ResetOptionsWrapper):
            env.lesson = int(self._buffers.lesson[row])
        obs, info = started(env.reset(seed=int(self._buffers.seed[row])))
        self._write(self._buffers.obs, row, obs)
        if self._spec.masked:
            self._masks[row] = masks.source(env, info)
            self._write_mask(row, info)

    def _write(self, views: Mapping[str, np.ndarray], row: int, obs: Any) -> None:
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
        read, own = self._masks[row], self._buffers.mask[row]
        if (given := read and read(info)) is None:
            raise EnvApiError("gave an action mask at its first reset and none now. Give one at every step")
        mask = masks.flattened(self._spec.action_space, given)
        if mask.shape != own.shape:
            raise EnvApiError(
                f"gave an action mask of {mask.size} values, and {self._spec.action_space} has "
                f"{own.size} choices"
            )
        if not np.logical_or.reduceat(mask, self._branches).all():
            raise EnvApiError("gave an action mask that allows no action. Allow one, or end the episode")
        own[:] = mask


def stepped(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise EnvApiError("must return (obs, reward, terminated, truncated, info) from step")
    return result  # type: ignore[return-value]


def started(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise EnvApiError("must return (obs, info) from reset, where info is a dict")
    return result[0], result[1]


def _number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvApiError(f"gave the reward {reward!r:.200}, which is not one number") from None


def has_choices(space: gymnasium.Space) -> bool:
    return not all(isinstance(leaf, Box) for leaf in spaces.leaves(space, "action").values())


def account_of(error: BaseException) -> str:
    """What an env did, as a clause that may end in its own traceback."""
    if isinstance(error, EnvApiError):
        return f"{error}."
    if isinstance(error, UsageError) and error.__cause__ is None:
        return f"could not be made: {error}"
    error = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
    report = traceback.TracebackException.from_exception(error)
    ours = [i for i, frame in enumerate(report.stack) if frame.filename == __file__]
    del report.stack[: ours[-1] + 1 if ours and ours[-1] + 1 < len(report.stack) else 0]
    return f"raised an error:\n\n{''.join(report.format())}"


class EnvError(Exception):
    """What went wrong with the env in a row, as a clause."""

    def __init__(self, row: int, account: str, misfit: bool = False) -> None:
        super().__init__(account)
        self.row, self.misfit = row, misfit


class Guard:
    """Calls into envs, and turns whatever goes wrong there into a `EnvError`.

    Args:
        row: Gives the row that is being worked on.
    """

    def __init__(self, timeout: float | None, row: Callable[[], int] = int) -> None:
        self._timeout, self._row = timeout, row
        self._calls, self._inside = 0, False
        self._watchdog = Watchdog(timeout, lambda: (self._calls, row()) if self._inside else None)

    def __call__(self, work: Callable[[], Any]) -> Any:
        self._calls += 1
        try:
            self._inside = True
            return work()
        except EnvTimeout as stuck:
            raise EnvError(self._row(), hang(self._timeout or 0, str(stuck))) from None
        except (Exception, SystemExit) as error:
            raise EnvError(self._row(), account_of(error), isinstance(error, EnvApiError)) from error
        finally:
            self._inside = False

    def close(self) -> None:
        self._watchdog.close()


class SyncEnvs:
    """Has the methods of `Workers`."""

    def __init__(
        self, buffers: SharedBuffers, count: int, make: Callable[[], gymnasium.Env], timeout: float | None
    ) -> None:
        self._group, self._make = EnvSlice(buffers, range(count)), make
        self._guard = Guard(timeout, lambda: int(buffers.busy[0]))

    def open(self) -> None:
        self._guard(lambda: self._group.add(self._make))

    def run(self) -> None:
        self._guard(self._group.run)

    def close(self) -> None:
        with contextlib.suppress(EnvError):
            self._guard(self._group.close)
        self._guard.close()
