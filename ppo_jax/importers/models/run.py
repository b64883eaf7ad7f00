"""Makes a run at step 0 from another trainer's model."""

import contextlib
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ppo_jax.config.load import validate_config
from ppo_jax.config.resolve import WARMUP_ITERATIONS
from ppo_jax.config.schema import Config, yielding_minibatches
from ppo_jax.config.values import dotted, merged
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.importers.models import pickles, placing, rsl_rl, sb3
from ppo_jax.importers.models.networks import Unrepresentable
from ppo_jax.importers.models.options import Options
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.run import directory
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.builder import open_run_env
from ppo_jax.training.plan import RunPlan
from ppo_jax.training.request import RunRequest
from ppo_jax.training.trainer import Trainer
from ppo_jax.utils import console, files

# Of the settings that shape the policy, only these can be given. The model decides the others.
_FREE = ("network.activation", "network.log_std_init", "network.memory.sequence_length")
_SHAPING = ("network.", "behaviors.", "grow", "env.frame_stack", "ppo.normalize_obs", "ppo.normalize_reward")


def import_model(path: Path, options: Options, output: Path) -> list[str]:
    """Writes the run, whole or not at all, and returns notes on what differs from the model."""
    if directory.is_run(output):
        raise UsageError(f"{output} is a run already, and was left alone. Give -o a new directory.")
    directory.check_vacant(output, "-o")
    with _explaining(path):
        _open(path).close()
    request = RunRequest.of(None, options.given, output, None, None, False)
    with contextlib.closing(open_run_env(request.env, RunPlan(request.config))) as env:
        config, weights, notes = converted(path, env.info, options)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(output) as draft, console.muted(console.warn):
            _Importer(config, draft, weights).run()
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another directory.") from None
    return notes


def converted(
    path: Path, env: EnvInfo, options: Options
) -> tuple[Config, Callable[[Policy], Weights], list[str]]:
    """Returns a model's settings, the function that gives their policy its weights, and the notes."""
    spec = _only_behavior(env)
    with _explaining(path), _open(path) as archive:
        is_sb3 = "policy.pth" in archive.namelist()
        model = sb3.read(archive, spec, options) if is_sb3 else rsl_rl.read(archive, path, spec, options)
        settings = merged(model.settings, placing.network_settings(model, spec.observation_space))
    if env.num_envs:  # a vector env has its own
        settings.pop("env", None)
    if "total_steps" not in options.overrides:  # the budget that it will really train for is not known yet
        settings["ppo"]["warmup_iterations"] = WARMUP_ITERATIONS
    config = _under_the_users(settings, options)

    def weights(policy: Policy) -> Weights:
        with _explaining(path):
            return placing.weights_for(model, config.seed, policy)

    return config, weights, model.notes


def _under_the_users(settings: dict[str, Any], options: Options) -> Config:
    needed, given = (
        dotted(Config().model_dump()) | dotted(settings),
        options.given.model_dump(exclude_unset=True),
    )
    for key, value in options.overrides.items():
        if key.startswith(_SHAPING) and key not in _FREE and value != needed.get(key):
            raise UsageError(
                f"{key} would change the policy, which the model decides. Import it as it is, and then give "
                "the run to --init-from with the new setting."
            )
    return validate_config(merged(yielding_minibatches(settings, given), given) | {"grow": {}})


class _Importer(Trainer):
    def __init__(self, config: Config, run_dir: Path, weights: Callable[[Policy], Weights]) -> None:
        super().__init__(None, config, run_dir, stop_at_step=0)
        self._request = dataclasses.replace(self._request, weights=weights)


def _only_behavior(env: EnvInfo) -> BehaviorSpec:
    if len(env.specs) > 1:
        raise UsageError(
            f"A model is one policy, and the env has the behaviors {', '.join(env.specs)}. Import it in an "
            "env with only its own, and give that run to behaviors.NAME.init_from."
        )
    return next(iter(env.specs.values()))


def _open(path: Path) -> zipfile.ZipFile:
    """Opens a model, and refuses what is plainly none before any env is built."""
    if not path.exists() and path.with_name(f"{path.name}.zip").is_file():  # as Stable-Baselines3 names it
        path = path.with_name(f"{path.name}.zip")
    if path.suffix == ".pkl" and not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not a model. Give the .zip, and VecNormalize's file as --normalizer.")
    archive = pickles.open_archive(path)
    names = archive.namelist()
    if any(name.endswith("/constants.pkl") for name in names):
        raise Unrepresentable("it is TorchScript, which is code. Give the checkpoint, such as model_1500.pt")
    if "policy.pth" not in names and not any(name.endswith("/data.pkl") for name in names):
        raise ValueError("it has neither a policy.pth nor a data.pkl")
    return archive


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except Unrepresentable as reason:
        raise UsageError(f"{path} cannot be imported exactly: {reason}.") from None
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, or is not a .zip of Stable-Baselines3 or a .pt of rsl_rl: {error}. Save or "
            "copy it again."
        ) from None


# What zipfile raises for a damaged file, and what our readers do for contents of the wrong kind.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, StopIteration),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)
