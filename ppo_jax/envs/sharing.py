"""Takes the user's text out of what is made to be given away: models, TensorBoard's files and W&B's runs.

An argument with any text in it, be that only a key, may be a token or an address, and is `WITHHELD`. Numbers
stay. So do the words that a library's own env takes, such as a map's name, which one needs to play it.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ppo_jax.config.arguments import map_arguments
from ppo_jax.config.samplers import FORMS
from ppo_jax.config.schema import Config
from ppo_jax.config.values import Key
from ppo_jax.envs import simulators

WITHHELD = "<withheld>"
STOCK_WRAPPER = r"gymnasium\.wrappers:(?!Record|Human|Render)\w+"  # one that opens no file and no window

_OUR_WORDS = {"inf", "-inf", "nan", *FORMS, "log-uniform"}
_WORD = r"[\w .+-]*"  # and so not a path, a URL or a variable
_STACK = r"(<\w+)+( instance|<[\w/.:-]+>)>+"  # as Gymnasium prints it, unless the user's class prints itself


def shared_settings(config: Config) -> dict[str, Any]:
    """Returns all settings, as a logger gets them."""
    return map_arguments(functools.partial(_shared, config.env.id), config.model_dump())


def shared_metadata(env_id: str | None, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a run has recorded of its env, as a model gets it. `env_id` is the setting."""
    shared = dict(metadata)
    for name in ("kwargs", "params", "wrappers"):
        if (entry := f"env_{name}") in shared:
            shared[entry] = map_arguments(functools.partial(_shared, env_id), shared[entry], ("env", name))
    if not re.fullmatch(_STACK, stack := shared.get("env_stack", "<Env instance>")):
        shared["env_stack"] = "".join(re.findall(r"^(?:<\w+(?=<))*", stack)) + WITHHELD
    return shared


def _shared(env_id: str | None, argument: Any, key: Key) -> Any:
    texts = set(_texts(argument)) - _OUR_WORDS
    if not texts or (all(re.fullmatch(_WORD, text) for text in texts) and _is_for_a_library(env_id, key)):
        return argument
    return WITHHELD


def _is_for_a_library(env_id: str | None, key: Key) -> bool:
    from ppo_jax.envs import registry  # which imports jax, and a logger does not

    if key[:2] == ("env", "kwargs") and simulators.is_game(env_id):
        return key[2] != "arguments"  # the others are our own options
    is_stock_wrapper = key[:2] == ("env", "wrappers") and re.fullmatch(STOCK_WRAPPER, str(key[3]))
    return bool(key[:2] == ("env", "kwargs") or is_stock_wrapper) and registry.is_library_env(env_id)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)
