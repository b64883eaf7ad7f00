"""Reads from the settings which behaviors play on the two sides of a game."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.episode_rules import other_side
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError, suggest


class Sides(NamedTuple):
    """The behaviors of each side: different ones, or a single one of which each has half of the agents."""

    first: tuple[str, ...]
    second: tuple[str, ...]

    @classmethod
    def of(cls, config: Config, behaviors: Collection[str]) -> "Sides | None":
        """Returns None without self-play. Left unsaid, they are the env's only behavior, or its two."""
        if not (settings := config.self_play):
            return None
        if settings.sides:
            key, sides = "sides", cls(*map(tuple, settings.sides))
        elif settings.behavior or len(behaviors) == 1:
            key, sides = "behavior", cls(*[(settings.behavior or next(iter(behaviors)),)] * 2)
        elif len(behaviors) == 2:
            return cls(*((name,) for name in behaviors))
        else:
            raise UsageError(
                f"self_play needs to know who plays whom among {', '.join(behaviors)}. Set self_play.sides "
                "to two lists of them, or self_play.behavior to the one that has both sides."
            )
        for name in sides.behaviors:
            if name not in behaviors:
                raise UsageError(f"self_play.{key}: the env has no {name}. {suggest(name, behaviors)}")
        return sides

    @property
    def behaviors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.first + self.second))

    @property
    def two_sided(self) -> str | None:
        """The behavior that plays against itself, if one does."""
        return self.first[0] if self.first == self.second else None

    def captain(self, behavior: str) -> str:
        """Returns the behavior whose pool holds the results of this one's side."""
        return (self.first if behavior in self.first else self.second)[0]

    def rival(self, behavior: str) -> str:
        """Returns the captain of the side that this behavior meets."""
        return (self.second if behavior in self.first else self.first)[0]

    def opponents(self, behavior: str, side: Any, agents: int) -> Any:
        """Returns which of a behavior's agents are not on the learner's side, bool `[envs * agents]`.

        Args:
            side: `[envs]`, true where the learner has the second.
        """
        if self.two_sided:
            return other_side(side, agents)
        return (side != np.bool_(behavior in self.second)).repeat(agents)


def checked_sides(config: Config, env: EnvInfo) -> Sides | None:
    """Returns `Sides.of`, if the env's agents can be divided so."""
    sides = Sides.of(config, env.behaviors)
    name = sides and sides.two_sided
    if name and not env.has_two_sides(name):
        raise UsageError(
            f"self_play needs an even number of agents, half for each side, and {name} has "
            f"{env.agents[name]}. Make both sides agents of a pj.MultiAgentEnv, a PettingZoo env or a Unity "
            "game."
        )
    return sides
