"""This module diagnoses a model from recorded observations alone. It does not import jax."""

from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.diagnose.causes import Finding, find_causes, image_causes
from ppo_jax.diagnose.scoring import ShiftScorer
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.statistics import Statistics, as_table

Recording = Mapping[str, np.ndarray]  # by input name, `[observations, ...]` in order of time


def observed_inputs(policy: OnnxPolicy) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the model's observation inputs, in the order of the observation space."""
    leaves = spaces.leaves(policy.observation_space, "obs")
    return {name: policy.inputs[name] for name in leaves if name in policy.inputs}


def observation_causes(policy: OnnxPolicy, recording: Recording) -> list[Finding]:
    """Returns why a recording differs from the model's training observations, if it does."""
    try:
        statistics = Statistics.parse(policy.metadata["statistics"])
    except (KeyError, ValueError):
        raise UsageError("The model carries no statistics of its training. Export it again.") from None
    if non_finite := [name for name, x in recording.items() if not np.isfinite(x).all()]:
        first = np.argwhere(~np.isfinite(recording[non_finite[0]]))[0][0]
        text = (
            f"{non_finite[0]} has NaN or infinity, first in observation {first + 1:,}. "
            "Check how it is computed."
        )
        return [Finding("out_of_range", text, non_finite)]
    findings: list[Finding] = []
    for name, summary in statistics.pooled.items():
        findings += image_causes(name, recording[name], summary)
    if not statistics.inputs:
        return findings
    leaves = spaces.leaves(policy.observation_space, "obs")
    names = [
        f"{name}[{', '.join(map(str, index))}]" if index else name
        for name in statistics.inputs
        for index in np.ndindex(policy.inputs[name])
    ]
    bounds = np.hstack([_bounds(leaves[name]) for name in statistics.inputs])
    table, dt = as_table(recording, statistics.inputs), float(policy.metadata.get("dt", 0))
    findings += find_causes(ShiftScorer(statistics, bounds), table, names, dt)
    return findings or _stuck_causes(policy, recording, table)


def _bounds(leaf: spaces.Leaf) -> np.ndarray:
    """Returns the lowest and highest value of each element, `[2, features]`."""
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], float)
    counts, starts = spaces.choices(leaf)
    return np.array([starts, starts + counts - 1], float)


def _stuck_causes(policy: OnnxPolicy, recording: Recording, table: np.ndarray) -> list[Finding]:
    """Reports an agent that stands still or oscillates in states where its policy is undecided."""
    branches = spaces.branches(policy.action_space)
    if not branches or {"memory", "action_mask"} & set(policy.inputs):
        return []
    # Look for cycles of 1, 2 or 4 steps. Four repeats in a row count, since few states repeat by chance.
    cycles = [np.convolve((table[k:] == table[:-k]).all(1), np.ones(4)) == 4 for k in (1, 2, 4)]
    stuck = np.flatnonzero(max(cycles, key=np.sum))
    if len(stuck) < len(table) / 2:
        return []
    rows = {
        name: x[stuck[:: len(stuck) // 200 + 1].clip(max=len(table) - 1)] for name, x in recording.items()
    }
    placeholders = dict.fromkeys(spaces.leaves(policy.observation_space, "obs"))  # for critic-only parts
    obs = spaces.unflatten(policy.observation_space, placeholders | rows, "obs")
    probs = policy.outputs(obs)["action_probs"]
    confidence = np.prod([branch.max(1) for branch in np.split(probs, np.cumsum(branches)[:-1], 1)], 0).mean()
    if confidence > 0.8:
        return []
    text = (
        f"The agent is stuck in {len(stuck) / len(table):.0%} of the steps, where its most likely action has "
        f"a probability of only {confidence:.0%}. Training sampled its actions: "
        "use the output sampled_action."
    )
    return [Finding("needs_sampling", text)]
