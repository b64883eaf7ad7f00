"""This module holds a behavior's policy: the one inference path for training, evaluation and export."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy import normalizer
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.distributions import Distribution, Noise, gumbel_from_uniform
from ppo_jax.policy.encoders import MakeEncoder, load_encoder, user_encoder_input
from ppo_jax.policy.networks import ActorCritic, Outputs
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.preprocessing import Features, Featurizer

Params = dict[str, Any]
Forward = Callable[[Params, Features, jax.Array], Outputs]  # the last argument is the memory


class Weights(NamedTuple):
    """Weights are all that a policy has learned. The field names are checkpoint keys."""

    params: Params  # of the networks
    obs_moments: dict[str, Moments]  # for each observation leaf that is normalized
    return_moments: Moments  # of discounted returns, which give the reward scale


class Inference(NamedTuple):
    """An Inference is the policy's result for one step of a batch of observations."""

    distribution: Distribution
    value: jax.Array  # [batch], in the env's reward units
    memory: jax.Array  # [batch, memory size]


class Policy:
    """A Policy maps observations to action distributions and values.

    It holds only the structure. Its methods are pure, and take the `Weights`.

    Attributes:
        actor_inputs: The names of the observation's leaves that the action and the memory depend on.
        privileged: Whether there are other leaves, which only the value depends on.
        sequence_length: The number of steps that a gradient flows back through.
    """

    def __init__(
        self, spec: spaces.BehaviorSpec, config: NetworkConfig, normalize_obs: bool, dtype: Any = jnp.float32
    ) -> None:
        self.spec = spec
        self.config = config
        self.featurize = Featurizer(spec.observation_space, config, normalize_obs)
        critic_only = self.featurize.critic_only
        self.actor_inputs = tuple(name for name in self.featurize.leaves if name not in critic_only)
        self.privileged = bool(critic_only)
        self.actions = ActionLayout(spec.action_space)
        self.network = ActorCritic(
            config, self.actions.head_size, self.actions.size, dtype, critic_only, self._user_encoder()
        )
        self.memory_size = self.network.memory_size
        self.sequence_length = config.memory.sequence_length if config.memory else 1

    def _user_encoder(self) -> MakeEncoder | None:
        if self.config.encoder is None:
            if self.config.encoder_kwargs:
                raise UsageError("network.encoder_kwargs is set, but there is no network.encoder to take it.")
            return None

        def examples() -> list[Any]:
            features = self.blank_features(3)
            views = [features]
            if self.privileged:  # the actor's encoder gets fewer leaves than the critic's
                views.append(features.without(self.featurize.critic_only))
            return [user_encoder_input(view) for view in views]

        return load_encoder(self.config, jax.eval_shape(examples))

    def blank_features(self, batch: int) -> Features:
        """Returns the features of a batch of all-zero observations, for when only shapes matter."""
        obs = {
            name: jnp.zeros((batch, *(leaf.shape or ())), spaces.dtype_of(leaf))
            for name, leaf in self.featurize.leaves.items()
        }
        return self.featurize(self.featurize.empty_moments(), obs)

    def init(self, key: jax.Array) -> Weights:
        variables = self.network.init(key, self.blank_features(1), self.initial_memory(1))
        return Weights(
            dict(variables["params"]), self.featurize.empty_moments(), normalizer.empty_moments(())
        )

    def initial_memory(self, batch: int) -> jax.Array:
        """Returns the memory that an episode starts with: zeros, `[batch, memory size]`."""
        return jnp.zeros((batch, self.memory_size))

    def forward(
        self, params: Params, features: Features, memory: jax.Array, ended: jax.Array | None = None
    ) -> Outputs:
        """Runs the networks on one step or on sequences. `ActorCritic.__call__` gives the shapes."""
        outputs: Any = self.network.apply({"params": params}, features, memory, ended)
        return outputs

    def distribution(self, outputs: Outputs, mask: jax.Array | None) -> Distribution:
        return Distribution(self.actions.branches, outputs.head, outputs.log_std, mask)

    def infer(
        self,
        weights: Weights,
        obs: Mapping[str, jax.Array],
        mask: jax.Array | None,
        memory: jax.Array,
        forward: Forward | None = None,
    ) -> Inference:
        """Runs one step on raw observations `[batch, ...]`. `forward` replaces the networks with a kernel."""
        outputs = (forward or self.forward)(weights.params, self.featurize(weights.obs_moments, obs), memory)
        value = outputs.value * normalizer.reward_scale(weights.return_moments)
        return Inference(self.distribution(outputs, mask), value, outputs.memory)

    def draw_noise(self, key: jax.Array, shape: tuple[int, ...]) -> Noise:
        """Returns the noise for sampling actions, as arrays `[*shape, ...]`."""
        discrete, continuous = jax.random.split(key)
        return Noise(
            gumbel_from_uniform(jax.random.uniform(discrete, (*shape, sum(self.actions.branches)))),
            jax.random.normal(continuous, (*shape, self.actions.size)),
        )
