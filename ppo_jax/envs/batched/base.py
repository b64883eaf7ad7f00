"""This module holds `BatchedEnv`, the interface to a simulator whose agents decide when it asks them to."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.metrics import Reductions
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import space_checks

Arrays = dict[str, np.ndarray]  # the leaves of a space, each `[agents, ...]`


class Decisions(NamedTuple):
    """Decisions are the agents of one behavior that ask for an action. Every array is `[agents, ...]`.

    Attributes:
        slots: Each agent's number among those of its behavior, which it keeps until its episode ends.
        reward: All that it has earned since its last decision. At an episode's first it counts for nothing.
        team: Its team, in an env that has teams.
    """

    slots: np.ndarray
    obs: Arrays
    mask: np.ndarray | None
    reward: np.ndarray
    team: np.ndarray | None = None


class Endings(NamedTuple):
    """Endings are the agents of one behavior whose episode has ended. Every array is `[agents, ...]`.

    Attributes:
        obs: The last observation, which is read only where `truncated`.
        reward: All that the agent has earned since its last decision.
        lost_life: Where the agent is terminated for the learner, but its episode and its score go on.
        metrics: The env's metrics of each episode.
    """

    slots: np.ndarray
    obs: Arrays
    reward: np.ndarray
    truncated: np.ndarray
    lost_life: np.ndarray | None = None
    metrics: Sequence[dict[str, float]] | None = None


Part = TypeVar("Part", Decisions, Endings)


class Statistic(NamedTuple):
    """A Statistic is a number that a game reports, and that belongs to no episode."""

    name: str
    value: float
    reduction: str  # over a row of the logs: "mean", "last" or "sum"


class Exchange(NamedTuple):
    """An Exchange is what an env says between two sets of actions, by behavior.

    The endings come first, so a slot may end one episode and begin the next in the same exchange. An agent
    that is in neither is waiting.
    """

    endings: Mapping[str, Endings]
    decisions: Mapping[str, Decisions]
    statistics: Sequence[Statistic] = ()


class BatchedEnv(abc.ABC):
    """A BatchedEnv is a simulator that starts its agents' episodes, and asks for their actions, by itself.

    It is made once for a run, and its running episodes cannot be saved. A method raises `TrainingError` if
    the simulator fails, and calls `utils.interrupts.check` while it waits.

    Attributes:
        specs: The behaviors that have appeared so far. A game may add to them at any exchange.
        num_envs: The setting `env.num_envs`: the size of a vector env, or the copies of a game.
        max_agents: A bound on the slots of each behavior.
        is_game: Whether an env holds any number of agents, and not exactly one.
        has_teams: Whether its decisions say each agent's team.
        time_scale: For a game that was given one, how many times faster than real time it runs.
        clips_rewards: Whether the learner is to see only the sign of each reward.
    """

    specs: dict[str, BehaviorSpec]
    num_envs: int
    max_agents: int
    is_game = False
    has_teams = False
    clips_rewards = False
    max_episode_steps: int | None = None
    dt: float | None = None
    time_scale: float | None = None
    action_names: Sequence[str] | None = None
    declared_metrics: Reductions = {}

    @abc.abstractmethod
    def reset(self) -> Exchange:
        """Drops every running episode, without an ending, and starts new ones."""

    @abc.abstractmethod
    def step(self, actions: Mapping[str, Arrays]) -> Exchange:
        """Answers the decisions of the last exchange, in their order, and waits for the next."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the simulator, and ends any process that it started. It may be called more than once."""

    def defaults(self, config: Config) -> dict[str, Any]:
        """Returns the settings that suit this env, for those that a config leaves out."""
        return {}

    def set_lesson(self, lesson: int) -> None:  # noqa: B027
        """Sets the curriculum's lesson for episodes that start from here on. It counts from 1; 0 is none."""


def checked_leaves(leaves: Mapping[str, spaces.Leaf], batch: Mapping[str, Any], rows: int) -> Arrays:
    """Returns a batch of observations as arrays. Raises `EnvApiError` for a value that does not fit."""
    arrays = {}
    for name, leaf in leaves.items():
        array = arrays[name] = np.asarray(batch[name])
        if array.shape != (shape := (rows, *(leaf.shape or ()))):
            raise EnvApiError(f"gave {name} of shape {array.shape} for {rows} agents, and not {shape}")
        holds_any_value = array.dtype == np.uint8 == spaces.dtype_of(leaf)
        is_finite = array.dtype == np.float32 == spaces.dtype_of(leaf) and np.isfinite(array).all()
        if not (holds_any_value or is_finite) and (problem := space_checks.invalid_value(leaf, array, name)):
            raise EnvApiError(f"gave {problem}")
    return arrays


def checked_rewards(values: Any, rows: int) -> np.ndarray:
    """Returns rewards as float64 `[rows]`. Raises `EnvApiError` unless each is one finite number."""
    rewards = np.asarray(values)
    if rewards.shape != (rows,) or rewards.dtype.kind not in "biuf":
        raise EnvApiError(
            f"gave the rewards {values!r:.200}, which are not one number for each of {rows} agents"
        )
    if not np.isfinite(rewards).all():
        raise EnvApiError("gave a reward that is NaN or infinite. Look for a division by zero or an overflow")
    return rewards.astype(np.float64)


def take_rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def concatenated(parts: Sequence[Part]) -> Part:
    """Returns the decisions, or the endings, of several lists of one behavior's agents as one."""

    def join(columns: Sequence[Any]) -> Any:
        if isinstance(columns[0], dict):
            return {name: join([column[name] for column in columns]) for name in columns[0]}
        if isinstance(columns[0], list):
            return [item for column in columns for item in column]
        return None if columns[0] is None else np.concatenate(columns)

    return parts[0] if len(parts) == 1 else type(parts[0])(*map(join, zip(*parts, strict=True)))
