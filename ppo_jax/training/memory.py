"""Refuses a rollout that cannot fit, before the operating system or the device does."""

import math
from typing import Any

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.policy.frame_stack import FrameStack
from ppo_jax.policy.preprocessing import Featurizer
from ppo_jax.policy.stages import critic_hidden
from ppo_jax.utils import devices

_STEP_BYTES = 32  # action, log probability, reward, value, advantage, target, noise and flags


def check_estimate(config: Config, env: EnvInfo, device_count: int) -> None:
    """Checks a lower bound, which is known at once, and so never refuses what would fit."""
    assert config.env.num_envs and config.ppo.rollout_steps
    needed = config.env.num_envs * env.state_bytes
    for name, spec in env.specs.items():
        batch = config.env.num_envs * env.agents[name] * config.ppo.rollout_steps
        network, ppo = config.for_behavior(name)
        featurize = Featurizer(spec.observation_space, network, ppo.normalize_obs)
        leaves = featurize.leaves.values()
        observation = sum(math.prod(leaf.shape or ()) * spaces.dtype_of(leaf).itemsize for leaf in leaves)
        if config.env.frame_stack > 1:
            observation += 4 * FrameStack(featurize, config.env.frame_stack).size  # the history is float32
        stores_layers = config.kernels == "xla" and network.module is None  # kernels store none
        activations = sum(network.hidden) + sum(critic_hidden(network)) if stores_layers else 0
        needed += batch * (observation + _STEP_BYTES) + batch // (ppo.minibatches or 1) * activations
    _check(needed // device_count, "at least ", config)


def check_compiled(compiled: Any, config: Config) -> None:
    """Checks the compiler's own figures."""
    if sizes := compiled.memory_analysis():
        _check(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes, "", config)


def _check(needed: int, qualifier: str, config: Config) -> None:
    if needed > (limit := devices.memory_limit()):
        stacking = " The earlier frames of env.frame_stack count too." if config.env.frame_stack > 1 else ""
        raise UsageError(
            f"A rollout of {config.env.num_envs:,} envs x {config.ppo.rollout_steps:,} steps needs "
            f"{qualifier}{needed / 2**30:,.1f} GiB of memory, and the device has {limit / 2**30:,.1f} GiB. "
            f"Lower env.num_envs or ppo.rollout_steps, or raise ppo.minibatches.{stacking}"
        )
