"""Describes the agents of a multi-agent env, and the joint spaces that stand for them all.

To batching, time limits, worker processes, replay and the checker, a multi-agent env is an ordinary env with
Dict spaces: it has one "joint agent". Only the trainer and the actors look inside. The joint observation has
these entries for each behavior, each with a leading agent axis:

- `obs`, `mask`, `active`, `to_move`, `group` and `state` describe the present;
- `acted`, `reward`, `group_reward`, `terminated`, `truncated` and `metrics` describe the step that led to it.

The observation of an agent that is absent or waits is a placeholder. `reward` includes `group_reward`. Worker
processes import this module, so it does not import jax.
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

FLAGS = ("active", "acted", "terminated", "truncated")  # the joint observation's bool entries
MAX_AGENTS = 4096  # of one behavior in one env
MAX_GROUP_ID = 2**31 - 2
TO_MOVE = "to_move"  # the one entry that has no agent axis
TO_MOVE_HINT = "Count each behavior's agents from 0, and give -1 where none of them moves"
STATE = "state"  # the env's, for the group critic. It travels as one more leaf of each agent's observation.


@dataclass(frozen=True)
class Roster:
    """Describes the agents of one behavior in one env.

    Attributes:
        spec: The spaces of one agent.
        size: The most agents that the env holds at once.
        metrics: The names of the metrics that the agents report.
        takes_turns: At most one of them decides at a step, and the others wait.
        has_groups: The env gives their groups, and those groups' rewards.
        group_room: In a game, the most members of one group that the group critic has room for.
        state_size: The values in the env's `STATE`, if it gives that.
    """

    spec: BehaviorSpec
    size: int
    metrics: tuple[str, ...] = ()
    takes_turns: bool = False
    has_groups: bool = False
    group_room: int = 1
    state_size: int = 0

    def leaves(self) -> dict[str, spaces.Leaf]:
        """Returns the leaves of one agent's observation, with any `STATE`."""
        state = {STATE: Box(-np.inf, np.inf, (self.state_size,))} if self.state_size else {}
        return spaces.leaves(self.spec.observation_space, "obs") | state

    def joint_space(self) -> Dict:
        """Returns this behavior's part of the joint observation space."""
        float_per_agent = Box(-np.inf, np.inf, (self.size,))
        parts = [("obs", stack_space(self.spec.observation_space, self.size)), ("reward", float_per_agent)]
        parts += [(flag, MultiBinary(self.size)) for flag in FLAGS]
        if self.spec.masked:
            parts.append(("mask", MultiBinary((self.size, sum(spaces.branches(self.spec.action_space))))))
        if self.takes_turns:
            parts.append((TO_MOVE, Box(-1, self.size - 1, (1,))))
        if self.has_groups:
            ids = MultiDiscrete([MAX_GROUP_ID + 1] * self.size)
            parts += [("group", ids), ("group_reward", float_per_agent)]
        if self.state_size:
            parts.append((STATE, stack_space(self.leaves()[STATE], self.size)))
        if self.metrics:
            parts.append(("metrics", Dict([(name, float_per_agent) for name in self.metrics])))
        return Dict(parts)


class MultiAgentSpec(dict[str, Roster]):
    """Maps the name of each behavior of an env to its roster."""

    def __init__(self, rosters: Mapping[str, Roster]) -> None:
        super().__init__(rosters)
        for name in rosters:
            # The name becomes a directory, a prefix of log keys and a part of a setting's key.
            if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name)) or name == "env":
                raise UsageError(
                    f"A behavior cannot be called {name!r}. "
                    "Use up to 64 letters, digits, _ and -, and not `env`."
                )
        if len({name.lower() for name in rosters}) < len(rosters):
            raise UsageError(f"The behaviors {', '.join(rosters)} differ only in case. Rename one.")

    def observation_space(self) -> Dict:
        """Returns the joint observation space."""
        return Dict([(name, roster.joint_space()) for name, roster in self.items()])

    def action_space(self) -> Dict:
        """Returns the joint action space: for each behavior, an action for each of its agents."""
        return Dict(
            [(name, stack_space(roster.spec.action_space, roster.size)) for name, roster in self.items()]
        )

    def joint_mask(self, obs: Mapping[str, Any], xp: Any = np) -> Any:
        """Returns the flat mask of the joint action, or None if no behavior has masks.

        Args:
            obs: A joint observation, which holds each agent's mask.
            xp: `numpy` or `jax.numpy`.
        """
        if not any(roster.spec.masked for roster in self.values()):
            return None
        # An agent's mask runs over all leaves of its action, but the joint action's branches go leaf by leaf.
        leaf_masks = []
        for name, roster in self.items():
            start = 0
            for leaf in spaces.leaves(roster.spec.action_space, "action").values():
                end = start + sum(spaces.branches(leaf))
                if roster.spec.masked:
                    mask = obs[name]["mask"][:, start:end]
                else:
                    mask = xp.ones((roster.size, end - start))
                leaf_masks.append(mask.astype(bool).ravel())
                start = end
        return xp.concatenate(leaf_masks)


def multi_agent_spec(env: Any) -> MultiAgentSpec | None:
    """Returns the `MultiAgentSpec` of a JAX or Gymnasium env, or None if the env has a single agent."""
    spec = getattr(getattr(env, "unwrapped", env), "agent_spec", None)
    return spec if isinstance(spec, MultiAgentSpec) else None


def stack_space(space: Space, count: int) -> Space:
    """Returns `space` with a leading axis of length `count` on each leaf.

    Gymnasium's `batch_space` does not serve, since it turns some discrete spaces into a Box.
    """

    def repeat(x: Any) -> np.ndarray:
        return np.stack([np.asarray(x)] * count)

    if isinstance(space, Dict):
        return Dict([(key, stack_space(part, count)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([stack_space(part, count) for part in space.spaces])
    if isinstance(space, Discrete | MultiDiscrete):
        num_choices = space.n if isinstance(space, Discrete) else space.nvec
        return MultiDiscrete(repeat(num_choices), start=repeat(space.start))
    if isinstance(space, MultiBinary):
        return MultiBinary((count, *space.shape))
    assert isinstance(space, Box)
    return Box(repeat(space.low), repeat(space.high), dtype=space.dtype.type)


def placeholder(leaf: spaces.Leaf) -> np.ndarray:
    """Returns the placeholder for an absent agent: the value of the space nearest 0, or its first choice."""
    if isinstance(leaf, Box):
        return np.clip(0, leaf.low, leaf.high).astype(spaces.dtype_of(leaf))
    _, first_choices = spaces.choices(leaf)
    return first_choices.reshape(leaf.shape or ())
