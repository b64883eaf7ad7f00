"""This module prepares what one run brings to a program: its traced settings, and its first state."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.policy.policy import Weights
from ppo_jax.run import checkpoints, directory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.run.timeline import Timeline
from ppo_jax.training.build import resolve_config, traced_inputs
from ppo_jax.training.env_base import TrainingEnv
from ppo_jax.training.programs.base import RunStart, TrainingSetup, TrainProgram
from ppo_jax.training.resume import ResumePlan
from ppo_jax.utils.console import warn


class RunSetup(NamedTuple):
    """A RunSetup is the part of the training setup that may differ between the runs of one program."""

    config: Config  # resolved
    env: TrainingEnv
    timeline: Timeline


def prepare_run(setup: TrainingSetup, program: TrainProgram, plan: ResumePlan) -> tuple[RunSetup, RunStart]:
    """Resolves a run's settings, and reads the checkpoints that it starts from."""
    env, policies = setup.env.for_run(plan.config), {name: x.policy for name, x in setup.ppo.learners.items()}
    config = resolve_config(env, plan.config, policies, setup.mesh.collectives.count)
    timeline = Timeline.of(config, plan.start)
    start = RunStart(
        seed=np.uint32(config.seed),
        traced=traced_inputs(setup.ppo, env, config, timeline, setup.traced.aux_data),
        saved=_saved_state(plan.start, program) if plan.start else None,
        weights={} if plan.start else _initial_weights(plan.init_checkpoint, config, setup.exporters),
    )
    return RunSetup(config, env, timeline), start


def _saved_state(checkpoint: Checkpoint, program: TrainProgram) -> checkpoints.Arrays:
    saved = checkpoints.read(checkpoint)
    try:
        program.check(saved)
    except Mismatch as mismatch:
        way_out = "take only the weights into a new run with --init-from"
        if mismatch.in_weights:
            way_out = "train the new network from the start, in another --run-dir"
        raise UsageError(
            f"{checkpoint.path} does not fit: {mismatch}. Undo the change, or {way_out}."
        ) from None
    return saved


def _initial_weights(
    init_checkpoint: Checkpoint | None, config: Config, exporters: Mapping[str, OnnxExporter]
) -> dict[str, Weights]:
    """Returns the weights of the behaviors that take them from a checkpoint.

    A behavior's own `init_from` wins over the run's. If that has a single behavior, its name may differ.
    """
    weights = {}
    for name, exporter in exporters.items():
        init_from = config.behavior(name).init_from
        if not (source := directory.find_checkpoint(init_from) if init_from else init_checkpoint):
            continue
        stored_names = list(source.specs())
        stored_name = stored_names[0] if init_from and len(stored_names) == 1 else name
        if stored_name not in stored_names:
            raise UsageError(f"{source.path} has no behavior {name}. It has: {', '.join(stored_names)}.")
        try:
            weights[name] = exporter.weights(checkpoints.read(source), stored_name)
        except Mismatch as mismatch:
            raise UsageError(
                f"{source.path} does not fit: {mismatch}. "
                "Give the same network and normalizer settings, and an env with the same spaces."
            ) from None
        old_activation = source.config().for_behavior(stored_name)[0].activation
        if old_activation != (activation := config.for_behavior(name)[0].activation):
            warn(
                f"{source.path} was trained with {old_activation}, "
                f"so with {activation} its weights act differently."
            )
    return weights
