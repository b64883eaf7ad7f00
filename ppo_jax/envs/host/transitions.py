"""This module reads a host step's arrays as each behavior's `Transition`. It alone here imports jax."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppo_jax.envs.behaviors import BehaviorSplitter, Observation, Transition


def split_step(
    splitter: BehaviorSplitter, report: Mapping[str, Any], final_obs: Mapping[str, Any]
) -> dict[str, Transition]:
    """Returns the transitions in the arrays of `StepLayouts.report` and `.final`, numpy's or jax's."""
    obs, last_obs = {name: report[name] for name in final_obs}, dict(final_obs)
    reward, terminated, truncated = report["reward"], report["terminated"], report["truncated"]
    if splitter.agent_spec:
        # A joint observation holds the agents' rewards and endings, so every step needs its last one.
        xp = np if isinstance(truncated, np.ndarray) else jnp
        last_obs = {name: xp.where(truncated, final_obs[name].T, obs[name].T).T for name in obs}
    joint = Transition(reward, terminated, truncated, {}, last_obs, Observation(obs, report.get("mask")))
    return splitter.transitions(joint)
