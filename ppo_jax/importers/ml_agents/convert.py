"""Converts a whole config of ML-Agents. What it leaves out is set to ML-Agents' default."""

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.errors import validated
from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.load import validate_config
from ppo_jax.config.values import SettingError, format_value, merged, shorten
from ppo_jax.importers.imported import Imported
from ppo_jax.importers.ml_agents import parameters, trainer
from ppo_jax.importers.ml_agents.schema import File, Trainer

_DEFAULT = "default_settings"  # in place of the name of any behavior that the file does not list
_BUILD_SUFFIXES = (".x86_64", ".x86", ".app", ".exe")
_SAC_NOTE = (
    "trainer_type=sac: trained with PPO, on ML-Agents' defaults for it. SAC's hyperparameters are left out."
)


def convert(written: Mapping[str, Any]) -> Imported:
    file = validated(File, written, ())
    notes = list(file.left_out(()))
    trainers = _read_trainers(file, notes)
    first, total_steps = next(iter(trainers.values())), max(x.max_steps for x in trainers.values())
    num_envs = file.env_settings.num_envs
    steps = _rollout_steps(list(trainers.values()), num_envs)
    sections = {
        name: {
            "network": trainer.network(x, notes),
            "ppo": trainer.ppo(x, steps * num_envs),
            "imitation": trainer.imitation(x, notes),
        }
        for name, x in trainers.items()
    }
    shared = next(iter(sections.values()))
    budgets = {name: x.max_steps / total_steps for name, x in trainers.items() if name != _DEFAULT}
    params, lessons = parameters.convert(file.environment_parameters, budgets, notes)
    settings = {
        "seed": file.env_settings.seed if file.env_settings.seed >= 0 else None,
        "total_steps": total_steps,
        "env": _env(file, notes) | ({"params": params} if params else {}),
        "network": {key: value for key, value in shared["network"].items() if value is not None},
        "ppo": {"rollout_steps": steps} | shared["ppo"],
        "imitation": shared["imitation"] if shared["imitation"]["demos"] else None,
        "rewards": _rewards(trainers, {name: x["ppo"]["gamma"] for name, x in sections.items()}, notes),
        "self_play": _self_play(trainers, steps * num_envs, notes),
        "curriculum": lessons,
        "behaviors": _overrides(trainers, sections, total_steps),
        "checkpoint": {
            "keep_last": first.keep_checkpoints,
            "every_steps": trainer.checkpoint_interval(first),
        },
        "logging": {"every_iterations": max(round(first.summary_freq / (steps * num_envs)), 1)},
    }
    settings = {key: value for key, value in settings.items() if value not in (None, [], {})}
    validate_config(settings)
    return Imported(settings, list(dict.fromkeys(notes)))


def _read_trainers(file: File, notes: list[str]) -> dict[str, Trainer]:
    """Returns each behavior's settings, after `default_settings` if the file has that."""
    entries: dict[str, Any] = {} if file.default_settings is None and file.behaviors else {_DEFAULT: {}}
    trainers, defaults = {}, {} if file.default_settings is None else _completed(file.default_settings)
    for name, entry in (entries | file.behaviors).items():
        entry = merged(defaults, entry or {})
        if entry.get("trainer_type") == "sac":
            entry = entry | {"hyperparameters": {}}
        key = (name,) if name == _DEFAULT else ("behaviors", name)
        trainers[name] = settings = validated(Trainer, entry, key)
        notes += [_SAC_NOTE] * (settings.trainer_type == "sac")
        notes += settings.left_out(())
    return trainers


def _completed(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `default_settings` with the values that it implies, which ML-Agents' behaviors inherit too."""
    implied: dict[str, Any] = {} if defaults.get("reward_signals") else {"reward_signals": {"extrinsic": {}}}
    if defaults.get("trainer_type") != "sac":
        schedule = validated(Trainer, dict(defaults), (_DEFAULT,)).hyperparameters.learning_rate_schedule
        implied["hyperparameters"] = {"beta_schedule": schedule, "epsilon_schedule": schedule}
    return merged(implied, {key: value for key, value in defaults.items() if value is not None})


def _rollout_steps(trainers: list[Trainer], num_envs: int) -> int:
    """Returns the steps of each env that fill the largest buffer with whole minibatches."""
    largest = max(trainers, key=lambda x: x.hyperparameters.buffer_size)
    sizes, length = largest.hyperparameters, trainer.sequence_length(largest)
    minibatches = max(sizes.buffer_size // max(sizes.batch_size, length), 1)
    unit = math.lcm(
        length * minibatches // math.gcd(minibatches, num_envs), *map(trainer.sequence_length, trainers)
    )
    return unit * max(round(minibatches * max(sizes.batch_size, length) / num_envs / unit), 1)


def _env(file: File, notes: list[str]) -> dict[str, Any]:
    env, engine = file.env_settings, file.engine_settings
    time_scale = engine.time_scale and min(max(engine.time_scale, 1), math.inf if env.env_path else 100)
    if time_scale != engine.time_scale:
        notes.append(f"time_scale={engine.time_scale:g}: now {time_scale:g}, at which Unity ran it too.")
    kwargs = {
        "time_scale": time_scale,
        "graphics": None if engine.no_graphics is None else not engine.no_graphics,
        "port": env.base_port if env.env_path else None,  # an editor has its own
        "arguments": [str(word) for word in env.env_args] or None,
        "num_areas": env.num_areas,
    }
    settings = {
        "id": f"unity:{_build_path(env.env_path, notes) if env.env_path else 'editor'}",
        "num_envs": env.num_envs if env.num_envs > 1 else None,
        "kwargs": {key: value for key, value in kwargs.items() if value is not None} or None,
        "timeout_seconds": env.timeout_wait,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _build_path(written: str, notes: list[str]) -> Path:
    """Returns the build that ML-Agents would start, for which its extension need not be given."""
    path = Path(written.strip()).absolute()
    stem = path.with_suffix("") if path.suffix in _BUILD_SUFFIXES else path
    own = {"darwin": ".app", "win32": ".exe"}.get(sys.platform, ".x86_64")
    candidates = [Path(f"{stem}{own}"), path, *(Path(f"{stem}{suffix}") for suffix in _BUILD_SUFFIXES)]
    candidates += [x for x in sorted(path.glob("*.exe")) if not x.name.startswith("UnityCrashHandler")]
    if found := [x for x in candidates if (os.path.isdir if x.suffix == ".app" else os.path.isfile)(x)]:
        return found[0]
    notes.append(f"env_path={format_value(written)}: not found from this directory. Correct env.id.")
    return path if path.suffix in _BUILD_SUFFIXES else candidates[0]


def _overrides(
    trainers: Mapping[str, Trainer], sections: Mapping[str, Mapping[str, Any]], total_steps: int
) -> dict[str, Any]:
    """Returns the `behaviors` section: where each differs from the first."""
    shared, overrides = next(iter(sections.values())), {}
    for name, settings in sections.items():
        differences: dict[str, Any] = {
            section: changed
            for section, values in settings.items()
            if (changed := {key: x for key, x in values.items() if shared[section].get(key) != x})
        }
        if trainers[name].max_steps < total_steps:
            differences["total_steps"] = trainers[name].max_steps
        if differences and name != _DEFAULT:
            if behavior_name(name) in overrides:
                raise SettingError(
                    f"Two behaviors would be called {behavior_name(name)}. Rename one.", ("behaviors", name)
                )
            overrides[behavior_name(name)] = differences
    return overrides


def _rewards(
    trainers: Mapping[str, Trainer], gammas: Mapping[str, float], notes: list[str]
) -> dict[str, Any]:
    """Returns the `rewards` section, whose entries are each for one behavior or for all."""
    by_behavior = {name: trainer.rewards(x, gammas[name], notes) for name, x in trainers.items()}
    rewards = {}
    for signal in dict.fromkeys(signal for entries in by_behavior.values() for signal in entries):
        owner, *others = [name for name, entries in by_behavior.items() if signal in entries]
        rewards[signal] = entry = by_behavior[owner][signal]
        if owner != _DEFAULT and any(entries.get(signal) != entry for entries in by_behavior.values()):
            rewards[signal] = entry | {"behavior": behavior_name(owner)}
        else:
            others = [name for name, entries in by_behavior.items() if entries.get(signal) != entry]
        notes += [
            f"{shorten(name)}'s own {signal}: left out. An entry of rewards is for one behavior or for all."
            for name in others
        ]
    return rewards


def _self_play(trainers: Mapping[str, Trainer], batch: int, notes: list[str]) -> dict[str, Any] | None:
    """Returns the `self_play` section, for iterations of `batch` steps. The sides share its settings."""
    playing = {name: x.self_play for name, x in trainers.items() if x.self_play}
    if len(playing) > 1:
        playing.pop(_DEFAULT, None)
    if not playing:
        return None
    sections = {
        name: {
            "pool_size": x.window,
            "snapshot_every_steps": x.save_steps,
            "latest_share": x.play_against_latest_model_ratio,
            "swap_every_steps": -(-x.swap_steps // batch) * batch,  # it happens between iterations
            "side_change_steps": x.team_change or 5 * x.save_steps,
            "first_rating": x.initial_elo,
        }
        for name, x in playing.items()
    }
    (first, section), *others = sections.items()
    for name, own in others:
        notes += [
            f"{shorten(name)}'s own self_play.{key}={value}: left out. Both sides have {shorten(first)}'s."
            for key, value in own.items()
            if value != section[key]
        ]
    names = [behavior_name(name) for name in sections]
    if len(names) > 2:
        notes.append("self_play.sides: the first behavior meets all the others. Correct that if it does not.")
    if others:
        return {"sides": [names[:1], names[1:]], **section}
    return ({"behavior": names[0]} if first != _DEFAULT and len(trainers) > 1 else {}) | section
