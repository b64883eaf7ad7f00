"""Knows the checkpoints that a run starts from: by their weights, wherever they lie, and their networks."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config, NetworkConfig, PPOConfig
from ppo_jax.config.values import merged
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
CODE = {"encoder", "encoder_kwargs", "module", "module_kwargs"}  # a run never chooses code for another
_OF_NEW_WEIGHTS = {"log_std_init", "critic_head_gain"}


def named_by(request: RunRequest) -> dict[str, str]:
    """Returns the path of each parent, by the argument or setting that gives it."""
    places = {"init_from": request.init_from, "resume_from": request.resume_from}
    places |= {f"behaviors.{name}.init_from": x.init_from for name, x in request.config.behaviors.items()}
    places["distill.teacher"] = request.config.distill.teacher
    for name, x in request.config.behaviors.items():
        places[f"behaviors.{name}.distill.teacher"] = str(x.distill.get("teacher") or "")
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
    """Returns a new run's config with its parents' networks and normalizers, where it does not set them."""
    settings: dict[str, Any] = {}
    given = config.model_dump(exclude_unset=True)
    if parent:
        of_parent = parent.config()
        settings = _inherited(of_parent.network, of_parent.ppo)
        if not of_parent.network.critic_only:  # the env's default would hide what the actor has learned from
            settings["network"]["critic_only"] = []
        networks = [of_parent.for_behavior(name)[0] for name in parent.record.behaviors]
        for key in (key for key in _OF_THE_SENSORS if not any(getattr(x, key) for x in networks)):
            settings["network"][key] = []
        if of_parent.env.frame_stack > 1:
            settings["env"] = {"frame_stack": of_parent.env.frame_stack}
    for name, behavior in config.behaviors.items():
        if behavior.init_from:
            own = directory.find_checkpoint(behavior.init_from)
            network, ppo = own.config().for_behavior(stored_behavior(own, name))
            inherited = _inherited(network, ppo)
            inherited["network"] |= {key: getattr(network, key) or [] for key in _OF_THE_SENSORS}
            settings.setdefault("behaviors", {})[name] = {
                section: {key: x for key, x in values.items() if key not in given.get(section, ())}
                for section, values in inherited.items()
            }
    if not settings:
        return config
    return changes.with_settings(config, merged(settings, given) | {"grow": config.grow or {}})


def _inherited(network: NetworkConfig, ppo: PPOConfig) -> dict[str, dict[str, Any]]:
    """Returns the settings that trained weights need, less those that any run would have anyway."""
    shaping = network.model_dump(exclude=CODE | _OF_NEW_WEIGHTS, exclude_defaults=True)
    if not (network.encoder or network.module):  # without them it has no effect
        shaping.pop("keep_symmetry", None)
    normalizers = ppo.model_dump(include={"normalize_obs", "normalize_reward"}, exclude_defaults=True)
    return {"network": shaping | network.model_dump(include=_LAYERS), "ppo": normalizers}
