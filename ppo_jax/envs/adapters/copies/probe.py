"""Steps one copy of an env a few times before training, to decide where all copies are to step."""

import contextlib
import hashlib
import json
import math
import statistics
import time
from dataclasses import dataclass

import gymnasium

from ppo_jax.envs.adapters.copies.describe import Description, describe
from ppo_jax.envs.adapters.copies.env import OneCopy
from ppo_jax.envs.adapters.reset_options import ResetOptionsWrapper
from ppo_jax.envs.factory import EnvFactory
from ppo_jax.envs.host import wrappers
from ppo_jax.envs.host.checks import EnvMistake
from ppo_jax.envs.host.random import RandomPlay
from ppo_jax.envs.metrics import Reductions
from ppo_jax.errors import TrainingError
from ppo_jax.utils.console import muted
from ppo_jax.utils.process import usable_cores

_STEPS = 8
# What a step through workers costs beside the envs' own time: once, and for each worker.
_HANDOFF_SECONDS, _WORKER_SECONDS = 150e-6, 15e-6


@dataclass(frozen=True)
class Probe:
    """What a few steps have shown of an env.

    Attributes:
        all_gymnasium: All of its code is Gymnasium's own.
        step_seconds: The median time of a step.
        fingerprint: A hash of its spaces and of its steps. Copies agree if the env is deterministic
            given its seed.
    """

    description: Description
    all_gymnasium: bool
    step_seconds: float
    fingerprint: str

    def fastest_workers(self, num_envs: int) -> int:
        """Estimates how many workers step `num_envs` envs fastest. 0 stands for the trainer's process."""

        def step_seconds(workers: int) -> float:
            handoff = _HANDOFF_SECONDS + workers * _WORKER_SECONDS if workers else 0.0
            return math.ceil(num_envs / max(workers, 1)) * self.step_seconds + handoff

        return min(range(min(usable_cores(), num_envs) + 1), key=step_seconds)


def probe(env: gymnasium.Env, factory: EnvFactory, timeout: float | None, metrics: Reductions) -> Probe:
    """Probes an env and closes it. Training makes its own copies, so nothing done here can reach it."""
    description = describe(env, factory, timeout, metrics)
    all_gymnasium = all(
        type(layer).__module__.startswith("gymnasium.") or isinstance(layer, ResetOptionsWrapper)
        for layer in wrappers.layers(env)
    )
    digest, seconds = hashlib.sha256(json.dumps(description.spec.to_json()).encode()), []
    # Training repeats any warning about the metrics, and tells of its own faults.
    with contextlib.closing(OneCopy(description, env)) as copy, muted(lambda warning: None):
        copy.survive_faults(max_rate=1)  # a rare one would otherwise come at every start
        try:
            play = RandomPlay(copy, 0)
            for _ in range(_STEPS):
                for buffers in copy.buffers.values():
                    digest.update(buffers.report_words.tobytes())
                play.choose()
                began = time.perf_counter()
                copy.step()
                seconds.append(time.perf_counter() - began)
        except TrainingError as error:
            if copy.broke_api:  # before training, that is bad input
                raise EnvMistake(str(error)) from error.__cause__
            raise
    return Probe(description, all_gymnasium, statistics.median(seconds), digest.hexdigest())
