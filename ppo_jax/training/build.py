"""From settings and an env to a program that is ready to compile. All bad input shows here."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.hyperparams import Hyperparams, TracedInputs
from ppo_jax.algo.imitation import Demos, Guidance
from ppo_jax.algo.learner import Learner
from ppo_jax.algo.ppo import PPO
from ppo_jax.backends.select import previous_choice, select_backend
from ppo_jax.backends.workload import Workload
from ppo_jax.config.resolve import EnvShape, resolve
from ppo_jax.config.schema import Config
from ppo_jax.demos import dataset
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.model import OnnxExporter, model_outputs
from ppo_jax.policy.policy import Policy
from ppo_jax.run import checkpoints
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.timeline import Timeline
from ppo_jax.training import features, inheritance, memory
from ppo_jax.training.programs.base import ProgramSpec
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import World
from ppo_jax.utils import devices
from ppo_jax.utils.console import warn


def make_policies(world: World, config: Config) -> dict[str, Policy]:
    sections = {name: config.for_behavior(name) for name in world.splitter.specs}
    return {
        name: Policy(world.splitter.specs[name], network, ppo.normalize_obs, devices.compute_dtype(config))
        for name, (network, ppo) in sections.items()
    }


def resolved(world: World, config: Config, policies: dict[str, Policy], collectives: int = 1) -> Config:
    lengths = {name: policy.sequence_length for name, policy in policies.items()}
    return resolve(
        config, EnvShape(lengths, world.max_episode_steps, world.on_host, world.splitter.agents, collectives)
    )


class Assembly:
    def __init__(self, world: World, plan: ResumePlan, venue: Venue | None = None) -> None:
        venue, splitter, policies = venue or Venue(), world.splitter, make_policies(world, plan.config)
        self.mesh = venue.mesh(world, plan.config)
        collectives = self.mesh.collectives
        self.config = config = resolved(world, plan.config, policies, collectives.count)
        assert config.env.num_envs and config.ppo.rollout_steps
        memory.check_estimate(config, splitter, world.state_bytes, collectives.count)
        self.world, self.timeline = world, Timeline.of(config, plan.start)
        self.exporters = venue.once(
            "makers",
            lambda: {name: OnnxExporter(name, spec, config) for name, spec in splitter.specs.items()},
        )
        backends = venue.once("backends", lambda: self._select_backends(policies, plan, venue.vmapped))
        native = all(backend.name == "native" for backend in backends.values())
        demos, learners = {}, {}
        unroll = devices.unroll(config, world.step_operations, native and not world.on_host)
        for name, policy in policies.items():
            ppo, frozen, cloning = config.for_behavior(name)[1], config.behavior(name).frozen, None
            if (settings := config.imitation_for(name)).demos and not frozen:
                cloning, demos[name] = venue.once(
                    f"demos {name}",
                    functools.partial(dataset.load, policy, settings, name if len(policies) > 1 else None),
                )
            elif settings.only and not frozen:
                raise UsageError("imitation.only is set, but there is nothing to clone. Set imitation.demos.")
            learners[name] = Learner(backends[name], ppo, unroll, collectives, cloning, frozen)
        self.ppo = PPO(
            learners,
            splitter.metric_names,
            config.env.num_envs,
            config.ppo.rollout_steps,
            unroll,
            collectives,
            features.curriculum(config, splitter, collectives),
            features.self_play(config, splitter, backends, self.timeline.batch, collectives),
        )
        self.traced = self._traced_inputs(demos)
        options = devices.compiler_options(config, native, world.step_operations)
        setup = ProgramSpec(self.ppo, self.traced, config, self.mesh, venue.gather, options)
        self.program = venue.program(world, setup)
        self._saved = inheritance.state(plan.start, self.program) if plan.start else None
        self._weights = (
            {} if plan.start else inheritance.weights(plan.init_checkpoint, config, self.exporters)
        )
        self._jobs = [*self.program.lower(plan.start is None), *(m.compile for m in self.exporters.values())]

    def _select_backends(
        self, policies: dict[str, Policy], plan: ResumePlan, vmapped: bool
    ) -> dict[str, Backend]:
        config, splitter, backends, remarks = self.config, self.world.splitter, {}, []
        assert config.env.num_envs
        for name, policy in policies.items():
            job = Workload(
                ppo=config.for_behavior(name)[1],
                num_agents=config.env.num_envs * splitter.agents[name] // self.mesh.collectives.count,
                absent_agents=splitter.agent_spec is not None,
                vmapped=vmapped,
                previous=previous_choice(plan.start.record, name) if plan.start else None,
            )
            backends[name], remark = select_backend(policy, config.kernels, job)
            if remark and remark not in remarks:
                remarks.append(remark)
                warn(remark)
        return backends

    def _traced_inputs(self, demos: dict[str, Demos]) -> TracedInputs:
        config, timeline = self.config, self.timeline
        budgets = {
            name: np.int32(max(timeline.reaching(min(own.total_steps, config.total_steps)), 0))
            for name, own in config.behaviors.items()
            if own.total_steps
        }
        guidance = {}
        for name, own in ((name, config.imitation_for(name)) for name in demos):
            steps = own.decay_steps or (config.behavior(name).total_steps or config.total_steps) / 2
            guidance[name] = Guidance(
                np.int32(own.warm_start), np.float32(own.coef), np.float32(steps / timeline.batch)
            )
        return TracedInputs(
            {name: Hyperparams.of(learner.ppo) for name, learner in self.ppo.learners.items()},
            self.world.params,
            np.int32(timeline.reaching(config.total_steps)),
            np.int32(min(config.logging.every_iterations or 1, 2**31 - 1)),
            np.float32(timeline.offset / timeline.batch),
            budgets,
            guidance,
            demos,
        )

    def compile(self, give_up: Callable[[], object]) -> bool:
        """Compiles on other threads, so that this one hears signals. False if it gave up waiting."""
        pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="ppo_jax compiler")
        waiting = {pool.submit(job) for job in self._jobs}
        pool.shutdown(wait=False)
        while waiting:
            if give_up():
                return False
            done, waiting = concurrent.futures.wait(waiting, timeout=0.05)
            for job in done:
                job.result()
        self._jobs = []
        return True

    def begin(self) -> None:
        """Gives the compiled program its state."""
        if self._saved:
            self.program.restore(self._saved)
        else:
            self.program.start(self._weights)
        self._saved, self._weights = None, {}

    def code_path(self) -> dict[str, Any]:
        """Returns the entries of a run's record that say which code computes it."""
        backends = {name: learner.backend for name, learner in self.ppo.learners.items()}
        names = sorted({backend.name for backend in backends.values()})
        precision = "float16" if names == ["fused"] else devices.compute_dtype(self.config).name
        return {
            "kernels": "+".join(names),
            "backends": {name: backend.name for name, backend in backends.items()},
            "kernel_build": next((backend.build for backend in backends.values() if backend.build), None),
            "precision": precision,
            "unroll": self.ppo.unroll,
        }

    def device_gap(self, checkpoint: Checkpoint) -> float | None:
        """How far the policy as it trained is from the float32 one that ships; None if they are one."""
        if jax.default_backend() == "cpu" and self.code_path()["precision"] == "float32":
            return None
        saved, gaps = checkpoints.read(checkpoint), []
        for name, exporter in self.exporters.items():
            backend = self.ppo.learners[name].backend
            arguments = exporter.weights(saved), exporter.real_inputs(saved, checkpoint.record["iteration"])
            as_trained = functools.partial(model_outputs, backend.policy, forward=backend.forward)
            found = jax.jit(as_trained)(*arguments)
            expected = exporter.reference(*arguments)
            compared = [key for key in ("action_probs", "action_mean") if key in expected]
            gaps += [verify.gap(np.asarray(found[key]), expected[key]) for key in compared]
        return max(gaps)
