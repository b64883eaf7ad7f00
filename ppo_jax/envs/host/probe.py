"""A few steps of one env before training, to learn what it is like."""

import contextlib
import copy
import hashlib
import json
import statistics
import time
from dataclasses import dataclass

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.buffers import RESET, STEP, SharedBuffers, StepLayouts
from ppo_jax.envs.host.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.sync import EnvError, EnvSlice, Guard, has_choices, started
from ppo_jax.envs.multi_agent import MultiAgentSpec, multi_agent_spec
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import BehaviorSpec

_STEPS = 8


@dataclass(frozen=True)
class Probe:
    """
    Attributes:
        stack: The env inside all its wrappers, as Gymnasium prints it.
        stock: All of its code is Gymnasium's own.
        fingerprint: Of its spaces and of what it did. Two copies of an env that obeys its seed agree.
    """

    spec: BehaviorSpec
    max_episode_steps: int | None
    dt: float | None
    stack: str
    stock: bool
    step_seconds: float
    fingerprint: str
    agent_spec: MultiAgentSpec | None


def probe(env: gymnasium.Env, label: str, timeout: float | None) -> Probe:
    """Closes the env. Training makes its own copies, so that nothing done here can reach it."""
    guard = Guard(timeout)
    try:
        return _probe(env, label, guard)
    except EnvError as failure:
        kind = UsageError if failure.misfit else TrainingError
        raise kind(f"{label} {str(failure).rstrip()}") from failure.__cause__
    finally:
        with contextlib.suppress(EnvError):
            guard(env.close)
        guard.close()


def _probe(env: gymnasium.Env, label: str, guard: Guard) -> Probe:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise UsageError(f"{label} has no {name}. Set it in __init__, to one of gymnasium.spaces.")
    _, info = guard(lambda: started(env.reset(seed=0)))
    masked = has_choices(env.action_space) and masks.source(env, info) is not None
    spec = BehaviorSpec(env.observation_space, env.action_space, masked)
    buffers = SharedBuffers(StepLayouts(spec, 1), stride=1)
    group, actions, seconds = EnvSlice(buffers, range(1)), RandomActions(buffers, 0), []
    group.add(lambda: env)
    digest = hashlib.sha256(json.dumps(spec.to_json()).encode())
    for order in [RESET, *[STEP] * _STEPS]:
        buffers.order[0], began = order, time.perf_counter()
        guard(group.run)
        seconds.append(time.perf_counter() - began)
        digest.update(buffers.report_words.tobytes())
        actions.draw()
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    limits = [x._max_episode_steps for x in layers if isinstance(x, gymnasium.wrappers.TimeLimit)]
    return Probe(
        spec,
        int(min(limits)) if limits else None,
        _dt(env),
        str(env),
        all(
            type(x).__module__.startswith("gymnasium.") or isinstance(x, ResetOptionsWrapper) for x in layers
        ),
        statistics.median(seconds[1:]),
        digest.hexdigest(),
        multi_agent_spec(env),
    )


def _dt(env: gymnasium.Env) -> float | None:
    """MuJoCo's envs and Pendulum call it `dt`, and CartPole `tau`."""
    names = ("dt", "tau") if type(env.unwrapped).__name__ == "CartPoleEnv" else ("dt",)
    found = [getattr(env.unwrapped, name, None) for name in names]
    return next((float(dt) for dt in found if isinstance(dt, float | np.floating) and 0 < dt < np.inf), None)


class RandomActions:
    """Sets the action of a board's first env, within its mask."""

    def __init__(self, buffers: SharedBuffers, seed: int) -> None:
        self._buffers, self._random = buffers, np.random.default_rng(seed)
        self._leaves = copy.deepcopy(spaces.leaves(buffers.layouts.spec.action_space, "action"))
        for i, leaf in enumerate(self._leaves.values()):
            leaf.seed(seed + i)

    def draw(self) -> None:
        buffers = self._buffers
        mask = None if buffers.mask is None else buffers.mask[0]
        for name, value in spaces.random_action(self._leaves, mask, self._random).items():
            buffers.actions[name][0] = value
