"""The forms in which the env checker reports a mistake."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax

from ppo_jax.errors import UsageError


@dataclass(frozen=True)
class EnvFinding:
    """A mistake in an env, and how to fix it. What an env may do on purpose is a warning."""

    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.message}"


class EnvCheckError(UsageError):
    """Lists the mistakes that tracing an env has shown. `problems` has their messages."""

    def __init__(self, env: object, problems: Sequence[str]) -> None:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        super().__init__("\n  - ".join([f"The env {type(env).__name__} has {count}:", *problems]))
        self.problems = problems


def state_leaves(state: Any) -> dict[str, Any]:
    """Returns a state's leaves by the names that the user would write, such as `state.position`."""
    return {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(state)}
