"""These tests check the contract of `network.module`."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec
from tests.policy.cases import quickly


class Sums(nn.Module):
    """Sums adds up all that it sees, in its memory."""

    def __call__(self, obs, size, memory):
        total = memory + obs["seen"] + obs["secret"]
        return total * jnp.arange(1.0, size + 1), total[:, 0], total


class Faulty(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, obs, size):
        policy, value = nn.Dense(size)(obs), nn.Dense(1)(obs)
        if self.fault == "dropout":
            policy = nn.Dropout(0.5, deterministic=False)(policy)
        faults = {"alone": policy, "column": (policy, value), "narrow": (value, value[:, 0])}
        return faults.get(self.fault, (policy, value[:, 0]))


def test_sequences_clear_the_memory_and_only_the_value_reads_the_critics_leaves():
    spec = BehaviorSpec(Dict(seen=Box(0, 9, (1,)), secret=Box(0, 99, (1,))), Box(-1, 1, (1,)), False)
    config = NetworkConfig(
        module=f"{__name__}:Sums", memory={"size": 1}, critic_only=["secret"], state_dependent_std=True
    )
    policy, params = Policy(spec, config, False), {"module": {}, "log_std": np.float32([-1])}
    obs = {"obs.seen": np.float32([[1], [2], [4]]), "obs.secret": np.float32([[10], [20], [40]])}
    ended, memory = np.array([[False], [True], [False]]), np.float32([[0.5]])
    outputs = quickly(lambda: policy.forward(params, policy.featurize({}, obs), memory, ended))()
    assert_allclose(outputs.head[:, 0], [1.5, 3.5, 4])
    assert_allclose(outputs.log_std[:, 0], -1 + 5 * np.tanh(np.array([3, 7, 8]) / 5), rtol=1e-5)
    assert_allclose(outputs.value, [11.5, 23.5, 44])
    assert_allclose(outputs.memory, [[4]])


@pytest.mark.parametrize(
    ("fault", "network", "message"),
    [
        ("alone", {}, r"returns float32\[3, 2\].*return \(policy, value\)"),
        ("column", {}, r"its value as float32\[3\] for 3 rows, but it gave float32\[3, 1\]"),
        ("narrow", {}, r"its policy as float32\[3, 2\]"),
        ("dropout", {}, "draws random numbers"),
        ("", {"memory": {"size": 4}}, r"With network.memory, write `__call__\(self, obs, size, memory\)`"),
        ("", {"memory": {"cell": "lstm"}}, "network.memory.cell describes the built-in networks"),
        ("", {"hidden": [8]}, "network.hidden describes the built-in networks"),
        (
            "",
            {"module_kwargs": {"faults": ""}},
            "module_kwargs.faults is not a field of Faulty. Did you mean",
        ),
    ],
)
def test_a_broken_contract_is_refused_at_start_up(fault, network, message):
    config = NetworkConfig(**{"module": f"{__name__}:Faulty", "module_kwargs": {"fault": fault}} | network)
    with pytest.raises(UsageError, match=message):
        Policy(BehaviorSpec(Box(0, 1, (5,)), Discrete(2), False), config, True)
