"""Finds the usual mistakes in a custom env, and says how to mend each."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppo_jax.envs.base import Env
from ppo_jax.envs.checker import purity, rollout, trace
from ppo_jax.envs.checker.findings import Finding
from ppo_jax.errors import UsageError
from ppo_jax.utils import imports

__all__ = ["Finding", "check", "quick_check"]


def quick_check(env: Env, params: Mapping[str, Any]) -> None:
    """Raises one UsageError that lists every mistake that tracing shows. Compiles nothing."""
    if problems := trace.find_problems(env, params):
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UsageError("\n  - ".join([f"The env {type(env).__name__} has {count}:", *problems]))


def check(
    env: Env,
    params: Mapping[str, Any],
    *,
    max_episode_steps: int | None = None,
    steps: int = 1000,
    seed: int = 0,
) -> list[Finding]:
    """What `quick_check` finds, or else what `steps` random steps in each of a few envs show; errors first.

    `max_episode_steps` replaces the env's own limit, as the setting does.
    """
    if problems := trace.find_problems(env, params):
        return [Finding("error", problem) for problem in problems]

    limit = max_episode_steps or env.max_episode_steps
    try:
        impurities = list(purity.find_impurities(env, params))
        state, record = rollout.roll_out(env, params, limit, steps, seed)
    except Exception as error:
        return [Finding("error", imports.explain("Running a compiled batch of the env", error))]
    findings = [
        *rollout.value_findings(env, state, record),
        *impurities,
        *rollout.behavior_findings(record, limit),
        *_render_findings(env, state, params),
    ]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _render_findings(env: Env, state: Any, params: Mapping[str, Any]) -> Iterator[Finding]:
    if type(env).render is Env.render:
        return
    try:
        frame = env.render(state, params)
    except Exception as error:
        yield Finding("warning", imports.explain("render(state, params)", error))
        return
    if not isinstance(frame, np.ndarray):
        found = "None" if frame is None else f"a {type(frame).__name__}"
    elif frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        found = f"{frame.dtype} of shape {frame.shape}"
    else:
        return
    yield Finding("warning", f"render returns {found}. Return a numpy array of uint8, [height, width, 3].")
