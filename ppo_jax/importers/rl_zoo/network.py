"""Converts an RL Zoo entry's `policy` and `policy_kwargs` to the `network` section."""

from typing import Any

from ppo_jax.importers.rl_zoo.parse import Entry

_CNN = {"Mlp": "none", "Cnn": "nature", "MultiInput": "auto"}
# Each policy's name gives its CNN, and whether it is recurrent.
_POLICIES = {f"{kind}{cell}Policy": (cnn, bool(cell)) for kind, cnn in _CNN.items() for cell in ("", "Lstm")}

ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "swish"}
_NEAREST_ACTIVATIONS = {"GELU": "swish", "Mish": "swish", "LeakyReLU": "relu", "ReLU6": "relu", "SELU": "elu"}

_HARMLESS = {"ortho_init": True, "normalize_images": True, "n_lstm_layers": 1}
_REASONS = {
    "ortho_init": "Layers always start orthogonal.",
    "n_lstm_layers": "The memory has one layer.",
    "features_extractor_class": "Write it in flax, and name it in network.encoder.",
    "features_extractor_kwargs": "An encoder of your own takes network.encoder_kwargs.",
    "optimizer_class": "The optimizer is Adam. For another, set ppo.optimizer.",
    "optimizer_kwargs": "The optimizer is Adam, with eps=1e-5. Set ppo.optimizer_kwargs, in optax's names.",
}


def network_section(entry: Entry) -> dict[str, Any]:
    """Returns the `network` section, and notes in `entry` what differs."""
    policy = entry.take("policy", "MlpPolicy")
    if not isinstance(policy, str):
        raise entry.error("policy", policy, "Name one, such as MlpPolicy.")
    if policy not in _POLICIES:
        entry.note(
            "policy", policy, "replaced by MultiInputPolicy. For your own layers, see network.encoder."
        )
    cnn, recurrent = _POLICIES.get(policy, _POLICIES["MultiInputPolicy"])

    options = entry.take_part("policy_kwargs")
    hidden, critic_hidden = _convert_net_arch(options, default=[] if cnn == "nature" else [64, 64])
    shares_cnn = options.take_flag("share_features_extractor", True) and cnn == "nature"
    if policy.startswith("MultiInput") and policy in _POLICIES:
        entry.note("policy", policy, "for any image, the actor and the critic each get a CNN of their own.")
    if shares_cnn and (hidden or critic_hidden):
        options.note("net_arch", hidden, "the critic shares the actor's layers, as well as the CNN.")
    network = {
        "hidden": hidden,
        "activation": _convert_activation(options),
        "shared": shares_cnn,
        "cnn": cnn,
        "log_std_init": options.take("log_std_init", 0.0),
    }
    if critic_hidden != hidden and not shares_cnn:
        network["critic_hidden"] = critic_hidden
    if options.take_flag("squash_output", False):
        network["squash"] = True
    if recurrent:
        network["memory"] = {"cell": "lstm", "size": options.take_count("lstm_hidden_size", 256)}
        entry.note("policy", policy, "the LSTM comes after the hidden layers, not before them.")
    harmless = {"shared_lstm": shares_cnn, "enable_critic_lstm": not shares_cnn}
    reasons = dict.fromkeys(harmless, "The critic has an LSTM of its own unless network.shared is set.")
    options.finish(_HARMLESS | harmless, _REASONS | reasons)
    return network


def _convert_net_arch(options: Entry, default: list[int]) -> tuple[list[int], list[int]]:
    """Returns the widths of the actor's layers, and of the critic's."""
    net_arch = options.take("net_arch")
    shared: list[Any]
    match net_arch:
        case None:
            return default, default
        case dict():
            shared, separate = [], net_arch
        case [*shared, dict() as separate]:  # the form of Stable-Baselines3 before 1.8
            pass
        case _:
            shared, separate = [], {"pi": net_arch, "vf": net_arch}
    actor, critic = separate.get("pi", []), separate.get("vf", [])
    are_widths = all(
        isinstance(widths, list) and all(type(width) is int and width > 0 for width in widths)
        for widths in (shared, actor, critic)
    )
    if not are_widths or not set(separate) <= {"pi", "vf"}:
        raise options.error("net_arch", net_arch, "Write it as [64, 64] or dict(pi=[64, 64], vf=[64, 64]).")
    if shared:
        options.note(
            "net_arch", net_arch, "the actor and the critic each get their own copy of the shared layers."
        )
    return shared + actor, shared + critic


def _convert_activation(options: Entry) -> str:
    activation_fn = options.take("activation_fn", "Tanh")
    name = str(activation_fn).rpartition(".")[2]
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    nearest = _NEAREST_ACTIVATIONS.get(name, "tanh")
    options.note("activation_fn", activation_fn, f"replaced by {nearest}.")
    return nearest
