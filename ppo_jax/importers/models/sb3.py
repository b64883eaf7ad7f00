"""Reads a zip of Stable-Baselines3's PPO, MaskablePPO or RecurrentPPO, with its `VecNormalize` file."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import MultiBinary

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.importers.models import pickles, sb3_spaces
from ppo_jax.importers.models.networks import (
    Linear,
    Model,
    NatureCnn,
    Network,
    Scaling,
    StateDict,
    Unrepresentable,
)
from ppo_jax.importers.models.options import Options
from ppo_jax.importers.models.pickles import Pickled, as_array, as_dict, name_of
from ppo_jax.importers.rl_zoo.convert import ppo_section
from ppo_jax.importers.rl_zoo.network import ACTIVATIONS
from ppo_jax.importers.rl_zoo.parse import Entry

_POLICY_MODULES = (
    "stable_baselines3.common.policies",
    "sb3_contrib.common.maskable.policies",
    "sb3_contrib.common.recurrent.policies",
)
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]
_NUMBERS = (
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm"),
    *("target_kl", "normalize_advantage", "use_sde", "sde_sample_freq"),
)
_FIXED = 1e15  # as a normalizer's count, so that no run moves it


class _Data:
    """The zip's `data`: JSON, in which any value that JSON cannot hold is a pickle."""

    def __init__(self, text: bytes) -> None:
        self._values = dict(json.loads(text))

    def is_set(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str) -> Any:
        value = self._values.get(key)
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.read_pickle(base64.b64decode(value[":serialized:"]))
        return value


def read(archive: zipfile.ZipFile, spec: spaces.BehaviorSpec, options: Options) -> Model:
    if (
        options.agent_config
        or options.actor_obs
        or options.critic_obs
        or "network.activation" in options.overrides
    ):
        raise UsageError(
            "--agent-config, --actor-obs, --critic-obs and network.activation are for rsl_rl. A model of "
            "Stable-Baselines3 says all that itself."
        )
    data = _Data(archive.read("data"))
    kwargs, policy = as_dict(data.get("policy_kwargs") or {}), name_of(data.get("policy_class"))
    activation = _checked_activation(policy, kwargs)
    if not data.is_set("clip_range"):
        raise Unrepresentable(
            "it was trained by another algorithm than PPO, whose settings mean other things"
        )
    saved_space = sb3_spaces.as_space(data.get("observation_space"))
    orders = sb3_spaces.flattening_orders(saved_space, spec.observation_space)
    if saved_space.shape != spec.observation_space.shape:
        _check_padding(options.given.env.wrappers)
    sb3_spaces.check_action_space(sb3_spaces.as_space(data.get("action_space")), spec.action_space)
    notes = _notes_on_masks(".maskable." in policy, spec.masked)

    tensors = StateDict(
        as_dict(pickles.read_torch(pickles.open_archive(io.BytesIO(archive.read("policy.pth")))))
    )
    leaves = spaces.leaves(saved_space, "obs")
    actor, critic = _networks(tensors, list(leaves), kwargs)
    if isinstance(spec.action_space, MultiBinary) and ".maskable." not in policy:
        actor.head = Linear(
            *(np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in actor.head)
        )  # off, on
    log_std = tensors.take("log_std") if "log_std" in tensors else None
    tensors.finish()
    if data.get("use_sde"):
        log_std = None
        notes.append(_note_on_sde(options))

    settings = _settings(data, bool(actor.lstm), notes)
    settings["network"] |= {"activation": activation, "squash": bool(kwargs.get("squash_output"))}
    model = Model(actor, None if options.new_critic else critic, log_std, settings, notes)
    scalings = {
        name: Scaling(std=255.0, samples=None if name in actor.cnns else _FIXED)
        for name, leaf in leaves.items()
        if sb3_spaces.is_image(leaf) and kwargs.get("normalize_images", True)
    }
    if options.normalizer:
        scalings |= _read_normalizer(options.normalizer, leaves, model)
    elif data.is_set("_last_original_obs") and options.overrides.get("ppo.normalize_obs") is not False:
        raise UsageError(
            "The model was trained under VecNormalize, and would act wrongly without its statistics. Give "
            "the file from VecNormalize.save as --normalizer. If only rewards were normalized, "
            "ppo.normalize_obs=false does without it."
        )
    for network in (actor, critic):
        network.scalings, network.orders = scalings, orders
    return model


def _checked_activation(policy: str, kwargs: Mapping[str, Any]) -> str:
    """Refuses classes that the weights do not describe."""
    if policy.rpartition(".")[0] not in _POLICY_MODULES:
        is_stock = policy.startswith(("stable_baselines3.", "sb3_contrib."))
        raise Unrepresentable(
            f"its policy is {policy}, which is not PPO's" if is_stock else "its policy is a class of your own"
        )
    if (
        "features_extractor_class" in kwargs
        and name_of(kwargs["features_extractor_class"]) not in _EXTRACTORS
    ):
        raise Unrepresentable("its features_extractor_class is torch code of your own")
    name = name_of(kwargs["activation_fn"]) if "activation_fn" in kwargs else "torch.Tanh"
    if not (name.startswith("torch.") and (activation := ACTIVATIONS.get(name.rpartition(".")[2]))):
        shown = name.rpartition(".")[2] if name.startswith("torch.") else "code of your own"
        raise Unrepresentable(f"its activation is {shown}, and ours are {', '.join(ACTIVATIONS)}")
    return activation


def _check_padding(wrappers: list[Any]) -> None:
    for entry in wrappers:
        for name, kwargs in entry.items() if isinstance(entry, dict) else ():
            if name.endswith("FrameStackObservation") and (kwargs or {}).get("padding_type") != "zero":
                raise UsageError(
                    f"VecFrameStack begins an episode with zeros. Give {name} padding_type: zero."
                )


def _notes_on_masks(is_maskable: bool, has_masks: bool) -> list[str]:
    if is_maskable and not has_masks:
        raise UsageError(
            "The model is MaskablePPO's, and the env gives no action masks, so it would take forbidden "
            "actions. Give the env an action_masks() method."
        )
    return ["The env's action masks apply from here on. The model was trained without them."] * (
        has_masks and not is_maskable
    )


def _networks(tensors: StateDict, leaves: list[str], kwargs: Mapping[str, Any]) -> tuple[Network, Network]:
    shared_cnns = _cnns(tensors, "features_extractor", leaves)
    shared_layers = tensors.sequential("mlp_extractor.shared_net")  # before version 1.8
    actor, critic = (
        Network(
            leaves,
            shared_layers + tensors.sequential(f"mlp_extractor.{layers}"),
            tensors.linear(head),
            tensors.lstm(lstm),
            _cnns(tensors, extractor, leaves) or shared_cnns,
        )
        for extractor, lstm, layers, head in (
            ("pi_features_extractor", "lstm_actor", "policy_net", "action_net"),
            ("vf_features_extractor", "lstm_critic", "value_net", "value_net"),
        )
    )
    if kwargs.get("shared_lstm"):
        critic.lstm, critic.cnns = actor.lstm, actor.cnns
    elif "critic.weight" in tensors:  # which stands in for its LSTM, with no activation
        first, *rest = *critic.hidden, critic.head
        *critic.hidden, critic.head = first.after(tensors.linear("critic")), *rest
    return actor, critic


def _cnns(tensors: StateDict, extractor: str, leaves: list[str]) -> dict[str, NatureCnn]:
    modules = {
        x: extractor if x == "obs" else f"{extractor}.extractors.{x.removeprefix('obs.')}" for x in leaves
    }
    return {
        leaf: NatureCnn(tensors.sequential(f"{module}.cnn", axes=4), tensors.linear(f"{module}.linear.0"))
        for leaf, module in modules.items()
        if tensors.has(f"{module}.cnn.")
    }


def _note_on_sde(options: Options) -> str:
    if "network.log_std_init" not in options.overrides:
        raise Unrepresentable(
            "it explores with gSDE, whose spread follows its last layer. To import it with the same mean "
            "and a plain spread, give one, such as network.log_std_init=-1"
        )
    return "Its mean action is the model's, and its spread is network.log_std_init in place of gSDE's."


def _settings(data: _Data, is_recurrent: bool, notes: list[str]) -> dict[str, Any]:
    values = {key: data.get(key) for key in _NUMBERS if data.is_set(key)}
    values = {key: as_array(x).item() if isinstance(x, Pickled) else x for key, x in values.items()}
    for key in ("learning_rate", "clip_range", "clip_range_vf"):
        if data.is_set(key):
            try:
                values[key] = _as_zoo_schedule(data.get(key))
            except (ValueError, LookupError):
                notes.append(
                    f"{key} is a Python function, which is not run. It has Stable-Baselines3's default."
                )
    entry, num_envs = Entry(dict(values), notes=notes), data.get("n_envs") or 1
    memory: dict[str, Any] | None = {"cell": "lstm"} if is_recurrent else None
    settings = {
        "env": {"num_envs": num_envs},
        "network": {"memory": memory} if memory else {},
        "ppo": ppo_section(entry, num_envs, memory) | {"optimizer": "adam"},
    }
    if str(values.get("learning_rate")).startswith("lin_"):
        notes.append(
            "Its learning rate had been falling, and starts from the top again. To fine-tune the model, "
            "lower ppo.learning_rate."
        )
    return settings | ({"total_steps": int(steps)} if (steps := data.get("_total_timesteps")) else {})


def _as_zoo_schedule(schedule: object) -> float | str:
    """Returns a number, or text such as `lin_3e-4`. Raises ValueError for any other schedule."""
    match name_of(schedule).removeprefix("stable_baselines3.common.utils."):
        case "FloatSchedule":
            return _as_zoo_schedule(as_dict(schedule)["value_schedule"])
        case "ConstantSchedule":
            return _as_zoo_schedule(as_dict(schedule)["val"])
        case "LinearSchedule" if as_dict(schedule)["end"] == 0 and as_dict(schedule)["end_fraction"] == 1:
            return f"lin_{as_dict(schedule)['start']}"
        case "rl_zoo3.utils.SimpleLinearSchedule":
            return f"lin_{as_dict(schedule)['initial_value']}"
    match pickles.closure_of(schedule):  # as before version 2.7
        case "constant_fn.<locals>.func" | "get_schedule_fn.<locals>.<lambda>", [inner]:
            return _as_zoo_schedule(inner)
    return float(as_array(schedule))


def _read_normalizer(path: Path, leaves: Mapping[str, spaces.Leaf], model: Model) -> dict[str, Scaling]:
    """Returns each normalized leaf's statistics, and gives the model the rest."""
    try:
        pickled = pickles.read_pickle(path.read_bytes())
        if not name_of(pickled).endswith(".VecNormalize"):
            raise ValueError(f"it holds a {name_of(pickled)}")
        state = as_dict(pickled)
        epsilon, clip = float(as_array(state["epsilon"])), float(as_array(state["clip_obs"]))
        by_leaf = {}
        if state["norm_obs"]:
            is_single = name_of(state["obs_rms"]).endswith("RunningMeanStd")
            by_leaf = (
                {"obs": state["obs_rms"]}
                if is_single
                else {f"obs.{k}": x for k, x in as_dict(state["obs_rms"]).items()}
            )
        moments = {name: _moments(x) for name, x in by_leaf.items()}
        returns = _moments(state["ret_rms"]) if state["norm_reward"] else None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is not a file from VecNormalize.save: {error}.") from None
    for name, (_, mean, _) in moments.items():
        if name not in leaves or mean.size != math.prod(leaves[name].shape or ()):
            raise UsageError(
                f"{path} has statistics of shape {mean.shape} for {name}, so it is another model's."
            )
        if name in model.actor.cnns or sb3_spaces.is_image(leaves[name]):
            raise Unrepresentable(
                f"VecNormalize has statistics for each pixel of {name}, and ours are by channel"
            )
    model.settings["network"]["obs_clip"] = clip if math.isfinite(clip) else None
    if returns:
        model.returns = (
            float(returns[0]),
            float(returns[1]),
            float(returns[2]),
            math.sqrt(returns[2] + epsilon),
        )
        model.settings["ppo"]["normalize_reward"] = True
    return {
        name: Scaling(mean.ravel(), np.sqrt(var + epsilon).ravel(), float(count))
        for name, (count, mean, var) in moments.items()
    }


def _moments(running: object) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count, mean, var = (
        as_array(as_dict(running)[key]).astype(np.float64) for key in ("count", "mean", "var")
    )
    if not (np.isfinite([mean, var]).all() and (var >= 0).all()):
        raise ValueError("its statistics are not finite")
    return count, mean, var
