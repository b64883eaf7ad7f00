"""Counts a run's faults and undone updates, tells of the first of each, and stops the run at too many."""

import shlex
from pathlib import Path

import numpy as np

from ppo_jax.algo.metrics import NAN_SOURCES
from ppo_jax.config.schema import Config
from ppo_jax.envs.batch import FAULT_MARKS
from ppo_jax.envs.faults import FILE, GOING_ON, EnvFailed, Fault, FaultRate, joined
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import Diverged
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import Row
from ppo_jax.run.timeline import Timeline
from ppo_jax.training.rows import HostMetrics
from ppo_jax.utils import files, variables
from ppo_jax.utils.console import info, warn

MAX_UNDONE = 5  # updates in a row

_ADVICE = {
    "rewards": "They come from a reward signal: look for a division by zero or an overflow in it.",
    "normalizer statistics": "The env's observations or rewards are too large for float32: scale them down.",
}
_DIVERGED = (
    "Lower ppo.learning_rate, turn on ppo.max_grad_norm and the normalizers, or look for a huge reward."
)


class FaultLog:
    """Follows the iterations of one run. A host env tells of its faults itself, and stops at too many.

    Attributes:
        env_faults, undone_updates: Since the run began.
    """

    def __init__(self, run_dir: Path, config: Config, env: EnvInfo, start: Checkpoint | None) -> None:
        assert config.env.num_envs
        self._run_dir, self._env, self._num_envs = run_dir, env, config.env.num_envs
        self._timeline, self._start_step = Timeline.of(config, start), start.step if start else 0
        self.env_faults = start.record.env_faults if start else 0
        self.undone_updates = start.record.undone_updates if start else 0
        self._rate = FaultRate(config.env.max_fault_rate)
        self._first: Fault | None = None
        self._failure: EnvFailed | None = None
        self._undone_in_a_row, self._has_told_of_undoing = 0, False

    def add(self, metrics: HostMetrics, index: int, iteration: int) -> None:
        """Counts the iteration at `index` of a dispatch. It raises `Diverged` at too many undone updates."""
        behavior, code = metrics.undone(index)
        self._undone_in_a_row = self._undone_in_a_row + 1 if code else 0
        if code:
            self._add_undone(behavior, str(NAN_SOURCES[code]), self._timeline.step(iteration))
        faulted, sound = metrics.fault_counts[index].tolist()
        self.env_faults += faulted
        self._rate.add_sound(sound)
        if faulted and not self._first:
            self._first = self._describe_first(metrics, iteration)
        # An action that is NaN is the policy's fault, whatever the env makes of it.
        is_judged = faulted and self._env.traceable and NAN_SOURCES[code] != "actions" and not self._failure
        if is_judged and (reason := self._rate.add(faulted, faulted, self._num_envs)):
            assert self._first
            self._failure = EnvFailed(joined(self._first.cause, reason), self._first)

    def row(self) -> Row:
        return {"env_faults": self.env_faults, "undone_updates": self.undone_updates}

    def check(self) -> None:
        """Raises if the env has had too many faults. No fault has reached the state, so that may be saved."""
        if self._failure:
            raise self._failure

    def _add_undone(self, behavior: str | None, source: str, step: int) -> None:
        self.undone_updates += 1
        whose = f" of behavior {behavior}" if behavior else ""
        text = f"NaN or infinity appeared in the {source}{whose}, in the iteration that ends at step {step:,}"
        if self._undone_in_a_row >= MAX_UNDONE:
            raise Diverged(f"{text} and in the {MAX_UNDONE - 1} before it. {_ADVICE.get(source, _DIVERGED)}")
        if not self._has_told_of_undoing:
            self._has_told_of_undoing = True
            warn(
                f"{text}. That update is undone. Later ones are only counted, and "
                f"{MAX_UNDONE} in a row stop the run. {_ADVICE.get(source, _DIVERGED)}"
            )

    def _describe_first(self, metrics: HostMetrics, iteration: int) -> Fault:
        arrays, step = metrics.first_fault(), self._timeline.step(iteration)
        if self._env.traceable:
            what = next(x for x, mark in FAULT_MARKS.items() if np.array_equal(mark, arrays["mark"], True))
            step = self._timeline.step(iteration - 1) + self._num_envs * int(arrays["step"] + 1)
            place = f"in env {arrays['env']} at step {step:,}"
            cause = f"{self._env.label} gave {what} that is NaN or infinite, {place}"
            fault = Fault(cause, arrays)
            if not self._rate.limit:
                return fault  # it is told of, and saved, as the run's failure
            warn(joined(cause, GOING_ON))
        else:
            fault = Fault.from_arrays(arrays)
        info(f"The run had its fault by step {step:,}. {save(self._run_dir, fault, self._start_step)}")
        return fault


@files.writing_the_run()
def save(run_dir: Path, fault: Fault, start_step: int) -> str:
    """Writes a fault into its run, and returns a sentence that says so.

    Args:
        start_step: That at which this start of the trainer began, from which a game takes its seed.
    """
    fault = Fault(variables.hidden(fault.cause), fault.replay)
    with files.publishing(run_dir / FILE) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, start_step=start_step, **fault.to_arrays())
    if not fault.replay:
        return f"Its cause is in {run_dir / FILE}. It came too long after the env's reset to be replayed."
    return f"To see it again, run: ppo-jax replay {shlex.quote(str(run_dir))}"
