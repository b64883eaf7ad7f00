"""Knows the checkpoints that a run starts from: by their weights, wherever they lie, and their networks."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.envs.identity.task import Parent
from ppo_jax.errors import UsageError
from ppo_jax.run import changes, checkpoints, directory
from ppo_jax.run.changes import Change
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import Record, RunRecord
from ppo_jax.training.request import RunRequest

_LAYERS = {"hidden", "shared"}  # the settings of `network` that shape its weights, and follow the env
_OF_THE_SENSORS = {"entities", "goal"}  # these do too, but by behavior


def named_by(request: RunRequest) -> dict[str, str]:
    """Returns the path of each parent, by the argument or setting that gives it."""
    places = {"init_from": request.init_from, "resume_from": request.resume_from}
    places |= {f"behaviors.{name}.init_from": x.init_from for name, x in request.config.behaviors.items()}
    return {key: place for key, place in places.items() if place}


def parent_at(place: str) -> Parent | None:
    """Returns None if there is no checkpoint, as on another machine."""
    try:
        checkpoint = directory.find_checkpoint(place)
        arrays = checkpoints.read(checkpoint)
    except UsageError:
        return None
    weights = hashlib.sha256()
    for name in sorted(name for name in arrays if ".weights." in name):
        weights.update(arrays[name].tobytes())
    alias, name = None, Path(place).name
    if not name.isdigit():
        with contextlib.suppress(UsageError):
            run_id = RunDirectory.open(checkpoint.path.parent.parent).record.run_id
            alias = f"{run_id}/{'best' if name == 'best' else 'latest'}"
    return Parent(weights=weights.hexdigest()[:16], alias=alias)


def compare(request: RunRequest, record: Record) -> tuple[list[Change], bool]:
    """Returns the parents that are not a run's own, and whether all still have the same weights."""
    others, are_unchanged = [], True
    for key, place in named_by(request).items():
        if (stored := record.task.parents.get(key)) and (parent := parent_at(place)):
            are_unchanged &= parent.weights == stored.weights
            if not _is_same(stored, parent):
                others.append(Change(f"the weights of {key}={place}", stored.weights, parent.weights))
    return others, are_unchanged


def is_origin(record: RunRecord, key: str, place: str) -> bool:
    """Returns whether a run has started from `place`. Where no weights can tell, the folders' names do."""
    if (stored := record.task.parents.get(key)) and (parent := parent_at(place)):
        return _is_same(stored, parent)
    return changes.checkpoint_name(Path(place).absolute()) == changes.checkpoint_name(
        record.origin.get(key, "")
    )


def _is_same(stored: Parent, parent: Parent) -> bool:
    """A run stays with a parent that has trained on since."""
    return stored.weights == parent.weights or (bool(stored.alias) and stored.alias == parent.alias)


def stored_behavior(parent: Checkpoint, behavior: str) -> str:
    """Returns the behavior of a checkpoint that a behavior's own `init_from` means."""
    stored = list(parent.record.behaviors)
    return stored[0] if len(stored) == 1 else behavior


def with_their_networks(config: Config, parent: Checkpoint | None) -> Config:
    """Returns a new run's config with its parents' values where a default might not fit their weights."""
    given, settings = config.network.model_fields_set, dict[str, Any]()
    if parent:
        of_parent = parent.config()
        stored = of_parent.network
        inherited = stored.model_dump(include=_LAYERS)
        if not stored.critic_only:  # the env's default would give the actor too few inputs for its weights
            inherited["critic_only"] = []
        if (stored.encoder or stored.module) and not stored.keep_symmetry:  # pooling would shift its inputs
            inherited["keep_symmetry"] = False
        networks = [of_parent.for_behavior(name)[0] for name in parent.record.behaviors]
        for key in _OF_THE_SENSORS:
            inherited[key] = getattr(stored, key) if any(getattr(x, key) for x in networks) else []
        settings["network"] = {key: x for key, x in inherited.items() if key not in given}
    for name, behavior in config.behaviors.items():
        if behavior.init_from:
            own = directory.find_checkpoint(behavior.init_from)
            stored = own.config().for_behavior(stored_behavior(own, name))[0]
            layers = stored.model_dump(include=_LAYERS - given - behavior.network.keys())
            for key in _OF_THE_SENSORS - given - behavior.network.keys():
                layers[key] = getattr(stored, key) or []
            settings.setdefault("behaviors", {})[name] = {"network": layers}
    return changes.with_settings(config, settings) if settings else config
