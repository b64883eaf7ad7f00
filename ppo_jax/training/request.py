"""What the user asked for, and the directory that it stands for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_jax.config.load import validated
from ppo_jax.config.schema import Config, Origin
from ppo_jax.config.values import merged
from ppo_jax.demos import dataset
from ppo_jax.envs.source import EnvSource
from ppo_jax.errors import UsageError
from ppo_jax.run import changes
from ppo_jax.run.directory import PathLike

RUNS = Path("runs")


@dataclass(frozen=True)
class RunRequest:
    """`config` is as given, with the env's id in it. `family` is a default directory's name, less digest."""

    env: EnvSource
    config: Config
    run_dir: Path
    family: str | None
    init_from: str | None
    resume_from: str | None
    allow_changes: bool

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
        init, resume = (None if path is None else os.path.normpath(path) for path in (init_from, resume_from))
        family = None
        if run_dir is None:
            label = source.label(config)
            name = config._origin.name if config._origin else (label or "run").rpartition(":")[2]
            family = re.sub(r"[^\w.-]+", "_", name)[:100]
            code, demos = source.code_digest(config), dataset.digest(config)
            digest = changes.digest(
                config, env=source.name, code=code, demos=demos, init_from=init, resume_from=resume
            )
            run_dir = RUNS / f"{family}-{digest}"
        if os.fspath(run_dir) == "":
            raise UsageError("The run directory is empty text. Give --run-dir a path, or leave it out.")
        return cls(source, config, Path(run_dir).expanduser(), family, init, resume, allow_changes)


def _with_env(config: Config, source: EnvSource) -> Config:
    """Validates again, since pydantic's `model_copy` does not. The env that was passed wins."""
    settings, origin = config.model_dump(exclude_unset=True, warnings=False), config._origin
    own = dict(source.settings or {})
    if source.python_env is not None:
        kwargs = own.get("kwargs", {})
        if ignored := [key for key, value in config.env.kwargs.items() if kwargs.get(key) != value]:
            raise UsageError(
                f"env.kwargs.{ignored[0]} cannot reach an env that is already built. "
                "Pass it to the constructor, or give the env's id."
            )
    if own and origin and origin.preset is not None and own["id"] != config.env.id:
        origin = Origin(origin.name, {key: value for key, value in origin.preset.items() if key != "env.id"})
    result = validated(merged(settings, {"env": own}))
    result._origin = origin
    return result
