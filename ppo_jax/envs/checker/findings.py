"""What the env checker reports."""

from dataclasses import dataclass
from typing import Any, Literal

import jax


@dataclass(frozen=True)
class Finding:
    """A mistake and how to mend it. A warning is something that an env may do on purpose."""

    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.message}"


def state_leaves(state: Any) -> dict[str, Any]:
    """A state's leaves by the names that the user would write, such as `state.position`."""
    return {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(state)}
