"""Defines what the two layouts of a rollout have in common."""

import abc
from collections.abc import Mapping
from typing import Any

from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.state import TrainState
from ppo_jax.algo.trajectory import Rollout
from ppo_jax.envs.behaviors import Observation
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.training.programs.base import TrainingSetup
from ppo_jax.training.programs.host.actor import Act, HostActor
from ppo_jax.training.programs.host.episodes import TrainingEpisodes
from ppo_jax.training.programs.host.metrics import HostEnvMetrics
from ppo_jax.training.programs.host.opponents import Opponents


class Collector(abc.ABC):
    """Plays a rollout in the env, and holds it in numpy arrays until the update has read them.

    Attributes:
        episodes: Follows the episodes of training, where something needs their scores.
    """

    episodes: TrainingEpisodes | None = None

    def __init__(
        self,
        setup: TrainingSetup,
        env: HostEnv,
        actors: Mapping[str, HostActor],
        metrics: HostEnvMetrics,
        opponents: Opponents | None,
    ) -> None:
        self._ppo, self._config, self._env = setup.ppo, setup.config, env
        self._actors, self._metrics, self._opponents = actors, metrics, opponents

    @abc.abstractmethod
    def observations(self) -> dict[str, Observation]:
        """Returns what `TrainState.agents` is to hold of the agents as they are now."""

    @abc.abstractmethod
    def draw(self, state: TrainState, traced: TracedInputs) -> tuple[Any, Any, Any]:
        """Returns what `collect` needs of the state: `[steps, agents]`, `[agents]` and the rest. Traced."""

    @abc.abstractmethod
    def collect(self, acts: Mapping[str, Act], drawn: Any, iteration: int) -> None:
        """Plays a rollout, and tells the metrics of its episodes."""

    @abc.abstractmethod
    def experience(self) -> Any:
        """Returns the last rollout as a pytree, with the agents on each array's second axis."""

    @abc.abstractmethod
    def rollouts(
        self, state: TrainState, traced: TracedInputs, experience: Any
    ) -> tuple[TrainState, dict[str, Rollout]]:
        """Returns the state after the rollout, and each behavior's experience. It is traced."""

    def observe(self, step: int) -> None:
        """Shows the env's last report to all that follow it. `step` is -1 after a reset."""
        self._metrics.add_step(step, self._env)
        ended = self.episodes.end() if self.episodes else {}
        if self._opponents:
            self._opponents.observe(step, self._env.buffers, ended)
        if self.episodes:
            self.episodes.begin(self._opponents)
