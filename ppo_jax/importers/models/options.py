"""What the user says of a model, beside its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """The flags of `import-model`.

    Attributes:
        overrides: The settings that were given, by dotted key.
    """

    normalizer: Path | None = None
    agent_config: Path | None = None
    actor_obs: list[str] | None = None
    critic_obs: list[str] | None = None
    new_critic: bool = False
    overrides: Mapping[str, object] = field(default_factory=dict)
