"""A behavior's policy: the one inference path for training, evaluation and export."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.config.schema import Config, NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy import normalizer, stages
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.distributions import Distribution, Noise, gumbel_from_uniform
from ppo_jax.policy.encoders import MakeEncoder, load_encoder, user_encoder_input
from ppo_jax.policy.frame_stack import FrameStack
from ppo_jax.policy.networks import ActorCritic, Outputs
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.preprocessing import Features, Featurizer
from ppo_jax.policy.symmetry import Symmetry
from ppo_jax.policy.user_network import UserNetwork

Params = dict[str, Any]
Forward = Callable[[Params, Features, jax.Array], Outputs]  # the last argument is the memory


class Weights(NamedTuple):
    """All that a policy has learned. The field names are checkpoint keys."""

    params: Params  # of the networks
    obs_moments: dict[str, Moments]  # for each observation leaf that is normalized
    return_moments: Moments  # of discounted returns, which give the reward scale


class Inference(NamedTuple):
    """The policy's result for one step of a batch of observations."""

    distribution: Distribution
    value: jax.Array  # [batch], in the env's reward units
    memory: jax.Array  # [batch, memory size]


class Policy:
    """Maps observations to action distributions and values.

    It holds only the structure. Its methods are pure, and take the `Weights`.

    Args:
        frame_stack: How many of the latest observations the networks see.

    Attributes:
        stack: What stacks them, if that is more than one.
        memory_size: The width of the recurrent state, and after it the history of `stack`.
        actor_inputs: The names of the observation's leaves that the action and the memory depend on.
        privileged: Whether there are other leaves, which only the value depends on.
        sequence_length: The number of steps that a gradient flows back through.
    """

    def __init__(
        self,
        spec: spaces.BehaviorSpec,
        config: NetworkConfig,
        normalize_obs: bool,
        dtype: Any = jnp.float32,
        frame_stack: int = 1,
    ) -> None:
        self.spec = spec
        self.config = config
        self.featurize = Featurizer(spec.observation_space, config, normalize_obs)
        critic_only = self.featurize.critic_only
        self.actor_inputs = tuple(name for name in self.featurize.leaves if name not in critic_only)
        self.privileged = bool(critic_only)
        self.frame_stack = frame_stack
        self.stack = FrameStack(self.featurize, frame_stack) if frame_stack > 1 else None
        self.actions = ActionLayout(spec.action_space, config.squash)
        _check_settings(config, self.actions)
        sizes = self.actions.head_size, self.actions.size
        self.network: ActorCritic | UserNetwork
        example = jax.eval_shape(lambda: self.blank_features(3))
        if config.module is None:
            encoder, (actor, critic) = self._inputs(example)
            description = stages.network_stages(config, actor, critic, *sizes, self.featurize.goal)
            self.network = ActorCritic(
                description, config.log_std_init, dtype, encoder, config.critic_head_gain
            )
        else:
            self.network = UserNetwork(config, *sizes, critic_only, example)
        self.memory_size = self.network.memory_size + (self.stack.size if self.stack else 0)
        self.sequence_length = config.memory.sequence_length if config.memory else 1

    @classmethod
    def of(
        cls, config: Config, behavior: str, spec: spaces.BehaviorSpec, dtype: Any = jnp.float32
    ) -> "Policy":
        """Returns the policy that a run's config gives one of its behaviors."""
        network, ppo = config.for_behavior(behavior)
        return cls(spec, network, ppo.normalize_obs, dtype, config.env.frame_stack)

    def in_float32(self) -> "Policy":
        """Returns the same policy, computing in float32."""
        return Policy(self.spec, self.config, self.featurize.normalize, frame_stack=self.frame_stack)

    def _inputs(self, example: Features) -> tuple[MakeEncoder | None, list[list[stages.Input]]]:
        """Returns the user's encoder if there is one, and the inputs of the actor and of the critic."""
        critic_only = self.featurize.critic_only
        views = [example.without(critic_only), example]
        if self.config.encoder is None:
            columns, entities = self.featurize.columns(self.frame_stack), self.featurize.entities
            cnn, width = self.config.cnn, self.config.cnn_width
            return None, [stages.built_in_inputs(view, columns, cnn, entities, width) for view in views]
        examples = [jax.eval_shape(user_encoder_input, view) for view in views[: 1 + self.privileged]]
        encoder, widths = load_encoder(self.config, examples)
        return encoder, [[stages.UserEncoder(widths[0], critic_only)], [stages.UserEncoder(widths[-1])]]

    def blank_features(self, batch: int) -> Features:
        """Returns the features of a batch of all-zero observations, for when only shapes matter."""
        history = jnp.zeros((batch, self.stack.size if self.stack else 0))
        return self.features(self.featurize.empty_moments(), self.featurize.blank_obs(batch), history)

    def features(
        self, moments: Mapping[str, Moments], obs: Mapping[str, jax.Array], memory: jax.Array
    ) -> Features:
        """Returns the networks' input for raw observations `[batch, ...]`, and the memory before them."""
        if self.stack is None:
            return self.featurize(moments, obs)
        return self.stack.features(moments, obs, self.stack.frames(obs, memory))

    def keep_symmetry(self, moments: Mapping[str, Moments]) -> dict[str, Moments]:
        """Returns the moments, pooled over the elements that a user's encoder or module treats alike."""
        has_user_code = self.config.encoder or self.config.module
        return self._symmetry.pool(moments) if has_user_code and self.config.keep_symmetry else dict(moments)

    @functools.cached_property
    def _symmetry(self) -> Symmetry:
        # With no layers above an encoder, the heads show its output however large that is.
        bare = self.config.model_copy(update={"hidden": [], "critic_hidden": None, "memory": None})
        config = bare if self.config.encoder else self.config
        return Symmetry(Policy(self.spec, config, self.featurize.normalize, frame_stack=self.frame_stack))

    def next_memory(self, obs: Mapping[str, jax.Array], memory: jax.Array, recurrent: jax.Array) -> jax.Array:
        """Returns the memory after a step, from that before it and the networks' `Outputs.memory`."""
        if self.stack is None:
            return recurrent
        history, size = self.stack.next_history(obs, memory), self.network.memory_size
        return jnp.concatenate([recurrent[:, :size], history], 1) if size else history

    def init(self, key: jax.Array) -> Weights:
        variables = self.network.init(key, self.blank_features(1), self.initial_memory(1))
        return Weights(
            dict(variables["params"]), self.featurize.empty_moments(), normalizer.empty_moments(())
        )

    def weight_shapes(self) -> Weights:
        """Returns the shapes and dtypes of what `init` would."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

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
        return Distribution(self.actions.branches, outputs.head, outputs.log_std, mask, self.config.squash)

    def infer(
        self,
        weights: Weights,
        obs: Mapping[str, jax.Array],
        mask: jax.Array | None,
        memory: jax.Array,
        forward: Forward | None = None,
    ) -> Inference:
        """Runs one step on raw observations `[batch, ...]`. `forward` replaces the networks with a kernel."""
        features = self.features(weights.obs_moments, obs, memory)
        outputs = (forward or self.forward)(weights.params, features, memory)
        value = outputs.value * normalizer.reward_scale(weights.return_moments)
        return Inference(
            self.distribution(outputs, mask), value, self.next_memory(obs, memory, outputs.memory)
        )

    def draw_noise(self, key: jax.Array, shape: tuple[int, ...]) -> Noise:
        """Returns the noise for sampling actions, as arrays `[*shape, ...]`."""
        discrete, continuous = jax.random.split(key)
        return Noise(
            gumbel_from_uniform(jax.random.uniform(discrete, (*shape, sum(self.actions.branches)))),
            jax.random.normal(continuous, (*shape, self.actions.size)),
        )


def _check_settings(config: NetworkConfig, actions: ActionLayout) -> None:
    """Refuses settings that could have no effect."""
    for name in ("encoder", "module"):
        if getattr(config, f"{name}_kwargs") and getattr(config, name) is None:
            raise UsageError(f"network.{name}_kwargs is set, but there is no network.{name} to take it.")
    if config.shared and config.critic_hidden is not None:
        raise UsageError("network.critic_hidden needs a critic of its own. Set network.shared=false.")
    for name in ("squash", "state_dependent_std"):
        if getattr(config, name) and not actions.size:
            raise UsageError(
                f"network.{name} is for continuous actions, and these are all discrete. Leave it out, or set "
                f"behaviors.NAME.network.{name} for a behavior that has continuous ones."
            )
