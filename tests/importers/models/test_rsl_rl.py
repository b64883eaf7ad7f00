"""A checkpoint that rsl_rl has saved acts here as it does there, or is refused with the reason."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from numpy.testing import assert_allclose

import ppo_jax as pj
from tests.importers.models.importing import Imported
from tests.importers.models.rsl_rl_training import SIZES, trained
from tests.policy.cases import quickly

OBS, ACTION = Dict({key: Box(-np.inf, np.inf, (size,)) for key, size in SIZES.items()}), Box(-3, 5, (2,))
OLDER = Path(__file__).parents[2] / "fixtures/rsl_rl"


def assert_same(imported, theirs, names=("action_mean", "action_std")):
    steps = {f"obs.{key}": theirs[key] for key in SIZES}
    ours = imported.outputs(steps)
    for name in names:
        assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name)
    return steps


@pytest.mark.parametrize("version", [2, 3, 4])
def test_older_versions_with_a_privileged_critic(version):
    imported, theirs = (
        Imported(OLDER / f"version-{version}.pt", OBS, ACTION),
        np.load(OLDER / f"version-{version}.npz"),
    )
    steps, policy = assert_same(imported, theirs), imported.policy
    assert policy.actor_inputs == ("obs.policy",) and any("elu" in note for note in imported.notes)
    if version == 2:  # the later ones differ only in their names
        obs = {name: x[0] for name, x in steps.items()}
        value = quickly(lambda: policy.infer(imported.weights, obs, None, policy.initial_memory(4)).value)()
        assert_allclose(value, theirs["value"][0], atol=1e-5)


def test_several_groups_an_lstm_and_isaac_labs_settings(tmp_path):
    path, groups = tmp_path / "model_2.pt", ["policy", "extra", "critic"]
    theirs = trained(path, None, groups, groups[::-1], "tanh", "lstm")
    with pytest.raises(pj.UsageError, match=r"actor reads 9 values.*policy has 3.*--actor-obs"):
        Imported(path, OBS, ACTION)
    (tmp_path / "params").mkdir()
    (tmp_path / "params/agent.yaml").write_text(
        f"num_steps_per_env: 4\nobs_groups: {{actor: {groups}, critic: {groups[::-1]}}}\n"
        "actor: {activation: tanh}\nalgorithm: {gamma: 0.9, schedule: fixed}\n"
    )
    imported = Imported(path, OBS, ACTION)
    assert_same(imported, theirs, ["action_mean", "action_std", "value"])
    ppo = imported.config.ppo
    assert (ppo.gamma, ppo.rollout_steps, ppo.learning_rate_schedule) == (0.9, 4, "constant")


def test_memories_that_ours_cannot_be_are_refused_and_a_critic_can_be_left_behind(tmp_path):
    trained(path := tmp_path / "model.pt", None, cell="gru")
    with pytest.raises(pj.UsageError, match="torch's GRU"):
        Imported(path, OBS, ACTION)
    theirs = trained(path, None, cell="lstm")
    with pytest.raises(pj.UsageError, match=r"its critic has a memory of.*--new-critic"):
        Imported(path, OBS, ACTION)
    assert_same(Imported(path, OBS, ACTION, new_critic=True), theirs)
