"""The Python API for training."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.run.directory import PathLike
from ppo_jax.training import env_changes
from ppo_jax.training.builder import Builder
from ppo_jax.training.limits import Limits, Stop
from ppo_jax.training.programs import multihost
from ppo_jax.training.request import RunRequest
from ppo_jax.training.run import Run
from ppo_jax.training.runner import train_runs
from ppo_jax.training.signals import Signals
from ppo_jax.training.task_changes import AnotherTask
from ppo_jax.utils import imports


class Trainer:
    """Trains an agent with PPO. The same arguments mean the same run, which `run` continues.

    Args:
        env: A `pj.Env`, or an env's id. By default `config.env.id`.
        config: By default, settings that learn.
        run_dir: By default `runs/<name>-<digest of the settings and the env's code>`, with a number
            added if a run there is of another task, or is finished and may be.
        callbacks: See `pj.Callback`.
        init_from: A run or a checkpoint whose weights and normalizer a new run starts with.
        resume_from: A run or a checkpoint that a new run continues, with its step, optimizer and curve.
        allow_changes: Continue even if the settings or the task differ from the run's.
        time_limit: Seconds, or text such as "5h50m". `run` stops early enough to return within it.
        stop_at_step: Stop at the end of the iteration that reaches this step.
    """

    # What a subclass replaces to train with another program, or by another clock.
    _make_builder = Builder
    _clock = staticmethod(time.monotonic)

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
        self._limits = functools.partial(Limits.of, stop_at_step, time_limit, self._clock)
        self._limits()  # refuses bad ones now
        self._request = RunRequest.of(env, config, run_dir, init_from, resume_from, allow_changes)
        self._callbacks = list(callbacks)
        self._stop = Stop()
        self._run: Run | None = None

    @property
    def run_dir(self) -> Path:
        """Where `run` has last trained, or else where it would."""
        return self._run.request.run_dir if self._run else env_changes.locate(self._request).run_dir

    def run(self) -> Result:
        """Trains until the run is finished or stopped. By then every kept checkpoint has its model.

        Raises:
            UsageError: For bad input, before anything is changed.
            TrainingError: If training failed. What was saved is intact.
            KeyboardInterrupt: After saving, for Ctrl-C. Other signals raise SystemExit(128 + signal).
        """
        limits, source = self._limits(), self._request.env
        source.examiners.clear()  # the task may have changed since it was last looked at
        try:
            with Signals.stopping([self._stop]) as signals:
                if not multihost.is_active():
                    result = self._train_alone(limits, signals)
                elif jax.process_index():
                    result = multihost.Follower(self._stop, signals).follow(source)
                else:
                    result = _lead(self._new_run(limits), signals)
        finally:
            self._stop = Stop()
        signals.pass_on()
        return result

    def _new_run(self, limits: Limits) -> Run:
        self._run = Run(self._request, limits, self._stop, self._callbacks)
        return self._run

    def _train_alone(self, limits: Limits, signals: Signals) -> Result:
        """An env that exists only once shows that it is another task only after a directory was chosen."""
        refused = set()
        while True:
            run = self._new_run(limits)
            try:
                return _train(run, self._make_builder(self._request.env), signals)
            except AnotherTask:
                if run.directory or not self._request.default_name or run.request.run_dir in refused:
                    raise
                refused.add(run.request.run_dir)

    def stop(self) -> None:
        """Makes `run` save, export and return. Any thread may call it."""
        self._stop.request("stopped")


def _train(run: Run, builder: Builder, signals: Signals) -> Result:
    if errors := train_runs([run], builder, signals):
        raise errors[run]
    assert run.result
    return run.result


def _lead(run: Run, signals: Signals) -> Result:
    """Trains a run on several hosts, and has the other processes end in the same way as this one."""
    leader = multihost.Leader(run.stop, signals)
    try:
        result = _train(run, multihost.LeadingBuilder(run.request.env, leader), signals)
    except BaseException as error:
        leader.end(error)
        raise
    leader.end(result)
    return result
