"""Trains many runs at once. Those with the same shapes share one vmapped program."""

import contextlib
import contextvars
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppo_jax.config.resolve import MAX_RUNS
from ppo_jax.config.schema import Config
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import Diverged, UsageError
from ppo_jax.loggers.progress import Progress
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.run.directory import PathLike
from ppo_jax.run.logs import last_return
from ppo_jax.run.timeline import Timeline, final_step, why_finished
from ppo_jax.training.builder import Builder, open_run_env
from ppo_jax.training.env_settings import checked_config
from ppo_jax.training.limits import Limits, Stop
from ppo_jax.training.plan import make_plan
from ppo_jax.training.program_key import program_key
from ppo_jax.training.programs import multihost
from ppo_jax.training.request import RunRequest
from ppo_jax.training.restore import restore_from_mirror
from ppo_jax.training.run import Run
from ppo_jax.training.runner import train_runs
from ppo_jax.training.signals import Signals
from ppo_jax.utils import devices, imports
from ppo_jax.utils.console import info, muted, warn

MAX_RUNS_IN_A_PROGRAM = 64  # each has two background threads and a few open files


@dataclass
class _SweepRun:
    """A run of the sweep, and how far it has come."""

    run: Run
    env: JaxEnv | HostEnv | None  # one that runs share; any other is opened when its run's turn comes
    program_key: str  # equal for runs that can share a program
    was_finished: bool
    total_steps: int
    step: int
    episode_return: float | None = None
    error: Exception | None = None

    def result(self) -> Result:
        status = "failed" if self.error else self.run.stop.status or "stopped"
        return self.run.result or Result(status, self.step, self.run.request.run_dir, None, None)


class _ProgressCallback(Callback):
    """Notes how far one run has come, for the progress display of its program."""

    def __init__(self, sweep_run: _SweepRun, show_progress: Callable[[], None]) -> None:
        self._sweep_run, self._show_progress = sweep_run, show_progress

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self._sweep_run.step = row["step"]
        if (episode_return := last_return([dict(row)])) is not None:
            self._sweep_run.episode_return = episode_return
        self._show_progress()


def train_together(
    runs: Mapping[Any, Config],
    env: Any = None,
    *,
    init_from: PathLike | None = None,
    allow_changes: bool = False,
    time_limit: float | str | None = None,
    stop_at_step: int | None = None,
) -> list[Result]:
    """Trains or continues a run in each directory, and returns their results in order.

    Runs that differ only in their seed, `total_steps`, `env.params` and the numbers of `ppo` that set no
    shape are one vmapped program. Other groups follow one after another, as do runs of a Gymnasium env. A run
    that diverges gets the status `failed`. Any other failure is raised, once all the others have ended.

    Args:
        runs: A config for each run directory.
        env: As for `Trainer`, like the other arguments.
    """
    imports.stop_if_importing()
    limits = Limits.of(stop_at_step, time_limit, time.monotonic)
    if not isinstance(runs, Mapping) or not 1 <= len(runs) <= MAX_RUNS:
        raise UsageError(f"Give a dict of 1 to {MAX_RUNS:,} configs, by run directory.")
    if len({os.path.realpath(os.path.expanduser(path)) for path in runs}) < len(runs):
        raise UsageError("Two of the runs have the same directory. Give each its own.")
    mirrors = [
        x.checkpoint.mirror.rstrip("/")
        for x in runs.values()
        if isinstance(x, Config) and x.checkpoint.mirror
    ]
    if len(set(mirrors)) < len(mirrors):
        raise UsageError("Two of the runs have the same checkpoint.mirror. Give each its own.")
    if multihost.is_active():
        raise UsageError("Seeds and sweeps run in one process. Start a separate one on each host.")
    devices.prepare()
    jax_envs: dict[str, JaxEnv | HostEnv] = {}
    source = EnvSource.of(env)  # one for all runs, so that it is identified once
    sweep_runs = [
        _plan_run(RunRequest.of(source, config, path, init_from, None, allow_changes), limits, jax_envs)
        for path, config in runs.items()
    ]
    groups = _group_by_program(sweep_runs)
    programs = f"{len(groups)} program{'s' * (len(groups) > 1)}"
    info(f"Training {len(runs)} runs in {programs}, on {devices.describe()}.")

    warned: set[str] = set()
    with Signals.stopping([sweep_run.run.stop for sweep_run in sweep_runs]) as signals:
        for group in groups:
            if signals.received:
                break
            if limits.seconds_left() > 0 or all(sweep_run.was_finished for sweep_run in group):
                _train_group(group, signals, warned)
            for sweep_run in group:
                sweep_run.run.stop.request("time_limit")  # the status of one that never started
    signals.pass_on()
    for sweep_run in sweep_runs:
        if (error := sweep_run.error) and not isinstance(error, Diverged):
            raise error
    return [sweep_run.result() for sweep_run in sweep_runs]


def _plan_run(request: RunRequest, limits: Limits, jax_envs: dict[str, JaxEnv | HostEnv]) -> _SweepRun:
    """Checks a run before any trains. `jax_envs` keeps those that are open, so that runs share them."""
    restore_from_mirror(request)
    plan = make_plan(request)
    env_settings = plan.config.model_dump(
        include={"env": True, "curriculum": True, "self_play": True, "eval": {"params"}},
        exclude={"env": {"params"}},
    )
    env = jax_envs.get(env_key := json.dumps(env_settings)) or open_run_env(request.env, plan, launches=False)
    if is_shared := env.info.traceable:
        jax_envs[env_key] = env
    with contextlib.closing(env := env.with_params(plan.config.env.params)):
        config = checked_config(env.info, plan.config, device_count=1)
    total_steps = config.total_steps  # a game's rollout may have no size yet
    if config.ppo.rollout_steps and config.env.num_envs:
        timeline = Timeline.of(config, plan.start)
        total_steps = timeline.step(timeline.reaching(final_step(config, env.info.behaviors)))
    return _SweepRun(
        Run(request, limits, Stop()),
        env if is_shared else None,
        program_key=program_key(config) if is_shared else str(request.run_dir),
        was_finished=bool(plan.start and why_finished(config, plan.start)),
        total_steps=total_steps,
        step=plan.start.step if plan.start else 0,
    )


def _group_by_program(sweep_runs: Sequence[_SweepRun]) -> list[list[_SweepRun]]:
    by_key: dict[str, list[_SweepRun]] = {}
    for sweep_run in sweep_runs:
        by_key.setdefault(sweep_run.program_key, []).append(sweep_run)
    size = MAX_RUNS_IN_A_PROGRAM
    return [alike[first : first + size] for alike in by_key.values() for first in range(0, len(alike), size)]


def _train_group(group: Sequence[_SweepRun], signals: Signals, warned: set[str]) -> None:
    """Trains the runs of one program. They print nothing: the group has one display, and warns once."""
    unmuted = contextvars.copy_context()

    def warn_once(text: str) -> None:
        if text not in warned:
            warned.add(text)
            warn(text)

    def report_failure(run: Run, error: Exception) -> None:
        warn(f"{run.request.run_dir} failed: {error}")

    def show_progress() -> None:
        returns = [x.episode_return for x in group if x.episode_return is not None]
        row = {"episode_return": statistics.fmean(returns) if returns else None}
        unmuted.run(progress.update, sum(x.step for x in group), row)

    for sweep_run in group:
        sweep_run.run.callbacks.add(_ProgressCallback(sweep_run, show_progress))
    runs, env = [sweep_run.run for sweep_run in group], group[0].env
    builder = Builder(runs[0].request.env, env, vmapped_runs=len(runs) if env else None)
    with (
        Progress(sum(x.total_steps for x in group), sum(x.step for x in group)) as progress,
        muted(warn_once),
    ):
        errors = train_runs(runs, builder, signals, report_failure)
    for sweep_run in group:
        sweep_run.error = errors.get(sweep_run.run)
