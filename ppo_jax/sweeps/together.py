"""Training many runs at once: those of the same shapes share one program."""

import copy
import json
import math
import os
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppo_jax.algo.hyperparams import Hyperparams
from ppo_jax.config.resolve import MAX_RUNS
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import Diverged, UsageError
from ppo_jax.loggers.progress import Progress
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.run.directory import PathLike
from ppo_jax.run.logs import last_return
from ppo_jax.run.timeline import Timeline, why_finished
from ppo_jax.training import features
from ppo_jax.training.build import make_policies, resolved
from ppo_jax.training.outputs import CallbackList
from ppo_jax.training.programs import multihost
from ppo_jax.training.request import RunRequest
from ppo_jax.training.resume import make_plan
from ppo_jax.training.signals import Signals
from ppo_jax.training.start import Limits, Start
from ppo_jax.training.troupe import Seat, Troupe
from ppo_jax.training.venue import Venue
from ppo_jax.training.world import JaxWorld, World, open_world
from ppo_jax.utils import devices, imports
from ppo_jax.utils.collectives import SINGLE_DEVICE
from ppo_jax.utils.console import info, muted, warn

MAX_TOGETHER = 64  # each has three threads and a few open files

_TRACED = ("seed", "total_steps", "env.params.", "checkpoint.", "logging.", "eval.every_steps")


@dataclass
class _Member(Callback):
    request: RunRequest
    world: World
    total_steps: int
    step: int
    is_finished: bool
    episode_return: float | None = None
    result: Result | None = None
    error: BaseException | None = None
    hooks: CallbackList = field(init=False)

    def __post_init__(self) -> None:
        self.hooks = CallbackList([self])

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self.step = row["step"]
        self.episode_return = (
            found if (found := last_return([dict(row)])) is not None else self.episode_return
        )

    def on_end(self, result: Result) -> None:
        self.result = result

    def outcome(self) -> Result:
        status = "failed" if self.error else self.hooks.stop or "stopped"
        return self.result or Result(status, self.step, self.request.run_dir, None, None)


def train_together(
    runs: Mapping[Any, Config],
    env: Any = None,
    *,
    init_from: PathLike | None = None,
    allow_changes: bool = False,
    time_limit: float | str | None = None,
    stop_at_step: int | None = None,
) -> list[Result]:
    """Trains or continues a run in each directory, and returns their results in order.

    Runs that differ only in their seed, `total_steps`, `env.params` and the numbers of `ppo` that set no
    shape are one vmapped program. Other groups follow one after another, as do runs of a Gymnasium env. A run
    that diverges gets the status `failed`. Any other failure is raised, once all the others have ended.

    Args:
        runs: A config for each run directory.
        env: As for `Trainer`, like the other arguments.
    """
    imports.stop_if_importing()
    limits = Limits.of(stop_at_step, time_limit)
    if not isinstance(runs, Mapping) or not 1 <= len(runs) <= MAX_RUNS:
        raise UsageError(f"Give a dict of 1 to {MAX_RUNS:,} configs, by run directory.")
    if len({os.path.realpath(os.path.expanduser(path)) for path in runs}) < len(runs):
        raise UsageError("Two of the runs have the same directory. Give each its own.")
    if multihost.is_active():
        raise UsageError("Seeds and sweeps run in one process. Start a separate one on each host.")
    devices.prepare()
    groups: dict[str, list[_Member]] = {}
    members, worlds = [], dict[str, World]()
    for path, config in runs.items():
        member, shape = _member(RunRequest.of(env, config, path, init_from, None, allow_changes), worlds)
        members.append(member)
        groups.setdefault(str(path) if member.world.on_host else shape, []).append(member)
    batches = [
        group[i : i + MAX_TOGETHER] for group in groups.values() for i in range(0, len(group), MAX_TOGETHER)
    ]
    info(
        f"Training {len(members)} runs in {len(batches)} program{'s' * (len(batches) > 1)}, "
        f"on {devices.describe()}."
    )

    def heard(signal: Any) -> None:
        for member in members:
            member.hooks.request("interrupted")
        warn(f"{signal.name}: saving and exporting. A second signal exits at once.")

    warned: set[str] = set()
    with Signals(heard) as signals:
        for batch in batches:
            if signals.received:
                break
            if time.monotonic() < limits.deadline or all(member.is_finished for member in batch):
                _train(batch, limits, warned)
            for member in batch:
                member.hooks.request("time_limit")
    signals.pass_on()
    if errors := [m.error for m in members if m.error and not isinstance(m.error, Diverged)]:
        raise errors[0]
    return [member.outcome() for member in members]


def _member(request: RunRequest, worlds: dict[str, World]) -> tuple[_Member, str]:
    """Also returns what it shares with all that can be in its program. Most bad input shows here."""
    plan = make_plan(request)
    config = plan.config
    kind = json.dumps(
        config.model_dump(include={"env", "curriculum", "self_play"}, exclude={"env": {"params"}})
    )
    if kind not in worlds or worlds[kind].on_host:
        worlds[kind] = open_world(request.env, config)
    if isinstance(world := copy.copy(worlds[kind]), JaxWorld):
        world.params = resolve_params(world.fixed.env, config.env.params)
    config = resolved(world, config, make_policies(world, config))
    features.curriculum(config, world.splitter, SINGLE_DEVICE)
    features.two_sided(config, world.splitter.agents)
    shape: dict[str, Any] = {}
    for key, value in dotted(config.model_dump()).items():
        section, name = ["", *key.split(".")][-2:]
        if section == "ppo" and name in Hyperparams._fields:
            shape[key] = bool(value) if name in ("target_kl", "noise_correlation") else None
        elif not key.startswith(_TRACED):
            shape[key] = value
    step, finished = (plan.start.step, why_finished(config, plan.start)) if plan.start else (0, None)
    timeline = Timeline.of(config, plan.start)
    return _Member(
        request, world, timeline.step(timeline.reaching(config.total_steps)), step, bool(finished)
    ), json.dumps(shape)


def _train(batch: Sequence[_Member], limits: Limits, warned: set[str]) -> None:
    def tell(text: str) -> None:
        if text not in warned:
            warned.add(text)
            warn(text)

    def run(member: _Member, venue: Venue) -> None:
        try:
            with muted(tell):
                Start(member.request, limits, member.hooks, Signals(lambda _: None), venue).go()
        except BaseException as error:
            member.error = error
            tell(f"{member.request.run_dir} failed: {error}")

    troupe, threads = Troupe(len(batch), batch[0].request.config.devices), []
    for i, member in enumerate(batch):
        venue = Seat(troupe, i, member.world) if isinstance(member.world, JaxWorld) else Venue()
        threads.append(threading.Thread(target=run, args=(member, venue), name="ppo_jax member", daemon=True))
        threads[-1].start()
    shown = sum(member.step for member in batch)
    with Progress(sum(member.total_steps for member in batch), shown) as progress:
        while alive := [thread for thread in threads if thread.is_alive()]:
            alive[0].join(0.1)
            returns = [member.episode_return for member in batch if member.episode_return is not None]
            if (step := sum(member.step for member in batch)) != shown:
                mean = statistics.fmean(returns) if returns else math.nan
                progress.update(shown := step, {"episode_return": None if math.isnan(mean) else mean})
