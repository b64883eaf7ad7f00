"""This module takes the runs of one program from their requests to their results."""

import contextlib
import time
from collections.abc import Callable, Sequence

from ppo_jax.training.active_run import ActiveRun
from ppo_jax.training.batched import BatchedTrainingEnv, BehaviorAppeared, open_batched_env
from ppo_jax.training.build import build_training, make_program
from ppo_jax.training.env_base import TrainingEnv
from ppo_jax.training.envs import open_env
from ppo_jax.training.loop import train_loop
from ppo_jax.training.programs.base import TrainProgram, run_compile_jobs
from ppo_jax.training.programs.multihost import Leader, MultiHostProgram
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.signals import Aborted, Signals
from ppo_jax.utils import devices, interrupts
from ppo_jax.utils.console import info

_EXIT_SECONDS = 1.5  # kept in hand at a time limit, while there is nothing new to save


def train_runs(
    runs: Sequence[ActiveRun],
    signals: Signals,
    *,
    env: TrainingEnv | None = None,
    vmapped: bool = False,
    leader: Leader | None = None,
    on_finish: Callable[[ActiveRun], None] = lambda run: None,
) -> None:
    """Trains runs in one program, and leaves each with its `result` or its `error`.

    A failure of one run does not stop the others.

    Args:
        env: The runs' env, if it has been opened already.
        vmapped: Whether the runs are those of a sweep in a JAX env. Otherwise there is a single run.
        leader: For a run on several hosts, this process's link to the others.
        on_finish: Called with each run as soon as it has ended.
    """
    unfinished = dict(enumerate(runs))

    def finish(index: int) -> None:
        run = unfinished.pop(index)
        run.finish()
        on_finish(run)

    def must_stop() -> bool:
        for run in runs:
            if time.monotonic() >= run.limits.deadline - _EXIT_SECONDS:
                run.callbacks.request_stop("time_limit")
        return all(run.callbacks.stop_status for run in runs)

    def on_done(index: int) -> None:
        if not isinstance(runs[index].callbacks.failure, BehaviorAppeared):
            finish(index)

    def start_env(plan: ResumePlan) -> TrainingEnv:
        nonlocal env
        if isinstance(env, BatchedTrainingEnv):  # a restart: the game runs on, and has more behaviors
            env = open_batched_env(env.env, plan.config, plan.start.specs() if plan.start else {})
        env = env or open_env(runs[0].request.env, plan.config, plan.start)
        cleanup.callback(env.close)
        return env

    def train() -> None:
        # On several hosts a start is never cut short, since the other processes would wait for this one.
        with (
            contextlib.nullcontext() if leader else signals.aborting(),
            interrupts.interruptible(None if leader else must_stop),
        ):
            program = _prepare(runs, must_stop, signals, start_env, vmapped, leader, cleanup)
        if program:
            controllers = {index: controller for index, run in enumerate(runs) if (controller := run.begin())}
            for index in unfinished.keys() - controllers.keys():
                finish(index)
            train_loop(program, controllers, on_done)

    with contextlib.ExitStack() as cleanup:
        for run in runs:
            cleanup.callback(run.release)
        try:
            train()
            while isinstance(appeared := runs[0].callbacks.failure, BehaviorAppeared) and runs[0].restart():
                info(f"{appeared}, so training is compiled again.")
                train()
        except interrupts.Interrupted:
            pass  # each run has its reason to stop
        except Aborted:
            for run in unfinished.values():
                run.callbacks.request_stop("interrupted")
        except Exception as error:
            for run in unfinished.values():
                run.callbacks.fail(error)
        for index in list(unfinished):
            finish(index)


def _prepare(
    runs: Sequence[ActiveRun],
    must_stop: Callable[[], bool],
    signals: Signals,
    start_env: Callable[[ResumePlan], TrainingEnv],
    vmapped: bool,
    leader: Leader | None,
    cleanup: contextlib.ExitStack,
) -> TrainProgram | None:
    """Returns the compiled program with the runs loaded, or None if there is no training to do.

    The directory of a run that is to train stays as it is until all its input has been found good.
    """
    if not (training := [run for run in runs if run.open()]):
        return None
    devices.prepare()
    plan = training[0].plan
    if leader:
        leader.send_plan(plan)
    env = start_env(plan)
    if leader:
        setup = build_training(env, plan, all_gather=leader.all_gather)
        program: TrainProgram = MultiHostProgram(make_program(setup), leader, setup.backend_names())
    else:
        setup = build_training(env, plan, len(runs) if vmapped else None)
        program = make_program(setup)
    cleanup.callback(program.close)

    starts = {run: start for run in training if (start := run.prepare(setup, program))}
    if not starts:
        return None
    jobs = program.compile_jobs(needs_init=any(start.saved is None for start in starts.values()))
    starts = {run: start for run, start in starts.items() if run.announce()}

    def give_up() -> bool:
        signals.abort_if_asked()
        return must_stop() and not leader

    if not (starts and run_compile_jobs([*jobs, *(x.compile for x in setup.exporters.values())], give_up)):
        return None
    program.load([starts.get(run) for run in runs])
    return program
