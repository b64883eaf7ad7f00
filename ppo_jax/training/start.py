"""One start of a run: from taking its directory to leaving it with a final model."""

import contextlib
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.export.exporter import ExportDirectory
from ppo_jax.loggers.jsonl import RunLogs
from ppo_jax.loggers.wandb import WandbCallback
from ppo_jax.run import directory, recovery, writer
from ppo_jax.run.callbacks import Result, Status
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import METRICS, last_return, read_rows
from ppo_jax.run.timeline import EarlyStopping, why_finished
from ppo_jax.training import messages, metadata
from ppo_jax.training.build import Assembly
from ppo_jax.training.loop import Loop
from ppo_jax.training.outputs import CallbackList, RunOutputs
from ppo_jax.training.request import RunRequest
from ppo_jax.training.resume import ResumePlan, make_plan
from ppo_jax.training.signals import Aborted, Signals
from ppo_jax.training.venue import Venue
from ppo_jax.utils import devices
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.files import writing_the_run
from ppo_jax.utils.units import parse_duration


@dataclass(frozen=True)
class Limits:
    stop_at_step: int | None
    deadline: float  # on the clock of time.monotonic

    @classmethod
    def of(cls, stop_at_step: Any, time_limit: float | str | None) -> "Limits":
        """The time limit runs from now."""
        if stop_at_step is not None and not (
            isinstance(stop_at_step, int | float) and 1 <= stop_at_step < 2**63
        ):
            raise UsageError(f"--stop-at-step is {stop_at_step!r}. Give a number of steps, from 1.")
        seconds = math.inf if time_limit is None else parse_duration(time_limit)
        return cls(None if stop_at_step is None else math.ceil(stop_at_step), time.monotonic() + seconds)


class Start:
    """Nothing in the directory changes until all the input has been found good."""

    def __init__(
        self, request: RunRequest, limits: Limits, hooks: CallbackList, signals: Signals, venue: Venue
    ) -> None:
        self._request, self._limits, self._hooks, self._signals = request, limits, hooks, signals
        self._venue, self._held = venue, contextlib.ExitStack()
        self._run: RunDirectory | None = None
        self._kept: list[Checkpoint] = []
        self._assembly: Assembly | None = None
        self._loop: Loop | None = None
        self._began = time.monotonic()

    def go(self) -> Result:
        try:
            result = self._go()
        except BaseException as error:
            self._venue.close(error)
            raise
        self._venue.close(result)
        return result

    def _go(self) -> Result:
        with self._held:
            try:
                with self._signals.aborting() if self._venue.impatient else contextlib.nullcontext():
                    ready = self._prepare()
                if ready:
                    self._train()
            except Aborted:
                self._hooks.request("interrupted")
            except Exception as error:
                if self._run is None:
                    raise
                self._hooks.fail(error)
            return self._end()

    def _prepare(self) -> bool:
        """Whether there is training to do, for which all is then compiled."""
        request, stop_at = self._request, self._limits.stop_at_step
        if existed := directory.is_run(request.run_dir):
            RunDirectory.open(request.run_dir)  # a newer format is refused before the lock's file is made
            self._held.enter_context(directory.locked(request.run_dir))
        plan = make_plan(request)
        if plan.start and (why_finished(plan.config, plan.start) or plan.start.step >= (stop_at or 2**63)):
            self._take(plan, metadata.carried_over(plan) | metadata.starting(plan, trains=False), existed)
            return False
        devices.prepare()
        self._assembly = assembly = Assembly(self._venue.open(request.env, plan), plan, self._venue)
        self._held.callback(assembly.program.close)
        if settings := assembly.config.logging.wandb:
            self._hooks.callbacks.append(WandbCallback(settings))
        self._making = metadata.making(request, plan, assembly)
        for warning in filter(
            None, [devices.unused_gpu(), *metadata.drift(metadata.history(plan), self._making)]
        ):
            warn(warning)
        self._take(plan, self._making | metadata.starting(plan, trains=True), existed)
        info(messages.opening(request.run_dir, assembly, self._making, plan))
        if ready := assembly.compile(self._out_of_patience):
            assembly.begin()
        return ready

    @writing_the_run()
    def _take(self, plan: ResumePlan, entries: dict[str, Any], locked: bool) -> None:
        """Makes the directory this run's, and whole."""
        path = self._request.run_dir
        if not locked:
            self._held.enter_context(directory.locked(path))
            if directory.is_run(path):
                raise UsageError(f"Another trainer has just used {path}. Rerun the command to continue it.")
        run = RunDirectory(path, dict(plan.record))
        run.save(**entries)
        self._export_dir, self._run, self._kept = ExportDirectory(run, self._hooks.exported), run, plan.kept
        config = run.config()
        recovery.clean_up(run, plan.damaged)
        if plan.start and not plan.kept:
            self._kept = recovery.branch(plan.start, run, config.checkpoint.keep_best)
            RunLogs(path, config, plan.start.step).close()
        self._kept = writer.prune(self._kept, config.checkpoint)
        self._export_dir.complete(self._kept)
        for note in plan.notes:
            info(note)

    def _out_of_patience(self) -> Status | None:
        self._signals.abort_if_asked()
        if time.monotonic() >= self._limits.deadline - 1:
            self._hooks.request("time_limit")
        return self._hooks.stop if self._venue.impatient else None

    def _train(self) -> None:
        run, assembly, limits = self._run, self._assembly, self._limits
        assert run and assembly
        start, prepared = self._kept[-1] if self._kept else None, time.monotonic() - self._began
        outlets = RunOutputs(
            run, assembly.config, self._kept, self._export_dir, assembly.exporters, self._hooks
        )
        abandon = True
        try:
            self._hooks.call("on_start", run.path, assembly.config, start.step if start else 0)
            self._loop = Loop(assembly, outlets, self._making, start, limits.stop_at_step, limits.deadline)
            self._loop.run()
            abandon = False
        except Exception as error:
            self._hooks.fail(error)
            abandon = False
        finally:
            try:
                outlets.close(abandon)
            finally:
                self._kept = outlets.writer.kept
        if self._loop:
            run.record["last_start"] = {"prepare_seconds": round(prepared, 3), **self._loop.figures()}

    def _end(self) -> Result:
        hooks, run, newest = self._hooks, self._run, self._kept[-1] if self._kept else None
        config = run.config() if run else Config()
        finished = newest and why_finished(config, newest)
        model = None
        try:
            model = self._leave(run, bool(finished)) if run else None
        except TrainingError as error:
            hooks.fail(error)
        path = self._request.run_dir
        mean_return = last_return(read_rows(path / METRICS)) if run else None
        step, score = (newest.step, EarlyStopping.of(newest.record).last) if newest else (0, None)
        result = Result(self._status(bool(finished)), step, path, model, mean_return, score)
        hooks.deliver()
        hooks.call("on_end", result)
        if hooks.failure:
            raise messages.explained(hooks.failure, newest)
        info(messages.closing(result, run, self._kept, finished or None, trained=self._loop is not None))
        return result

    @writing_the_run()
    def _leave(self, run: RunDirectory, finished: bool) -> Path | None:
        """Publishes the final model, which it returns, and records how the run stands."""
        hooks, export_dir, newest = self._hooks, self._export_dir, self._kept[-1] if self._kept else None
        model = export_dir.finalize(newest.step) if newest else None
        if refused := [export_dir.refused[c.step] for c in self._kept if c.step in export_dir.refused]:
            hooks.fail(TrainingError(refused[-1]))
        if finished and newest and self._assembly and not hooks.failure:
            run.record["device_gap"] = self._assembly.device_gap(newest)
        error = hooks.failure and messages.cause(hooks.failure)
        run.save(status=self._status(finished), step=newest.step if newest else 0, error=error)
        return model

    def _status(self, finished: bool) -> Status:
        return "failed" if self._hooks.failure else "finished" if finished else self._hooks.stop or "stopped"
