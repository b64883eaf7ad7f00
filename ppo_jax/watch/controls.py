"""What the page may set."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Controls(BaseModel):
    """`advance` plays one step, and `restart` begins the episode again."""

    model_config = ConfigDict(extra="forbid", strict=True)

    paused: bool = False
    speed: Annotated[float, Field(ge=0.01, le=64)] = 1.0
    sample: bool = False
    models: Annotated[list[Literal["latest", "best"] | int], Field(min_length=1, max_length=2)] = ["latest"]
    advance: bool = False
    restart: bool = False
    behavior: str | None = None  # whose numbers and curve are shown
    keys: Annotated[list[str], Field(max_length=16)] = []  # those that are down, while recording
