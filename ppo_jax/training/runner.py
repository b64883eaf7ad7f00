"""Takes the runs of one program from their requests to their results: plan, build, compile, loop, end."""

import contextlib
from collections.abc import Callable, Sequence

from ppo_jax.training import messages, metadata
from ppo_jax.training.builder import Builder, describe, prepare_run
from ppo_jax.training.group import RunGroup
from ppo_jax.training.loop import train_loop
from ppo_jax.training.programs.base import BehaviorAppeared, TrainingSetup, TrainProgram, run_compile_jobs
from ppo_jax.training.run import Run
from ppo_jax.training.signals import Aborted, Signals
from ppo_jax.utils import interrupts
from ppo_jax.utils.console import info, warn

_EXIT_SECONDS = 1.5  # kept in hand at a time limit, while there is nothing new to save


def train_runs(
    runs: Sequence[Run],
    builder: Builder,
    signals: Signals,
    on_failure: Callable[[Run, Exception], None] = lambda run, error: None,
) -> dict[Run, Exception]:
    """Trains a run, or several of a sweep, in one program. Returns the error of each that failed.

    Args:
        on_failure: Called as soon as a run has ended with an error. The others go on.
    """
    with contextlib.closing(builder), RunGroup(runs, on_failure) as group:
        try:
            while appeared := _train(group, builder, signals):
                info(f"{appeared}, so training is compiled again.")
        except interrupts.Interrupted:
            pass  # each run has its reason to stop
        except Aborted:
            for run in runs:
                run.stop.request("interrupted")
        except Exception as error:
            group.fail_all(error)
        for run in list(group.failures):
            group.end(run)
    return group.errors


def _train(group: RunGroup, builder: Builder, signals: Signals) -> BehaviorAppeared | None:
    """Compiles a program and trains with it. Returns why another program is needed, if one is."""
    began = group.runs[0].limits.clock()

    def must_stop() -> bool:
        for run in group.runs:
            if run.limits.seconds_left() <= _EXIT_SECONDS:
                run.stop.request("time_limit")
        return builder.may_be_cut_short and all(run.stop.status for run in group.runs)

    def give_up() -> bool:
        signals.abort_if_asked()
        return must_stop()

    aborting = signals.aborting() if builder.may_be_cut_short else contextlib.nullcontext()
    with aborting, interrupts.interruptible(must_stop):
        prepared = _prepare(group, builder, give_up)
    if not prepared:
        return None
    setup, program, training = prepared
    for run in [run for run in group.failures if run not in training]:
        group.end(run)
    try:
        train_loop(program, setup, group, began)
    except BehaviorAppeared as appeared:
        (run,) = training
        with group.failures[run]:
            run.close_writers()
        if not (run.stop.status or group.failures[run].error):
            return appeared
    return None


def _prepare(
    group: RunGroup, builder: Builder, give_up: Callable[[], bool]
) -> tuple[TrainingSetup, TrainProgram, list[Run]] | None:
    """Returns the compiled program and the runs that are loaded into it, or None if none is to train.

    The directory of a run that is to train stays as it is until all its input has been found good.
    """
    plans, starts, training = {}, {}, []
    for run in group.runs:
        with group.failures[run]:
            plan = run.read_plan()
            if plan.has_work(run.limits.stop_at_step):
                plans[run] = plan
            else:
                run.begin(plan, metadata.carried_over(plan), setup=None)
    if not plans:
        return None

    setup, program = builder.build(next(iter(plans.values())))
    for run, plan in plans.items():
        with group.failures[run]:
            starts[run] = prepare_run(setup, program, plan)
    if not starts:
        return None

    jobs = program.compile_jobs(needs_init=any(start.saved is None for start in starts.values()))
    for run, start in starts.items():
        with group.failures[run]:
            record, warnings, notes = describe(run.request, plans[run], setup, start)
            for warning in warnings:
                warn(warning)
            plans[run].notes += notes
            run.begin(plans[run], record, setup)
            info(messages.opening(plans[run], record))
            training.append(run)
    if not (training and run_compile_jobs([*jobs, *(x.compile for x in setup.exporters.values())], give_up)):
        return None
    program.load([starts[run] if run in training else None for run in group.runs])
    return setup, program, training
