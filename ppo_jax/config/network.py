"""The `network` section."""

from typing import Literal

from ppo_jax.config.fields import Count, Flag, Number, Section


class NetworkConfig(Section):
    hidden: list[Count] = [64, 64]
    activation: Literal["tanh", "relu", "elu", "swish"] = "tanh"
    shared: Flag = False
    memory: None = None
    log_std_init: Number = 0.0
