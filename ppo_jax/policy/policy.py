"""A behavior's policy: the one inference path for training, evaluation and export."""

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
from ppo_jax.policy.encoders import MakeEncoder, as_given_to_user, load_encoder
from ppo_jax.policy.networks import ActorCritic, Outputs
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.preprocessing import Features, Featurizer

Params = dict[str, Any]
Forward = Callable[[Params, Features, jax.Array], Outputs]


class Weights(NamedTuple):
    """All that a policy has learned."""

    params: Params
    obs_moments: dict[str, Moments]
    return_moments: Moments


class Inference(NamedTuple):
    distribution: Distribution
    value: jax.Array  # [batch], in the env's reward units
    memory: jax.Array  # [batch, memory size]


class Policy:
    """The structure of a policy. Its methods are pure, and take the `Weights`.

    Attributes:
        actor_inputs: The names of the observation's leaves that the action and the memory depend on.
        privileged: Whether there are other leaves, which only the value depends on.
        sequence_length: The steps that a gradient flows back through.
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
            views = [features, features.without(self.featurize.critic_only)]
            return [as_given_to_user(view) for view in views[: 1 + self.privileged]]

        return load_encoder(self.config, jax.eval_shape(examples))

    def blank_features(self, batch: int) -> Features:
        obs = {
            name: jnp.zeros((batch, *(leaf.shape or ())), spaces.dtype_of(leaf))
            for name, leaf in self.featurize.leaves.items()
        }
        return self.featurize(self.featurize.no_moments(), obs)

    def init(self, key: jax.Array) -> Weights:
        variables = self.network.init(key, self.blank_features(1), self.no_memory(1))
        return Weights(dict(variables["params"]), self.featurize.no_moments(), normalizer.no_moments(()))

    def no_memory(self, batch: int) -> jax.Array:
        return jnp.zeros((batch, self.memory_size))

    def forward(
        self, params: Params, features: Features, memory: jax.Array, ended: jax.Array | None = None
    ) -> Outputs:
        """See `ActorCritic.__call__`."""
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
        """One step from raw observations. `forward` swaps in a kernel for the networks."""
        outputs = (forward or self.forward)(weights.params, self.featurize(weights.obs_moments, obs), memory)
        value = outputs.value * normalizer.reward_scale(weights.return_moments)
        return Inference(self.distribution(outputs, mask), value, outputs.memory)

    def draw_noise(self, key: jax.Array, shape: tuple[int, ...]) -> Noise:
        """Noise for `shape` draws of an action."""
        discrete, continuous = jax.random.split(key)
        return Noise(
            gumbel_from_uniform(jax.random.uniform(discrete, (*shape, sum(self.actions.branches)))),
            jax.random.normal(continuous, (*shape, self.actions.size)),
        )
