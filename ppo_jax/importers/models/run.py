"""Makes a run at step 0 from another trainer's model."""

import contextlib
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ppo_jax.config.load import validate_config
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted, merged
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.importers.models import pickles, placing, rsl_rl, sb3
from ppo_jax.importers.models.networks import Model, Unrepresentable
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
_SHAPING = ("network.", "behaviors.", "grow", "env.frame_stack", "ppo.normalize_")


def import_model(path: Path, given: Config, options: Options, output: Path) -> list[str]:
    """Writes the run, whole or not at all, and returns notes on what differs from the model.

    Args:
        given: The env's settings, and any others that are to replace the model's.
    """
    if directory.is_run(output):
        raise UsageError(f"{output} is a run already, and was left alone. Give -o a new directory.")
    directory.check_vacant(output, "-o")
    with _explaining(path):
        archive = _open(path)
    with archive:
        request = RunRequest.of(None, given, output, None, None, False)
        with contextlib.closing(open_run_env(request.env, RunPlan(request.config))) as env:
            info = env.info
        with _explaining(path):
            model = read_model(archive, path, _only_behavior(info), options)
            config = config_for(model, info, request.config, options)

    def weights(policy: Policy) -> Weights:
        with _explaining(path):
            return placing.weights_for(model, config.seed, policy)

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(output) as draft, console.muted(console.warn):
            if _Importer(config, draft, weights).run().status != "stopped":
                raise KeyboardInterrupt
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another directory.") from None
    return model.notes


def read_model(archive: zipfile.ZipFile, path: Path, spec: BehaviorSpec, options: Options) -> Model:
    if "policy.pth" in archive.namelist():
        return sb3.read(archive, spec, options)
    return rsl_rl.read(archive, path, spec, options)


def config_for(model: Model, env: EnvInfo, given: Config, options: Options) -> Config:
    """Returns the model's settings, under those that the user gives."""
    settings = merged(model.settings, placing.network_settings(model, _only_behavior(env).observation_space))
    if env.num_envs:  # a vector env has its own
        settings.pop("env", None)
    needed, explicit = dotted(settings), given.model_dump(exclude_unset=True)
    for key, value in dotted(explicit).items():
        is_needed = value == needed.get(key, dotted(Config().model_dump()).get(key))
        if key.startswith(_SHAPING) and key not in (*_FREE, "ppo.normalize_advantage") and not is_needed:
            raise UsageError(
                f"{key} would change the policy, which the model decides. Import it as it is, and then give "
                "the run to --init-from with the new setting."
            )
    if "ppo.minibatch_size" in options.overrides:
        del settings["ppo"]["minibatches"]
    return validate_config(merged(settings, explicit) | {"grow": {}})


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
