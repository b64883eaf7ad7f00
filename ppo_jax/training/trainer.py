"""This module holds the Python API for training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.run.directory import PathLike
from ppo_jax.training import env_changes
from ppo_jax.training.active_run import ActiveRun
from ppo_jax.training.outputs import CallbackList
from ppo_jax.training.programs import multihost
from ppo_jax.training.request import Limits, RunRequest
from ppo_jax.training.runner import train_runs
from ppo_jax.training.signals import Signals
from ppo_jax.utils import imports


class Trainer:
    """A Trainer trains an agent with PPO. The same arguments mean the same run, which `run` continues.

    Args:
        env: A `pj.Env`, or an env's id. By default `config.env.id`.
        config: By default, settings that learn.
        run_dir: By default `runs/<name>-<digest of the settings and the env's code>`, with a number
            added if another env has a run there.
        callbacks: See `pj.Callback`.
        init_from: A run or a checkpoint whose weights and normalizer a new run starts with.
        resume_from: A run or a checkpoint that a new run continues, with its step, optimizer and curve.
        allow_changes: Continue even if the settings or the env differ from the run's.
        time_limit: Seconds, or text such as "5h50m". `run` stops early enough to return within it.
        stop_at_step: Stop at the end of the iteration that reaches this step.
    """

    def __init__(
        self,
        env: Any = None,
        config: Config | None = None,
        run_dir: PathLike | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        init_from: PathLike | None = None,
        resume_from: PathLike | None = None,
        allow_changes: bool = False,
        time_limit: float | str | None = None,
        stop_at_step: int | None = None,
    ) -> None:
        imports.stop_if_importing()
        if isinstance(callbacks, Callback) or not all(isinstance(c, Callback) for c in callbacks):
            raise UsageError("callbacks must be a list of instances of a subclass of ppo_jax.Callback.")
        self._limits = functools.partial(Limits.of, stop_at_step, time_limit)
        self._limits()  # refuses bad ones now
        self._request = RunRequest.of(env, config, run_dir, init_from, resume_from, allow_changes)
        self._callbacks = list(callbacks)
        self._callback_list = CallbackList(self._callbacks)

    @property
    def run_dir(self) -> Path:
        return env_changes.locate(self._request).run_dir

    def run(self) -> Result:
        """Trains until the run is finished or stopped. By then every kept checkpoint has its model.

        Raises:
            UsageError: For bad input, before anything is changed.
            TrainingError: If training failed. What was saved is intact.
            KeyboardInterrupt: After saving, for Ctrl-C. Other signals raise SystemExit(128 + signal).
        """
        callbacks, limits = self._callback_list, self._limits()
        self._request.env.identities.clear()  # the env may have changed since it was last looked at
        try:
            with Signals.stopping([callbacks.request_stop]) as signals:
                if multihost.is_active() and jax.process_index():
                    result = multihost.Follower(callbacks, signals).follow(self._request.env)
                else:
                    result = _train(ActiveRun(self._request, limits, callbacks), signals)
        finally:
            self._callback_list = CallbackList(self._callbacks)
        signals.pass_on()
        return result

    def stop(self) -> None:
        """Makes `run` save, export and return. Any thread may call it."""
        self._callback_list.request_stop("stopped")


def _train(run: ActiveRun, signals: Signals) -> Result:
    """Trains a run in this process, and has any other processes end in the same way."""
    leader = multihost.Leader(run.callbacks, signals) if multihost.is_active() else None
    try:
        train_runs([run], signals, leader=leader)
        if run.error:
            raise run.error
    except BaseException as error:
        if leader:
            leader.end(error)
        raise
    assert run.result
    if leader:
        leader.end(run.result)
    return run.result
