"""The base class and the value types from which the schema of settings is built."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ppo_jax.config.errors import section_type, to_setting_error
from ppo_jax.config.values import to_plain


def _whole_float_to_int(value: Any) -> Any:
    """Converts a whole float to an int, so that `1e7` can be a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: Any) -> Any:
    """Converts one path, or none, to a list of them."""
    if isinstance(value, str):
        return [value]
    return [] if value is None else value


Integer = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(_whole_float_to_int)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    """An immutable group of settings. Constructing one with bad input raises UsageError."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**_without_empty_sections(type(self), to_plain(settings)))
        except ValidationError as error:
            raise to_setting_error(error, type(self)) from None

    # Without this mark pydantic calls __init__ for inner sections too, which do not know their full key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def __eq__(self, other: object) -> bool:
        """Compares the values alone, wherever they came from and whichever of them were set explicitly."""
        return type(other) is type(self) and dict(self) == dict(other)


def _without_empty_sections(model: type[BaseModel], settings: Any) -> Any:
    """Drops sections such as `ppo:` with nothing under it, so that they do not count as set."""
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for name, value in settings.items():
        if field := model.model_fields.get(name):
            section = section_type(field.annotation)
            if section and isinstance(field.default, dict) and isinstance(value, dict):  # sections by name
                value = {k: _without_empty_sections(section, v) for k, v in value.items() if v is not None}
            elif section:
                value = _without_empty_sections(section, value)
            if isinstance(field.default, BaseModel | dict) and value in (None, {}):
                continue
        kept[name] = value
    return kept
