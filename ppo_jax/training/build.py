"""Turns settings and an env into PPO and its program. Most bad input shows here."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.aux_losses import AuxLoss
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.curriculum import Curriculum
from ppo_jax.algo.distillation import DistillLoss
from ppo_jax.algo.hooks import IterationHook
from ppo_jax.algo.hyperparams import BehaviorSettings, Hyperparams, TracedInputs
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.ppo import PPO
from ppo_jax.algo.self_play.hook import SelfPlay
from ppo_jax.algo.self_play.sides import checked_sides
from ppo_jax.backends.base import Workload
from ppo_jax.backends.select import select_backend
from ppo_jax.config.batch_shape import counted_ppo
from ppo_jax.config.schema import Config
from ppo_jax.demos import dataset
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.envs.simulators import unity_kwargs
from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.policy.policy import Policy
from ppo_jax.run.timeline import Timeline
from ppo_jax.training import env_advice, memory, teachers
from ppo_jax.training.env_settings import checked_config, env_mesh, make_policies, resolve_config
from ppo_jax.training.extensions import optimizers, rewards
from ppo_jax.training.extensions.losses import custom_losses
from ppo_jax.training.learners import columns_per_env, learner_arguments
from ppo_jax.training.mesh import EnvMesh
from ppo_jax.training.plan import RunPlan
from ppo_jax.training.program_key import kept_for
from ppo_jax.training.programs.base import AllGather, TrainingSetup, TrainProgram
from ppo_jax.training.programs.host.program import HostProgram
from ppo_jax.training.programs.jax_env import JaxEnvProgram
from ppo_jax.utils import devices
from ppo_jax.utils.collectives import SINGLE_DEVICE
from ppo_jax.utils.console import warn


def build_training(
    opened: JaxEnv | HostEnv,
    plan: RunPlan,
    vmapped_runs: int | None = None,
    all_gather: AllGather = lambda message: [message],
) -> TrainingSetup:
    """Builds PPO for a run, and for any others that share its program. Nothing is compiled or written."""
    env = opened.info
    if not plan.start:
        env_advice.refuse_harmful_wrappers(env)
    mesh = EnvMesh.of(1) if vmapped_runs else env_mesh(env, plan.config)
    collectives, policies = mesh.collectives, make_policies(env, plan.config)
    config = resolve_config(env, plan.config, policies, collectives.count)
    assert config.env.num_envs and config.ppo.rollout_steps
    memory.check_estimate(config, env, collectives.count)
    kept = kept_for(config)
    exporters = {
        name: OnnxExporter(name, spec, config, kept=kept, env=env.metadata)
        for name, spec in env.specs.items()
    }

    backends = _select_backends(env, config, plan, policies, collectives.count, bool(vmapped_runs))
    outside_xla = all(backend.outside_xla for backend in backends.values())
    unroll = devices.unroll(config, env.step_operations, outside_xla and env.traceable)
    learners, aux_data, hooks = {}, {}, list[IterationHook]()
    for name, policy in policies.items():
        aux_losses, aux_data[name] = _aux_losses(config, name, policies)
        mixer, reward_data = rewards.reward_mixer(config, name, policies, collectives)
        hooks += [mixer] if mixer else []
        aux_data[name] |= reward_data
        teacher = teachers.open_teacher(config, name, policy, env.lockstep, plan.start)
        learners[name] = Learner(
            policy,
            backends[name],
            **learner_arguments(env, config, name, policy, collectives),
            **optimizers.learner_arguments(config.for_behavior(name)[1], policy),
            aux_losses=aux_losses,
            frozen=config.behavior(name).frozen,
            unroll=unroll,
            collectives=collectives,
            annotators=[teacher] if teacher else [],
        )
    if config.curriculum:
        hooks.append(Curriculum.from_config(config, env, collectives))
    sides = checked_sides(config, env)
    self_play = SelfPlay.from_config(config, env, sides, learners) if sides else None
    _refuse_skipped_hooks(hooks, env)
    hooks += [self_play] if self_play else []
    ppo = PPO(
        learners,
        env.traced_metrics,
        config.env.num_envs,
        config.ppo.rollout_steps,
        unroll,
        collectives,
        hooks,
        config.ppo.stagger,
    )
    traced = traced_inputs(ppo, opened, config, Timeline.of(config, plan.start), aux_data)
    options = devices.compiler_options(config, outside_xla, env.step_operations)
    builds = [(backend.name, backend.build, backend.precision) for backend in backends.values()]
    kept = kept.under(builds, unroll, vmapped_runs, jax.tree.map(jax.typeof, traced))
    return TrainingSetup(
        config, opened, ppo, self_play, traced, mesh, exporters, options, vmapped_runs, all_gather, kept
    )


def make_program(setup: TrainingSetup) -> TrainProgram:
    return (
        HostProgram(setup, setup.env) if isinstance(setup.env, HostEnv) else JaxEnvProgram(setup, setup.env)
    )


def check_training(env: EnvInfo, config: Config) -> None:
    """Raises what `build_training` would for a new run, without choosing or compiling any kernels."""
    env_advice.refuse_harmful_wrappers(env)
    config, policies = checked_config(env, config), make_policies(env, config)
    memory.check_estimate(config, env, env_mesh(env, config).collectives.count)
    for name, spec in env.specs.items():
        OnnxExporter(name, spec, config, env=env.metadata)
        _aux_losses(config, name, policies)
        teachers.open_teacher(config, name, policies[name], env.lockstep, None)
        optimizers.learner_arguments(config.for_behavior(name)[1], policies[name])
        rewards.reward_mixer(config, name, policies, SINGLE_DEVICE)


def _refuse_skipped_hooks(hooks: Sequence[IterationHook], env: EnvInfo) -> None:
    skipped = [] if env.traceable else ["override_actions"]
    skipped += [] if env.lockstep else ["after_step", "end_rollout"]
    for hook, method in itertools.product(hooks, skipped):
        if getattr(type(hook), method) is not getattr(IterationHook, method):
            raise UsageError(f"{hook.name} needs {method}, which {env.label} has no place for. Leave it out.")


def traced_inputs(
    ppo: PPO,
    env: JaxEnv | HostEnv,
    config: Config,
    timeline: Timeline,
    aux_data: Mapping[str, Mapping[str, Any]],
) -> TracedInputs:
    """Returns the settings of one run that its program takes as arguments. `config` is resolved."""
    behaviors = {}
    for name, learner in ppo.learners.items():
        iteration_budget = None
        if steps := config.behavior(name).total_steps:
            iteration_budget = np.int32(max(timeline.reaching(min(steps, config.total_steps)), 0))
        aux = {loss.name: loss.traced_settings(config, name) for loss in learner.aux_losses}
        behaviors[name] = BehaviorSettings(
            Hyperparams.of(config.for_behavior(name)[1]), iteration_budget, aux
        )
    return TracedInputs(
        behaviors,
        env.params,
        total_iterations=np.int32(timeline.reaching(config.total_steps)),
        log_every=np.int32(min(config.logging.every_iterations or 1, 2**31 - 1)),
        head_start=np.float32(timeline.offset / timeline.batch),
        aux_data=aux_data,
    )


def _aux_losses(
    config: Config, behavior: str, policies: Mapping[str, Policy]
) -> tuple[list[AuxLoss], dict[str, Any]]:
    """Returns a behavior's auxiliary losses, and the data of each by its name."""
    losses: list[AuxLoss] = []
    data: dict[str, Any] = {}
    if config.behavior(behavior).frozen:
        return losses, data
    imitation = config.imitation_for(behavior)
    if imitation.demos:
        named = behavior if len(policies) > 1 else None
        cloning, demos = dataset.load(
            policies[behavior], imitation, named, unity_kwargs=unity_kwargs(config.env)
        )
        losses.append(cloning)
        data[cloning.name] = demos
    elif imitation.only:
        raise UsageError("imitation.only is set, but there is nothing to clone. Set imitation.demos.")
    if (distill := config.distill_for(behavior)).teacher:
        losses.append(DistillLoss(policies[behavior], distill.schedule, distill.only))
    return losses + custom_losses(config, behavior, policies), data


def _select_backends(
    env: EnvInfo,
    config: Config,
    plan: RunPlan,
    policies: Mapping[str, Policy],
    device_count: int,
    vmapped: bool,
) -> dict[str, Backend]:
    assert config.env.num_envs
    backends, remarks, columns = {}, [], columns_per_env(env, config)
    for name, policy in policies.items():
        workload = Workload(
            ppo=counted_ppo(config, name, columns[name]),
            num_agents=config.env.num_envs * columns[name] // device_count,
            vmapped=vmapped,
            previous=plan.previous_backend(name),
        )
        backends[name], remark = select_backend(policy, config.kernels, workload)
        if remark and remark not in remarks:
            remarks.append(remark)
            warn(remark)
    return backends
