"""Builds a copy of an env just to look at it, and notes what building any env shows."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.adapters import making
from ppo_jax.envs.adapters.copies.describe import describe
from ppo_jax.envs.adapters.copies.env import OneCopy
from ppo_jax.envs.base import Env
from ppo_jax.envs.factory import EnvFactory, is_vector_env, noting_envs
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.identity import compare, trace
from ppo_jax.envs.identity.code import code_of
from ppo_jax.envs.identity.task import FirstSteps, Program, short_hash
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.errors import UsageError
from ppo_jax.utils import opened
from ppo_jax.utils.console import muted

_VECTOR_SIZE = 2
# Where the wrappers and vector envs of Gymnasium, PettingZoo and Stable-Baselines3 hold their envs.
_INSIDE = ("env", "venv", "aec_env", "envs", "env_fns")


@dataclass
class Sighting:
    """What building an env once has shown.

    Attributes:
        envs: The env inside the wrappers, for each that was built.
        code: The classes and functions of the env and its wrappers.
        keeps_state: Whether it acted otherwise when it was given the same seeds again.
    """

    files: opened.OpenedFiles = field(default_factory=opened.OpenedFiles)
    envs: list[object] = field(default_factory=list)
    code: list[object] = field(default_factory=list)
    facts: dict[str, int | str | None] = field(default_factory=dict)
    info: EnvInfo | None = None
    program: Program | None = None
    steps: FirstSteps | None = None
    keeps_state: bool = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with opened.watching(self.files), noting_envs(self.note_env):
            yield

    def note_env(self, env: object) -> None:
        layers = _layers(env)
        self.envs.append(layers[-1])
        self.code += map(code_of, layers)
        specs = (getattr(layer, "__dict__", {}).get("spec") for layer in layers)
        names = [name for spec in specs if isinstance(name := getattr(spec, "id", None), str)]
        self.facts["the env's id or class"] = short_hash([type(layers[-1]).__name__, *names][-1])

    def note_info(self, info: EnvInfo) -> None:
        self.info = info
        self.facts["the time limit"] = info.max_episode_steps and int(info.max_episode_steps)


def _layers(env: object) -> list[object]:
    """Returns an env and those inside it, with the first of several."""
    attributes = getattr(env, "__dict__", {})
    inner = next((attributes[name] for name in _INSIDE if attributes.get(name) is not None), None)
    inner = next(iter(inner), None) if isinstance(inner, list | tuple) else inner
    return [env] if inner is None or inner is env else [env, *_layers(inner)]


def try_out(factory: EnvFactory, settings: EnvConfig, in_use: Sequence[object]) -> Sighting:
    """Builds one copy, traces or steps it, and closes it. It raises whatever building the env does.

    Args:
        in_use: Envs that must be left alone, should the constructor give one of them again.
    """
    sighting = Sighting()
    with muted(lambda warning: None):  # training repeats them
        with _seeded_global_generators(), sighting.watching():
            env = _build(factory, settings, in_use)
            if isinstance(env, JaxEnv):
                sighting.program = trace.program_of(env.env)
        sighting.note_info(env.info)
        later = opened.OpenedFiles()
        with opened.watching(later), contextlib.closing(env):
            if isinstance(env, HostEnv):
                sighting.steps = _seeded_steps(env)
                if env.info.seeds_episodes:
                    again = _seeded_steps(env)
                    sighting.keeps_state = bool(compare.in_steps(sighting.steps, again))
    sighting.files.written |= later.written
    return sighting


def _build(factory: EnvFactory, settings: EnvConfig, in_use: Sequence[object]) -> JaxEnv | HostEnv:
    env = making.construct(factory, _VECTOR_SIZE, 0, None)
    if is_vector_env(env):
        if any(_layers(env)[-1] is other for other in in_use):
            raise UsageError(f"{factory.label} gives the same env each time.")
        return making.open_vector_env(env, factory, settings, 0, None)
    if isinstance(env := factory.wrap(env), Env):
        return JaxEnv.of(env, factory.label, settings, (), {})
    return OneCopy(describe(env, factory, settings.timeout_seconds, {}), env)


def _seeded_steps(env: HostEnv) -> FirstSteps:
    with _seeded_global_generators():
        return trace.first_steps(env)


@contextlib.contextmanager
def _seeded_global_generators() -> Iterator[None]:
    """Makes an env that draws from `random` or `np.random` repeat itself, and then restores both."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
