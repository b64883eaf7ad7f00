"""pydantic's findings, reworded as one message that names the key, the value and the way out."""

import difflib
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ppo_jax.config.values import Key, SettingError, quoted, spelled
from ppo_jax.errors import suggest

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


def explained(error: ValidationError, model: type[BaseModel], prefix: Key = ()) -> SettingError:
    """The first problem that validating `model` found. `prefix` is where that model sits in the config."""
    found = error.errors(include_url=False)[0]
    kind, value, at = found["type"], found["input"], found["loc"]
    key = (*prefix, *at)
    if kind == "extra_forbidden":
        return SettingError(f"{spelled(key)} is not a setting. {_meant(model, at, prefix)}", key)

    if kind == "less_than" and isinstance(value, int) and value >= 2**63:
        return SettingError(
            f"{spelled(key)}={value:.3g} does not fit in 64 bits. Give it a smaller number.", key
        )

    context = found.get("ctx", {})
    if kind in _RULES:
        rule = _RULES[kind].format_map({name: str(v).removesuffix(".0") for name, v in context.items()})
    else:
        rule = f"is not valid: {str(context.get('error', found['msg'])).rstrip('.')}"
    if kind == "literal_error":
        advice = suggest(str(value), re.findall(r"'([^']*)'", context["expected"]))
    else:
        advice = _advice(kind, value, key, _section_at(model, at))
    return SettingError(f"{spelled(key)}={quoted(value)} {rule}. {advice}".rstrip(), key)


def respelled(text: str) -> str | None:
    """How to write a number that came with a decimal comma, grouped digits or a suffix."""
    text = text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}", text):
        digits = re.sub(r"[,'\u2019\s]" if text.count(".") < 2 else r"\.", "_", text)
        return f"{digits} or {text.replace(',', '.')}" if re.fullmatch(r"[-+]?\d+,\d+", text) else digits
    if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text):
        return text.replace(",", ".")
    scaled = re.fullmatch(r"([-+]?\d{1,18}(?:[.,]\d{1,18})?)\s?(\D+)", text)
    if scaled and scaled[2].lower() in _SUFFIXES:
        number = Decimal(scaled[1].replace(",", ".")) * _SUFFIXES[scaled[2].lower()]
        return f"{int(number):_}" if number == int(number) else str(float(number))
    return None


def missing_space(text: str) -> str | None:
    """Advice for `key:value` and `key=value`, which YAML reads as one piece of text."""
    if pair := re.match(r"([A-Za-z_][\w.]{0,40})(?::|\s*=\s*)(\S{1,40})", text):
        return f"Write `{pair[1]}: {pair[2]}`, with a colon and a space."
    return None


def _advice(kind: str, value: Any, key: Key, section: type[BaseModel] | None) -> str:
    text = value if isinstance(value, str) else ""
    if text.lower() in ("none", "nil"):
        return "For no value, write null."
    if kind in ("int_type", "float_type") and text:
        if number := respelled(text):
            return f"Write {number}."
        if re.fullmatch(r"[-+]?[\d_.]+([eE][-+]?\d+)?", text):
            return "Write it without quotes."
        return "Numbers look like 64, 0.99, 3e-4 or 1_000_000."
    if kind == "list_type" and section:
        return f"Start each entry with a dash, as in `- {next(iter(section.model_fields))}: ...`."
    if kind == "list_type":
        return f"Write it in brackets: [{', '.join(re.findall('[0-9]{1,9}', str(value))[:8]) or '64, 64'}]."
    if kind == "string_type" and isinstance(value, int | float):
        return "Put it in quotes."
    if kind in ("model_type", "dict_type"):
        first = next(iter(section.model_fields)) if section else "NAME"
        return missing_space(text) or f"Set the keys inside it, such as {spelled(key)}.{first}."
    return "Give it a value, or leave it out for the default." if value is None else ""


def _meant(model: type[BaseModel], at: Key, prefix: Key) -> str:
    """What an unknown key probably stands for: another trainer's name, another section's key, or a typo."""
    word = str(at[-1])
    if advice := missing_space(word):
        return advice
    known = list(_keys(model))
    if "." in word and (*at[:-1], *word.split(".")) in known:
        section, name = word.split(".", 1)
        return f"Dots are for overrides. Here, nest it: `{section}: {{{name}: ...}}`."

    def offer(keys: list[Key]) -> str:
        return f"Did you mean {' or '.join(spelled((*prefix, *key)) for key in keys)}?"

    word = word.lower().replace("-", "_")
    siblings = list((_section_at(model, at[:-1]) or model).model_fields)
    if word in siblings:
        return offer([(*at[:-1], word)])
    if elsewhere := [key for key in known if key[-1] == word and word not in OUR_NAME]:
        return offer(elsewhere)
    if (word, at[:-1]) == ("max_steps", ("env",)):
        return offer([("env", "max_episode_steps"), ("total_steps",)])
    if ours := OUR_NAME.get(word):
        section, _, name = ours.rpartition(".")
        if len(at) > 2 and at[0] == "behaviors" and section in siblings:
            ours = spelled((*at[:-1], section, name))
        elif prefix and prefix[-1] == section:
            ours = spelled((*prefix, name))
        return f"Here it is called {ours}. {OTHER_MEANING.get(word, '')}".rstrip()
    if near := difflib.get_close_matches(word, siblings, n=1):
        return offer([(*at[:-1], near[0])])
    if near := difflib.get_close_matches(word, [str(key[-1]) for key in known], n=1, cutoff=0.75):
        return offer([key for key in known if key[-1] == near[0]])
    return suggest(word, siblings)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section in `S`, `S | None` or `dict[str, S]`."""
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _section_at(model: type[BaseModel], at: Key) -> type[BaseModel] | None:
    if not at:
        return model
    if isinstance(at[0], int):  # one of a list of sections
        return _section_at(model, at[1:])
    field = model.model_fields.get(str(at[0]))
    if field is None or (section := section_in(field.annotation)) is None:
        return None
    if isinstance(field.default, dict):  # sections by name
        return _section_at(section, at[2:]) if len(at) > 1 else None
    return _section_at(section, at[1:])


def _keys(model: type[BaseModel]) -> Iterator[Key]:
    for name, field in model.model_fields.items():
        yield (name,)
        if (section := section_in(field.annotation)) and not isinstance(field.default, dict | list):
            yield from ((name, *key) for key in _keys(section))


_THEIR_NAMES = {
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

OUR_NAME = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}

# Where copying the value across would be wrong.
OTHER_MEANING = {
    "batch_size": "It counts the minibatches in a rollout, not their size.",
    "minibatch_size": "It counts the minibatches in a rollout, not their size.",
    "buffer_size": "It counts steps per env.",
    "hidden_units": "It lists each layer's width, as in [128, 128].",
    "num_layers": "It lists each layer's width, as in [128, 128].",
    "summary_freq": "It counts iterations, not steps.",
}
