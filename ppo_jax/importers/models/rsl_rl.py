"""Reads a checkpoint of rsl_rl's PPO, in the layouts of its versions 2 to 6."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.load import read_yaml_file
from ppo_jax.errors import UsageError, suggest
from ppo_jax.importers.models import pickles
from ppo_jax.importers.models.networks import Model, Network, Scaling, StateDict, Unrepresentable
from ppo_jax.importers.models.options import Options
from ppo_jax.importers.models.pickles import as_array, as_dict

_EPSILON = 0.01  # which its normalizer adds to the standard deviation
_ACTIVATIONS = {"elu": "elu", "relu": "relu", "tanh": "tanh", "swish": "swish"}
# Our name of each setting of its algorithm, and the value that its examples have.
_ALGORITHM = {
    "num_learning_epochs": ("epochs", 5),
    "num_mini_batches": ("minibatches", 4),
    "clip_param": ("clip", 0.2),
    "gamma": ("gamma", 0.99),
    "lam": ("gae_lambda", 0.95),
    "value_loss_coef": ("value_coef", 1.0),
    "entropy_coef": ("entropy_coef", 0.01),
    "max_grad_norm": ("max_grad_norm", 1.0),
}
# The names in versions 2 and 3, by the start of each, as later versions have them.
_OLDER_NAMES = {
    "actor.": "actor.mlp.",
    "critic.": "critic.mlp.",
    "memory_a.": "actor.rnn.",
    "memory_c.": "critic.rnn.",
    "actor_obs_normalizer.": "actor.obs_normalizer.",
    "critic_obs_normalizer.": "critic.obs_normalizer.",
    "std": "actor.std",
    "log_std": "actor.log_std",
}
_PREFIXES = {
    "actor_state_dict": "actor.",
    "critic_state_dict": "critic.",
    "obs_norm_state_dict": "actor.obs_normalizer.",
    "critic_obs_norm_state_dict": "critic.obs_normalizer.",
    "privileged_obs_norm_state_dict": "critic.obs_normalizer.",
}


def read(archive: zipfile.ZipFile, path: Path, spec: spaces.BehaviorSpec, options: Options) -> Model:
    if options.normalizer:
        raise UsageError("--normalizer is for Stable-Baselines3. A checkpoint of rsl_rl holds its own.")
    saved, notes = as_dict(pickles.read_torch(archive)), list[str]()
    agent = _agent_config(options.agent_config, path, notes)
    tensors, leaves = _tensors(saved), spaces.leaves(spec.observation_space, "obs")
    if not isinstance(spec.action_space, Box):
        raise UsageError(
            f"rsl_rl's actions are a Box, and the env's are {spaces.short_text(spec.action_space)}. Check "
            "--env."
        )
    log_std = _log_std(tensors)
    actor = _network(tensors, "actor", leaves, options.actor_obs or _groups(agent, "actor", "policy"), [])
    critic = None
    if not options.new_critic:
        critic = _network(
            tensors, "critic", leaves, options.critic_obs or _groups(agent, "critic"), actor.inputs
        )
    tensors.drop(*["critic."] * options.new_critic)
    tensors.finish()

    ppo = _ppo(agent, saved)
    network: dict[str, Any] = {"activation": _activation(agent, options, notes), "obs_clip": None}
    if actor.lstm:
        network["memory"] = {"sequence_length": ppo["rollout_steps"]}
    return Model(actor, critic, log_std, {"network": network, "ppo": ppo}, notes)


def _agent_config(given: Path | None, model: Path, notes: list[str]) -> dict[str, Any]:
    """Returns the settings that it was trained with. Isaac Lab writes them beside the checkpoints."""
    if (path := given or model.parent / "params" / "agent.yaml").exists() or given:
        notes.append(f"Its settings are from {path}.")
        return read_yaml_file(path)[0]
    notes.append("The file has no settings but the learning rate, so the others are rsl_rl's usual ones.")
    return {}


def _section(agent: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return next((agent[name] for name in names if isinstance(agent.get(name), dict)), {})


def _groups(agent: Mapping[str, Any], *names: str) -> list[str] | None:
    groups = _section(agent, "obs_groups")
    return next((groups[name] for name in names if groups.get(name)), None)


def _tensors(saved: Mapping[str, Any]) -> StateDict:
    if not saved.keys() & {"model_state_dict", "actor_state_dict"}:
        raise Unrepresentable(
            "it is a file of torch, but not of rsl_rl's PPO. For Stable-Baselines3, give the whole .zip"
        )
    tensors = {}
    for name, tensor in as_dict(saved.get("model_state_dict", {})).items():
        start = next((x for x in _OLDER_NAMES if name.startswith(x)), "")
        tensors[_OLDER_NAMES.get(start, "") + name.removeprefix(start)] = tensor
    for key, prefix in _PREFIXES.items():
        tensors |= {prefix + name: tensor for name, tensor in as_dict(saved.get(key, {})).items()}
    if any(name.startswith(("student.", "teacher.")) for name in tensors):
        raise Unrepresentable("it is a checkpoint of rsl_rl's distillation, and not of its PPO")
    return StateDict(tensors)


def _log_std(tensors: StateDict) -> np.ndarray:
    for name in ("actor.log_std", "actor.distribution.log_std_param"):
        if name in tensors:
            return tensors.take(name)
    for name in ("actor.std", "actor.distribution.std_param"):
        if name in tensors:
            return np.log(np.maximum(tensors.take(name), 1e-6))  # as rsl_rl bounds it
    raise Unrepresentable("its distribution is not a Gaussian with one learned spread for each action")


def _network(
    tensors: StateDict,
    role: str,
    leaves: Mapping[str, spaces.Leaf],
    stated: list[str] | None,
    usual: list[str],
) -> Network:
    """Takes the actor or the critic. `usual` are leaves that it may well read together: the actor's."""
    if tensors.has(f"{role}.cnn") or tensors.has(f"{role}_cnn"):
        raise Unrepresentable("it has rsl_rl's CNN, whose strides and pooling the file does not hold")
    *hidden, head = tensors.sequential(f"{role}.mlp") or [tensors.linear(f"{role}.mlp.0")]
    lstm = tensors.lstm(f"{role}.rnn.rnn")
    width = (lstm.from_input if lstm else [*hidden, head][0]).weight.shape[1]
    sizes = {name: math.prod(x.shape) for name, x in leaves.items() if isinstance(x, Box)}
    network = Network(_inputs(role, width, sizes, stated, usual), hidden, head, lstm)
    if tensors.has(module := f"{role}.obs_normalizer."):
        mean, std, _ = (tensors.take(f"{module}_{name}").ravel() for name in ("mean", "std", "var"))
        count = float(tensors.take(f"{module}count")) if f"{module}count" in tensors else 1e8
        ends = np.cumsum([sizes[name] for name in network.inputs])[:-1]
        for name, *parts in zip(
            network.inputs, np.split(mean, ends), np.split(std + _EPSILON, ends), strict=True
        ):
            network.scalings[name] = Scaling(parts[0], parts[1], count)
    return network


def _inputs(
    role: str, width: int, sizes: Mapping[str, int], stated: list[str] | None, usual: list[str]
) -> list[str]:
    """Returns the leaves that a network reads. The file has only their total size."""
    keys = {name.removeprefix("obs."): name for name in sizes}
    listed = ", ".join(f"{key} has {sizes[name]:,}" for key, name in keys.items())
    if stated and list(keys) != ["obs"]:
        if unknown := [key for key in stated if key not in keys]:
            raise UsageError(
                f"The env's observation has no {unknown[0]}. Give --{role}-obs. {suggest(unknown[0], keys)}"
            )
        candidates = [[keys[key] for key in stated]]
    elif sizes.get(by_name := f"obs.{'policy' if role == 'actor' else 'critic'}") == width:
        candidates = [[by_name]]
    else:
        candidates = [[name] for name in sizes] + [usual] * (len(usual) > 1)
    fitting = [names for names in candidates if sum(sizes[name] for name in names) == width]
    if len(fitting) != 1:
        way_out = (
            "Check --env"
            if len(keys) < 2
            else f"Say which it reads, in their order, as in --{role}-obs {','.join(list(keys)[:2])}"
        )
        alone = ", or import the actor alone with --new-critic" * (role == "critic")
        raise UsageError(f"The {role} reads {width:,} values, and of the env's, {listed}. {way_out}{alone}.")
    return fitting[0]


def _activation(agent: Mapping[str, Any], options: Options, notes: list[str]) -> str:
    if given := options.overrides.get("network.activation"):
        return str(given)
    roles = ["actor", *["critic"] * (not options.new_critic)]
    names = {
        str(name).lower() for role in roles if (name := _section(agent, role, "policy").get("activation"))
    }
    if not names:
        notes.append(
            "The file does not hold the activation, which is taken to be rsl_rl's default, elu. If it was "
            "another, import it again with network.activation."
        )
        return "elu"
    if len(names) > 1 or not (activation := _ACTIVATIONS.get(min(names))):
        raise Unrepresentable(
            f"its activation is {' and '.join(sorted(names))}, and ours is one of {', '.join(_ACTIVATIONS)}"
        )
    return activation


def _ppo(agent: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = _section(agent, "algorithm")
    ppo = {ours: algorithm.get(theirs, usual) for theirs, (ours, usual) in _ALGORITHM.items()}
    ppo |= {
        "rollout_steps": agent.get("num_steps_per_env", 24),
        "optimizer": "adam",
        "normalize_reward": False,
    }
    ppo["learning_rate"], ppo["learning_rate_schedule"] = algorithm.get("learning_rate", 1e-3), "constant"
    if optimizer := saved.get("optimizer_state_dict"):  # where an adaptive rate had come to
        ppo["learning_rate"] = float(as_array(as_dict(optimizer)["param_groups"][0]["lr"]))
    if algorithm.get("schedule", "adaptive") == "adaptive":
        ppo |= {"learning_rate_schedule": "adaptive", "target_kl": algorithm.get("desired_kl", 0.01)}
    return ppo | ({"value_clip": ppo["clip"]} if algorithm.get("use_clipped_value_loss", True) else {})
