"""Runs one run on several processes of `jax.distributed`.

Process 0 is the leader: it runs the ordinary trainer, holds the run's directory and makes every decision.
Before each call that takes all devices it broadcasts a command, and the followers make the same call and no
other. They answer in the same exchange, which is how a signal or an error of theirs reaches the leader.
"""

import contextlib
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic
from jax.experimental import multihost_utils

from ppo_jax.algo.metrics import Metrics
from ppo_jax.config.schema import Config
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.run.callbacks import Result
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.scoring import Round
from ppo_jax.spaces import Arrays
from ppo_jax.training import failure
from ppo_jax.training.builder import Builder, prepare_run
from ppo_jax.training.limits import Stop
from ppo_jax.training.plan import RunPlan
from ppo_jax.training.programs.base import (
    CompileJob,
    Match,
    RunStart,
    TrainingSetup,
    TrainProgram,
    run_compile_jobs,
)
from ppo_jax.training.signals import Signals, skip_exit_handlers
from ppo_jax.utils import devices, interrupts
from ppo_jax.utils.console import muted, warn

_SHORT_MESSAGE = 256  # bytes; a message that fits takes one exchange


def is_active() -> bool:
    """Returns whether this process is one of several."""
    if not jax.distributed.is_initialized():
        return False
    devices.prepare()
    return jax.process_count() > 1


class _Process:
    """One process's end of the exchange of messages among all."""

    def __init__(self, stop: Stop, signals: Signals) -> None:
        self._stop, self._signals = stop, signals
        self._disconnected: TrainingError | None = None

    def all_gather(self, message: Any) -> list[Any]:
        """Sends JSON data or a dict of arrays, and returns what each process has sent."""
        if isinstance(message, dict) and any(isinstance(x, np.ndarray) for x in message.values()):
            np.savez(file := io.BytesIO(), **message)
            body = file.getvalue()
        else:
            body = json.dumps(message).encode()
        packet = len(body).to_bytes(8) + body
        packets = self._exchange(packet, _SHORT_MESSAGE)
        if (longest := 8 + max(int.from_bytes(x[:8]) for x in packets)) > _SHORT_MESSAGE:
            packets = self._exchange(packet, 1 << longest.bit_length())  # few sizes, since each is compiled
        bodies = (x[8 : 8 + int.from_bytes(x[:8])] for x in packets)
        return [dict(np.load(io.BytesIO(x))) if x.startswith(b"PK") else json.loads(x) for x in bodies]

    def _exchange(self, packet: bytes, size: int) -> list[bytes]:
        if self._disconnected:
            raise self._disconnected
        try:
            rows = multihost_utils.process_allgather(np.frombuffer(packet[:size].ljust(size), np.uint8))
        except (RuntimeError, ValueError) as error:
            raise self._disconnect(error) from None
        return [row.tobytes() for row in rows]

    def _disconnect(self, error: Exception) -> TrainingError:
        cause = str(error).strip().partition("\n")[0][:200]
        self._disconnected = TrainingError(
            f"Another process of this run is gone ({cause}). Rerun on all hosts."
        )
        skip_exit_handlers.set()  # jax's would wait for that process
        return self._disconnected


class Leader(_Process):
    """Process 0's link to the followers."""

    def __init__(self, stop: Stop, signals: Signals) -> None:
        super().__init__(stop, signals)
        self._warned: set[str] = set()

    def broadcast(self, command: str, **arguments: Any) -> None:
        """Sends a command, and handles the answers. If any holds an error, no process executes it."""
        answers = dict(enumerate(self.all_gather({"command": command, **arguments})[1:], 1))
        for process, answer in answers.items():
            self._signals.relay(answer["signal"])
            if answer["stop"]:
                self._stop.request(answer["stop"])
            for text in (text for text in answer["warnings"] if text not in self._warned):
                self._warned.add(text)
                warn(f"Process {process}: {text}")
        for process, answer in answers.items():
            if answer["error"] and command != "end":
                raise TrainingError(f"Process {process} failed: {answer['error']}")

    def end(self, outcome: Result | BaseException) -> None:
        """Has the followers return the same result, or raise the same error."""
        if isinstance(outcome, Result):
            arguments = {"result": json.loads(json.dumps(dataclasses.asdict(outcome), default=str))}
        else:
            arguments = {"cause": failure.cause(outcome), "bad_input": isinstance(outcome, UsageError)}
        try:
            self.broadcast("end", signal=self._signals.cause, **arguments)
        except TrainingError:
            if isinstance(outcome, Result | jax.errors.JaxRuntimeError):  # else the first failure says more
                raise


class LeadingBuilder(Builder):
    """Builds the leader's program, and has the followers build and compile the same one."""

    may_be_cut_short = False  # the followers would wait for this process

    def __init__(self, source: EnvSource, leader: Leader) -> None:
        super().__init__(source, all_gather=leader.all_gather)
        self._leader = leader

    def build(self, plan: RunPlan) -> tuple[TrainingSetup, TrainProgram]:
        sources = {"start": plan.start, "init_checkpoint": plan.init_checkpoint}
        paths = {key: str(checkpoint.path.absolute()) for key, checkpoint in sources.items() if checkpoint}
        self._leader.broadcast("prepare", settings=plan.config.model_dump(exclude_unset=True), paths=paths)
        setup, program = super().build(plan)
        return setup, MultiHostProgram(program, self._leader, setup.backend_names())


class MultiHostProgram(TrainProgram):
    """Wraps the leader's program, and broadcasts each call that takes all devices."""

    def __init__(self, program: TrainProgram, leader: Leader, backend_names: dict[str, str]) -> None:
        self._program, self._leader, self._backend_names = program, leader, backend_names
        self.asynchronous, self.max_iterations = program.asynchronous, program.max_iterations
        self.is_scored_by_training = False

    def check(self, saved: Arrays) -> None:
        self._program.check(saved)

    def compile_jobs(self, needs_init: bool) -> list[CompileJob]:
        return self._program.compile_jobs(needs_init)

    def load(self, starts: Sequence[RunStart | None]) -> None:
        self._leader.broadcast("compare", backends=self._backend_names)
        self._leader.broadcast("load")
        with interrupts.interruptible(None):  # the followers would wait for this process
            self._program.load(starts)
        self.is_scored_by_training = self._program.is_scored_by_training

    def advance(self, iterations: int) -> Sequence[Metrics]:
        self._leader.broadcast("advance", iterations=iterations)
        with interrupts.interruptible(None):
            return self._program.advance(iterations)

    def snapshot(self) -> Sequence[Mapping[str, Any]]:
        self._leader.broadcast("snapshot")
        return self._program.snapshot()

    def evaluate(self, which: Round, sampled: frozenset[str]) -> Sequence[dict[str, EpisodeStats]]:
        return self._program.evaluate(which, sampled)

    def play(self, run: int, match: Match) -> dict[str, EpisodeStats]:
        return self._program.play(run, match)

    def close(self) -> None:
        self._program.close()


class _Replica(NamedTuple):
    """A follower's copy of the program."""

    program: TrainProgram
    backend_names: dict[str, str]
    starts: list[RunStart]  # emptied once loaded, since it may hold a whole checkpoint


class Follower(_Process):
    """Any process but the first. It prints nothing, and ends as the leader does."""

    def follow(self, source: EnvSource) -> Result:
        """Executes the leader's commands until the run ends."""
        warnings: list[str] = []
        error, replica = None, None
        with (
            muted(warnings.append),
            contextlib.closing(Builder(source, all_gather=self.all_gather)) as builder,
        ):
            while True:
                new_warnings = [warnings.pop(0) for _ in range(len(warnings))]
                status = {"signal": self._signals.cause, "stop": self._stop.status}
                message, *answers = self.all_gather(status | {"error": error, "warnings": new_warnings})
                error = None
                if message["command"] == "end":
                    return self._end(message)
                if any(answer["error"] for answer in answers):
                    continue
                if replica:
                    error = self._execute(message, replica)
                    continue
                try:
                    replica = self._prepare(message, builder)
                except Exception as raised:
                    error = failure.cause(raised)

    def _prepare(self, message: Mapping[str, Any], builder: Builder) -> _Replica:
        opened: dict[str, Any] = {}
        for key, path in message["paths"].items():
            if not Path(path).exists():
                raise TrainingError(
                    f"it does not see {path}. Keep the run on a file system that all hosts share"
                )
            opened[key] = Checkpoint.open(Path(path))
        plan = RunPlan(Config(**message["settings"]), **opened)
        setup, program = builder.build(plan)
        start = prepare_run(setup, program, plan)
        run_compile_jobs(program.compile_jobs(needs_init=start.saved is None))
        return _Replica(program, setup.backend_names(), [start])

    def _execute(self, message: Mapping[str, Any], replica: _Replica) -> str | None:
        """Executes a command. Returns an error that the leader has yet to hear of."""
        try:
            match message["command"]:
                case "compare":
                    return _backend_difference(replica.backend_names, message["backends"])
                case "load":
                    replica.program.load([replica.starts.pop()])
                case "advance":
                    replica.program.advance(message["iterations"])
                case "snapshot":
                    replica.program.snapshot()
        except TrainingError:  # an env's, which the leader has raised too
            if self._disconnected:
                raise
        except jax.errors.JaxRuntimeError as error:
            raise self._disconnect(error) from None
        return None

    def _end(self, message: Mapping[str, Any]) -> Result:
        self._signals.relay(message["signal"])
        if result := message.get("result"):
            return pydantic.TypeAdapter(Result).validate_python(result)
        error = (UsageError if message["bad_input"] else TrainingError)(message["cause"])
        error.already_told = True
        raise error


def _backend_difference(followers: Mapping[str, str], leaders: Mapping[str, str]) -> str | None:
    """Returns an error unless a follower runs the same backends as the leader."""
    for behavior, name in followers.items():
        if name != leaders[behavior]:
            return (
                f"it took the {name} kernels, and process 0 the {leaders[behavior]} kernels. "
                "Set all hosts up alike, or add kernels=xla."
            )
    return None
