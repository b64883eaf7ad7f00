"""Checks the arguments that name a run, and gives the run its default directory."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_jax.config.load import validate_config
from ppo_jax.config.schema import Config, Origin
from ppo_jax.config.values import merged
from ppo_jax.demos import dataset
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.run import changes, directory
from ppo_jax.run.directory import PathLike
from ppo_jax.run.mirror.store import check_url

RUNS = Path("runs")


@dataclass(frozen=True)
class RunRequest:
    """The checked arguments of a `Trainer`. Each start makes a `RunPlan` from them and from the disk.

    Attributes:
        config: As the user gave it, with the env's id in it.
        default_name: If `run_dir` is the default one, its name without the digest.
        notes: For the user, on how `run_dir` was chosen.
        weights: Gives the policy of a new run its weights, as from another trainer's model.
    """

    env: EnvSource
    config: Config
    run_dir: Path
    default_name: str | None
    init_from: str | None
    resume_from: str | None
    allow_changes: bool
    notes: tuple[str, ...] = ()
    weights: Callable[[Policy], Weights] | None = None

    @classmethod
    def of(
        cls,
        env: Any,
        config: Config | None,
        run_dir: PathLike | None,
        init_from: PathLike | None,
        resume_from: PathLike | None,
        allow_changes: bool,
    ) -> "RunRequest":
        if isinstance(env, Config) and config is None:
            env, config = None, env
        if not isinstance(config, Config | None):
            raise UsageError(f"The config is a {type(config).__name__}. Make one with Config or load_config.")
        if init_from is not None and resume_from is not None:
            raise UsageError("Give --init-from for the weights alone or --resume-from for all, not both.")
        source = EnvSource.of(env)
        config = _with_env(config or Config(), source)
        for place in filter(None, (run_dir, init_from, resume_from)):
            directory.refuse_url(place)
        if (url := config.checkpoint.mirror_url()) is not None:
            check_url(url)
        init, resume = (None if path is None else os.path.normpath(path) for path in (init_from, resume_from))
        default_name = None
        if run_dir is None:
            label = source.label(config)
            name = config._origin.name if config._origin else (label or "run").rpartition(":")[2]
            default_name = re.sub(r"[^\w.-]+", "_", name)[:100]
            code, demos = source.code_digest(config), dataset.digest(config)
            digest = changes.digest(
                config, env=source.name, code=code, demos=demos, init_from=init, resume_from=resume
            )
            run_dir = RUNS / f"{default_name}-{digest}"
        if os.fspath(run_dir) == "":
            raise UsageError("The run directory is empty text. Give --run-dir a path, or leave it out.")
        config = changes.anchored(config)
        return cls(source, config, Path(run_dir).expanduser(), default_name, init, resume, allow_changes)


def _with_env(config: Config, source: EnvSource) -> Config:
    """Returns the config with the env that was passed in it, validated again, which `model_copy` is not."""
    settings, origin = config.model_dump(exclude_unset=True, warnings=False), config._origin
    env_settings = dict(source.settings or {})
    if source.python_env is not None:
        kwargs = env_settings.get("kwargs", {})
        if ignored := [key for key, value in config.env.kwargs.items() if kwargs.get(key) != value]:
            raise UsageError(
                f"env.kwargs.{ignored[0]} cannot reach an env that is already built. "
                "Pass it to the constructor, or give the env's id."
            )
    if env_settings and origin and origin.preset is not None and env_settings["id"] != config.env.id:
        origin = Origin(origin.name, {key: value for key, value in origin.preset.items() if key != "env.id"})
    result = validate_config(merged(settings, {"env": env_settings}))
    result._origin = origin
    return result
