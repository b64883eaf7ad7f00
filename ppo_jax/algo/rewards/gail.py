"""Generative adversarial imitation learning (GAIL), after Ho and Ermon 2016."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.algo.imitation import Demos
from ppo_jax.algo.rewards.signal import Network, ObsMoments, RewardSignal, SignalInputs, Transitions
from ppo_jax.config.extensions import GailConfig
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.preprocessing import Features


class Gail(RewardSignal):
    """Pays -log(1 - D), where a discriminator D tells demonstrated steps from the policy's.

    Its data are `Demos`.
    """

    settings: GailConfig

    def __init__(self, settings: GailConfig, inputs: SignalInputs, has_baseline: bool) -> None:
        super().__init__("gail", settings)
        self.has_baseline = has_baseline
        self._inputs, self._network = inputs, Network(settings.hidden, 1, inputs.cnn)

    def init(self, key: jax.Array, moments: ObsMoments, example: Transitions) -> Any:
        return self._network.init(key, self._features(moments, example.obs, example.action))

    def reward(self, params: Any, moments: ObsMoments, batch: Transitions) -> jax.Array:
        return jax.nn.softplus(self._logits(params, self._features(moments, batch.obs, batch.action)))

    def loss(
        self, params: Any, moments: ObsMoments, batch: Transitions, data: Demos, key: jax.Array
    ) -> jax.Array:
        """Returns the cross-entropy, plus a penalty on the logit's gradient between the two kinds of step."""
        rows_key, mix_key = jax.random.split(key)
        rows = jax.random.randint(rows_key, batch.reward.shape, 0, len(data.ended))
        expert = self._features(moments, *jax.tree.map(lambda x: x[rows], (data.obs, data.action)))
        policy = self._features(moments, batch.obs, batch.action)
        cross_entropy = jax.nn.softplus(-self._logits(params, expert)) + jax.nn.softplus(
            self._logits(params, policy)
        )
        share = jax.random.uniform(mix_key, rows.shape)
        between = jax.tree.map(lambda a, b: (a.T + share * (b - a).T).T, expert, policy)
        gradient = jax.grad(lambda features: self._logits(params, features).sum())(between)
        penalty = sum(jnp.square(x).sum() for x in jax.tree.leaves(gradient)) / len(rows)
        return cross_entropy.mean() + self.settings.gradient_penalty * penalty

    def _features(self, moments: ObsMoments, obs: Mapping[str, jax.Array], action: Action) -> Features:
        features = self._inputs.features(moments, obs)
        actions = self._inputs.action_parts(action) if self.settings.use_actions else []
        images = {name: x / 255 if x.dtype == jnp.uint8 else x for name, x in features.separate.items()}
        return Features(jnp.concatenate([features.vector, *actions], 1), images)

    def _logits(self, params: Any, features: Features) -> jax.Array:
        logits: Any = self._network.apply(params, features)
        return logits[:, 0]
