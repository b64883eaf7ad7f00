"""Finds the usual mistakes in a host env, by stepping it as training would."""

import contextlib

import numpy as np

from ppo_jax.envs.checker.findings import EnvFinding
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.random import RandomPlay
from ppo_jax.envs.metrics import never_given
from ppo_jax.utils.space_checks import out_of_bounds


def check(env: HostEnv, steps: int, seed: int) -> list[EnvFinding]:
    """Plays at random, and returns what the env's own checks of each step let pass. Those raise."""
    env.launch(1)
    reports, warnings = _play(env, steps, seed)
    if env.info.seeds_episodes and env.info.can_copy:
        with contextlib.closing(env.copy(1)) as copy:
            differs = [
                first != second for first, second in zip(reports, _play(copy, steps, seed)[0], strict=True)
            ]
        if any(differs):
            warnings.append(
                "The env is not deterministic given its seed: two copies differ at step "
                f"{differs.index(True)}. Draw from self.np_random after super().reset(seed=seed), or "
                "resuming will not be exact."
            )
    return [EnvFinding("warning", text) for text in warnings]


def _play(env: HostEnv, steps: int, seed: int) -> tuple[list[int], list[str]]:
    """Returns a hash of each of the env's reports, and warnings."""
    play, reports, given, has_ended = RandomPlay(env, seed), [], set[str](), False
    past_bounds: dict[str, str] = {}
    for step in range(steps + 1):
        if step:
            play.step()
        reports.append(hash(tuple(buffers.report_words.tobytes() for buffers in env.buffers.values())))
        given.update(*(episode.values for episode in env.episode_metrics))
        for buffers in env.buffers.values():
            has_ended |= bool(buffers.done.any())
            for name, leaf in buffers.layout.obs_leaves.items():
                if problem := out_of_bounds(leaf, buffers.obs[name][buffers.decides], name):
                    past_bounds.setdefault(name, f"The env gave {problem}, or clip the values.")
    warnings = list(past_bounds.values())
    if env.info.lockstep:
        buffers = next(iter(env.buffers.values()))
        env.restart(np.ones(len(buffers) // buffers.layout.agents, bool))
        given.update(*(episode.values for episode in env.episode_metrics))
    if not (has_ended or env.info.seeds_episodes):
        warnings.append(f"No episode ended in {steps:,} steps, so no return is logged.")
    return reports, warnings + [never_given(name, given) for name in env.info.metrics if name not in given]
