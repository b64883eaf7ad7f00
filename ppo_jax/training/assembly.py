"""From settings and an env to a program that is ready to compile. All bad input shows here."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppo_jax import devices
from ppo_jax.algo.hyper import Coefficients, Hyper
from ppo_jax.algo.iteration import PPO
from ppo_jax.algo.learner import Learner
from ppo_jax.config.resolve import Workload, resolve
from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.export import verify
from ppo_jax.export.model import ModelMaker, model_outputs
from ppo_jax.kernels.choose import choose_backend
from ppo_jax.policy.policy import Policy
from ppo_jax.run import checkpoints
from ppo_jax.run.arrays import Mismatch
from ppo_jax.run.catalog import Checkpoint
from ppo_jax.run.progress import warn
from ppo_jax.run.timeline import Timeline
from ppo_jax.training import memory
from ppo_jax.training.plan import Plan
from ppo_jax.training.world import World


def make_policies(world: World, config: Config) -> dict[str, Policy]:
    sections = {name: config.for_behavior(name) for name in world.specs}
    return {
        name: Policy(world.specs[name], network, ppo.normalize_obs, devices.compute_dtype(config))
        for name, (network, ppo) in sections.items()
    }


def resolved(world: World, config: Config, policies: dict[str, Policy]) -> Config:
    lengths = {name: policy.sequence_length for name, policy in policies.items()}
    return resolve(config, Workload(lengths, world.max_episode_steps, world.on_host))


class Assembly:
    def __init__(self, world: World, plan: Plan) -> None:
        policies = make_policies(world, plan.config)
        self.config = config = resolved(world, plan.config, policies)
        assert config.env.num_envs and config.ppo.rollout_steps
        memory.check_estimate(config, world.specs, world.state_bytes)
        self.world, self._plan = world, plan
        self.timeline = timeline = Timeline.of(config, plan.start)
        self.makers = {name: ModelMaker(name, spec, config) for name, spec in world.specs.items()}

        unroll, learners = devices.unroll(config, world.step_operations), {}
        for name, policy in policies.items():
            ppo = config.for_behavior(name)[1]
            backend, remark = choose_backend(policy, config.kernels, ppo, config.env.num_envs)
            if remark:
                warn(remark)
            learners[name] = Learner(backend, ppo, unroll)
        self.ppo = PPO(learners, world.metric_names, config.env.num_envs, config.ppo.rollout_steps, unroll)
        self.hyper = Hyper(
            {name: Coefficients.of(learner.ppo) for name, learner in learners.items()},
            world.params,
            np.int32(timeline.reaching(config.total_steps)),
            np.int32(min(config.logging.every_iterations or 1, 2**31 - 1)),
            np.float32(timeline.offset / timeline.batch),
        )
        self.program = world.program(self.ppo, self.hyper, config)
        self._saved = self._read(plan.start or plan.donor)
        self._jobs = [*self.program.lower(plan.start is None), *(m.compile for m in self.makers.values())]

    def _read(self, checkpoint: Checkpoint | None) -> checkpoints.Arrays | None:
        if checkpoint is None:
            return None
        weights_only = checkpoint is self._plan.donor
        if missing := [name for name in self.world.specs if name not in checkpoint.specs()]:
            raise UsageError(
                f"{checkpoint.path} has no behavior {missing[0]}. It has: {', '.join(checkpoint.specs())}."
            )
        saved = checkpoints.read(checkpoint)
        try:
            self.program.check(saved, weights_only)
        except Mismatch as mismatch:
            way_out = (
                "Give the same network and normalizer settings, and an env with the same spaces."
                if weights_only
                else "Undo the change, or take only the weights into a new run with --init-from."
            )
            raise UsageError(f"{checkpoint.path} does not fit: {mismatch}. {way_out}") from None
        for name in self.world.specs if weights_only else ():
            was, now = (c.for_behavior(name)[0].activation for c in (checkpoint.config(), self.config))
            if was != now:
                warn(f"{checkpoint.path} was trained with {was}, so with {now} its weights act differently.")
        return saved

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
        if self._plan.start and self._saved:
            self.program.restore(self._saved)
        else:
            self.program.start(self._saved)
        self._jobs, self._saved = [], None
        return True

    def code_path(self) -> dict[str, Any]:
        names = sorted({learner.backend.name for learner in self.ppo.learners.values()})
        precision = "float16" if names == ["fused"] else devices.compute_dtype(self.config).name
        return {"kernels": "+".join(names), "precision": precision, "unroll": self.ppo.unroll}

    def device_gap(self, checkpoint: Checkpoint) -> float | None:
        """How far the policy as it trained is from the float32 one that ships; None if they are one."""
        if jax.default_backend() == "cpu" and self.code_path()["precision"] == "float32":
            return None
        saved, gaps = checkpoints.read(checkpoint), []
        for name, maker in self.makers.items():
            backend = self.ppo.learners[name].backend
            arguments = maker.weights(saved), maker.real_inputs(saved, checkpoint.record["iteration"])
            as_trained = functools.partial(model_outputs, backend.policy, forward=backend.forward)
            found = jax.jit(as_trained)(*arguments)
            expected = maker.reference(*arguments)
            compared = [key for key in ("action_probs", "action_mean") if key in expected]
            gaps += [verify.gap(np.asarray(found[key]), expected[key]) for key in compared]
        return max(gaps)
