"""Decides which settings get their `${NAME}` from the environment as they are loaded.

Arguments, the mirror and W&B's names do not. They are expanded where they are used, so that a secret is in no
`Config`, and is never stored. The others are numbers, choices and paths by which a run is known.
"""

import contextlib
import re
from typing import Any

from ppo_jax.config.arguments import is_argument
from ppo_jax.config.values import Key, SettingError, format_key
from ppo_jax.config.yaml import YamlError, read_yaml
from ppo_jax.errors import UsageError
from ppo_jax.utils import variables

_EXPANDED_IN_USE = (("checkpoint", "mirror"), ("logging", "wandb", "project"), ("logging", "wandb", "entity"))


def with_variables(settings: Any, key: Key = ()) -> Any:
    """Returns settings from YAML with those variables expanded. One that stands alone may give a number."""
    if is_argument(key) or key in _EXPANDED_IN_USE:
        return settings
    if isinstance(settings, dict):  # a key may be the address of a wrapper, a loss or a reward
        return {_expanded(name, key): with_variables(item, (*key, name)) for name, item in settings.items()}
    if isinstance(settings, list):
        return [with_variables(item, (*key, index)) for index, item in enumerate(settings)]
    value = _expanded(settings, key)
    if re.fullmatch(variables.VARIABLE, str(settings)) and re.fullmatch(r"[\w.+-]+", value):
        with contextlib.suppress(YamlError):
            return parsed if isinstance(parsed := read_yaml(value)[0], int | float) else value
    return value


def _expanded(value: Any, key: Key) -> Any:
    try:
        return variables.expanded(value, format_key(key))
    except UsageError as error:
        raise SettingError(str(error), key) from None
