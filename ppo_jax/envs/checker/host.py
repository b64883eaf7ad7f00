"""This module finds the usual mistakes in a Gymnasium env, by stepping it as training would."""

import contextlib

import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import registry
from ppo_jax.envs.batched.base import BatchedEnv
from ppo_jax.envs.batched.factory import make_any
from ppo_jax.envs.batched.random import random_answer
from ppo_jax.envs.checker.findings import EnvFinding
from ppo_jax.envs.host.base import episode_seed
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.envs.host.commands import CUT, RESET, STEP, SharedBuffers
from ppo_jax.envs.host.metrics import MetricReport
from ppo_jax.envs.host.probe import RandomActions, probe
from ppo_jax.envs.host.sync import EnvError, SyncEnvs
from ppo_jax.envs.metrics import never_given
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.utils.space_checks import out_of_bounds


def check(settings: EnvConfig, steps: int, seed: int) -> list[EnvFinding]:
    """Plays the same random actions in two copies of the env, and returns what is wrong with them."""
    factory = registry.env_factory(settings)
    env = factory.make_host_env()
    warnings: list[str] = []  # which opening the env for training repeats, unless it fails here
    try:
        probed = probe(env, factory.label, settings.timeout_seconds, warnings.append, settings.metrics)
    except (UsageError, TrainingError) as error:
        return [EnvFinding("error", str(error)), *(EnvFinding("warning", text) for text in warnings)]

    layouts = StepLayouts(probed.spec, 1)
    metric_reports: list[MetricReport | None] = []

    def play() -> np.ndarray:
        """Returns the reports of a new copy, as words `[1 + steps, size]`."""
        buffers, reports = SharedBuffers(layouts, seed_stride=1), []
        runner = SyncEnvs(buffers, factory.make_host_env, settings.timeout_seconds, settings.metrics)
        actions = RandomActions(buffers, seed)
        buffers.seed[:] = episode_seed(seed, 0)
        try:
            runner.open()
            for command in [RESET, *[STEP] * steps]:
                buffers.command[:] = command
                metric_reports.append(runner.run())
                reports.append(buffers.report_words.copy())
                actions.draw()
            buffers.command[:] = CUT
            metric_reports.append(runner.run())
        finally:
            runner.close()
        return np.array(reports)

    try:
        first, second = play(), play()
    except EnvError as failure:
        return [
            EnvFinding("error", f"The env {str(failure).rstrip()}"),
            *(EnvFinding("warning", text) for text in warnings),
        ]

    arrays, findings = layouts.report.views(first), []
    if not np.isfinite(arrays["reward"]).all():
        findings.append(EnvFinding("error", "reward has NaN or infinity. Look for a division by zero."))
    for name, leaf in spaces.leaves(layouts.spec.observation_space, "obs").items():
        if problem := out_of_bounds(leaf, arrays[name], name):
            findings.append(EnvFinding("warning", f"The env gave {problem}, or clip the values."))
    if (differs := (first != second).any(1)).any():
        problem = (
            f"The env is not deterministic given its seed: two copies differ at step {differs.argmax()}."
        )
        hint = "Draw from self.np_random after super().reset(seed=seed), or resuming will not be exact."
        findings.append(EnvFinding("warning", f"{problem} {hint}"))
    return findings + _metric_findings(list(filter(None, metric_reports)), settings)


def _metric_findings(reports: list[MetricReport], settings: EnvConfig) -> list[EnvFinding]:
    """Returns a warning for each metric that is not a number, and each of `env.metrics` that is absent."""
    given = {name for report in reports for episode in report.episodes for name in episode.values}
    warnings = sorted({warning for report in reports for warning in report.warnings})
    warnings += [never_given(name, given) for name in settings.metrics if name not in given]
    return [EnvFinding("warning", warning) for warning in warnings]


def check_batched(settings: EnvConfig, steps: int, seed: int) -> list[EnvFinding]:
    """Plays a batched env at random, with the checks that training makes of every exchange."""
    random, ended = np.random.default_rng(seed), 0
    try:
        env = make_any(registry.env_factory(settings), settings, seed)
        assert isinstance(env, BatchedEnv)
        with contextlib.closing(env):
            exchange = env.reset()
            for _ in range(steps):
                exchange = env.step(random_answer(env, exchange, random))
                ended += len(exchange.endings)
    except TrainingError as error:
        return [EnvFinding("error", str(error))]
    return (
        []
        if ended
        else [EnvFinding("warning", f"No episode ended in {steps:,} exchanges, so no return is logged.")]
    )
