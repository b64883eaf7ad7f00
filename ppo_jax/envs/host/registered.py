"""The envs that Gymnasium's registry knows by name."""

import difflib
import importlib
import importlib.util
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import gymnasium

from ppo_jax.errors import UsageError
from ppo_jax.utils import imports

PREFIX = "gymnasium:"

# A part of an entry point -> the extra that it needs, and the modules which that brings.
_EXTRAS = {
    "gymnasium.envs.box2d": ("box2d", ("Box2D", "pygame")),
    "gymnasium.envs.mujoco": ("mujoco", ("mujoco", "imageio")),
    "ale_py": ("atari", ("ale_py", "cv2")),
}
_ATARI_NAME = r"ALE/.*|.*NoFrameskip-v\d"


@dataclass(frozen=True)
class Registered:
    """Makes the env when called. `name` may start with `module:`, which is imported to register it."""

    name: str
    spec: gymnasium.envs.registration.EnvSpec

    @property
    def is_atari(self) -> bool:
        return str(self.spec.entry_point).startswith("ale_py")

    def __call__(self, **kwargs: Any) -> gymnasium.Env:
        # Our own checks cover what Gymnasium's passive checker does, and do not repeat for each copy.
        return gymnasium.make(self.spec, **{"disable_env_checker": True} | kwargs)


def find(name: str, built_in: Collection[str] = (), advice: str = "") -> Registered:
    """`built_in` and `advice` are for the message, if there is no such env."""
    module, _, plain = name.rpartition(":")
    if module:
        imports.import_module(module)
    if plain not in gymnasium.registry:
        if re.fullmatch(_ATARI_NAME, plain):
            _require(plain, "ale_py")
        if importlib.util.find_spec("ale_py"):
            ale_py = importlib.import_module("ale_py")  # which registers the games
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if plain not in gymnasium.registry:
        raise UsageError(
            f"There is no env {plain}. {_suggestion(plain, built_in)} "
            f"If a package registers it, write {PREFIX}package:{plain}. {advice}".rstrip()
        )
    spec = gymnasium.registry[plain]
    _require(plain, str(spec.entry_point))
    return Registered(name, spec)


def _suggestion(name: str, built_in: Collection[str]) -> str:
    by_lower = {known.lower(): known for known in [*gymnasium.registry, *built_in]}
    matches = difflib.get_close_matches(name.lower(), by_lower)
    near = [by_lower[match] for match in matches]
    if close := difflib.get_close_matches(name.lower(), by_lower, 1, 0.8):
        return f"Did you mean {by_lower[close[0]]}?"
    if built_in and not set(near) & set(built_in):
        example = f", such as {near[0]}" if near else ""
        return f"The choices are: {', '.join(built_in)}, and Gymnasium's envs{example}."
    if ours := [known for known in near if known in built_in] or near:
        return f"Did you mean {ours[0]}?"
    return "gymnasium.pprint_registry() lists those that there are."


def _require(name: str, entry_point: str) -> None:
    for part, (extra, modules) in _EXTRAS.items():
        if entry_point.startswith(part) and not all(map(importlib.util.find_spec, modules)):
            raise UsageError(
                f"{name} needs a package that is not installed. Run: pip install 'ppo-jax[{extra}]'"
            )
