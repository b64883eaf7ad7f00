"""Decides where a run starts, given what its directory already holds. It writes nothing."""

import os
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import jax

from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.envs.identity.examiner import examiner_of
from ppo_jax.envs.identity.task import Task
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.inference.env_config import without_normalizers
from ppo_jax.run import changes, checkpoints, directory, recovery
from ppo_jax.run.changes import Change
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import Record, RunRecord
from ppo_jax.run.timeline import why_finished
from ppo_jax.training import env_changes, parents, task_changes
from ppo_jax.training.request import RunRequest
from ppo_jax.utils.units import format_count

_SCORING = ("eval.episodes", "eval.confirm_episodes", "eval.seed", "eval.sample")


def _new_task_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass
class RunPlan:
    """Where a run trains, from which checkpoint, and with which settings.

    Attributes:
        config: The settings to train with, not yet resolved.
        request: None on a host that only follows another's plan.
        record: The run's run.json so far; None for a new one.
        kept, damaged: The run's intact checkpoints, and by step what is wrong with the others.
        start: The checkpoint to continue from, which is another run's if `kept` is empty.
        init_checkpoint: The checkpoint whose weights a new run starts with.
        changes: The settings that differ from those of `start`.
        is_same_task: Whether it continues `previous` in a task that has not been seen to differ.
        task_id: The one in which `kept` and `start` have their scores, and new ones are earned.
        notes, warnings: For the user, if the run is not refused.
    """

    config: Config
    run_dir: Path = Path()
    request: RunRequest | None = None
    record: RunRecord | None = None
    kept: list[Checkpoint] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)
    start: Checkpoint | None = None
    init_checkpoint: Checkpoint | None = None
    changes: list[Change] = field(default_factory=list)
    is_same_task: bool = False
    task_id: str = field(default_factory=_new_task_id)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)  # init_from or resume_from, as an absolute path

    @property
    def previous(self) -> Record | None:
        """How the run, or the checkpoint that it branches from, was last trained."""
        return self.record if self.kept else self.start.record if self.start else None

    @property
    def owes_evaluation(self) -> bool:
        return bool(self.start and self.start.record.owes_evaluation(self.config.eval))

    def has_work(self, stop_at_step: int | None) -> bool:
        """Returns whether there is anything to train or to evaluate."""
        if not self.start or self.owes_evaluation:
            return True
        has_stopped = stop_at_step is not None and self.start.step >= stop_at_step
        return not (has_stopped or why_finished(self.config, self.start))

    def forget_scores(self, cause: str) -> None:
        """Starts the choice of the best, and the stopping rules, anew."""
        self.task_id = _new_task_id()
        self.record = self.record and self.record.model_copy(update={"task_id": self.task_id})
        self.kept = [checkpoint.in_task(self.task_id) for checkpoint in self.kept]
        if self.start:
            self.start = self.start.in_task(self.task_id)
            self.notes = [
                *self.notes,
                f"{cause}, so the scores up to step {self.start.step:,} no longer count.",
            ]

    def previous_backend(self, behavior: str) -> str | None:
        """Returns the backend that `kernels: auto` took for `start`, if it did so on this platform."""
        record = self.start.record if self.start else None
        if (
            record
            and record.settings["kernels"] == "auto"
            and record.platform == jax.local_devices()[0].platform
        ):
            return record.backends.get(behavior)
        return None


def make_plan(request: RunRequest) -> RunPlan:
    """Returns the plan for a request, or refuses one that would continue a run with other settings."""
    checkpoints.check_path(request.run_dir)
    config, notes = without_normalizers(request.config)
    plan = RunPlan(config, request.run_dir, request, notes=notes)
    sources = {"init_from": request.init_from, "resume_from": request.resume_from}
    if directory.is_run(request.run_dir):
        run = RunDirectory.open(request.run_dir)
        plan.record = run.record
        plan.kept, plan.damaged = recovery.verify_checkpoints(run)
        if plan.kept:
            plan.start, plan.origin = plan.kept[-1], run.record.origin
            _refuse_other_parents(request, run.record, request.run_dir)
            _continue(plan, request, run.config(), run.record, request.run_dir)
            return plan
        # Nothing was saved, so any settings will do. Unless they differ, it starts as it did before.
        continued, differences = changes.continue_config(run.config(), config, False)
        if not any(sources.values()) and not differences:
            plan.config = continued
            sources |= run.record.origin
    else:
        directory.check_vacant(request.run_dir)
        plan.notes += request.notes or _notes_on_unfinished_runs(request)
    plan.origin = {key: os.path.abspath(os.path.expanduser(path)) for key, path in sources.items() if path}
    if path := sources["resume_from"]:
        plan.start = directory.find_checkpoint(path)
        parent = changes.with_settings(plan.start.config(), {"checkpoint": {"mirror": None}})
        _continue(plan, request, parent, plan.start.record, plan.start.path)
    else:
        if path := sources["init_from"]:
            plan.init_checkpoint = directory.find_checkpoint(path)
        plan.config = parents.with_their_networks(plan.config, plan.init_checkpoint)
    return plan


def check_continues(request: RunRequest, record: RunRecord, where: object) -> None:
    """Raises UsageError unless the request may continue the run that has this record."""
    plan = RunPlan(without_normalizers(request.config)[0])
    _refuse_other_parents(request, record, where)
    _continue(plan, request, record.config(), record, where)
    is_over = record.status == "finished"
    if request.default_name and is_over and not env_changes.judge(request, record, is_over).is_certain:
        raise UsageError(
            f"Nothing was trained, since {where} {env_changes.UNKNOWN}. To keep that run, add "
            f"--run-dir {request.run_dir}. For a new run, give another --run-dir."
        )


def check_opened_task(plan: RunPlan, env: EnvInfo) -> None:
    """Compares the task again, with what only opening its env shows. It may raise `AnotherTask`."""
    if not (request := plan.request):
        return
    examiner_of(request.env, plan.config).note_opened(env)
    if plan.is_same_task and plan.previous and plan.start:
        where = plan.run_dir if plan.kept else plan.start.path
        found = task_changes.find_changes(request.env, plan.config, plan.previous, where, builds=False)
        if found.changes and (not request.allow_changes or (request.default_name and plan.kept)):
            raise task_changes.AnotherTask.of(found.changes, where)
        if found.changes:
            plan.changes += found.changes
            plan.notes += [f"Changing {change}" for change in found.changes]
            _enter_another_task(plan, where)


def task_to_store(plan: RunPlan, env: EnvInfo) -> Task:
    assert plan.request
    examiner_of(plan.request.env, plan.config).note_opened(env)  # a sweep opens one env for several runs
    stored = plan.previous.task if plan.previous else Task()
    if not plan.kept:
        places = parents.named_by(plan.request) | plan.origin
        found = {key: parent for key, place in places.items() if (parent := parents.parent_at(place))}
        stored = stored.model_copy(update={"parents": found})
    return task_changes.current_task(plan.request.env, plan.config, stored, plan.is_same_task)


def _refuse_other_parents(request: RunRequest, record: Record, where: object) -> None:
    if not request.allow_changes and (others := parents.compare(request, record)[0]):
        raise UsageError(
            "\n  ".join([f"This command starts from another checkpoint than {where} did:", *map(str, others)])
            + "\nPass --allow-changes to go on from that run's own checkpoint, or give another "
            "--run-dir for a new run."
        )


def _continue(plan: RunPlan, request: RunRequest, stored: Config, record: Record, where: object) -> None:
    """Fills in the settings and notes of a plan that continues the run or checkpoint at `where`."""
    if stored.env.wrappers == request.config.env.wrappers:  # its policy has learned from their output
        plan.config, plan.notes = request.config, []
    plan.task_id = record.task_id
    same_preset = changes.preset_of(request.config) == record.preset
    plan.config, plan.changes = changes.continue_config(changes.anchored(stored), plan.config, same_preset)
    stored_env, requested_env = record.env["env_id"], request.env.label(plan.config)
    if requested_env is None:
        raise UsageError(
            f"{where} was trained on {stored_env}, which cannot be imported. "
            "Continue it from the Python that started it, or name the env's file: env.id=file.py:Name."
        )
    if request.env.name:
        plan.config = Config(
            **plan.config.model_dump() | {"env": plan.config.env.model_dump() | {"id": None}}
        )
    if stored_env != requested_env and all(change.key != "env.id" for change in plan.changes):
        plan.changes.append(Change("env", stored_env, requested_env))
    if any(change.key == "ppo.stagger" for change in plan.changes):
        raise UsageError(
            f"ppo.stagger shapes a run's first episodes, so {where} cannot change it. Leave it out, or give "
            "another --run-dir for a new run."
        )
    if any(re.match(r"(behaviors\.[^.]*\.)?grow\b", change.key) for change in plan.changes):
        raise UsageError(
            f"grow places a run's first weights, so {where} cannot change it. Give another --run-dir, or "
            "delete that one."
        )
    if any(change.key.endswith("distill.teacher") for change in plan.changes):
        raise UsageError(
            f"A run keeps its teacher in its checkpoints, so {where} cannot change distill.teacher. Start a "
            "new run from it, with --init-from. To go on without the teacher, set distill.coef=0 "
            "distill.only=false."
        )
    if not request.allow_changes:
        is_untrained = plan.start and not plan.start.step  # and so free to choose its budget
        changes.refuse_changes(
            [x for x in plan.changes if not (is_untrained and x.key == "total_steps")], where
        )
    plan.is_same_task = not any(changes.is_part_of_the_task(change.key) for change in plan.changes)
    if plan.is_same_task:
        differences, plan.warnings, _ = task_changes.find_changes(request.env, plan.config, record, where)
        if differences and not request.allow_changes:
            raise task_changes.AnotherTask.of(differences, where)
        plan.changes += differences
        plan.is_same_task = not differences
    for change in plan.changes:
        extends = change.key == "total_steps" and change.new > change.old and plan.start and plan.start.step
        plan.notes.append(_extension_note(plan, change) if extends else f"Changing {change}")
    if kept := changes.left_out(plan.config, record.given, request.config):
        plan.notes.append(f"Keeping the run's own {', '.join(kept)}.")
    if not plan.is_same_task:
        _enter_another_task(plan, where)
    elif plan.start and (cause := _why_scores_differ(request, plan, record)):
        unscored = plan.start.in_task(_new_task_id())
        if not why_finished(plan.config, unscored):  # or else nothing would replace its best
            plan.forget_scores(cause)


def _why_scores_differ(request: RunRequest, plan: RunPlan, record: Record) -> str | None:
    """Returns why the run's later scores could not be compared with its earlier ones, in the same task."""
    if record.was_scored_unfairly:
        return "ppo_jax 0.1.0 scored this env by the episodes that ended first"
    env = examiner_of(request.env, plan.config).info
    if env and env.declared_limit and not env.max_episode_steps and record.versions.get("ppo_jax") == "0.1.0":
        return f"ppo_jax 0.1.0 cut this env's episodes short of their {env.declared_limit:,} steps"
    return next((f"{change.key} has changed" for change in plan.changes if change.key in _SCORING), None)


def _enter_another_task(plan: RunPlan, where: object) -> None:
    """Raises UsageError if the earlier task's model would be handed over as the result of the new one."""
    plan.is_same_task = False
    plan.forget_scores("The task has changed")
    if plan.start and (reason := why_finished(plan.config, plan.start)):
        raise UsageError(
            f"{where} would not train in the changed task, since {reason}. Raise that to train on, or give "
            "another --run-dir for a new run."
        )


def _extension_note(plan: RunPlan, change: Change) -> str:
    assert plan.start is not None
    names = {
        "learning_rate_schedule": "learning rate",
        "clip_schedule": "clip",
        "entropy_schedule": "entropy",
    }
    settings = dotted(plan.config.model_dump())
    decaying = {
        names[name]
        for key, value in settings.items()
        if (name := key.rpartition(".")[2]) in names and value in ("linear", "adaptive_linear", "cosine")
    }
    text = f"Extending the run from {format_count(change.old)} to {format_count(change.new)} steps."
    if not decaying:
        return f"{text} No schedule depends on its length."
    before, after = (min(plan.start.step / total, 1) for total in (change.old, change.new))
    return (
        f"{text} The schedule of the {' and the '.join(sorted(decaying))} stretches to the new end, "
        f"so it goes back from {before:.0%} done to {after:.0%}."
    )


def _notes_on_unfinished_runs(request: RunRequest) -> list[str]:
    notes = []
    for path in sorted(request.run_dir.parent.glob(f"{request.default_name}-{'[0-9a-f]' * 8}")):
        try:
            run = RunDirectory.open(path)
        except UsageError:
            continue
        if (
            request.default_name
            and run.record.status != "finished"
            and run.checkpoints()
            and not run.in_use()
        ):
            notes.append(
                f"This is a new run. To continue the unfinished {path}, which has other settings or env "
                f"code, add --run-dir {path}"
            )
    return notes[-3:]
