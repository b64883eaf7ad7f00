"""Opens a run's env, builds its program, and describes both. The rest of a run's life sees only results."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Mapping

import jax
import numpy as np

from ppo_jax.algo.distillation import Teacher
from ppo_jax.config.values import dotted
from ppo_jax.demos import dataset
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.identity import paths
from ppo_jax.envs.identity.examiner import examiner_of
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.opener import ForTraining, open_env
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import UsageError
from ppo_jax.run import changes, checkpoints
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.run.record import FORMAT, Record
from ppo_jax.run.timeline import Timeline
from ppo_jax.spaces import Arrays, BehaviorSpec
from ppo_jax.training import env_advice, metadata, teachers, transfer
from ppo_jax.training.build import build_training, make_program, traced_inputs
from ppo_jax.training.env_settings import resolve_config
from ppo_jax.training.plan import RunPlan, check_opened_task, task_to_store
from ppo_jax.training.program_key import kept_for
from ppo_jax.training.programs.base import AllGather, RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.request import RunRequest
from ppo_jax.utils import devices
from ppo_jax.utils.json import infinity_as_text
from ppo_jax.version import __version__


class Builder:
    """Builds programs in one env, and holds them and the env until it is closed.

    Args:
        env: The env, if it has been opened already.
        vmapped_runs, all_gather: As in `TrainingSetup`.
    """

    may_be_cut_short = True  # whether a stop ends building and compiling

    def __init__(
        self,
        source: EnvSource,
        env: JaxEnv | HostEnv | None = None,
        vmapped_runs: int | None = None,
        all_gather: AllGather = lambda message: [message],
    ) -> None:
        self._source, self._env, self._vmapped_runs, self._all_gather = source, env, vmapped_runs, all_gather
        self._opened = contextlib.ExitStack()

    def build(self, plan: RunPlan) -> tuple[TrainingSetup, TrainProgram]:
        """Returns a program that is not compiled yet. It is called again after `BehaviorAppeared`."""
        devices.prepare()
        examiner = examiner_of(self._source, plan.config)
        if not self._env:  # after `BehaviorAppeared` the game runs on
            if not examiner.is_stock:
                self._opened.enter_context(paths.journaling(plan.run_dir))
            with examiner.watching_env():
                self._env = open_run_env(self._source, plan)
            self._opened.callback(self._env.close)
        check_opened_task(plan, self._env.info)
        with examiner.watching_other_code():
            setup = build_training(self._env, plan, self._vmapped_runs, self._all_gather)
        program = make_program(setup)
        self._opened.callback(program.close)
        return setup, program

    def close(self) -> None:
        self._opened.close()


def open_run_env(source: EnvSource, plan: RunPlan, launches: bool = True) -> JaxEnv | HostEnv:
    """Opens the env of a run, as `ForTraining` says."""
    start, kept = plan.start, kept_for(plan.config)
    step, behaviors, room = (start.step, start.specs(), start.record.group_room) if start else (0, {}, {})
    return open_env(plan.config.env, ForTraining(plan.config, source, step, behaviors, kept, launches, room))


def prepare_run(setup: TrainingSetup, program: TrainProgram, plan: RunPlan) -> RunStart:
    """Resolves a run's settings, and reads the checkpoints that it starts from."""
    env = setup.env.with_params(plan.config.env.params)
    policies = {name: x.policy for name, x in setup.ppo.learners.items()}
    config = resolve_config(env.info, plan.config, policies, setup.mesh.collectives.count)
    first = transfer.FirstWeights() if plan.start else transfer.first_weights(plan, config, setup.exporters)
    return RunStart(
        config=config,
        env_metadata=env.info.metadata,
        seed=np.uint32(config.seed),
        traced=traced_inputs(setup.ppo, env, config, Timeline.of(config, plan.start), setup.traced.aux_data),
        saved=_saved_state(plan.start, program, env.info.specs) if plan.start else None,
        weights=first.weights,
        growth=first.growth,
        notes=first.notes,
    )


def describe(
    request: RunRequest, plan: RunPlan, setup: TrainingSetup, start: RunStart
) -> tuple[Record, list[str], list[str]]:
    """Returns how a run is made, and the warnings and the notes that its user is to see."""
    config, source, env, before = start.config, request.env, setup.env.info, plan.previous
    backends = [learner.backend for learner in setup.ppo.learners.values()]
    precisions = {backend.precision for backend in backends}
    packages = {name: importlib.metadata.version(name) for name in metadata.PACKAGES}
    given = dotted(changes.explicit_settings(request.config))
    record = Record(
        format=FORMAT,
        versions={"ppo_jax": __version__, "python": platform.python_version(), **packages},
        device=devices.describe(),
        device_count=setup.mesh.collectives.count,
        process_count=jax.process_count(),
        platform=jax.default_backend(),
        kernels="+".join(sorted({backend.name for backend in backends})),
        backends=setup.backend_names(),
        kernel_build=next((backend.build for backend in backends if backend.build), None),
        precision=precisions.pop() if len(precisions) == 1 else devices.compute_dtype(config).name,
        unroll=setup.ppo.unroll,
        env=infinity_as_text(
            {"env_id": source.label(config), "env_kwargs": config.env.kwargs, **start.env_metadata}
        ),
        task=task_to_store(plan, env),
        demos=dataset.digest(config),
        teachers={
            name: teachers.as_stored(annotator.policy)
            for name, learner in setup.ppo.learners.items()
            for annotator in learner.annotators
            if isinstance(annotator, Teacher)
        },
        task_id=plan.task_id,
        agents=dict(env.agents),
        group_room={
            name: x.group_room for name, x in env.behaviors.items() if x.has_groups and not env.lockstep
        },
        behaviors={name: spec.to_json() for name, spec in env.specs.items()},
        preset=changes.preset_of(request.config) or (before.preset if before else None),
        given=sorted({*given, *(before.given if before else ())}),
        settings=config.model_dump(),
    )
    warnings = [
        devices.unused_gpu(),
        *(metadata.drift_warnings(before, record) if before else ()),
        *env_advice.warnings(env, config, examiner_of(source, plan.config).keeps_state),
    ]
    in_groups = [name for name, learner in setup.ppo.learners.items() if learner.group_critic]
    notes = [f"The group critic trains {', '.join(in_groups)}."] * bool(in_groups)
    return record, list(filter(None, warnings)), [*start.notes, *notes, *env_advice.notes(env)]


def _saved_state(checkpoint: Checkpoint, program: TrainProgram, specs: Mapping[str, BehaviorSpec]) -> Arrays:
    saved = checkpoints.read(checkpoint)
    try:
        program.check(saved)
        transfer.check_same_spaces(checkpoint.specs(), specs)
    except Mismatch as mismatch:
        way_out = "take only the weights into a new run with --init-from"
        if mismatch.in_weights:
            way_out = "start anew in another --run-dir, with --init-from if the policy has only grown"
        raise UsageError(
            f"{checkpoint.path} does not fit: {mismatch}. Undo the change, or {way_out}."
        ) from None
    return saved
