"""Refuses a rollout that cannot fit, before the operating system or the device does."""

import math
from typing import Any

import jax
from gymnasium.spaces import Box, MultiBinary

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.frame_stack import FrameStack
from ppo_jax.policy.preprocessing import Featurizer
from ppo_jax.policy.stages import critic_hidden
from ppo_jax.utils import devices

_STEP_BYTES = 32  # action, log probability, reward, value, advantage, target, noise and flags


def check_estimate(config: Config, env: EnvInfo, device_count: int) -> None:
    """Checks a lower bound, which is known at once, and so never refuses what would fit."""
    assert config.env.num_envs and config.ppo.rollout_steps
    needed = config.env.num_envs * env.state_bytes
    by_space = []  # the bytes, the space's size, its kind and its unit
    for name, spec in env.specs.items():
        batch = config.env.num_envs * env.agents[name] * config.ppo.rollout_steps
        network, ppo = config.for_behavior(name)
        stores_layers = config.kernels == "xla" and network.module is None  # kernels store none
        activations = sum(network.hidden) + sum(critic_hidden(network)) if stores_layers else 0
        featurize = Featurizer(spec.observation_space, network, ppo.normalize_obs)
        values, observation = _observation_size(featurize, config, bool(network.encoder or network.module))
        outputs = ActionLayout(spec.action_space).head_size
        # The noise is drawn before the rollout is filled. A game's is drawn for each decision.
        action = (outputs - 1) * (_noise_bytes(config, env) if env.lockstep else spec.masked)
        needed += batch * (max(observation, action) + _STEP_BYTES)
        needed += (ppo.minibatch_size or batch // (ppo.minibatches or 1)) * activations
        by_space.append((batch * observation, values, "observation", "values"))
        by_space.append((batch * action, outputs, "action", "choices and numbers"))
    limit, (most, size, kind, unit), cause = devices.memory_limit() * device_count, max(by_space), ""
    if most > limit > needed - most:  # which leaves room for a smaller space
        fitting = size * (limit - (needed - most)) // most
        cause = (
            f" The {kind} space has {size:,} {unit}, and the limit at this size of rollout is {fitting:,}."
        )
    _check(needed // device_count, "at least ", config, cause)


def _noise_bytes(config: Config, env: EnvInfo) -> int:
    """Returns what drawing a rollout's noise takes for each number. A CPU also stores the hash's words."""
    if jax.default_backend() != "cpu":
        return 4
    drawing = 16 if config.kernels == "xla" or config.network.module else 24
    return drawing if env.traceable else drawing + 4  # and the host's copy


def _observation_size(featurize: Featurizer, config: Config, is_one_hot: bool) -> tuple[int, int]:
    """Returns the values of an observation, and the bytes that a rollout stores for them."""
    values = num_bytes = 0
    for leaf in featurize.leaves.values():
        size = math.prod(leaf.shape or ())
        if is_one_hot and not isinstance(leaf, Box | MultiBinary):
            size = int(spaces.choices(leaf)[0].sum())
        values, num_bytes = values + size, num_bytes + size * spaces.dtype_of(leaf).itemsize
    if config.env.frame_stack > 1:
        num_bytes += 4 * FrameStack(featurize, config.env.frame_stack).size  # the history is float32
    return values, num_bytes


def check_compiled(compiled: Any, config: Config) -> None:
    """Checks the compiler's own figures."""
    if sizes := compiled.memory_analysis():
        _check(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes, "", config)


def _check(needed: int, qualifier: str, config: Config, cause: str = "") -> None:
    if needed > (limit := devices.memory_limit()):
        stacking = " The earlier frames of env.frame_stack count too." if config.env.frame_stack > 1 else ""
        raise UsageError(
            f"A rollout of {config.env.num_envs:,} envs x {config.ppo.rollout_steps:,} steps needs "
            f"{qualifier}{needed / 2**30:,.1f} GiB of memory, and the device has {limit / 2**30:,.1f} GiB."
            f"{cause} Lower env.num_envs or ppo.rollout_steps, or raise ppo.minibatches.{stacking}"
        )
