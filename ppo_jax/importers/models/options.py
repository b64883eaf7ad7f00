"""What the user says of a model, beside its file."""

from dataclasses import dataclass
from pathlib import Path

from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted


@dataclass(frozen=True)
class Options:
    """The flags of `import-model`.

    Attributes:
        given: The env's settings, and any others that are to replace the model's.
    """

    given: Config
    normalizer: Path | None = None
    agent_config: Path | None = None
    actor_obs: list[str] | None = None
    critic_obs: list[str] | None = None
    new_critic: bool = False

    @property
    def overrides(self) -> dict[str, object]:
        """The given settings, by dotted key."""
        return dotted(self.given.model_dump(exclude_unset=True))
