"""One run while this process works on it: from locking its directory to publishing its final model."""

import contextlib
import functools
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from ppo_jax.config.schema import Config
from ppo_jax.envs.faults import EnvFailed
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.directory import ExportDirectory
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.loggers.wandb import WandbCallback
from ppo_jax.run import directory, index, recovery, writer
from ppo_jax.run.callbacks import Callback, Result, Status
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import METRICS, last_return, rows_backwards
from ppo_jax.run.mirror.store import Store
from ppo_jax.run.mirror.upload import MirrorThread
from ppo_jax.run.record import CheckpointRecord, Record, Timings
from ppo_jax.run.timeline import why_finished
from ppo_jax.training import env_changes, faults, messages, metadata
from ppo_jax.training.callback_list import CallbackList
from ppo_jax.training.failure import FirstFailure, cause
from ppo_jax.training.limits import Limits, Stop
from ppo_jax.training.plan import RunPlan, make_plan
from ppo_jax.training.programs.base import TrainingSetup
from ppo_jax.training.request import RunRequest
from ppo_jax.training.restore import restore_from_mirror
from ppo_jax.training.writers import Writers
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.files import writing_the_run


class Run:
    """A context that holds a run's lock, its writers and its mirror.

    `read_plan` says where the run stands, and `begin` is the first to change it. Leaving the context waits
    for the writers, publishes the final model, records how the run ended and sets `result`. It raises the
    run's first failure, with a sentence on what is saved. An exception that is no `Exception`, as from a
    second Ctrl-C, only stops the writers and unlocks.

    Attributes:
        directory, kept: From `begin` on, the run on disk and its checkpoints while no writer is open.
        timings: Set by the loop, once it has trained the run.
    """

    def __init__(
        self, request: RunRequest, limits: Limits, stop: Stop, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.request, self.limits, self.stop = request, limits, stop
        self.callbacks = CallbackList(callbacks, stop)
        self.directory: RunDirectory | None = None
        self.kept: list[Checkpoint] = []
        self.writers: Writers | None = None
        self.timings: Timings | None = None
        self.result: Result | None = None
        self._start_id = uuid.uuid4().hex[:12]
        self._lock: contextlib.ExitStack | None = None
        self._mirror: MirrorThread | None = None
        self._mirror_was_read, self._start_step = True, 0
        self._found: list[CheckpointRecord] | None = None  # what was saved before this start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock or contextlib.nullcontext():
            try:
                if error is None or (isinstance(error, Exception) and self.directory):
                    self._conclude(FirstFailure(error))
            finally:
                if self._mirror:
                    self._mirror.abandon()
                if self.writers:
                    self.writers.abandon()

    def read_plan(self) -> RunPlan:
        """Returns where training starts. An existing run is first brought from its mirror, and locked."""
        if not self._lock:
            self.request = env_changes.locate(self.request)
            self._mirror_was_read = restore_from_mirror(self.request)  # which refuses a newer format
            if directory.is_run(self.request.run_dir):
                self._take_lock()
        return make_plan(self.request)

    @writing_the_run()
    def begin(self, plan: RunPlan, record: Record, setup: TrainingSetup | None) -> None:
        """Writes run.json, repairs whatever a kill has left unfinished, and opens the writers.

        Args:
            setup: None if there is no training to do.
        """
        path, config = plan.run_dir, record.config()
        if setup and config.logging.wandb and not self.directory:
            self.callbacks.add(WandbCallback(config.logging.wandb))
        if not self._lock:
            self._take_lock()
            if directory.is_run(path):
                raise UsageError(f"Another trainer has just used {path}. Rerun the command to continue it.")
        run = RunDirectory.write(path, metadata.run_record(plan, record, self._start_id, trains=bool(setup)))
        self._models = ExportDirectory(run, functools.partial(self.callbacks.post, "on_export"))
        self.directory, self.kept, self._setup = run, plan.kept, setup

        recovery.clean_up(run, plan.damaged)
        if plan.start and not plan.kept:
            self.kept = recovery.branch(plan.start, run, config.checkpoint.keep_best)
        self.kept = writer.prune(self.kept, config.checkpoint)
        self._found = [x.record for x in self.kept] if self._found is None else self._found
        self._start_step = step = plan.start.step if plan.start else 0
        recovery.clean_up_history(run, step)
        self._models.export_missing(self.kept)

        # The mirror takes a log's past for fixed, so the logs drop their rows after the checkpoint first.
        log_config = config if setup or not plan.kept else Config(logging={"tensorboard": False})
        logs = RunLogs(path, log_config, step, plan.owes_evaluation)
        if (url := config.checkpoint.mirror_url()) and not self._mirror:
            self._mirror = MirrorThread(Store(url), run, self.kept, self._mirror_was_read)
        exporters = setup.exporters if setup else {}
        self.writers = Writers(run, self.kept, logs, self._models, exporters, self.callbacks, self._mirror)
        for warning in plan.warnings:
            warn(warning)
        for note in plan.notes:
            info(note)

    def close_writers(self) -> None:
        """Waits until all is saved and exported. The run may then be planned and begun again."""
        self._close_writers(failure := FirstFailure())
        failure.check()

    @property
    def newest(self) -> Checkpoint | None:
        return self.kept[-1] if self.kept else None

    def _take_lock(self) -> None:
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(directory.locked(self.request.run_dir))

    def _close_writers(self, failure: FirstFailure) -> None:
        if self.writers:
            self.writers.close(failure)
            self.kept, self.writers = self.writers.checkpoints.kept, None

    def _conclude(self, failure: FirstFailure) -> None:
        self._close_writers(failure)
        run, path, newest = self.directory, self.request.run_dir, self.newest
        config = run.config() if run else Config()
        finish_reason = why_finished(config, newest) if newest else None
        model, is_in_place = None, False
        if run:
            with failure, writing_the_run():
                run.check_owner()
                is_in_place = True
                if isinstance(error := failure.error, EnvFailed) and error.fault:
                    info(f"The env has had a fault. {faults.save(path, error.fault, self._start_step)}")
                model = self._write_outcome(run, bool(finish_reason), failure)
                self._complete_mirror(run)
        best, test = index.best(self.kept), newest.record.test if newest else None
        last_score = newest.record.standing_under(config.eval).last if newest else None
        self.result = Result(
            status=self._status(bool(finish_reason), failure),
            step=newest.step if newest else 0,
            run_dir=path,
            model=model,
            episode_return=last_return(rows_backwards(path / METRICS)) if run else None,
            score=test.mean if test else last_score,
            test=test,
            best_step=best.step if best else None,
            best_test=best.record.test if best else None,
            advanced=any(checkpoint.record not in (self._found or ()) for checkpoint in self.kept),
        )
        self.callbacks.deliver()
        self.callbacks.call("on_end", self.result)
        with failure:
            self.callbacks.check()
        if failure.error:
            raise messages.with_saved_state(failure.error, newest) if is_in_place else failure.error
        info(messages.closing(self.result, run, self.kept, finish_reason, self.timings))

    def _write_outcome(self, run: RunDirectory, finished: bool, failure: FirstFailure) -> Path | None:
        """Publishes the final model, which it returns, and records the run's status."""
        refused, step = self._models.refused, self.kept[-1].step if self.kept else 0
        model = self._models.finalize(step) if self.kept else None
        if reasons := [refused[checkpoint.step] for checkpoint in self.kept if checkpoint.step in refused]:
            failure.add(TrainingError(reasons[-1]))
        measured: dict[str, object] = {"last_start": self.timings} if self.timings else {}
        if finished and self._setup and not failure.error:
            measured["device_gap"] = metadata.device_gap(self._setup, run.record.precision, self.kept[-1])
        error = cause(failure.error) if failure.error else None
        run.save(status=self._status(finished, failure), step=step, error=error, **measured)
        return model

    def _complete_mirror(self, run: RunDirectory) -> None:
        """Waits for the mirror. If it stays behind, that is a failure, unless a rerun is expected anyway."""
        if not self._mirror:
            return
        self._mirror.update(self.kept)
        if not (reason := self._mirror.close(time.monotonic() + self.limits.seconds_left() - 0.5)):
            return run.save(mirror_complete=True)
        url = run.config().checkpoint.mirror
        text = f"The mirror {url} is not complete ({reason}). Rerun here to complete it"
        run.save(error=run.record.error or f"{text}.")
        self._mirror.check()
        if run.record.status in ("finished", "stopped"):
            raise TrainingError(text)
        warn(f"{text}.")

    def _status(self, finished: bool, failure: FirstFailure) -> Status:
        if failure.error:
            return "failed"
        return "finished" if finished else self.stop.status or "stopped"
