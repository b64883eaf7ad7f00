"""Finds the envs that Gymnasium's registry knows by name."""

import difflib
import importlib
import importlib.util
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import gymnasium

from ppo_jax.errors import UsageError
from ppo_jax.utils import imports

PREFIX = "gymnasium:"

# By the start of an entry point: the extra that it needs, and the modules which that extra installs.
_EXTRAS = {
    "gymnasium.envs.box2d": ("box2d", ("Box2D", "pygame")),
    "gymnasium.envs.mujoco": ("mujoco", ("mujoco", "imageio")),
    "ale_py": ("atari", ("ale_py", "cv2")),
}
_ATARI_NAME = r"ALE/.*|.*NoFrameskip-v\d"


@dataclass(frozen=True)
class Registered:
    """An entry of Gymnasium's registry, which makes its env when called.

    `name` may start with `module:`, which is imported to register the env.
    """

    name: str
    spec: gymnasium.envs.registration.EnvSpec

    @property
    def is_atari(self) -> bool:
        return str(self.spec.entry_point).startswith("ale_py")

    def __call__(self, **kwargs: Any) -> gymnasium.Env:
        # Our own checks cover what Gymnasium's passive checker does, and do not repeat for each copy.
        return gymnasium.make(self.spec, **{"disable_env_checker": True} | kwargs)


def find(name: str, built_in: Collection[str] = (), advice: str = "") -> Registered:
    """Returns the registry's entry for `name`. `built_in` and `advice` go into the error if there is none."""
    module, _, env_id = name.rpartition(":")
    if module:
        imports.import_module(module)
    if env_id not in gymnasium.registry:
        if re.fullmatch(_ATARI_NAME, env_id):
            _require_extra(env_id, "ale_py")
        if importlib.util.find_spec("ale_py"):
            ale_py = importlib.import_module("ale_py")  # which registers the games
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if env_id not in gymnasium.registry and os.path.exists(name):
        raise UsageError(
            f"There is no env {name}. If that path is a game, write unity:{name} or godot:{name}."
        )
    if env_id not in gymnasium.registry:
        raise UsageError(
            f"There is no env {env_id}. {_suggestion(env_id, built_in)} "
            f"If a package registers it, write {PREFIX}package:{env_id}. {advice}".rstrip()
        )
    spec = gymnasium.registry[env_id]
    _require_extra(env_id, str(spec.entry_point))
    return Registered(name, spec)


def _suggestion(name: str, built_in: Collection[str]) -> str:
    by_lower = {known.lower(): known for known in [*gymnasium.registry, *built_in]}
    if very_similar := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8):
        return f"Did you mean {by_lower[very_similar[0]]}?"
    similar = [by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower)]
    similar_built_in = [known for known in similar if known in built_in]
    if built_in and not similar_built_in:
        example = f", such as {similar[0]}" if similar else ""
        return f"The choices are: {', '.join(built_in)}, and Gymnasium's envs{example}."
    if candidates := similar_built_in or similar:
        return f"Did you mean {candidates[0]}?"
    return "gymnasium.pprint_registry() lists those that there are."


def _require_extra(name: str, entry_point: str) -> None:
    for prefix, (extra, modules) in _EXTRAS.items():
        if entry_point.startswith(prefix):
            imports.require_extra(name, extra, *modules)
