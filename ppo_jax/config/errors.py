"""Rewords pydantic's errors as one message that names the key, the value and the fix."""

import difflib
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ppo_jax.config.values import Key, SettingError, format_key, format_value, shorten
from ppo_jax.errors import suggest

# The keys are pydantic's error types.
_RULES = {
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "finite_number": "must be finite",
    "bool_type": "must be true or false",
    "string_type": "must be text",
    "list_type": "must be a list",
    "dict_type": "must be a section of `key: value` lines",
    "model_type": "must be a section of `key: value` lines",
    "none_required": "must be null",
    "literal_error": "is not a choice",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
}
_SUFFIXES: dict[str, int | Decimal] = {
    "k": 10**3,
    "m": 10**6,
    "million": 10**6,
    "b": 10**9,
    "g": 10**9,
    "%": Decimal("0.01"),
}

# For each of our settings, these are its names in other PPO trainers.
_FOREIGN_NAMES = {
    "total_steps": "total_timesteps max_steps num_timesteps n_timesteps timesteps steps",
    "env.id": "env_id env_name environment",
    "env.num_envs": "n_envs num_areas",
    "env.kwargs": "env_kwargs",
    "env.params": "env_params environment_parameters",
    "env.max_episode_steps": "episode_length max_step",
    "network": "network_settings policy_kwargs",
    "network.hidden": "net_arch hidden_units num_layers hidden_sizes hidden_layer_sizes layers",
    "network.activation": "activation_fn",
    "network.shared": "shared_critic",
    "ppo": "hyperparameters",
    "ppo.rollout_steps": "n_steps num_steps buffer_size unroll_length",
    "ppo.epochs": "n_epochs num_epoch num_epochs update_epochs",
    "ppo.minibatches": "num_minibatches num_mini_batches",
    "ppo.minibatch_size": "batch_size",
    "ppo.stagger": "init_at_random_ep_len",
    "ppo.learning_rate": "lr",
    "ppo.learning_rate_schedule": "anneal_lr lr_schedule",
    "ppo.gamma": "discount discounting",
    "ppo.gae_lambda": "lambd lambda lam",
    "ppo.clip": "clip_range clip_coef clip_eps epsilon",
    "ppo.clip_schedule": "epsilon_schedule",
    "ppo.entropy_coef": "ent_coef beta entropy_cost",
    "ppo.entropy_schedule": "beta_schedule",
    "ppo.value_coef": "vf_coef",
    "ppo.value_clip": "clip_range_vf clip_vloss vf_clip_param",
    "rewards": "reward_signals",
    "ppo.normalize_advantage": "norm_adv",
    "ppo.normalize_obs": "normalize norm_obs normalize_observations",
    "ppo.normalize_reward": "norm_reward normalize_rewards",
    "checkpoint.every_steps": "checkpoint_interval save_freq",
    "checkpoint.keep_last": "keep_checkpoints",
    "eval.every_steps": "eval_freq",
    "eval.episodes": "n_eval_episodes",
    "logging.every_iterations": "summary_freq log_interval",
    "logging.tensorboard": "tensorboard_log",
    "self_play.pool_size": "window",
    "self_play.snapshot_every_steps": "save_steps",
    "self_play.swap_every_steps": "swap_steps",
    "self_play.side_change_steps": "team_change",
    "self_play.first_rating": "initial_elo",
    "self_play.latest_share": "play_against_latest_model_ratio",
}

SYNONYMS = {name: setting for setting, names in _FOREIGN_NAMES.items() for name in names.split()}

# These synonyms count something else, so copying their value would be wrong.
_DIFFERENT_MEANING = {
    "buffer_size": "It counts steps per env.",
    "hidden_units": "It lists each layer's width, as in [128, 128].",
    "num_layers": "It lists each layer's width, as in [128, 128].",
    "summary_freq": "It counts iterations, not steps.",
    "eval_freq": "It counts the steps of all envs together.",
    "save_freq": "It counts the steps of all envs together.",
    "anneal_lr": "Set it to linear or constant.",
    "normalize": "Rewards have their own setting, ppo.normalize_reward.",
    "reward_signals": "All signals share the discount ppo.gamma.",
}

# Other trainers have these settings and ppo_jax does not, so the nearest spelling would be a wrong guess.
_NO_EQUIVALENT = {
    **dict.fromkeys(("kl_coef", "kl_coeff"), "There is no KL penalty. ppo.target_kl stops an update early."),
    "use_sde": "The nearest is ppo.noise_correlation.",
    "device": "jax chooses the device. For the CPU, set the environment variable JAX_PLATFORMS=cpu.",
    "policy": "The network follows from the observation. See network.cnn and network.memory.",
}
# These are the words that people write for no value, where YAML wants null.
_NO_VALUE_WORDS = ("none", "nil", "auto", "inf")
_NUMBER_TYPES = ("int_type", "float_type")

Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], written: Any, key: Key) -> Model:
    """Returns what is written at `key` of a config as a `model`. Raises SettingError for bad input."""
    try:
        return model.model_validate(written)
    except ValidationError as error:
        raise to_setting_error(error, model, key) from None


def to_setting_error(error: ValidationError, model: type[BaseModel], prefix: Key = ()) -> SettingError:
    """Describes the first problem in `error`. `prefix` is the key of `model` within the whole config."""
    problem = error.errors(include_url=False)[0]
    kind, value, location = problem["type"], problem["input"], problem["loc"]
    key = (*prefix, *location)
    if kind == "extra_forbidden":
        return SettingError(
            f"{format_key(key)} is not a setting. {_unknown_key_hint(model, location, prefix)}", key
        )

    if kind == "less_than" and isinstance(value, int) and value >= 2**63:
        return SettingError(
            f"{format_key(key)}={value:.3g} does not fit in 64 bits. Give it a smaller number.", key
        )

    context = problem.get("ctx", {})
    if kind in _RULES:
        rule = _RULES[kind].format_map(
            {name: str(bound).removesuffix(".0") for name, bound in context.items()}
        )
    else:
        rule = f"is not valid: {str(context.get('error', problem['msg'])).rstrip('.')}"
    if kind == "literal_error":
        hint = _choice_hint(value, re.findall(r"'([^']*)'", context["expected"]))
    else:
        hint = _null_hint(value, _field_at(model, location)) or _value_hint(
            kind, value, key, _section_at(model, location)
        )
    return SettingError(f"{format_key(key)}={format_value(value)} {rule}. {hint}".rstrip(), key)


def respell_number(text: str) -> str | None:
    """Returns the YAML for a number typed as `0,99`, `1,000,000` or `10M`, and None for other text.

    For an ambiguous one such as `1,024` it offers both readings.
    """
    text = text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    # Grouped digits: 1,000,000 or 1 000 000 or 1.000.000.
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}", text):
        digits = re.sub(r"[,'\u2019\s]" if text.count(".") < 2 else r"\.", "_", text)
        return f"{digits} or {text.replace(',', '.')}" if re.fullmatch(r"[-+]?\d+,\d+", text) else digits
    if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text):  # a decimal comma
        return text.replace(",", ".")
    scaled = re.fullmatch(r"([-+]?\d{1,18}(?:[.,]\d{1,18})?)\s?(\D+)", text)
    is_ambiguous = scaled and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", scaled[1])  # 1,500k
    if scaled and scaled[2].lower() in _SUFFIXES and not is_ambiguous:
        number = Decimal(scaled[1].replace(",", ".")) * _SUFFIXES[scaled[2].lower()]
        return f"{int(number):_}" if number == int(number) else str(float(number))
    return None


def missing_space_hint(text: str) -> str | None:
    """Returns a hint if `text` is `key:value` or `key=value`, which YAML reads as one piece of text."""
    if pair := re.match(r"([A-Za-z_][\w.]{0,40})(?::|\s*=\s*)(\S{1,40})", text):
        return f"Write `{pair[1]}: {pair[2]}`, with a colon and a space."
    return None


def _choice_hint(value: Any, choices: list[str]) -> str:
    """Lists the choices. It offers none for a near spelling, since `gelu` is not a mistyped `elu`."""
    word = str(value).lower()
    if (word := {"silu": "swish", "bf16": "bfloat16", "fp32": "float32"}.get(word, word)) in choices:
        return f"Did you mean {word}?"
    return f"The choices are: {', '.join(choices)}."


def _null_hint(value: Any, field: FieldInfo | None) -> str:
    """Returns the advice to write null, if the setting takes that and `value` seems to stand for it."""
    word = value.lower() if isinstance(value, str) else None
    if field and type(None) in get_args(field.annotation):
        is_off = word in _NO_VALUE_WORDS or value in (False, math.inf)  # 0 equals False
        if is_off and section_type(field.annotation):
            return "To turn it off, write null."
        if is_off and str not in get_args(field.annotation):
            return "For no value, write null."
    elif field and (value is None or word in ("none", "nil", "auto")):
        return "Give it a value, or leave it out for the default."
    return ""


def _value_hint(kind: str, value: Any, key: Key, section: type[BaseModel] | None) -> str:
    """Returns how to fix a value that failed with pydantic's error type `kind`, or an empty string."""
    text = value if isinstance(value, str) else ""
    if "hidden" in key[-2:] and re.search(r"\b(pi|vf|actor|critic)\b", str(value)):
        return "The actor and the critic have the same widths. Give one list for both, such as [64, 64]."
    if kind in _NUMBER_TYPES and text:
        return _number_hint(text, key, is_whole=kind == "int_type")
    if kind == "list_type":
        return _list_hint(value, key, section)
    if kind == "string_type" and isinstance(value, int | float):
        return "Put it in quotes."
    if kind == "bool_type" and text.lower() in ("true", "false"):
        return "Write it without quotes."
    if kind in ("model_type", "dict_type"):
        names = list(section.model_fields) if section else []
        # In `env: gymnasium:Hopper-v5` no space is missing, since `gymnasium` is not a key of the section.
        starts_with_key = not section or re.split(r"[:=\s]", text)[0] in names
        hint = missing_space_hint(text) if starts_with_key else None
        return hint or f"Set the keys inside it, such as {format_key(key)}.{names[0] if names else 'NAME'}."
    return "Give it a value, or leave it out." if value is None else ""


def _number_hint(text: str, key: Key, is_whole: bool) -> str:
    """Returns how to write `text` as a number."""
    if isinstance(key[-1], int) and re.fullmatch(r"\d+(\s+\d+)+", text):
        return "Put commas between the items of the list."
    if text.startswith("lin_") and key[-1] in ("learning_rate", "clip"):
        return f"Give the number alone, and set {format_key(key)}_schedule to linear."
    readings = (respell_number(text) or "").split(" or ")
    if readings := [number for number in readings if number and not (is_whole and "." in number)]:
        return f"Write {' or '.join(readings)}."
    if re.fullmatch(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return "Write it without quotes."
    return f"Numbers look like {'64, 1e6' if is_whole else '64, 0.99, 3e-4'} or 1_000_000."


def _list_hint(value: Any, key: Key, section: type[BaseModel] | None) -> str:
    """Returns how to write `value` as a list. `section` is the class of the items, if they are sections."""
    if isinstance(value, dict) and value and all(name.isdigit() for name in value):
        return "An item cannot be set by its index. Give the whole list."
    if section:
        return f"Start each entry with a dash, as in `- {next(iter(section.model_fields))}: ...`."
    if key[-1] == "hidden":
        are_widths = re.fullmatch(r"\(?[1-9]\d*([, ]+[1-9]\d*)*,?\)?", str(value))
        if are_widths:
            return f"Write it in brackets: [{shorten(', '.join(re.findall('[0-9]+', str(value))))}]."
        return "List the width of each layer, as in [64, 64]."
    if isinstance(value, str):
        items = ", ".join(value.split()) if key[-1] == "arguments" else value
        return f"Write it in brackets: [{shorten(items)}]."
    return "Put the items in brackets, or start each with a dash."


def _unknown_key_hint(model: type[BaseModel], location: Key, prefix: Key) -> str:
    """Says what an unknown key probably is: another trainer's name, another section's key, or a typo."""
    word, parent = str(location[-1]), location[:-1]
    if hint := missing_space_hint(word):
        return hint
    all_keys = list(_all_keys(model))
    if "." in word and (*parent, *word.split(".")) in all_keys:
        section, name = word.split(".", 1)
        return f"Dots are for overrides. Here, nest it: `{section}: {{{name}: ...}}`."
    siblings = list((_section_at(model, parent) or model).model_fields)

    def spell(key: Key) -> str:
        """Formats a key. In a behavior it stays there, or the advice would change all behaviors."""
        in_behavior = parent[:1] == ("behaviors",) and len(parent) == 2 and key[0] in siblings
        return format_key((*prefix, *(parent if in_behavior else ()), *key))

    def offer(keys: list[Key]) -> str:
        return f"Did you mean {' or '.join(map(spell, keys))}?"

    word = word.lower().replace("-", "_")
    if word in siblings:
        return offer([(*parent, word)])
    if word in _NO_EQUIVALENT:
        return _NO_EQUIVALENT[word]
    if elsewhere := [key for key in all_keys if key[-1] == word and word not in SYNONYMS]:
        return offer(elsewhere)
    if (word, parent) == ("max_steps", ("env",)):
        return offer([("env", "max_episode_steps"), ("total_steps",)])
    if (setting := SYNONYMS.get(word)) and _synonym_applies(setting, (*prefix, *parent)):
        section, _, name = setting.rpartition(".")
        if not prefix:
            setting = spell(tuple(setting.split(".")))
        elif prefix[-1] == section:
            setting = format_key((*prefix, name))
        return f"Here it is called {setting}. {_DIFFERENT_MEANING.get(word, '')}".rstrip()
    if matches := difflib.get_close_matches(word, siblings, n=1):
        return offer([(*parent, matches[0])])
    if matches := difflib.get_close_matches(word, [str(key[-1]) for key in all_keys], n=1, cutoff=0.75):
        return offer([key for key in all_keys if key[-1] == matches[0]])
    return suggest(word, siblings)


def _synonym_applies(setting: str, parent: Key) -> bool:
    """Returns whether a synonym keeps its meaning in the section `parent`, as `steps` in `eval` does not."""
    has_own_subject = bool(parent) and parent[-1] in (
        "eval",
        "checkpoint",
        "imitation",
        "self_play",
        "memory",
    )
    return not has_own_subject or setting.startswith(f"{parent[-1]}.")


def section_type(annotation: Any) -> type[BaseModel] | None:
    """Returns the section class `S` of the annotation `S`, `S | None`, `list[S]` or `dict[str, S]`."""
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _section_at(model: type[BaseModel], location: Key) -> type[BaseModel] | None:
    """Returns the section class at `location` within `model`, or None if that is not a section."""
    if not location:
        return model
    if isinstance(location[0], int):  # one of a list of sections
        return _section_at(model, location[1:])
    field = model.model_fields.get(str(location[0]))
    if field is None or (section := section_type(field.annotation)) is None:
        return None
    if isinstance(field.default, dict):  # sections by name
        return _section_at(section, location[2:]) if len(location) > 1 else None
    return _section_at(section, location[1:])


def _field_at(model: type[BaseModel], location: Key) -> FieldInfo | None:
    """Returns the setting at `location` within `model`, or None for an item of a list or a dict."""
    section = _section_at(model, location[:-1]) if location else None
    return section.model_fields.get(str(location[-1])) if section else None


def _all_keys(model: type[BaseModel]) -> Iterator[Key]:
    """Yields the key of every setting and section, apart from those inside lists and dicts."""
    for name, field in model.model_fields.items():
        yield (name,)
        if (section := section_type(field.annotation)) and not isinstance(field.default, dict | list):
            yield from ((name, *key) for key in _all_keys(section))
