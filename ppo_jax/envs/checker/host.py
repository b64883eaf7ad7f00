"""This module finds the usual mistakes in a Gymnasium env, by stepping it as training would."""

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.checker.findings import EnvFinding
from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.commands import RESET, STEP, SharedBuffers
from ppo_jax.envs.host.probe import RandomActions, probe
from ppo_jax.envs.host.sync import EnvError, SyncEnvs
from ppo_jax.errors import TrainingError, UsageError


def check(settings: EnvConfig, steps: int, seed: int) -> list[EnvFinding]:
    """Plays the same random actions in two copies of the env, and returns what is wrong with them."""
    factory = registry.env_factory(settings)
    env = factory.make_host_env()
    try:
        layouts = StepLayouts(probe(env, factory.label, settings.timeout_seconds).spec, 1)
    except (UsageError, TrainingError) as error:
        return [EnvFinding("error", str(error))]

    def play() -> np.ndarray:
        """Returns the reports of a new copy, as words `[1 + steps, size]`."""
        buffers, reports = SharedBuffers(layouts, seed_stride=1), []
        runner = SyncEnvs(buffers, factory.make_host_env, settings.timeout_seconds)
        actions = RandomActions(buffers, seed)
        buffers.seed[:] = episode_seed(seed, 0)
        try:
            runner.open()
            for command in [RESET, *[STEP] * steps]:
                buffers.command[:] = command
                runner.run()
                reports.append(buffers.report_words.copy())
                actions.draw()
        finally:
            runner.close()
        return np.array(reports)

    try:
        first, second = play(), play()
    except EnvError as failure:
        return [EnvFinding("error", f"The env {str(failure).rstrip()}")]

    arrays, findings = layouts.report.views(first), []
    for name, leaf in (spaces.leaves(layouts.spec.observation_space, "obs") | {"reward": None}).items():
        values = arrays[name]
        if not np.isfinite(values).all():
            findings.append(EnvFinding("error", f"{name} has NaN or infinity. Look for a division by zero."))
        elif isinstance(leaf, Box) and ((values < leaf.low) | (values > leaf.high)).any():
            problem = f"{name} runs from {values.min():.4g} to {values.max():.4g}, outside its space."
            findings.append(EnvFinding("warning", f"{problem} Widen the space, or clip the values."))
    if (differs := (first != second).any(1)).any():
        problem = (
            f"The env is not deterministic given its seed: two copies differ at step {differs.argmax()}."
        )
        hint = "Draw from self.np_random after super().reset(seed=seed), or resuming will not be exact."
        findings.append(EnvFinding("warning", f"{problem} {hint}"))
    return findings
