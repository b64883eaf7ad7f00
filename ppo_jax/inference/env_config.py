"""Decides which env a model is played in."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ppo_jax.config.arguments import map_arguments
from ppo_jax.config.load import load_config, validate_config
from ppo_jax.config.schema import Config, EnvConfig, EvalConfig
from ppo_jax.config.values import Key, format_key, merged
from ppo_jax.envs import registry, simulators
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.envs.host import wrappers
from ppo_jax.envs.sharing import STOCK_WRAPPER, WITHHELD
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.load import run_at
from ppo_jax.run.changes import with_settings
from ppo_jax.run.directory import PathLike, RunDirectory
from ppo_jax.utils import variables
from ppo_jax.utils.console import warn

# A name in a registry. Unlike `pkg.mod:Name` and `file.py:Name`, it leads to no code of the model's choice.
_REGISTERED = r"((gymnasium|gymnasium-vector|ale-vector|envpool|gymnax|brax|playground|pgx):)?(ALE/)?[\w-]+"
# By setting, the key under which a model's metadata holds it.
_METADATA_KEYS = {
    "kwargs": "env_kwargs",
    "params": "env_params",
    "wrappers": "env_wrappers",
    "randomize": "env_randomize",
    "max_episode_steps": "max_episode_steps",
}


def env_settings(
    source: PathLike,
    policy: OnnxPolicy | None,
    env_flag: str | None,
    overrides: Sequence[str] = (),
    in_window: bool = False,
) -> EnvConfig:
    """Returns the settings of the model's training env, unless `env_flag` names another env or a config file.

    Args:
        env_flag: The value of `--env`.
        overrides: Words such as `env.params.gravity=5`, which apply on top.
        in_window: A game opens a window, unless an override says otherwise.
    """
    if stray := [word for word in overrides if not word.startswith("env.")]:
        raise UsageError(f"{stray[0]} is not a setting of the env. Write env.params.name=value, for example.")
    if env_flag and env_flag.lower().endswith((".yaml", ".yml")):
        config = load_config(env_flag, overrides)
        if names := sorted({name for lesson in config.curriculum for name in lesson.params}):
            warn(
                f"The curriculum in {env_flag} is for training alone, so its values and samplers for "
                f"{', '.join(names)} are not used. "
                f"To play another value, add env.params.{names[0]}=VALUE. `evaluate` takes samplers in "
                f"eval.params."
            )
        if policy and "Normalize" not in policy.metadata.get("env_stack", ""):
            config, _ = without_normalizers(config)  # as training did
        return _as_model_saw_it(config.env, policy)
    changes = load_config(None, overrides).env.model_dump(exclude_unset=True)
    named_id = changes.pop("id", env_flag)
    if not policy or (named_id and registry.env_name(named_id) != policy.metadata.get("env_id")):
        settings = {"id": named_id}
    elif run := run_at(source):
        settings = _settings_of_run(run, policy, named_id)
    else:
        settings = _settings_of_model(policy, named_id)
    played = _as_model_saw_it(
        simulators.to_be_played(validate_config({"env": settings}).env, in_window), policy
    )
    settings = merged(played.model_dump(exclude_unset=True), changes)
    return validate_config(map_arguments(_refuse_withheld, {"env": settings})).env


def _refuse_withheld(argument: Any, key: Key) -> Any:
    if argument == WITHHELD:
        way = "--env a config file" if key[1] == "wrappers" else f"{format_key(key)}=VALUE"
        raise UsageError(
            f"The model was trained with text in {format_key(key)}, which no model holds. Give {way}, or "
            "give the run in place of the model."
        )
    return argument


def _as_model_saw_it(settings: EnvConfig, policy: OnnxPolicy | None) -> EnvConfig:
    return (
        simulators.as_model_saw_it(settings, policy.metadata, policy.observation_space)
        if policy
        else settings
    )


def in_real_time(settings: EnvConfig, overrides: Sequence[str]) -> EnvConfig:
    """Returns a game at time scale 1, unless an override gives another. Any other env stays as it is."""
    is_overridden = any(word.startswith("env.kwargs.time_scale=") for word in overrides)
    if is_overridden or not simulators.has_time_scale(settings):
        return settings
    return simulators.at_time_scale(settings, 1)


def without_normalizers(config: Config) -> tuple[Config, list[str]]:
    """Leaves out of `env.wrappers` those that the trainer's normalizers replace. Also returns notes."""
    entries = config.env.wrappers
    replaced = {
        index: setting
        for index, setting in wrappers.replaceable_normalizers(entries).items()
        if getattr(config.ppo, setting)
    }
    if not replaced:
        return config, []
    kept = [entry for index, entry in enumerate(entries) if index not in replaced]
    return with_settings(config, {"env": {"wrappers": kept}}), [
        f"Leaving {entries[index]} out of env.wrappers: ppo.{setting} does its work, and is saved with the "
        f"run."
        for index, setting in replaced.items()
    ]


def eval_params(
    in_training: EvalConfig | None, env_flag: str | None, overrides: Sequence[str]
) -> dict[str, Any]:
    """Returns the `eval.params` to play with: the run's or those of the config that `--env` names.

    An override of `eval.params.x` replaces the entry x, one of `env.params.x` removes it, and
    `eval.params=null` removes all.
    """
    stored = in_training.params if in_training and not env_flag else {}
    if env_flag and env_flag.lower().endswith((".yaml", ".yml")):
        stored = load_config(env_flag).eval.params
    requested = load_config(None, overrides)
    if any(word.replace(" ", "") in ("eval.params=null", "eval.params={}") for word in overrides):
        stored = {}
    return {name: x for name, x in stored.items() if name not in requested.env.params} | requested.eval.params


def _settings_of_run(run: RunDirectory, policy: OnnxPolicy, named_id: str | None) -> dict[str, Any]:
    matching = [checkpoint for checkpoint in run.checkpoints() if checkpoint.step == policy.step]
    if not (env_id := named_id or run.config().env.id):
        raise UsageError(
            f"{policy.metadata['env_id']} was passed as an object, or defined in a notebook or a function. "
            "Give --env file.py:Name."
        )
    return (matching[0] if matching else run).config().env.model_dump() | {"id": env_id}


def _settings_of_model(policy: OnnxPolicy, named_id: str | None) -> dict[str, Any]:
    """Reads a model's metadata. It may come from anyone, so it alone runs no code and reads no variable."""
    try:
        stored = {
            name: variables.escaped(with_floats(json.loads(policy.metadata[key])))
            for name, key in _METADATA_KEYS.items()
            if key in policy.metadata
        }
        names = [next(iter(x)) if isinstance(x, dict) else x for x in stored.get("wrappers", ())]
        untrusted = [name for name in names if not re.fullmatch(STOCK_WRAPPER, name)]
    except (ValueError, TypeError, AttributeError, StopIteration, RecursionError):
        raise UsageError("The model's description of its env is damaged. Give --env a config file.") from None
    trained_in = policy.metadata.get("env_id", "")
    if isinstance(stored.get("kwargs"), dict):
        stored["kwargs"] = simulators.without_arguments(trained_in, stored["kwargs"])
    is_registered = re.fullmatch(_REGISTERED, trained_in) and not stored.get("kwargs") and not names
    if not (named_id or trained_in in BUILT_IN or is_registered):
        raise UsageError(
            f"The model was trained in {trained_in!r}. If you trust that code, name it with --env."
        )
    if untrusted:
        raise UsageError(
            f"The model expects the wrapper {untrusted[0]!r}. If you trust that code, give --env a config "
            "file that lists env.wrappers, such as the run's config.yaml."
        )
    return {"randomize": False} | stored | {"id": named_id or trained_in}


def with_floats(stored: Any) -> Any:
    """Returns a JSON value from a model's metadata, with floats for the strings "inf" and "-inf".

    No setting can be NaN, so "nan" was text in training too.
    """
    if isinstance(stored, dict):
        return {key: with_floats(item) for key, item in stored.items()}
    if isinstance(stored, list):
        return [with_floats(item) for item in stored]
    return float(stored) if stored in ("inf", "-inf") else stored
