"""The `network` section. docs/networks.md explains it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, JsonValue

from ppo_jax.config.fields import Count, Flag, Number, Section


def _index_as_text(value: Any) -> Any:
    """The parts of a Tuple are named by number."""
    return str(value) if type(value) is int else value


class MemoryConfig(Section):
    cell: Literal["gru", "lstm"] = "gru"
    size: Count = 64
    sequence_length: Count = 16


class NetworkConfig(Section):
    hidden: list[Count] = [64, 64]
    activation: Literal["tanh", "relu", "elu", "swish"] = "tanh"
    layer_norm: Flag = False
    shared: Flag = False
    cnn: Literal["auto", "nature", "small", "none"] = "auto"
    channels: Literal["auto", "first", "last"] = "auto"
    encoder: str | None = None
    encoder_kwargs: dict[str, JsonValue] = {}
    memory: MemoryConfig | None = None
    critic_only: list[Annotated[str, BeforeValidator(_index_as_text)]] = []
    log_std_init: Number = 0.0
