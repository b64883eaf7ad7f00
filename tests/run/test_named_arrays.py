"""Fields that were renamed in the code keep their stored names, and users' fields keep their own."""

from typing import NamedTuple

import jax
import numpy as np

from ppo_jax.envs.curriculum import CurriculumEnvState
from ppo_jax.envs.joint_agent import JointAgentState
from ppo_jax.run.named_arrays import STORED_NAMES, from_arrays, to_arrays


class UsersState(NamedTuple):
    env_state: np.ndarray
    params: dict


def test_only_our_own_fields_are_renamed_at_any_depth():
    users = UsersState(np.float32([1]), {"a.b": np.float32([2])})
    state = CurriculumEnvState(
        JointAgentState(users, {"active": np.ones(1, bool)}), {"params": np.float32([3])}
    )
    arrays = to_arrays(state, "env.")
    assert list(arrays) == [
        "env.own.own.env_state",
        "env.own.own.params.a%2Eb",
        "env.own.active.active",
        "env.drawn.params",
    ]
    restored = from_arrays(state, dict(reversed(arrays.items())), "env.")
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    np.testing.assert_equal(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_each_entry_of_the_table_names_a_field():
    for kind, stored_names in STORED_NAMES.items():
        assert {path.partition(".")[0] for path in stored_names} <= set(kind._fields), kind
