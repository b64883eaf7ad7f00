"""Which env a model is played in."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_jax.config.load import load_config, validated
from ppo_jax.config.schema import EnvConfig
from ppo_jax.config.values import merged
from ppo_jax.envs import registry
from ppo_jax.envs.classic import BUILT_IN
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.run.directory import PathLike, RunDirectory

# A name in a registry. Unlike `pkg.mod:Name` and `file.py:Name`, it leads to no code of the model's choice.
_REGISTERED = r"((gymnasium|gymnax|brax|playground):)?(ALE/)?[\w-]+"
_STOCK_WRAPPER = r"gymnasium\.wrappers:(?!Record|Human|Render)\w+"


def env_settings(
    source: PathLike, policy: OnnxPolicy | None, named: str | None, overrides: Sequence[str] = ()
) -> EnvConfig:
    """The env of training, unless `named` is another env's id or a config file."""
    if stray := [word for word in overrides if not word.startswith("env.")]:
        raise UsageError(f"{stray[0]} is not a setting of the env. Write env.params.name=value, for example.")
    if named and named.lower().endswith((".yaml", ".yml")):
        return load_config(named, overrides).env
    changes = load_config(None, overrides).env.model_dump(exclude_unset=True)
    named = changes.pop("id", named)
    if not policy or (named and registry.env_name(named) != policy.metadata.get("env_id")):
        settings = {"id": named}
    elif os.path.isdir(Path(source).expanduser()):
        settings = _of_run(RunDirectory.open(source), policy, named)
    else:
        settings = _of_model(policy, named)
    return validated({"env": merged(settings, changes)}).env


def _of_run(run: RunDirectory, policy: OnnxPolicy, named: str | None) -> dict[str, Any]:
    own = [checkpoint for checkpoint in run.checkpoints() if checkpoint.step == policy.step]
    if not (env_id := named or run.config().env.id):
        raise UsageError(
            f"{policy.metadata['env_id']} was defined in a notebook or a function. Give --env file.py:Name."
        )
    return (own[0] if own else run).config().env.model_dump() | {"id": env_id}


def _of_model(policy: OnnxPolicy, named: str | None) -> dict[str, Any]:
    """A model may come from anyone, so its metadata alone never makes us run code that it names."""
    keys = {"kwargs": "env_kwargs", "params": "env_params", "wrappers": "env_wrappers"}
    keys["max_episode_steps"] = "max_episode_steps"
    try:
        stored = {
            name: json.loads(policy.metadata[key]) for name, key in keys.items() if key in policy.metadata
        }
        # Infinity is stored as text, and is always an env's own default.
        params = {name: x for name, x in stored.get("params", {}).items() if 'inf"' not in json.dumps(x)}
        wrappers = [next(iter(x)) if isinstance(x, dict) else x for x in stored.get("wrappers", ())]
        foreign = [name for name in wrappers if not re.fullmatch(_STOCK_WRAPPER, name)]
    except (ValueError, TypeError, AttributeError, StopIteration):
        raise UsageError("The model's account of its env is damaged. Give --env a config file.") from None
    trained_in = policy.metadata.get("env_id", "")
    plain = re.fullmatch(_REGISTERED, trained_in) and not stored.get("kwargs") and not wrappers
    if not (named or trained_in in BUILT_IN or plain):
        raise UsageError(
            f"The model was trained in {trained_in!r}. If you trust that code, name it with --env."
        )
    if foreign:
        raise UsageError(
            f"The model expects the wrapper {foreign[0]!r}. If you trust that code, give --env a config "
            "file that lists env.wrappers, such as the run's config.yaml."
        )
    return stored | {"id": named or trained_in, "params": params}
