"""All that recorded observations can tell. No jax."""

from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.diagnose.causes import Finding, find_causes, image_causes
from ppo_jax.diagnose.scoring import ShiftScorer
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.statistics import Statistics, as_table

Recording = Mapping[str, np.ndarray]


def observed_inputs(policy: OnnxPolicy) -> dict[str, tuple[int, ...]]:
    """In the order of the observation space."""
    leaves = spaces.leaves(policy.observation_space, "obs")
    return {name: policy.inputs[name] for name in leaves if name in policy.inputs}


def observation_causes(policy: OnnxPolicy, recording: Recording) -> list[Finding]:
    try:
        statistics = Statistics.parse(policy.metadata["statistics"])
    except (KeyError, ValueError):
        raise UsageError("The model carries no statistics of its training. Export it again.") from None
    if bad := [name for name, x in recording.items() if not np.isfinite(x).all()]:
        first = np.argwhere(~np.isfinite(recording[bad[0]]))[0][0]
        text = f"{bad[0]} has NaN or infinity, first in observation {first + 1:,}. Check how it is computed."
        return [Finding("out_of_range", text, bad)]
    found = [
        f for name, known in statistics.pooled.items() for f in image_causes(name, recording[name], known)
    ]
    if not statistics.inputs:
        return found
    leaves = spaces.leaves(policy.observation_space, "obs")
    names = [
        f"{name}[{', '.join(map(str, index))}]" if index else name
        for name in statistics.inputs
        for index in np.ndindex(policy.inputs[name])
    ]
    bounds = np.hstack([_bounds(leaves[name]) for name in statistics.inputs])
    table, dt = as_table(recording, statistics.inputs), float(policy.metadata.get("dt", 0))
    found += find_causes(ShiftScorer(statistics, bounds), table, names, dt)
    return found or _stuck(policy, recording, table)


def _bounds(leaf: spaces.Leaf) -> np.ndarray:
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], float)
    counts, starts = spaces.choices(leaf)
    return np.array([starts, starts + counts - 1], float)


def _stuck(policy: OnnxPolicy, recording: Recording, table: np.ndarray) -> list[Finding]:
    """An agent that stands or shuttles at a place where its policy is undecided."""
    sizes = spaces.branches(policy.action_space)
    if not sizes or {"memory", "action_mask"} & set(policy.inputs):
        return []
    # Four in a row, since an env with few states repeats them by chance.
    cycles = [np.convolve((table[k:] == table[:-k]).all(1), np.ones(4)) == 4 for k in (1, 2, 4)]
    stuck = np.flatnonzero(max(cycles, key=np.sum))
    if len(stuck) < len(table) / 2:
        return []
    rows = {
        name: x[stuck[:: len(stuck) // 200 + 1].clip(max=len(table) - 1)] for name, x in recording.items()
    }
    absent = dict.fromkeys(spaces.leaves(policy.observation_space, "obs"))  # what only the critic saw
    probs = policy.outputs(spaces.unflatten(policy.observation_space, absent | rows, "obs"))["action_probs"]
    sure = np.prod([branch.max(1) for branch in np.split(probs, np.cumsum(sizes)[:-1], 1)], 0).mean()
    if sure > 0.8:
        return []
    text = (
        f"The agent is stuck in {len(stuck) / len(table):.0%} of the steps, where its most likely action has "
        f"a probability of only {sure:.0%}. Training sampled its actions: use the output sampled_action."
    )
    return [Finding("needs_sampling", text)]
