"""This module holds one run while a process works on it: from locking its directory to its final model."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export import verify
from ppo_jax.export.directory import ExportDirectory
from ppo_jax.export.interface import model_outputs
from ppo_jax.loggers.jsonl import RunLogs, drop_later_rows
from ppo_jax.loggers.wandb import WandbCallback
from ppo_jax.run import checkpoints, directory, recovery, writer
from ppo_jax.run.callbacks import Result, Status
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import METRICS, last_return, rows_backwards
from ppo_jax.run.mirror.store import Store
from ppo_jax.run.mirror.upload import MirrorThread
from ppo_jax.run.timeline import EarlyStopping, why_finished
from ppo_jax.training import env_advice, env_changes, messages, metadata
from ppo_jax.training.loop import RunController
from ppo_jax.training.outputs import CallbackList, RunOutputs
from ppo_jax.training.programs.base import RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.request import Limits, RunRequest
from ppo_jax.training.restore import restore_from_mirror
from ppo_jax.training.resume import ResumePlan, make_plan
from ppo_jax.training.run_setup import RunSetup, prepare_run
from ppo_jax.utils import devices
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.files import writing_the_run


class ActiveRun:
    """An ActiveRun is a run's directory and outputs, from one start of training to its end.

    `runner.train_runs` calls its public methods in the order in which they stand here. They do not raise: a
    failure goes to `callbacks`, the method returns a false value, and `finish` sets `error`.

    Attributes:
        plan: Set by `open`.
        result: Set by `finish`, unless the run failed before it had taken its directory.
        error: Set by `finish`, if the run failed.
    """

    plan: ResumePlan

    def __init__(self, request: RunRequest, limits: Limits, callbacks: CallbackList) -> None:
        self.request, self.limits, self.callbacks = request, limits, callbacks
        self.result: Result | None = None
        self.error: BaseException | None = None
        self._is_restart = False
        self._opened_at = 0.0
        self._lock, self._is_locked = contextlib.ExitStack(), False
        self._directory: RunDirectory | None = None
        self._kept: list[Checkpoint] = []
        self._setups: tuple[TrainingSetup, RunSetup] | None = None
        self._record: dict[str, Any] = {}  # how the run is made, for run.json and for every checkpoint
        self._outputs: RunOutputs | None = None
        self._controller: RunController | None = None
        self._mirror: MirrorThread | None = None
        self._mirror_was_read = True
        self._prepare_seconds = 0.0

    def open(self) -> bool:
        """Reads what the directory holds, and returns whether there is training to do."""
        self._opened_at = time.monotonic()
        with self._recording_failure():
            self.request = env_changes.locate(self.request)
            self._mirror_was_read = restore_from_mirror(self.request)  # which refuses a newer format
            if directory.is_run(self.request.run_dir):
                self._take_lock()
            self.plan = plan = make_plan(self.request)
            start, stop_at_step = plan.start, self.limits.stop_at_step or 2**63
            if not start or (start.evaluation_is_due and plan.config.eval.enabled):
                return True
            if not why_finished(plan.config, start) and start.step < stop_at_step:
                return True
            self._take_directory(metadata.carried_over(plan) | metadata.at_start(plan, trains=False))
        return False

    def prepare(self, setup: TrainingSetup, program: TrainProgram) -> RunStart | None:
        """Checks the run against the program, and returns what the program needs to load it."""
        with self._recording_failure():
            run_setup, start = prepare_run(setup, program, self.plan)
            self._setups = setup, run_setup
            return start
        return None

    def announce(self) -> bool:
        """Records in the directory that training starts, and tells the user."""
        assert self._setups
        with self._recording_failure():
            plan, config = self.plan, self._setups[1].config
            if config.logging.wandb and not self._is_restart:
                self.callbacks.add(WandbCallback(config.logging.wandb))
            self._record = metadata.describe(self.request, plan, *self._setups)
            drift = metadata.drift_warnings(metadata.previous_record(plan), self._record)
            env = self._setups[1].env
            advice = env_advice.warnings(env, config, self._record["env_identity"])
            is_batched = "env_batched" in env.metadata
            if not (self._record["env_identity"] or is_batched or self.request.env.is_stock(config)):
                advice.append(
                    "The env failed when it was tried out, so a later change to it may go unnoticed."
                )
            for warning in filter(None, [devices.unused_gpu(), *drift, *advice]):
                warn(warning)
            plan.notes += filter(None, [env_advice.model_wrappers_note(env)])
            self._take_directory(self._record | metadata.at_start(plan, trains=True))
            info(messages.opening(self.request.run_dir, config, self._record, plan))
            return True
        return False

    def begin(self) -> RunController | None:
        """Opens the logs and starts the background threads. Returns None for a run that does not train."""
        if not (self._setups and self._directory) or self.callbacks.failure:
            return None
        with self._recording_failure():
            (setup, run_setup), start = self._setups, self._newest()
            self._prepare_seconds = time.monotonic() - self._opened_at
            self._outputs = RunOutputs(
                self._directory,
                run_setup.config,
                self._kept,
                self._export_dir,
                setup.exporters,
                self.callbacks,
                self._mirror,
            )
            if not self._is_restart:
                self.callbacks.call(
                    "on_start", self._directory.path, run_setup.config, start.step if start else 0
                )
            self._controller = RunController(
                run_setup, setup.ppo.metric_columns(), self._outputs, self._record, start, self.limits
            )
        return self._controller

    def restart(self) -> bool:
        """Saves, and returns whether the run is ready to be opened again, as if its command were rerun."""
        self.callbacks.forget_failure()
        with self._recording_failure():
            self._close_outputs(abandon=False)
        if self.callbacks.stop_status:
            return False
        self.release()
        self._is_restart, self._is_locked, self._controller, self._mirror = True, False, None, None
        return True

    def finish(self) -> None:
        """Waits for the background threads, publishes the final model, and sets `result` and `error`."""
        with self._recording_failure():
            self._close_outputs(abandon=False)
        if self._directory is None and self.callbacks.failure:
            self.error = self.callbacks.failure
        else:
            try:
                self._conclude()
            except Exception as error:
                self.error = error
        self.release()

    def release(self) -> None:
        """Drops any work that is still waiting, and unlocks the directory. It may be called at any time."""
        with self._lock:
            if self._controller:
                self._controller.close()
            if self._mirror:
                self._mirror.abandon()
            self._close_outputs(abandon=True)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.callbacks.fail(error)

    def _newest(self) -> Checkpoint | None:
        return self._kept[-1] if self._kept else None

    def _take_lock(self) -> None:
        self._lock.enter_context(directory.locked(self.request.run_dir))
        self._is_locked = True

    @writing_the_run()
    def _take_directory(self, record: Mapping[str, Any]) -> None:
        """Writes run.json, and repairs whatever a kill has left unfinished."""
        path, plan = self.request.run_dir, self.plan
        if not self._is_locked:
            self._take_lock()
            if directory.is_run(path):
                raise UsageError(f"Another trainer has just used {path}. Rerun the command to continue it.")
        run = RunDirectory(path, dict(plan.record))
        run.save(**record)
        self._export_dir = ExportDirectory(run, functools.partial(self.callbacks.post, "on_export"))
        self._directory, self._kept, config = run, plan.kept, run.config()
        recovery.clean_up(run, plan.damaged)
        if plan.start and not plan.kept:
            self._kept = recovery.branch(plan.start, run, config.checkpoint.keep_best)
            RunLogs(path, config, plan.start.step).close()
        self._kept = writer.prune(self._kept, config.checkpoint)
        recovery.clean_up_history(run, self._kept[-1].step if self._kept else 0)
        self._export_dir.export_missing(self._kept)
        if config.checkpoint.mirror:
            # The mirror takes a log's past for fixed, so the rows after the checkpoint must go first.
            drop_later_rows(path, config, self._newest())
            self._mirror = MirrorThread(
                Store(config.checkpoint.mirror), run, self._kept, self._mirror_was_read
            )
        for warning in plan.warnings:
            warn(warning)
        for note in plan.notes:
            info(note)

    def _close_outputs(self, abandon: bool) -> None:
        outputs, self._outputs = self._outputs, None
        if outputs:
            try:
                outputs.close(abandon)
            finally:
                self._kept = outputs.writer.kept

    def _conclude(self) -> None:
        callbacks, run, newest, path = self.callbacks, self._directory, self._newest(), self.request.run_dir
        config = run.config() if run else Config()
        finish_reason = why_finished(config, newest) if newest else None
        model, is_in_place = None, run is None
        try:
            if run:
                run.check_owner()
                is_in_place = True
                model = self._write_outcome(run, bool(finish_reason))
                self._complete_mirror(run)
        except TrainingError as error:
            callbacks.fail(error)
        mean_return = last_return(rows_backwards(path / METRICS)) if run else None
        step, score = (
            (newest.step, EarlyStopping.of(newest.record, config.eval).last) if newest else (0, None)
        )
        self.result = Result(self._status(bool(finish_reason)), step, path, model, mean_return, score)
        callbacks.deliver()
        callbacks.call("on_end", self.result)
        if callbacks.failure:
            self.error = (
                messages.with_saved_state(callbacks.failure, newest) if is_in_place else callbacks.failure
            )
        else:
            info(messages.closing(self.result, run, self._kept, finish_reason, self._controller is not None))

    @writing_the_run()
    def _write_outcome(self, run: RunDirectory, finished: bool) -> Path | None:
        """Publishes the final model, which it returns, and records the run's status."""
        callbacks, refused, newest = self.callbacks, self._export_dir.refused, self._newest()
        if self._controller:
            timings = self._controller.timings()
            run.record["last_start"] = {"prepare_seconds": round(self._prepare_seconds, 3), **timings}
        model = self._export_dir.finalize(newest.step) if newest else None
        if reasons := [refused[checkpoint.step] for checkpoint in self._kept if checkpoint.step in refused]:
            callbacks.fail(TrainingError(reasons[-1]))
        if finished and newest and self._setups and not callbacks.failure:
            run.record["device_gap"] = _device_gap(self._setups[0], self._record["precision"], newest)
        error = callbacks.failure and messages.cause(callbacks.failure)
        run.save(status=self._status(finished), step=newest.step if newest else 0, error=error)
        return model

    @writing_the_run()
    def _complete_mirror(self, run: RunDirectory) -> None:
        """Waits for the mirror. If it stays behind, that is a failure, unless a rerun is expected anyway."""
        if not self._mirror:
            return
        self._mirror.update(self._kept)
        if not (cause := self._mirror.close(self.limits.deadline - 0.5)):
            return run.save(mirror_complete=True)
        url = run.config().checkpoint.mirror
        text = f"The mirror {url} is not complete ({cause}). Rerun here to complete it"
        run.save(error=run.record["error"] or f"{text}.")
        self._mirror.check()
        if run.record["status"] in ("finished", "stopped"):
            raise TrainingError(text)
        warn(f"{text}.")

    def _status(self, finished: bool) -> Status:
        if self.callbacks.failure:
            return "failed"
        return "finished" if finished else self.callbacks.stop_status or "stopped"


def _device_gap(setup: TrainingSetup, precision: str, checkpoint: Checkpoint) -> float | None:
    """Returns how far the policy as it trained is from the float32 one that ships; None if they are one."""
    if jax.default_backend() == "cpu" and precision == "float32":
        return None
    saved, gaps = checkpoints.read(checkpoint), []
    for name, exporter in setup.exporters.items():
        learner = setup.ppo.learners[name]
        arguments = (
            exporter.weights(saved),
            exporter.verification_inputs(saved, checkpoint.record["iteration"]),
        )
        as_trained = functools.partial(model_outputs, learner.policy, forward=learner.backend.forward)
        actual, expected = jax.jit(as_trained)(*arguments), exporter.reference(*arguments)
        compared = [key for key in ("action_probs", "action_mean") if key in expected]
        gaps += [verify.gap(np.asarray(actual[key]), expected[key]) for key in compared]
    return max(gaps)
