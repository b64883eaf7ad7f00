"""This module rewords pydantic's errors as one message that names the key, the value and the fix."""

import difflib
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ppo_jax.config.values import Key, SettingError, format_key, format_value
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
    "ppo.rollout_steps": "n_steps num_steps time_horizon buffer_size unroll_length",
    "ppo.epochs": "n_epochs num_epoch num_epochs update_epochs",
    "ppo.minibatches": "batch_size minibatch_size num_minibatches",
    "ppo.learning_rate": "lr",
    "ppo.learning_rate_schedule": "anneal_lr lr_schedule",
    "ppo.gamma": "discount discounting reward_signals",
    "ppo.gae_lambda": "lambd lambda lam",
    "ppo.clip": "clip_range clip_coef clip_eps epsilon",
    "ppo.clip_schedule": "epsilon_schedule",
    "ppo.entropy_coef": "ent_coef beta entropy_cost",
    "ppo.entropy_schedule": "beta_schedule",
    "ppo.value_coef": "vf_coef",
    "ppo.normalize_advantage": "norm_adv",
    "ppo.normalize_obs": "normalize norm_obs normalize_observations",
    "ppo.normalize_reward": "norm_reward normalize_rewards",
    "checkpoint.every_steps": "checkpoint_interval save_freq",
    "checkpoint.keep_last": "keep_checkpoints",
    "eval.every_steps": "eval_freq",
    "eval.episodes": "n_eval_episodes",
    "logging.every_iterations": "summary_freq log_interval",
    "logging.tensorboard": "tensorboard_log",
}

SYNONYMS = {name: setting for setting, names in _FOREIGN_NAMES.items() for name in names.split()}

# These synonyms count something else, so copying their value would be wrong.
_DIFFERENT_MEANING = {
    "batch_size": "It counts the minibatches in a rollout, not their size.",
    "minibatch_size": "It counts the minibatches in a rollout, not their size.",
    "buffer_size": "It counts steps per env.",
    "hidden_units": "It lists each layer's width, as in [128, 128].",
    "num_layers": "It lists each layer's width, as in [128, 128].",
    "summary_freq": "It counts iterations, not steps.",
}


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
        hint = suggest(str(value), re.findall(r"'([^']*)'", context["expected"]))
    else:
        hint = _value_hint(kind, value, key, _section_at(model, location))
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
    if scaled and scaled[2].lower() in _SUFFIXES:
        number = Decimal(scaled[1].replace(",", ".")) * _SUFFIXES[scaled[2].lower()]
        return f"{int(number):_}" if number == int(number) else str(float(number))
    return None


def missing_space_hint(text: str) -> str | None:
    """Returns a hint if `text` is `key:value` or `key=value`, which YAML reads as one piece of text."""
    if pair := re.match(r"([A-Za-z_][\w.]{0,40})(?::|\s*=\s*)(\S{1,40})", text):
        return f"Write `{pair[1]}: {pair[2]}`, with a colon and a space."
    return None


def _value_hint(kind: str, value: Any, key: Key, section: type[BaseModel] | None) -> str:
    """Returns how to fix a value that failed with pydantic's error type `kind`, or an empty string."""
    text = value if isinstance(value, str) else ""
    if text.lower() in ("none", "nil"):
        return "For no value, write null."
    if kind in ("int_type", "float_type") and text:
        if number := respell_number(text):
            return f"Write {number}."
        if re.fullmatch(r"[-+]?[\d_.]+([eE][-+]?\d+)?", text):
            return "Write it without quotes."
        return "Numbers look like 64, 0.99, 3e-4 or 1_000_000."
    if kind == "list_type" and section:
        return f"Start each entry with a dash, as in `- {next(iter(section.model_fields))}: ...`."
    if kind == "list_type":
        numbers = re.findall("[0-9]{1,9}", str(value))[:8]
        return f"Write it in brackets: [{', '.join(numbers) or '64, 64'}]."
    if kind == "string_type" and isinstance(value, int | float):
        return "Put it in quotes."
    if kind in ("model_type", "dict_type"):
        first = next(iter(section.model_fields)) if section else "NAME"
        return missing_space_hint(text) or f"Set the keys inside it, such as {format_key(key)}.{first}."
    return "Give it a value, or leave it out for the default." if value is None else ""


def _unknown_key_hint(model: type[BaseModel], location: Key, prefix: Key) -> str:
    """Says what an unknown key probably is: another trainer's name, another section's key, or a typo."""
    word = str(location[-1])
    if hint := missing_space_hint(word):
        return hint
    all_keys = list(_all_keys(model))
    if "." in word and (*location[:-1], *word.split(".")) in all_keys:
        section, name = word.split(".", 1)
        return f"Dots are for overrides. Here, nest it: `{section}: {{{name}: ...}}`."

    def offer(keys: list[Key]) -> str:
        return f"Did you mean {' or '.join(format_key((*prefix, *key)) for key in keys)}?"

    word = word.lower().replace("-", "_")
    siblings = list((_section_at(model, location[:-1]) or model).model_fields)
    if word in siblings:
        return offer([(*location[:-1], word)])
    if elsewhere := [key for key in all_keys if key[-1] == word and word not in SYNONYMS]:
        return offer(elsewhere)
    if (word, location[:-1]) == ("max_steps", ("env",)):
        return offer([("env", "max_episode_steps"), ("total_steps",)])
    if setting := SYNONYMS.get(word):
        section, _, name = setting.rpartition(".")
        if len(location) > 2 and location[0] == "behaviors" and section in siblings:
            setting = format_key((*location[:-1], section, name))
        elif prefix and prefix[-1] == section:
            setting = format_key((*prefix, name))
        return f"Here it is called {setting}. {_DIFFERENT_MEANING.get(word, '')}".rstrip()
    if matches := difflib.get_close_matches(word, siblings, n=1):
        return offer([(*location[:-1], matches[0])])
    if matches := difflib.get_close_matches(word, [str(key[-1]) for key in all_keys], n=1, cutoff=0.75):
        return offer([key for key in all_keys if key[-1] == matches[0]])
    return suggest(word, siblings)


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


def _all_keys(model: type[BaseModel]) -> Iterator[Key]:
    """Yields the key of every setting and section, apart from those inside lists and dicts."""
    for name, field in model.model_fields.items():
        yield (name,)
        if (section := section_type(field.annotation)) and not isinstance(field.default, dict | list):
            yield from ((name, *key) for key in _all_keys(section))
