"""Random network distillation (RND), after Burda et al. 2018."""

from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.rewards.signal import Network, ObsMoments, RewardSignal, SignalInputs, Transitions
from ppo_jax.config.extensions import BuiltInSignalConfig

_OUTPUTS = 32


class Rnd(RewardSignal):
    """Pays for reaching observations at which a network has not yet learned to imitate a random one."""

    is_bonus = True

    def __init__(self, settings: BuiltInSignalConfig, inputs: SignalInputs) -> None:
        super().__init__("rnd", settings)
        self._inputs, self._network = inputs, Network(settings.hidden, _OUTPUTS, inputs.cnn)

    def init(self, key: jax.Array, moments: ObsMoments, example: Transitions) -> Any:
        features = self._inputs.features(moments, example.obs)
        predictor, target = (self._network.init(part, features) for part in jax.random.split(key))
        return {"predictor": predictor, "target": target}

    def reward(self, params: Any, moments: ObsMoments, batch: Transitions) -> jax.Array:
        features = self._inputs.features(moments, batch.next_obs)
        target = jax.lax.stop_gradient(self._network.apply(params["target"], features))
        prediction: Any = self._network.apply(params["predictor"], features)
        return jnp.square(prediction - target).mean(1)

    def loss(
        self, params: Any, moments: ObsMoments, batch: Transitions, data: Any, key: jax.Array
    ) -> jax.Array:
        return self.reward(params, moments, batch).mean()
