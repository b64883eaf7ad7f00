"""The interface of a reward signal, and the inputs that the built-in ones share."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Dict

from ppo_jax.config.extensions import SignalConfig
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.policy import normalizer
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.encoders import RELU_INIT, encode
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.policy import Policy
from ppo_jax.policy.preprocessing import VECTOR, Columns, Features, Featurizer, flattened, read_columns
from ppo_jax.policy.stages import built_in_inputs
from ppo_jax.utils.collectives import Collectives

ObsMoments = dict[str, Moments]


class Transitions(NamedTuple):
    """Steps of one behavior's agents, `[rows, ...]`. Observations are raw, and by leaf.

    Where an episode has ended, `next_obs` repeats `obs`, since a rollout does not keep its last observation.
    """

    obs: dict[str, jax.Array]
    action: Action
    next_obs: dict[str, jax.Array]
    reward: jax.Array  # the env's
    terminated: jax.Array
    truncated: jax.Array


class RewardSignal(abc.ABC):
    """Computes a reward from transitions, with parameters that it may learn from them.

    Attributes:
        learns: Whether it has parameters, and so a loss.
        is_bonus: Whether it is an exploration bonus. That is standardized, so that it gives no reason to
            prolong an episode, and is 0 at an episode's last step.
        has_baseline: Whether its reward is positive, and is paid less `baseline.baseline`. Its data are then
            `Demos`.
    """

    learns = True
    is_bonus = False
    has_baseline = False

    def __init__(self, name: str, settings: SignalConfig) -> None:
        self.name, self.settings = name, settings

    @abc.abstractmethod
    def init(self, key: jax.Array, moments: ObsMoments, example: Transitions) -> Any:
        """Returns the first parameters, or None if it learns nothing."""

    @abc.abstractmethod
    def reward(self, params: Any, moments: ObsMoments, batch: Transitions) -> jax.Array:
        """Returns the reward of each transition, `[rows]`."""

    @abc.abstractmethod
    def loss(
        self, params: Any, moments: ObsMoments, batch: Transitions, data: Any, key: jax.Array
    ) -> jax.Array:
        """Returns the scalar loss. `data` is the signal's entry in `TracedInputs.aux_data`, if any."""


class SignalInputs:
    """Turns what the actor sees and does into the inputs of a signal's networks.

    Its statistics are its own, and always on, since a prediction error means little on raw observations.
    """

    def __init__(self, policy: Policy) -> None:
        leaves = policy.featurize.leaves
        self._names = {f"obs.{name}": name for name in policy.actor_inputs}
        self._actions = policy.actions
        self.cnn = policy.config.cnn
        config = NetworkConfig(cnn=policy.config.cnn, channels=policy.config.channels)
        self._featurize = Featurizer(
            Dict([(name, leaves[name]) for name in policy.actor_inputs]), config, True
        )

    def empty_moments(self) -> ObsMoments:
        return self._featurize.empty_moments()

    def update_moments(
        self, moments: ObsMoments, obs: Mapping[str, jax.Array], active: jax.Array, collectives: Collectives
    ) -> ObsMoments:
        return {
            name: normalizer.update(old, obs[self._names[name]].astype(jnp.float32), active, collectives)
            for name, old in moments.items()
        }

    def features(self, moments: ObsMoments, obs: Mapping[str, jax.Array]) -> Features:
        """Returns the features, with each choice one-hot."""
        features = self._featurize(moments, {inner: obs[name] for inner, name in self._names.items()})
        return features._replace(vector=read_columns(features, self._featurize.columns()[VECTOR]))

    def action_parts(self, action: Action) -> list[jax.Array]:
        """Returns each branch one-hot, and last the continuous actions that the env got, scaled to -1..1."""
        layout, taken = self._actions, self._actions.to_env(action)
        boxes = [flattened(taken[name]) for name, leaf in layout.leaves.items() if isinstance(leaf, Box)]
        continuous = jnp.concatenate([jnp.zeros((len(action.discrete), 0)), *boxes], 1)
        scaled = (continuous - layout.centre) / layout.unit
        return [*(jax.nn.one_hot(action.discrete[:, i], n) for i, n in enumerate(layout.branches)), scaled]


class Network(nn.Module):
    """The encoders, the dense layers and a linear output, for the built-in signals."""

    hidden: Sequence[int]
    outputs: int
    cnn: str = "none"

    @nn.compact
    def __call__(self, features: Features) -> jax.Array:
        numbers = {VECTOR: [Columns(VECTOR, 0, features.vector.shape[1])]}
        x = encode(features, built_in_inputs(features, numbers, self.cnn), jnp.float32)
        for width in self.hidden:
            x = nn.swish(nn.Dense(width, kernel_init=RELU_INIT)(x))
        return nn.Dense(self.outputs)(x)
