"""Finds the usual mistakes in a custom env, and says how to fix each.

For a JAX env, `trace` checks shapes and dtypes, `purity` looks for side effects, and `rollout` checks the
values of a random rollout. `host` checks any other env.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppo_jax.envs.base import Env, EnvParams
from ppo_jax.envs.checker import host, purity, rollout, trace
from ppo_jax.envs.checker.findings import EnvCheckError, EnvFinding
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.utils import imports

__all__ = ["EnvCheckError", "EnvFinding", "check", "check_opened", "quick_check"]


def quick_check(env: Env, params: EnvParams) -> None:
    """Raises an `EnvCheckError` that lists every mistake that tracing shows. It compiles nothing."""
    if problems := trace.find_problems(env, params):
        raise EnvCheckError(env, problems)


def check_opened(env: JaxEnv | HostEnv, steps: int, seed: int) -> list[EnvFinding]:
    """Returns the findings for an env from `open_env`."""
    if isinstance(env, HostEnv):
        return host.check(env, steps, seed)
    return check(env.env, env.params, max_episode_steps=env.info.max_episode_steps, steps=steps, seed=seed)


def check(
    env: Env,
    params: EnvParams,
    *,
    max_episode_steps: int | None = None,
    steps: int = 1000,
    seed: int = 0,
) -> list[EnvFinding]:
    """Returns the findings for a JAX env, errors first.

    If tracing shows no mistake, it goes on to take `steps` random steps in each of a few envs.
    `max_episode_steps` replaces the env's own limit, as the setting does.
    """
    if problems := trace.find_problems(env, params):
        return [EnvFinding("error", problem) for problem in problems]

    limit = max_episode_steps or env.max_episode_steps
    try:
        impurities = list(purity.find_impurities(env, params))
        state, record = rollout.roll_out(env, params, limit, steps, seed)
    except Exception as error:
        return [EnvFinding("error", imports.explain("Running a compiled batch of the env", error))]
    findings = [
        *rollout.value_findings(env, state, record),
        *impurities,
        *rollout.learnability_findings(record, limit),
        *_render_findings(env, state, params),
    ]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _render_findings(env: Env, state: Any, params: EnvParams) -> Iterator[EnvFinding]:
    """Yields a warning if the env has a `render` that fails or does not return a picture."""
    if type(env).render is Env.render:
        return
    try:
        frame = env.render(state, params)
    except Exception as error:
        yield EnvFinding("warning", imports.explain("render(state, params)", error))
        return
    if not isinstance(frame, np.ndarray):
        description = "None" if frame is None else f"a {type(frame).__name__}"
    elif frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        description = f"{frame.dtype} of shape {frame.shape}"
    else:
        return
    yield EnvFinding(
        "warning", f"render returns {description}. Return a numpy array of uint8, [height, width, 3]."
    )
