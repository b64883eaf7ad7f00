"""Turns the entries of `losses` into auxiliary losses."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.aux_losses import AuxLoss
from ppo_jax.algo.minibatches import TrainBatch, as_rows
from ppo_jax.config.extensions import LossConfig
from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.export.interface import model_outputs
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.training.extensions import user_code

_TAKEN_NAMES = ("policy", "value", "cloning", "distill")  # their losses are in the logs already


class LossBatch(NamedTuple):
    """A minibatch as a user's loss gets it: `[rows, ...]`, nested as in the env's spaces."""

    obs: Any
    action: Any
    action_mask: jax.Array | None
    memory: jax.Array
    advantage: jax.Array
    key: jax.Array


class CustomLoss(AuxLoss):
    """Calls a user's `loss(policy, batch)`, where `policy` takes raw observations."""

    def __init__(self, name: str, settings: LossConfig, policy: Policy) -> None:
        self.name, self._policy, self._setting = name, policy, f"losses.{name}"
        self._function = user_code.load(settings.source, self._setting, settings.model_extra or {})
        with user_code.explaining(self._setting):
            jax.eval_shape(self._try)

    def __call__(self, weights: Weights, batch: TrainBatch, data: None, key: jax.Array) -> jax.Array:
        rows = jax.tree.map(as_rows, (batch.obs, batch.action, batch.mask, batch.memory, batch.advantage))
        # The rows of absent agents are replaced by others, so that the user's loss need not know of them.
        active, rows_key = batch.active.ravel(), jax.random.fold_in(key, 1)
        others = jax.random.choice(rows_key, len(active), active.shape, p=active.astype(jnp.float32))
        chosen = jnp.where(active, jnp.arange(len(active)), others)
        return active.any() * self._loss(weights, jax.tree.map(lambda x: x[chosen], rows), key)

    def traced_settings(self, config: Config, behavior: str) -> Any:
        return np.float32(config.losses[self.name]["weight"])  # type: ignore[arg-type]

    def _loss(self, weights: Weights, rows: Any, key: jax.Array) -> jax.Array:
        obs, action, mask, memory, advantage = rows
        spec = self._policy.spec

        def policy(obs: Any, action_mask: Any = mask, memory: Any = memory) -> dict[str, jax.Array]:
            inputs = spaces.flatten(spec.observation_space, obs, "obs") | {"memory": memory}
            inputs |= {} if action_mask is None else {"action_mask": action_mask}
            return model_outputs(self._policy, weights, inputs)

        nested_obs = spaces.unflatten(spec.observation_space, obs, "obs")
        taken = spaces.unflatten(spec.action_space, self._policy.actions.to_env(action), "action")
        loss = self._function(policy, LossBatch(nested_obs, taken, mask, memory, advantage, key))
        return user_code.check_shape(loss, (), self._setting, "Return one number, as with .mean().")

    def _try(self) -> Any:
        policy, rows, key = self._policy, user_code.EXAMPLE_ROWS, jax.random.key(0)
        layout, weights = policy.actions, policy.init(key)
        action = Action(jnp.zeros((rows, len(layout.branches)), jnp.int32), jnp.zeros((rows, layout.size)))
        mask = jnp.ones((rows, sum(layout.branches)), bool) if policy.spec.masked else None
        batch = user_code.example_obs(policy), action, mask, policy.initial_memory(rows), jnp.zeros(rows)
        return jax.grad(lambda params: self._loss(weights._replace(params=params), batch, key))(
            weights.params
        )


def custom_losses(config: Config, behavior: str, policies: Mapping[str, Policy]) -> list[AuxLoss]:
    losses: list[AuxLoss] = []
    for name, entry in sorted(config.losses.items()):
        if name in _TAKEN_NAMES:
            raise UsageError(
                f"{name}_loss is in the logs already. Write losses.NAME.source with another name."
            )
        settings = LossConfig.model_validate(entry)
        if user_code.applies_to(behavior, settings.behavior, policies, f"losses.{name}"):
            losses.append(CustomLoss(name, settings, policies[behavior]))
    return losses
