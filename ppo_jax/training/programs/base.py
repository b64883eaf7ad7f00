"""Defines the interface between the training loop and a compiled program, and compiles one."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ppo_jax.algo.hyperparams import TracedInputs
from ppo_jax.algo.metrics import Metrics
from ppo_jax.algo.ppo import PPO
from ppo_jax.algo.self_play.hook import SelfPlay
from ppo_jax.algo.warm_up import Growth
from ppo_jax.config.schema import Config
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.errors import TrainingError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.policy.policy import Weights
from ppo_jax.run.scoring import Round
from ppo_jax.spaces import Arrays
from ppo_jax.training import memory, signals
from ppo_jax.training.mesh import EnvMesh
from ppo_jax.utils.kept import Kept

CompileJob = Callable[[], None]
AllGather = Callable[[Any], list[Any]]
T = TypeVar("T")
Snapshot = Mapping[str, Any]  # named arrays, which may still be on the device


@dataclass(frozen=True)
class TrainingSetup:
    """What all runs of one program have in common. `build_training` makes it.

    Attributes:
        config, traced: Those of the first run, resolved. The others differ only in what is traced.
        self_play: That hook of `ppo`, if it has one.
        mesh: The devices that share one run's envs.
        exporters: By behavior.
        compiler_options: XLA's options for all that is compiled.
        vmapped_runs: The number of runs if they are vmapped, as a sweep's are; None for a single run.
        all_gather: Called by every process with JSON data or a dict of arrays, it returns that of each.
        kept: What earlier starts have traced of this very program.
    """

    config: Config
    env: JaxEnv | HostEnv
    ppo: PPO
    self_play: SelfPlay | None
    traced: TracedInputs
    mesh: EnvMesh
    exporters: Mapping[str, OnnxExporter]
    compiler_options: dict[str, Any]
    vmapped_runs: int | None
    all_gather: AllGather
    kept: Kept

    @property
    def two_sided(self) -> str | None:
        """The behavior that plays against itself, if one does."""
        return self.self_play.sides.two_sided if self.self_play else None

    def each_side(self, play: Callable[[tuple[str, ...]], Mapping[str, T]]) -> dict[str, T]:
        """Returns each behavior's result of `play`, which is told the behaviors that are to act at random.

        In self-play between behaviors, each side meets a random one. Against each other they stay level.
        """
        if not self.self_play or self.two_sided:
            return dict(play(()))
        first, second = self.self_play.sides
        of_second = play(first)
        return {name: of_second[name] if name in second else x for name, x in play(second).items()}

    @property
    def plays_the_pool(self) -> bool:
        """Whether games against self-play's pool rank the checkpoints."""
        return bool(self.config.eval.enabled and self.self_play and self.self_play.settings.best_by_pool)

    def backend_names(self) -> dict[str, str]:
        """Returns the name of each behavior's backend."""
        return {name: learner.backend.name for name, learner in self.ppo.learners.items()}

    def compile(self, lowered: Any, check_memory: bool = False) -> Any:
        """Compiles a lowered function. With `check_memory`, one that cannot fit on the device is refused."""
        compiled = lowered.compile(self.compiler_options)
        if check_memory:
            memory.check_compiled(compiled, self.config)
        return compiled


class BehaviorAppeared(TrainingError):
    """Raised by `advance` for a behavior or a group that the program has no place for.

    The run is saved, and gets a new program.
    """


class RunStart(NamedTuple):
    """What one run brings to a program, to begin or to continue."""

    config: Config  # resolved
    env_metadata: Mapping[str, object]  # with this run's `env.params`
    seed: np.uint32
    traced: TracedInputs
    saved: Arrays | None  # the arrays of the checkpoint to continue; None to begin at step 0
    weights: dict[str, Weights]  # at step 0, for the behaviors that do not begin with random ones
    growth: dict[str, Growth]  # for the same behaviors
    notes: Sequence[str] = ()  # on those weights, for the user


class Match(NamedTuple):
    """Says who plays `eval.episodes` episodes. The opponent samples its actions."""

    weights: Mapping[str, Weights]  # by behavior
    sampled: frozenset[str]  # the behaviors whose actions are sampled
    opponent: Weights | None  # for the other side of a behavior that plays against itself
    seed: int


class TrainProgram(Protocol):
    """Holds the state of one or more runs on the device, and advances them together.

    Its methods return a result for each run. Arrays in those may still be on their way from the device.

    Attributes:
        asynchronous: Whether `advance` returns before its work is done.
        max_iterations: The most that one call of `advance` takes.
        is_scored_by_training: Once it is loaded, whether `evaluate` gives episodes of training.
    """

    asynchronous: bool
    max_iterations: int
    is_scored_by_training: bool

    def check(self, saved: Arrays) -> None:
        """Raises `Mismatch` unless a checkpoint's arrays fit."""

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        """Traces all that training will need, and returns the jobs that compile it, on any threads.

        Args:
            needs_init: Whether any run begins at step 0.
        """

    def load(self, starts: Sequence[RunStart | None]) -> None:
        """Gives the compiled program the state of each run. None stands for a run that does not train."""

    def advance(self, iterations: int) -> Sequence[Metrics]:
        """Dispatches so many iterations. If it raises, as `Interrupted` too, it has dispatched none."""

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        """Returns a copy of the whole state, as named arrays."""

    def evaluate(self, which: Round, sampled: frozenset[str]) -> Sequence[dict[str, EpisodeStats]]:
        """Plays a round of an evaluation with the present weights, calling `interrupts.check` often.

        Args:
            sampled: The behaviors that sample their actions. The others take the most likely ones.
        """

    def play(self, run: int, match: Match) -> dict[str, EpisodeStats]:
        """Plays a match in one run's env of evaluations, unless it `is_scored_by_training`."""

    def close(self) -> None:
        """Frees whatever it holds."""


def run_compile_jobs(jobs: Sequence[CompileJob], give_up: Callable[[], object] = lambda: False) -> bool:
    """Compiles on other threads, so that this one handles signals. Returns False if it gave up waiting."""
    # A compilation cannot be cancelled, and at exit Python would wait for its thread.
    signals.skip_exit_handlers.set()
    pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="ppo_jax compiler")
    waiting = {pool.submit(job) for job in jobs}
    pool.shutdown(wait=False)
    while waiting:
        if give_up():
            return False
        done, waiting = concurrent.futures.wait(waiting, timeout=0.05)
        for job in done:
            job.result()
    signals.skip_exit_handlers.clear()
    return True
