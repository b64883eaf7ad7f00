"""Describes the agents of a multi-agent env, and the joint spaces that stand for them all.

To batching, time limits, worker processes, replay and the checker, a multi-agent env is an ordinary env with
Dict spaces: it has one "joint agent". Only the trainer and the actors look inside. The joint observation has
these entries for each behavior, each with a leading agent axis:

- `obs`, `mask` and `active` describe the present;
- `acted`, `reward`, `terminated`, `truncated` and `metrics` describe the step that led to it.

The entries of an absent agent are placeholders. Worker processes import this module, so it does not import
jax.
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


@dataclass(frozen=True)
class BehaviorGroup:
    """Describes the agents of one behavior in one env.

    Attributes:
        spec: The spaces of one agent.
        size: The most agents that the env holds at once.
        metrics: The names of the metrics that the agents report.
    """

    spec: BehaviorSpec
    size: int
    metrics: tuple[str, ...] = ()

    def joint_space(self) -> Dict:
        """Returns this behavior's part of the joint observation space."""
        float_per_agent = Box(-np.inf, np.inf, (self.size,))
        parts = [("obs", stack_space(self.spec.observation_space, self.size)), ("reward", float_per_agent)]
        parts += [(flag, MultiBinary(self.size)) for flag in FLAGS]
        if self.spec.masked:
            parts.append(("mask", MultiBinary((self.size, sum(spaces.branches(self.spec.action_space))))))
        if self.metrics:
            parts.append(("metrics", Dict([(name, float_per_agent) for name in self.metrics])))
        return Dict(parts)


class MultiAgentSpec(dict[str, BehaviorGroup]):
    """Maps the name of each behavior of an env to its group of agents."""

    def __init__(self, groups: Mapping[str, BehaviorGroup]) -> None:
        super().__init__(groups)
        for name in groups:
            # The name becomes a directory, a prefix of log keys and a part of a setting's key.
            if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name)) or name == "env":
                raise UsageError(
                    f"A behavior cannot be called {name!r}. "
                    "Use up to 64 letters, digits, _ and -, and not `env`."
                )
        if len({name.lower() for name in groups}) < len(groups):
            raise UsageError(f"The behaviors {', '.join(groups)} differ only in case. Rename one.")

    def observation_space(self) -> Dict:
        """Returns the joint observation space."""
        return Dict([(name, group.joint_space()) for name, group in self.items()])

    def action_space(self) -> Dict:
        """Returns the joint action space: for each behavior, an action for each of its agents."""
        return Dict(
            [(name, stack_space(group.spec.action_space, group.size)) for name, group in self.items()]
        )

    def joint_mask(self, obs: Mapping[str, Any], xp: Any = np) -> Any:
        """Returns the flat mask of the joint action, or None if no behavior has masks.

        Args:
            obs: A joint observation, which holds each agent's mask.
            xp: `numpy` or `jax.numpy`.
        """
        if not any(group.spec.masked for group in self.values()):
            return None
        # An agent's mask runs over all leaves of its action, but the joint action's branches go leaf by leaf.
        leaf_masks = []
        for name, group in self.items():
            start = 0
            for leaf in spaces.leaves(group.spec.action_space, "action").values():
                end = start + sum(spaces.branches(leaf))
                if group.spec.masked:
                    mask = obs[name]["mask"][:, start:end]
                else:
                    mask = xp.ones((group.size, end - start))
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
