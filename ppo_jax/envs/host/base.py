"""This module holds `HostVectorEnv`, the one interface between training and envs that step outside JAX."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np

from ppo_jax.envs.host.buffers import StepBuffers
from ppo_jax.envs.host.metrics import EpisodeMetrics
from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import MultiAgentSpec
from ppo_jax.spaces import BehaviorSpec

StateDict = Mapping[str, np.ndarray]


class HostVectorEnv(abc.ABC):
    """A HostVectorEnv is a batch of envs that step together, and that start new episodes by themselves.

    Data passes through `buffers`, so that a step allocates nothing: the caller writes the actions there,
    calls `step`, and reads the result. Constructing one must be cheap, since training compiles before it
    calls `reset` or `load_state_dict`. A method raises `TrainingError` if an env fails, and one that
    steps envs or waits for them calls `utils.interrupts.check`, so that training can stop promptly.

    tests/envs/host/test_contract.py holds a small implementation, and the tests that every one must pass.

    Attributes:
        spec: The spaces of one env. With several agents they are the joint ones of `agent_spec`.
        agent_spec: The behaviors of an env with several agents; None for a single agent. Such an env
            ends every episode by truncation, since `final_obs` holds its agents' last rewards.
        max_episode_steps: The env's own time limit, if it has one.
        num_envs: The size of the batch.
        buffers: Exists after `reset` or `load_state_dict`, either of which may replace it.
        declared_metrics: The setting `env.metrics`.
        episode_metrics: Those of the agents' episodes that the last `step` or `cut` ended. With several
            agents every such episode is listed, and otherwise only those that gave a metric.
        halves: The rows of two halves of the batch, if those can step while the caller goes on: see
            `start_half`. Like `buffers`, it is known after `reset` or `load_state_dict`.
    """

    spec: BehaviorSpec
    agent_spec: MultiAgentSpec | None = None
    max_episode_steps: int | None = None
    num_envs: int
    buffers: StepBuffers
    declared_metrics: Reductions = {}
    episode_metrics: Sequence[EpisodeMetrics] = ()
    halves: Sequence[np.ndarray] = ()

    @abc.abstractmethod
    def reset(self, seed: int) -> None:
        """Starts an episode in every env.

        Episodes are numbered across the batch: of n envs, env i plays the episodes i, i + n, i + 2n and so
        on, each from its `episode_seed`. On several hosts, i and n count the envs of all.
        """

    @abc.abstractmethod
    def step(self) -> None:
        """Applies `buffers.actions`. An env whose episode ends starts its next one within the same call."""

    @abc.abstractmethod
    def restart(self, rows: np.ndarray) -> None:
        """Starts the next episode of each env where `rows` (bool `[envs]`). The others are left alone."""

    @abc.abstractmethod
    def make_evaluation_env(self, num_envs: int) -> "HostVectorEnv":
        """Returns another batch of the same env, which shares no state with this one."""

    # A batch that can do without the methods below inherits them.

    def launch(self) -> None:  # noqa: B027
        """Begins any slow start-up in the background, and returns at once."""

    def open(self) -> None:  # noqa: B027
        """Makes the envs now and not at their first use, so that a failure shows at once."""

    def set_lesson(self, lesson: int) -> None:  # noqa: B027
        """Sets the curriculum's lesson for episodes that start from here on. It counts from 1; 0 is none."""

    def pause(self, rows: np.ndarray) -> None:  # noqa: B027
        """Allows `step` to skip the envs where `rows`, which nobody reads until a reset or restart."""

    def cut(self, rows: np.ndarray) -> None:
        """Sets `episode_metrics` to those of the running episodes where `rows`, which are not played on."""
        self.episode_metrics = ()

    def start_half(self, half: int) -> None:
        """Begins a `step` of the envs in `halves[half]`, and returns at once.

        The halves take turns, from half 0, and each is finished before it starts again. Until then its rows
        of `buffers` must be left alone. Other methods need both finished, after equally many steps.
        """
        raise NotImplementedError

    def finish_half(self) -> None:
        """Waits for the half that was started first of those under way, and sets `episode_metrics`."""
        raise NotImplementedError

    def state_dict(self) -> StateDict:
        """Returns what a checkpoint needs to restore the running episodes, or nothing if they cannot be.

        Later steps do not change the arrays. Training calls this after every rollout, so it must be cheap.
        """
        return {}

    def merge_state_dicts(self, parts: Sequence[StateDict]) -> StateDict:
        """Joins the `state_dict` of each host's batch. By default, arrays lead with the env axis."""
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def load_state_dict(self, saved: StateDict, seed: int) -> np.ndarray:
        """Restores the running episodes, and returns in which envs it could: bool `[envs]`.

        The caller restarts the others. On several hosts, `saved` is the merged state of all. If it is of no
        use, as after the run has changed its kind of env, the episodes are those of `seed`.
        """
        self.reset(seed)
        return np.zeros(self.num_envs, bool)

    def close(self) -> None:  # noqa: B027
        """Frees the envs and any processes. It may be called at any time, and more than once."""


def episode_seed(seed: int | np.ndarray, episode: int | np.ndarray) -> np.ndarray:
    """Returns the seed that a host env is reset with for episode number `episode` of `seed`."""
    return (np.asarray(seed, np.int64) + episode) % 2**31  # every library takes a seed below this
