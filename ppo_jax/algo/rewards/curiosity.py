"""The intrinsic curiosity module, after Pathak et al. 2017."""

from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.rewards.signal import Network, ObsMoments, RewardSignal, SignalInputs, Transitions
from ppo_jax.config.extensions import BuiltInSignalConfig
from ppo_jax.policy.preprocessing import Features

_ENCODING = 32
_FORWARD_SHARE = 0.2  # of the loss, as in the paper


class Curiosity(RewardSignal):
    """Pays the error in predicting the next observation's encoding from this one's and the action.

    An inverse model, which tells the action from the two encodings, is all that trains the encoder. So that
    keeps to what the agent can affect.
    """

    is_bonus = True

    def __init__(self, settings: BuiltInSignalConfig, inputs: SignalInputs, action_width: int) -> None:
        super().__init__("curiosity", settings)
        self._inputs = inputs
        self._networks = {
            "encoder": Network(settings.hidden, _ENCODING, inputs.cnn),
            "forward": Network(settings.hidden, _ENCODING),
            "inverse": Network(settings.hidden, action_width),
        }

    def init(self, key: jax.Array, moments: ObsMoments, example: Transitions) -> Any:
        encoding = jnp.zeros((len(example.reward), _ENCODING))
        inputs = {
            "encoder": self._inputs.features(moments, example.obs),
            "forward": _side_by_side(encoding, *self._inputs.action_parts(example.action)),
            "inverse": _side_by_side(encoding, encoding),
        }
        keys = dict(zip(inputs, jax.random.split(key, 3), strict=True))
        return {name: network.init(keys[name], inputs[name]) for name, network in self._networks.items()}

    def reward(self, params: Any, moments: ObsMoments, batch: Transitions) -> jax.Array:
        return self._errors(params, moments, batch)[0]

    def loss(
        self, params: Any, moments: ObsMoments, batch: Transitions, data: Any, key: jax.Array
    ) -> jax.Array:
        forward, inverse = self._errors(params, moments, batch)
        return _FORWARD_SHARE * forward.mean() + (1 - _FORWARD_SHARE) * inverse.mean()

    def _errors(self, params: Any, moments: ObsMoments, batch: Transitions) -> tuple[jax.Array, jax.Array]:
        """Returns the error of the forward model and of the inverse model, each `[rows]`."""

        def run(name: str, features: Features) -> Any:
            return self._networks[name].apply(params[name], features)

        now, later = (
            run("encoder", self._inputs.features(moments, obs)) for obs in (batch.obs, batch.next_obs)
        )
        *branches, continuous = action = self._inputs.action_parts(batch.action)
        predicted = run("forward", _side_by_side(jax.lax.stop_gradient(now), *action))
        forward = 0.5 * jnp.square(predicted - jax.lax.stop_gradient(later)).sum(1)
        guess, inverse = run("inverse", _side_by_side(now, later)), jnp.zeros(len(now))
        for one_hot in branches:
            logits, guess = jnp.split(guess, [one_hot.shape[1]], 1)
            inverse -= (one_hot * jax.nn.log_softmax(logits)).sum(1)
        return forward, inverse + jnp.square(guess - continuous).sum(1)


def _side_by_side(*vectors: jax.Array) -> Features:
    return Features(jnp.concatenate(vectors, 1))
