"""This module steps one copy of a Gymnasium env a few times before training, to learn what it is like."""

import contextlib
import copy
import hashlib
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks, wrappers
from ppo_jax.envs.host.buffers import StepBuffers, StepLayouts
from ppo_jax.envs.host.checks import checked_reset
from ppo_jax.envs.host.commands import RESET, STEP, SharedBuffers
from ppo_jax.envs.host.reset_options import ResetOptionsWrapper
from ppo_jax.envs.host.sync import EnvError, EnvSlice, Guard
from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import MultiAgentSpec, multi_agent_spec
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils.console import warn

_STEPS = 8


@dataclass(frozen=True)
class Probe:
    """A Probe is what a few steps have shown of an env.

    Attributes:
        stack: The env inside all its wrappers, as Gymnasium prints it.
        all_gymnasium: All of its code is Gymnasium's own.
        step_seconds: The median time of a step.
        fingerprint: A hash of its spaces and of its steps. Copies agree if the env is deterministic
            given its seed.
        normalizers, model_wrappers: From `wrappers.running_normalizers` and `wrappers.needed_by_the_model`.
    """

    spec: BehaviorSpec
    max_episode_steps: int | None
    dt: float | None
    stack: str
    all_gymnasium: bool
    step_seconds: float
    fingerprint: str
    agent_spec: MultiAgentSpec | None
    normalizers: list[str]
    model_wrappers: list[str]


def probe(
    env: gymnasium.Env,
    label: str,
    timeout: float | None,
    on_warning: Callable[[str], object] = warn,
    metrics: Reductions | None = None,
) -> Probe:
    """Probes an env and closes it. Training makes its own copies, so nothing done here can reach it.

    Args:
        metrics: The setting `env.metrics`, so that a key that holds no number is refused at once.
    """
    guard = Guard(timeout)
    try:
        return _probe(env, label, guard, on_warning, metrics)
    except EnvError as failure:
        kind = UsageError if failure.broke_api else TrainingError
        raise kind(f"{label} {str(failure).rstrip()}") from failure.__cause__
    finally:
        with contextlib.suppress(EnvError):
            guard(env.close)
        guard.close()


def _probe(
    env: gymnasium.Env,
    label: str,
    guard: Guard,
    on_warning: Callable[[str], object],
    metrics: Reductions | None,
) -> Probe:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise UsageError(f"{label} has no {name}. Set it in __init__, to one of gymnasium.spaces.")
    try:
        spaces.leaves(env.observation_space, "obs")
    except UsageError as error:
        raise UsageError(
            f"{error} A wrapper in env.wrappers can leave that part out or convert it, as "
            "{gymnasium.wrappers:FilterObservation: {filter_keys: [image]}} keeps only `image`."
        ) from None
    wrappers.refuse_old_interface(env, label)
    spec = behavior_spec(env, guard)
    if spaces.branches(env.action_space) and not spec.masked and (hidden := wrappers.hidden_mask(env, label)):
        on_warning(hidden)
    buffers = SharedBuffers(StepLayouts(spec, 1), seed_stride=1)
    envs, actions, seconds = EnvSlice(buffers, range(1), metrics), RandomActions(buffers, 0), []
    envs.make_envs(lambda: env)
    digest = hashlib.sha256(json.dumps(spec.to_json()).encode())
    for command in [RESET, *[STEP] * _STEPS]:
        buffers.command[0], began = command, time.perf_counter()
        guard(envs.run)
        seconds.append(time.perf_counter() - began)
        digest.update(buffers.report_words.tobytes())
        actions.draw()
    all_gymnasium = all(
        type(layer).__module__.startswith("gymnasium.") or isinstance(layer, ResetOptionsWrapper)
        for layer in wrappers.layers(env)
    )
    return Probe(
        spec=spec,
        max_episode_steps=wrappers.time_limit(env),
        dt=_dt(env),
        stack=str(env),
        all_gymnasium=all_gymnasium,
        step_seconds=statistics.median(seconds[1:]),
        fingerprint=digest.hexdigest(),
        agent_spec=multi_agent_spec(env),
        normalizers=wrappers.running_normalizers(env),
        model_wrappers=wrappers.needed_by_the_model(env),
    )


def behavior_spec(env: gymnasium.Env, guard: Guard) -> BehaviorSpec:
    """Returns an env's spaces. It resets the env, to see whether there is an action mask."""
    _, info = guard(lambda: checked_reset(env.reset(seed=0)))
    masked = bool(spaces.branches(env.action_space)) and masks.find_reader(env, info) is not None
    return BehaviorSpec(env.observation_space, env.action_space, masked)


def _dt(env: gymnasium.Env) -> float | None:
    """Returns the seconds per step, which MuJoCo's envs and Pendulum call `dt`, and CartPole `tau`."""
    names = ("dt", "tau") if type(env.unwrapped).__name__ == "CartPoleEnv" else ("dt",)
    values = [getattr(env.unwrapped, name, None) for name in names]
    return next((float(dt) for dt in values if isinstance(dt, float | np.floating) and 0 < dt < np.inf), None)


class RandomActions:
    """RandomActions writes random actions for the first env of `buffers`, within its mask."""

    def __init__(self, buffers: StepBuffers, seed: int) -> None:
        self._buffers, self._random = buffers, np.random.default_rng(seed)
        self._leaves = copy.deepcopy(spaces.leaves(buffers.layouts.spec.action_space, "action"))
        for i, leaf in enumerate(self._leaves.values()):
            leaf.seed(seed + i)

    def draw(self) -> None:
        buffers = self._buffers
        mask = None if buffers.mask is None else buffers.mask[0]
        for name, value in spaces.random_action(self._leaves, mask, self._random).items():
            buffers.actions[name][0] = value
