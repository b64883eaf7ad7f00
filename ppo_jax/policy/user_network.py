"""Runs `network.module`, a user's flax module, in place of the built-in networks."""

from typing import Any

import jax
import jax.numpy as jnp

from ppo_jax.config.schema import MemoryConfig, NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.policy import user_code
from ppo_jax.policy.encoders import user_encoder_input
from ppo_jax.policy.networks import Outputs, state_dependent_log_std
from ppo_jax.policy.preprocessing import Features

_BUILT_IN_ONLY = ("hidden", "critic_hidden", "activation", "layer_norm", "shared", "encoder")


class UserNetwork:
    """Gives a user's module the `init` and `apply` of an `ActorCritic`. Creating it checks it.

    The module's contract is in docs/networks.md.

    Args:
        example: The shapes of a batch of features.
    """

    dtype = jnp.float32

    def __init__(
        self,
        config: NetworkConfig,
        head_size: int,
        continuous_size: int,
        critic_only: tuple[str, ...],
        example: Features,
    ) -> None:
        assert config.module is not None
        _refuse_built_in_settings(config)
        self._config, self._critic_only = config, critic_only
        self._head_size, self._continuous_size = head_size, continuous_size
        self._width = head_size + (continuous_size if config.state_dependent_std else 0)
        self.memory_size = config.memory.size if config.memory else 0
        self._make = user_code.load(config.module, config.module_kwargs, "network.module")
        self._check(example)

    def init(self, key: jax.Array, features: Features, memory: jax.Array) -> dict[str, Any]:
        variables = self._make().init(key, user_encoder_input(features), *self._arguments(memory))
        log_std = jnp.full(self._continuous_size, self._config.log_std_init, jnp.float32)
        return {"params": {"module": variables.get("params", {}), "log_std": log_std}}

    def apply(
        self, variables: dict[str, Any], features: Features, memory: jax.Array, ended: jax.Array | None
    ) -> Outputs:
        """Runs one step of a batch, or sequences of steps. `ActorCritic.__call__` gives the shapes."""
        params, memory = variables["params"], memory[:, : self.memory_size]
        if ended is None or not self.memory_size:
            memory, (policy, value) = self._step(params["module"], features, memory)
        else:

            def step(memory: jax.Array, inputs: tuple[Features, jax.Array]) -> Any:
                memory, results = self._step(params["module"], inputs[0], memory)
                return jnp.where(inputs[1][:, None], 0.0, memory), results

            steps = jax.tree.map(lambda x: x.reshape(*ended.shape, *x.shape[1:]), features)
            memory, (policy, value) = jax.lax.scan(step, memory, (steps, ended))
            policy, value = policy.reshape(ended.size, self._width), value.ravel()
        log_std = params["log_std"]
        if self._config.state_dependent_std:
            log_std = state_dependent_log_std(log_std, policy[:, self._head_size :])
        return Outputs(policy[:, : self._head_size], log_std, value, memory)

    def _step(
        self, params: Any, features: Features, memory: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Returns the next memory, and the policy's outputs with the value."""

        def call(features: Features) -> Any:
            obs = user_encoder_input(features)
            return self._make().apply({"params": params}, obs, *self._arguments(memory))

        # The action and the memory come from a call without the critic's leaves, as they do in the model.
        blanks = {name: jnp.zeros_like(features.separate[name]) for name in self._critic_only}
        results = call(features._replace(separate=features.separate | blanks))
        value = call(features)[1] if blanks else results[1]
        return results[2] if self.memory_size else memory, (results[0], value)

    def _arguments(self, memory: Any) -> tuple[Any, ...]:
        """Returns the module's arguments after the observation."""
        return (self._width, memory[:, : self.memory_size]) if self.memory_size else (self._width,)

    def _check(self, example: Features) -> None:
        label, batch = f"The module {self._make.func.__name__}", len(example.vector)
        expected = {"policy": (batch, self._width), "value": (batch,)}
        expected |= {"memory": (batch, self.memory_size)} if self.memory_size else {}
        contract = (
            f"{'With' if self.memory_size else 'Without'} network.memory, write `__call__(self, obs, size"
            f"{', memory' if self.memory_size else ''})`, and return ({', '.join(expected)})."
        )
        obs = jax.eval_shape(user_encoder_input, example)
        arguments = self._arguments(jnp.zeros((batch, self.memory_size)))
        results = user_code.trace(self._make, label, obs, *arguments, hint=contract)
        if not isinstance(results, tuple | list):
            raise UsageError(f"{label} returns {user_code.describe(results)}. {contract}")
        if len(results) != len(expected):
            raise UsageError(f"{label} returns {len(results)} results. {contract}")
        for (name, shape), result in zip(expected.items(), results, strict=True):
            if not hasattr(result, "shape") or (result.shape, result.dtype) != (shape, jnp.float32):
                raise UsageError(
                    f"{label} must return its {name} as float32{list(shape)} for {batch} rows, but it gave "
                    f"{user_code.describe(result)}."
                )


def _refuse_built_in_settings(config: NetworkConfig) -> None:
    default = NetworkConfig()
    unread = [name for name in _BUILT_IN_ONLY if getattr(config, name) != getattr(default, name)]
    unread += ["cnn"] if config.cnn not in ("auto", "none") else []
    for key in ("cell", "position") if config.memory else ():
        unread += [f"memory.{key}"] * (getattr(config.memory, key) != getattr(MemoryConfig(), key))
    if unread:
        raise UsageError(
            f"network.{unread[0]} describes the built-in networks, which network.module replaces. Leave it "
            "at its default, and give your module its settings in network.module_kwargs."
        )
