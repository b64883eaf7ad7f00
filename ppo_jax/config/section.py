"""The building blocks of the settings' schema."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ppo_jax.config.errors import explained, section_in
from ppo_jax.config.values import plain


def _whole(value: Any) -> Any:
    """Lets `1e7` stand for an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(_whole)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    """A group of settings. Constructing one with bad input raises UsageError."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**_without_empty_sections(type(self), plain(settings)))
        except ValidationError as error:
            raise explained(error, type(self)) from None
        self._check_behaviors()

    # Without this mark pydantic calls __init__ for inner sections too, which do not know their full key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def _check_behaviors(self) -> None:
        """A behavior's overrides are loose dicts, which must be valid on top of the section of their name."""
        for behavior, overrides in getattr(self, "behaviors", {}).items():
            for name, own in ((name, own) for name, own in overrides if isinstance(own, dict)):
                section = getattr(self, name)
                try:
                    section.model_validate(section.model_dump() | own)
                except ValidationError as error:
                    raise explained(error, type(section), ("behaviors", behavior, name)) from None

    def __eq__(self, other: object) -> bool:
        """Equal settings are equal, wherever they came from and whichever of them were spelled out."""
        return type(other) is type(self) and dict(self) == dict(other)


def _without_empty_sections(model: type[BaseModel], settings: Any) -> Any:
    """`ppo:` with nothing under it is like no `ppo` at all, also in the record of what was set."""
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for name, value in settings.items():
        if field := model.model_fields.get(name):
            section = section_in(field.annotation)
            if section and isinstance(field.default, dict) and isinstance(value, dict):  # sections by name
                value = {k: _without_empty_sections(section, v) for k, v in value.items() if v is not None}
            elif section:
                value = _without_empty_sections(section, value)
            if isinstance(field.default, BaseModel | dict) and value in (None, {}):
                continue
        kept[name] = value
    return kept
