"""Knows the ids of simulators that run many agents by themselves: games, and libraries of vector envs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import NoReturn

from gymnasium import Space

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.errors import UsageError
from ppo_jax.utils.console import warn

EDITOR = "editor"
GAMES = ("unity", "godot")
PREFIXES = (*GAMES, "gymnasium-vector", "ale-vector", "envpool")


@dataclass(frozen=True)
class SimulatorId:
    """An `env.id` with one of `PREFIXES`. It stands where a factory has its constructor."""

    prefix: str
    name: str

    def __call__(self, **kwargs: object) -> NoReturn:
        label = f"{self.prefix}:{PureWindowsPath(self.name).name}"
        raise UsageError(f"{label} runs many agents by itself, and this needs a single env.")


@dataclass(frozen=True)
class Instance:
    """A vector env that the user has made. It stands where a factory has its constructor."""

    env: object

    def __call__(self) -> object:
        return self.env


def is_game(env_id: str | None) -> bool:
    return str(env_id).partition(":")[0] in GAMES


def exists_once(settings: EnvConfig) -> bool:
    """Returns whether no second process can have the env while a trainer does."""
    return settings.exclusive or _is_editor(settings.id)


def has_time_scale(settings: EnvConfig) -> bool:
    return is_game(settings.id) and settings.id != f"godot:{EDITOR}"


def at_time_scale(settings: EnvConfig, time_scale: float) -> EnvConfig:
    """Returns the settings of a game at another time scale."""
    if not has_time_scale(settings):
        raise UsageError(
            "A time scale is for a Unity game, or a Godot game outside its editor. Leave it out."
        )
    return settings.model_copy(update={"kwargs": settings.kwargs | {"time_scale": time_scale}})


def to_be_played(settings: EnvConfig, in_window: bool = False) -> EnvConfig:
    """Returns a run's env as commands play it. A game has one copy, which leaves a trainer its ports.

    Args:
        in_window: A build opens a window.
    """
    if not is_game(settings.id):
        return settings
    kwargs = {key: x for key, x in settings.kwargs.items() if key != "port" or _is_editor(settings.id)}
    if in_window and not _is_editor(settings.id):
        kwargs["graphics"] = True
    return settings.model_copy(update={"num_envs": 1, "kwargs": kwargs})


def without_arguments(env_id: str, kwargs: dict[str, object]) -> dict[str, object]:
    """Returns the `env.kwargs` from a model, which may be anyone's, less a game's command line."""
    if not (is_game(env_id) and kwargs.get("arguments")):
        return kwargs
    warn("The game was trained with env.kwargs.arguments, which a model does not pass on. Give them again.")
    return {key: x for key, x in kwargs.items() if key != "arguments"}


def unity_kwargs(settings: EnvConfig) -> Mapping[str, object]:
    """Returns the `env.kwargs` of a Unity game, and none for any other env."""
    return settings.kwargs if str(settings.id).startswith("unity:") else {}


def has_images(observed: Space) -> bool:
    return any(len(leaf.shape or ()) == 3 for leaf in spaces.leaves(observed, "obs").values())


def as_model_saw_it(settings: EnvConfig, metadata: Mapping[str, str], observed: Space) -> EnvConfig:
    """Returns a game with `raw_images` if a model learned from those, as each of 0.1.0 with images did."""
    same_engine = str(settings.id).partition(":")[0] == metadata.get("env_id", "").partition(":")[0]
    if not (
        is_game(settings.id)
        and same_engine
        and has_images(observed)
        and metadata.get("raw_images") != "false"
    ):
        return settings
    return settings.model_copy(update={"kwargs": {"raw_images": True} | settings.kwargs})


def _is_editor(env_id: str | None) -> bool:
    return is_game(env_id) and str(env_id).partition(":")[2] == EDITOR
