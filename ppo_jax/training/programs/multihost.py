"""One run on several processes of `jax.distributed`.

Process 0 leads: it runs the ordinary trainer, holds the run's directory and makes every decision. Before each
thing that takes all devices it tells the others, who do the same thing and nothing else. They answer in the
same exchange, which is how a signal or an error of theirs reaches it.
"""

import dataclasses
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.ppo import PPO, Metrics
from ppo_jax.cli import common
from ppo_jax.config.schema import Config
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.policy.policy import Weights
from ppo_jax.run.callbacks import Result
from ppo_jax.run.checkpoints import Arrays
from ppo_jax.run.index import Checkpoint
from ppo_jax.training import messages
from ppo_jax.training.build import Assembly
from ppo_jax.training.outputs import CallbackList
from ppo_jax.training.programs.base import CompileJob, ProgramSpec, TrainProgram
from ppo_jax.training.resume import ResumePlan
from ppo_jax.training.signals import Signals
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import World
from ppo_jax.utils import devices
from ppo_jax.utils.console import muted, warn

_SHORT = 256  # bytes; a message that fits takes one exchange


def is_active() -> bool:
    if not jax.distributed.is_initialized():
        return False
    devices.prepare()
    return jax.process_count() > 1


def _kernels(ppo: PPO) -> dict[str, str]:
    return {name: learner.backend.name for name, learner in ppo.learners.items()}


def _other_kernels(here: dict[str, str], leaders: dict[str, str]) -> str | None:
    """Returns an error unless this process runs the same program as process 0."""
    for name in here:
        if here[name] != leaders[name]:
            return (
                f"it took the {here[name]} kernels, and process 0 the {leaders[name]} kernels. "
                "Set all hosts up alike, or add kernels=xla."
            )
    return None


class _Member(Venue):
    impatient = False

    def __init__(self, hooks: CallbackList, signals: Signals) -> None:
        self._hooks, self._signals = hooks, signals
        self._broken: TrainingError | None = None

    def gather(self, message: Any) -> list[Any]:
        if isinstance(message, dict) and any(isinstance(x, np.ndarray) for x in message.values()):
            np.savez(file := io.BytesIO(), **message)
            own = file.getvalue()
        else:
            own = json.dumps(message).encode()
        own = len(own).to_bytes(8) + own
        parts = self._exchange(own, _SHORT)
        if (longest := 8 + max(int.from_bytes(part[:8]) for part in parts)) > _SHORT:
            parts = self._exchange(own, 1 << longest.bit_length())  # few sizes, since each is compiled
        bodies = (part[8 : 8 + int.from_bytes(part[:8])] for part in parts)
        return [dict(np.load(io.BytesIO(x))) if x.startswith(b"PK") else json.loads(x) for x in bodies]

    def _exchange(self, own: bytes, size: int) -> list[bytes]:
        if self._broken:
            raise self._broken
        try:
            rows = multihost_utils.process_allgather(np.frombuffer(own[:size].ljust(size), np.uint8))
        except (RuntimeError, ValueError) as error:
            raise self._break(error) from None
        return [row.tobytes() for row in rows]

    def _break(self, error: Exception) -> TrainingError:
        cause = str(error).strip().partition("\n")[0][:200]
        self._broken = TrainingError(f"Another process of this run is gone ({cause}). Rerun on all hosts.")
        common.lost_a_host.set()
        return self._broken


class Leader(_Member):
    def __init__(self, hooks: CallbackList, signals: Signals) -> None:
        super().__init__(hooks, signals)
        self._warned: set[str] = set()

    def order(self, name: str, **details: Any) -> None:
        """Nobody carries it out if anyone has an error to report."""
        answers = dict(enumerate(self.gather({"order": name, **details})[1:], 1))
        for process, answer in answers.items():
            self._signals.relay(answer["signal"])
            if answer["stop"]:
                self._hooks.request(answer["stop"])
            for text in (text for text in answer["warnings"] if text not in self._warned):
                self._warned.add(text)
                warn(f"Process {process}: {text}")
        for process, answer in answers.items():
            if answer["error"] and name != "end":
                raise TrainingError(f"Process {process} failed: {answer['error']}")

    def open(self, source: EnvSource, plan: ResumePlan) -> World:
        paths = {
            key: c and str(c.path.absolute())
            for key, c in {"start": plan.start, "init_checkpoint": plan.init_checkpoint}.items()
        }
        self.order("prepare", settings=plan.config.model_dump(), paths=paths)
        return super().open(source, plan)

    def program(self, world: World, setup: ProgramSpec) -> TrainProgram:
        return _Led(world.program(setup), self, _kernels(setup.ppo))

    def close(self, outcome: Result | BaseException) -> None:
        if isinstance(outcome, Result):
            details = {"result": json.loads(json.dumps(dataclasses.asdict(outcome), default=str))}
        else:
            details = {"cause": messages.cause(outcome), "bad_input": isinstance(outcome, UsageError)}
        try:
            self.order("end", signal=self._signals.cause, **details)
        except TrainingError:
            if isinstance(outcome, Result | jax.errors.JaxRuntimeError):  # else the first failure says more
                raise


class _Led:
    """Process 0's program. Evaluating takes no other process."""

    def __init__(self, program: TrainProgram, leader: Leader, kernels: dict[str, str]) -> None:
        self._program, self._leader, self.asynchronous = program, leader, program.asynchronous
        self._kernels, self.iteration = kernels, 0

    def _begin(self) -> None:
        self._leader.order("compare", kernels=self._kernels)
        self._leader.order("begin")

    def check(self, saved: Arrays) -> None:
        self._program.check(saved)

    def lower(self, fresh: bool) -> list[CompileJob]:
        return self._program.lower(fresh)

    def start(self, weights: Mapping[str, Weights]) -> None:
        self._begin()
        self._program.start(weights)

    def restore(self, saved: Arrays) -> None:
        self._begin()
        self._program.restore(saved)
        self.iteration = self._program.iteration

    def advance(self, count: int) -> Metrics:
        self._leader.order("advance", count=count)
        report = self._program.advance(count)
        self.iteration = self._program.iteration
        return report

    def snapshot(self) -> Mapping[str, Any]:
        self._leader.order("snapshot")
        return self._program.snapshot()

    def evaluate(self) -> dict[str, EpisodeStats]:
        return self._program.evaluate()

    def close(self) -> None:
        self._program.close()


class Follower(_Member):
    """Prints nothing, and ends as the leader does."""

    def follow(self, source: EnvSource) -> Result:
        warnings: list[str] = []
        error, assembly = None, None
        with muted(warnings.append):
            try:
                while True:
                    own = {"signal": self._signals.cause, "stop": self._hooks.stop, "error": error}
                    order, *answers = self.gather(own | {"warnings": [warnings.pop(0) for _ in warnings[:]]})
                    error = None
                    if order["order"] == "end":
                        return self._end(order)
                    if any(answer["error"] for answer in answers):
                        continue
                    if assembly and order["order"] == "compare":
                        error = _other_kernels(_kernels(assembly.ppo), order["kernels"])
                        continue
                    if assembly:
                        self._obey(order, assembly)
                        continue
                    try:
                        assembly = self._prepare(order, source)
                    except Exception as failure:
                        error = messages.cause(failure)
            finally:
                if assembly:
                    assembly.program.close()

    def _prepare(self, order: Mapping[str, Any], source: EnvSource) -> Assembly:
        paths = {key: Path(path) for key, path in order["paths"].items() if path}
        for path in paths.values():
            if not path.exists():
                raise TrainingError(
                    f"it does not see {path}. Keep the run on a file system that all hosts share"
                )
        opened: dict[str, Any] = {key: Checkpoint.open(path) for key, path in paths.items()}
        plan = ResumePlan(Config(**order["settings"]), **opened)
        assembly = Assembly(self.open(source, plan), plan, self)
        assembly.compile(give_up=lambda: False)
        return assembly

    def _obey(self, order: Mapping[str, Any], assembly: Assembly) -> None:
        try:
            if order["order"] == "begin":
                assembly.begin()
            elif order["order"] == "advance":
                assembly.program.advance(order["count"])
            else:
                assembly.program.snapshot()
        except TrainingError:  # an env's, which the leader has raised too
            if self._broken:
                raise
        except jax.errors.JaxRuntimeError as error:
            raise self._break(error) from None

    def _end(self, order: Mapping[str, Any]) -> Result:
        self._signals.relay(order["signal"])
        if result := order.get("result"):
            return Result(**result | {key: result[key] and Path(result[key]) for key in ("run_dir", "model")})
        error = (UsageError if order["bad_input"] else TrainingError)(order["cause"])
        error.already_told = True
        raise error
