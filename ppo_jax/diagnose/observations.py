"""Diagnoses a model from recorded observations alone. It does not import jax."""

import functools

import numpy as np

from ppo_jax import spaces
from ppo_jax.diagnose.causes import Finding, find_causes, image_causes
from ppo_jax.diagnose.scoring import ShiftScorer
from ppo_jax.export.runtime import OnnxPolicy, outputs_with_memory
from ppo_jax.export.statistics import Statistics, as_table
from ppo_jax.spaces import Arrays
from ppo_jax.utils.rows import first_bad_row
from ppo_jax.utils.space_checks import bounds as bounds_of
from ppo_jax.utils.space_checks import invalid_value


def observed_inputs(policy: OnnxPolicy) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the model's observation inputs, in the order of the observation space."""
    leaves = spaces.leaves(policy.observation_space, "obs")
    return {name: policy.inputs[name] for name in leaves if name in policy.inputs}


def observation_causes(policy: OnnxPolicy, recording: Arrays, statistics: Statistics) -> list[Finding]:
    """Returns why a recording differs from the model's training observations, if it does."""
    misfits = _misfits(policy, recording)
    if not all(np.abs(x).max() <= np.finfo(np.float32).max for x in recording.values()):  # or NaN
        return misfits
    findings = _shift_causes(policy, recording, statistics)
    # A cause such as wrong units explains its input's values better than the first of them does.
    explained = {feature.partition("[")[0] for finding in findings for feature in finding.features}
    findings += [misfit for misfit in misfits if misfit.features[0] not in explained]
    if findings or not statistics.inputs:
        return findings
    return _stuck_causes(policy, recording, as_table(recording, statistics.inputs))


def _misfits(policy: OnnxPolicy, recording: Arrays) -> list[Finding]:
    """Returns each input's first value that the model cannot take as it is, however rare such values are."""
    leaves, findings = spaces.leaves(policy.observation_space, "obs"), []
    for name, values in recording.items():
        if bad := first_bad_row(functools.partial(invalid_value, leaves[name], name=name), values):
            findings.append(Finding("out_of_range", f"Observation {bad[0] + 1:,} has {bad[1]}.", [name]))
    return findings


def _shift_causes(policy: OnnxPolicy, recording: Arrays, statistics: Statistics) -> list[Finding]:
    """Returns the faults that show in a comparison with the statistics of training."""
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
    bounds = np.hstack(
        [np.reshape(bounds_of(leaves[name]), (2, -1)) for name in statistics.inputs], dtype=float
    )
    table, dt = as_table(recording, statistics.inputs), float(policy.metadata.get("dt", 0))
    return findings + find_causes(ShiftScorer(statistics, bounds), table, names, dt)


def _stuck_causes(policy: OnnxPolicy, recording: Arrays, table: np.ndarray) -> list[Finding]:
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
    probs = outputs_with_memory(policy, obs, None, np.zeros(0))["action_probs"]
    confidence = np.prod([branch.max(1) for branch in np.split(probs, np.cumsum(branches)[:-1], 1)], 0).mean()
    if confidence > 0.8:
        return []
    text = (
        f"The agent is stuck in {len(stuck) / len(table):.0%} of the steps, where its most likely action has "
        f"a probability of only {confidence:.0%}. Training sampled its actions: "
        "use the output sampled_action."
    )
    return [Finding("needs_sampling", text)]
