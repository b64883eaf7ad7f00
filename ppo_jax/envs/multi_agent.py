"""The agents of an env with several, and the one joint observation and action that stand for them all.

To batching, time limits, workers, replay and the checker, such an env is an ordinary one with Dict spaces.
Only the trainer and the players look inside. For each behavior, the joint observation has these arrays, each
with an agent axis: `obs`, `mask` and `active` as they are now, and `acted`, `reward`, `terminated`,
`truncated` and `metrics` of the step that led here. What belongs to an absent agent is blank. No jax.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec

FLAGS = ("active", "acted", "terminated", "truncated")
MAX_AGENTS = 4096


@dataclass(frozen=True)
class BehaviorGroup:
    """The agents of one behavior in one env."""

    spec: BehaviorSpec
    size: int
    metrics: tuple[str, ...] = ()

    def joint_space(self) -> Dict:
        numbers = Box(-np.inf, np.inf, (self.size,))
        parts = [("obs", stacked(self.spec.observation_space, self.size)), ("reward", numbers)]
        parts += [(flag, MultiBinary(self.size)) for flag in FLAGS]
        if self.spec.masked:
            parts.append(("mask", MultiBinary((self.size, sum(spaces.branches(self.spec.action_space))))))
        if self.metrics:
            parts.append(("metrics", Dict([(name, numbers) for name in self.metrics])))
        return Dict(parts)


class MultiAgentSpec(dict[str, BehaviorGroup]):
    """By behavior."""

    def __init__(self, teams: Mapping[str, BehaviorGroup]) -> None:
        super().__init__(teams)
        for name in teams:
            # It names a directory, the keys of logs and a part of a setting.
            if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name)) or name == "env":
                raise UsageError(
                    f"A behavior cannot be called {name!r}. "
                    "Use up to 64 letters, digits, _ and -, and not `env`."
                )
        if len({name.lower() for name in teams}) < len(teams):
            raise UsageError(f"The behaviors {', '.join(teams)} differ only in case. Rename one.")

    def observation_space(self) -> Dict:
        return Dict([(name, team.joint_space()) for name, team in self.items()])

    def action_space(self) -> Dict:
        return Dict([(name, stacked(team.spec.action_space, team.size)) for name, team in self.items()])

    def joint_mask(self, obs: Mapping[str, Any], xp: Any = np) -> Any:
        """The masks in a joint observation, in the order of the joint action's branches. None without any."""
        if not any(team.spec.masked for team in self.values()):
            return None
        parts = []
        for name, team in self.items():
            first = 0
            for leaf in spaces.leaves(team.spec.action_space, "action").values():
                end = first + sum(spaces.branches(leaf))
                own = (
                    obs[name]["mask"][:, first:end] if team.spec.masked else xp.ones((team.size, end - first))
                )
                parts.append(own.astype(bool).ravel())
                first = end
        return xp.concatenate(parts)


def multi_agent_spec(env: Any) -> MultiAgentSpec | None:
    """Of a JAX or Gymnasium env; None for a single agent's."""
    found = getattr(getattr(env, "unwrapped", env), "agent_spec", None)
    return found if isinstance(found, MultiAgentSpec) else None


def stacked(space: Space, count: int) -> Space:
    """With a leading axis on each leaf. Gymnasium's `batch_space` would turn choices into a Box."""

    def repeated(x: Any) -> np.ndarray:
        return np.stack([np.asarray(x)] * count)

    if isinstance(space, Dict):
        return Dict([(key, stacked(part, count)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([stacked(part, count) for part in space.spaces])
    if isinstance(space, Discrete | MultiDiscrete):
        return MultiDiscrete(
            repeated(space.n if isinstance(space, Discrete) else space.nvec), start=repeated(space.start)
        )
    if isinstance(space, MultiBinary):
        return MultiBinary((count, *space.shape))
    assert isinstance(space, Box)
    return Box(repeated(space.low), repeated(space.high), dtype=space.dtype.type)


def blank(leaf: spaces.Leaf) -> np.ndarray:
    """A value within the space, for an agent that is not there."""
    if isinstance(leaf, Box):
        return np.clip(0, leaf.low, leaf.high).astype(spaces.dtype_of(leaf))
    return spaces.choices(leaf)[1].reshape(leaf.shape or ())
