"""Converts the settings of one behavior's trainer."""

import math
import os
from pathlib import Path
from typing import Any

from ppo_jax.config.batch_shape import divisors
from ppo_jax.config.values import format_value
from ppo_jax.importers.ml_agents.schema import Gail, Trainer

_LOG_STD_INIT = round(math.log(1 / 3), 3)  # ML-Agents draws with a deviation of 1, and divides by 3
_CNNS = {"simple": "auto", "nature_cnn": "nature", "resnet": "resnet", "fully_connected": "none"}


def network(trainer: Trainer, notes: list[str]) -> dict[str, Any]:
    settings = trainer.network_settings
    if settings.vis_encode_type not in _CNNS:
        notes.append(
            f"vis_encode_type={settings.vis_encode_type}: replaced by network.cnn=auto. For that encoder, "
            "write a network.encoder."
        )
    memory = settings.memory and {
        "cell": "lstm",
        "size": settings.memory.memory_size // 2,  # ML-Agents counts both of an LSTM's states
        "sequence_length": settings.memory.sequence_length,
    }
    return {
        "hidden": [settings.hidden_units] * settings.num_layers,
        "activation": "swish",
        "shared": trainer.hyperparameters.shared_critic,
        "cnn": _CNNS.get(settings.vis_encode_type, "auto"),
        "memory": memory,
        "goal": [] if settings.goal_conditioning_type == "none" else None,
        "log_std_init": _LOG_STD_INIT,
    }


def sequence_length(trainer: Trainer) -> int:
    memory = trainer.network_settings.memory
    return memory.sequence_length if memory else 1


def checkpoint_interval(trainer: Trainer) -> int:
    even = max(trainer.max_steps // trainer.keep_checkpoints, 1)
    return even if trainer.even_checkpoints else trainer.checkpoint_interval


def ppo(trainer: Trainer, batch: int) -> dict[str, Any]:
    """Returns the `ppo` section for iterations of `batch` steps, without `rollout_steps`."""
    settings, signals = trainer.hyperparameters, trainer.reward_signals
    discounted = signals.extrinsic or signals.gail or signals.curiosity or signals.rnd
    sequences = batch // sequence_length(trainer)
    return {
        "minibatches": min(divisors(sequences), key=lambda n: abs(math.log(batch / n / settings.batch_size))),
        "epochs": settings.num_epoch,
        "learning_rate": settings.learning_rate,
        "learning_rate_schedule": settings.learning_rate_schedule,
        "gamma": discounted.gamma if discounted else 0.99,
        "gae_lambda": settings.lambd,
        "time_horizon": trainer.time_horizon,
        "critic": "group" if trainer.trainer_type == "poca" else "own",
        "clip": settings.epsilon,
        "clip_schedule": settings.epsilon_schedule or settings.learning_rate_schedule,
        "entropy_coef": settings.beta,
        "entropy_schedule": settings.beta_schedule or settings.learning_rate_schedule,
        "max_grad_norm": None,
        "normalize_obs": trainer.network_settings.normalize,
        "normalize_reward": False,
    }


def imitation(trainer: Trainer, notes: list[str]) -> dict[str, Any]:
    if not (cloning := trainer.behavioral_cloning):
        return {"demos": []}
    notes.append(
        f"behavioral_cloning.strength={cloning.strength}: now imitation.coef, which weighs a loss where "
        "strength scales a learning rate."
    )
    return {
        "demos": [_demo_path(cloning.demo_path, notes)],
        "warm_start": 0,
        "coef": cloning.strength,
        "decay_steps": cloning.steps or trainer.max_steps,
        "batch_size": cloning.batch_size or trainer.hyperparameters.batch_size,
    }


def rewards(trainer: Trainer, gamma: float, notes: list[str]) -> dict[str, dict[str, Any]]:
    signals = trainer.reward_signals
    env_strength = signals.extrinsic.strength if signals.extrinsic else 0.0
    entries: dict[str, dict[str, Any]] = (
        {} if env_strength == 1 else {"extrinsic": {"strength": env_strength}}
    )
    for name in ("curiosity", "rnd", "gail"):
        if not (signal := getattr(signals, name)):
            continue
        layers = signal.network_settings
        is_older = signal.encoding_size and "network_settings" not in signal.model_fields_set
        entries[name] = {
            "strength": signal.strength,
            "learning_rate": signal.learning_rate,
            "hidden": [signal.encoding_size if is_older else layers.hidden_units] * layers.num_layers,
        }
        if isinstance(signal, Gail):
            entries[name] |= {
                "demos": [_demo_path(signal.demo_path, notes)],
                "use_actions": signal.use_actions,
            }
        else:
            notes.append(
                f"{name}.strength={signal.strength}: kept, but the bonus is scaled otherwise, so tune it."
            )
        if signal.gamma != gamma:
            notes.append(f"{name}.gamma={signal.gamma}: left out. All signals share ppo.gamma.")
    return entries


def _demo_path(written: str, notes: list[str]) -> str:
    """Returns a path that holds wherever the new config is. ML-Agents reads it from the working directory."""
    path = Path(written).absolute()
    if not os.path.exists(path):
        notes.append(f"demo_path={format_value(written)}: not found from this directory. Correct the path.")
    return str(path)
