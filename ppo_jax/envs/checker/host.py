"""The usual mistakes in a Gymnasium env, found by stepping it as training would."""

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.checker.findings import Finding
from ppo_jax.envs.host.buffers import RESET, STEP, SharedBuffers, StepLayouts
from ppo_jax.envs.host.probe import RandomActions, probe
from ppo_jax.envs.host.sync import EnvError, SyncEnvs
from ppo_jax.errors import TrainingError, UsageError


def check(settings: EnvConfig, steps: int, seed: int) -> list[Finding]:
    factory = registry.env_factory(settings)
    env = factory.make_host_env()
    try:
        layouts = StepLayouts(probe(env, factory.label, settings.timeout_seconds).spec, 1)
    except (UsageError, TrainingError) as error:
        return [Finding("error", str(error))]

    def play() -> np.ndarray:
        buffers, words = SharedBuffers(layouts, 1), []
        runner, actions = (
            SyncEnvs(buffers, 1, factory.make_host_env, settings.timeout_seconds),
            RandomActions(buffers, seed),
        )
        buffers.seed[:] = seed % 2**31
        try:
            runner.open()
            for order in [RESET, *[STEP] * steps]:
                buffers.order[:] = order
                runner.run()
                words.append(buffers.report_words.copy())
                actions.draw()
        finally:
            runner.close()
        return np.array(words)

    try:
        first, second = play(), play()
    except EnvError as failure:
        return [Finding("error", f"The env {str(failure).rstrip()}")]
    seen, found = layouts.report.views(first), []
    for name, leaf in (spaces.leaves(layouts.spec.observation_space, "obs") | {"reward": None}).items():
        if not np.isfinite(seen[name]).all():
            found.append(Finding("error", f"{name} has NaN or infinity. Look for a division by zero."))
        elif isinstance(leaf, Box) and ((seen[name] < leaf.low) | (seen[name] > leaf.high)).any():
            problem = f"{name} runs from {seen[name].min():.4g} to {seen[name].max():.4g}, outside its space."
            found.append(Finding("warning", f"{problem} Widen the space, or clip the values."))
    if (differs := (first != second).any(1)).any():
        problem = f"The env does not obey its seed: two copies differ at step {differs.argmax()}."
        advice = "Draw from self.np_random after super().reset(seed=seed), or resuming will not be exact."
        found.append(Finding("warning", f"{problem} {advice}"))
    return found
