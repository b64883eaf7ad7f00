"""Defines the entries of `losses` and `rewards`. docs/extending.md explains them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from ppo_jax.config.section import Count, Flag, NonNegative, Number, Section, as_list


class LossConfig(Section):
    """An entry of `losses`. Any other key is an argument of the loss."""

    model_config = ConfigDict(extra="allow", frozen=True)

    source: str
    weight: NonNegative = 1.0
    behavior: str | None = None


class SignalConfig(Section):
    """The keys that every entry of `rewards` has."""

    strength: Number = 1.0
    behavior: str | None = None
    learning_rate: NonNegative = 1e-3
    updates: Annotated[Count, Field(le=4096)] = 8
    batch_size: Annotated[Count, Field(le=2**20)] = 256


class CustomSignalConfig(SignalConfig):
    """A reward of the user's. Any other key is an argument of it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    source: str


class BuiltInSignalConfig(SignalConfig):
    """The entry `curiosity` or `rnd`."""

    strength: Number = 0.02
    hidden: list[Count] = [64, 64]


class GailConfig(BuiltInSignalConfig):
    """The entry `gail`."""

    strength: Number = 1.0
    demos: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    use_actions: Flag = False
    gradient_penalty: NonNegative = 0.1


class EnvRewardConfig(Section):
    """The entry `extrinsic`, which weighs the env's own reward."""

    strength: Number = 1.0
    behavior: str | None = None


BUILT_IN_REWARDS: dict[str, type[Section]] = {
    "extrinsic": EnvRewardConfig,
    "curiosity": BuiltInSignalConfig,
    "rnd": BuiltInSignalConfig,
    "gail": GailConfig,
}


def by_name(entries: Any) -> Any:
    """Converts `{"file.py:MyLoss": {...}}` to `{"my_loss": {"source": "file.py:MyLoss", ...}}`.

    So an entry has a name for the logs and for overrides, wherever its file moves. An empty one takes the
    defaults.
    """
    if not isinstance(entries, dict):
        return entries
    named: dict[str, Any] = {}
    for key, entry in entries.items():
        name, entry = key, {} if entry is None else entry
        if ":" in str(key) and isinstance(entry, dict):
            last = re.split(r"[:.]", key)[-1].partition("-")[0]
            name, entry = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", last).lower(), {"source": key} | entry
        if name in named and isinstance(entry, dict) and isinstance(named[name], dict):
            if "source" in entry and "source" in named[name]:
                name = key  # which validation refuses, with the way out
            else:
                entry = named[name] | entry
        named[name] = entry
    return named
