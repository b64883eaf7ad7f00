import jax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy.policy import Policy
from ppo_jax.spaces import BehaviorSpec

ACTIONS = {
    "discrete": Discrete(2),
    "branches": MultiDiscrete([3, 2, 14]),
    "box": Box(-1.0, 1.0, (3,)),
    "mixed": Dict(pick=MultiDiscrete([3, 4]), push=Box(-1.0, 1.0, (2,))),
}


@pytest.fixture(scope="session")
def make_policy():
    def make(obs=4, actions="discrete", masked=False, frame_stack=1, **network):
        obs = Box(-1.0, 1.0, (obs,)) if isinstance(obs, int) else obs
        actions = ACTIONS[actions] if isinstance(actions, str) else actions
        spec = BehaviorSpec(obs, actions, masked)
        return Policy(spec, NetworkConfig(**network), normalize_obs=True, frame_stack=frame_stack)

    return make


@pytest.fixture(autouse=True)
def quick_compiles():
    """On a CPU these programs take far longer to optimize than to run."""
    was = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", was or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", was)
