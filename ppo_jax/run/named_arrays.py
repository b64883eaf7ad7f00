"""Converts between a pytree and a flat dict of named arrays, the form in which state is saved.

Names make a checkpoint independent of the classes that held it, and let an error say which array differs.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np

from ppo_jax.algo.curriculum import CurriculumState
from ppo_jax.algo.obs_samples import ObsSamples
from ppo_jax.algo.self_play.pool import Draw, OpponentPool
from ppo_jax.algo.state import AgentState, LearnerState, TrainState
from ppo_jax.envs.curriculum import CurriculumEnvState
from ppo_jax.envs.joint_agent import JointAgentState

# An array is named by its path in the pytree. These fields are stored under another name than they have in
# the code. To rename a field of any state, add its stored name here: stored names never change.
STORED_NAMES: dict[type, dict[str, str]] = {
    TrainState: {
        "obs_samples": "witnesses",
        "hook_states.curriculum": "lesson",
        "hook_states.self_play": "league",
    },
    LearnerState: {"opt_state": "adam"},
    AgentState: {"observation": "seen"},
    ObsSamples: {"observation": "seen"},
    CurriculumState: {"lesson": "index", "began_in_lesson": "fresh"},
    OpponentPool: {"snapshots": "pool"},
    JointAgentState: {"env_state": "own"},
    CurriculumEnvState: {"env_state": "own", "params": "drawn"},
}
_OF_A_DRAW = tuple(f".draw.{field}" for field in Draw._fields)


class Mismatch(Exception):
    """Says that saved arrays do not fit a pytree. Its message is a clause about the first one.

    Attributes:
        in_weights: Whether a policy's weights are among those that do not fit.
    """

    def __init__(self, clause: str, in_weights: bool = False) -> None:
        super().__init__(clause)
        self.in_weights = in_weights


def to_arrays(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Returns a pytree's leaves by name.

    Empty leaves are left out, since orbax refuses them. Random keys become their data.
    """
    return {prefix + name: jax.random.key_data(x) if _is_key(x) else x for name, x in _leaves(tree) if x.size}


def from_arrays(abstract_state: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    """Undoes `to_arrays`, for a pytree with the shapes and dtypes of `abstract_state`."""
    check(abstract_state, arrays, prefix)

    def restored(name: str, x: Any) -> Any:
        if not _is_key(x):
            return arrays[name] if x.size else np.zeros(x.shape, x.dtype)
        implementations = []

        def data_of(key: jax.Array) -> jax.Array:
            implementations.append(jax.random.key_impl(key))  # which a mere shape does not tell
            return jax.random.key_data(key)

        data = jax.eval_shape(data_of, x)
        saved: Any = arrays[name] if x.size else np.zeros(data.shape, data.dtype)
        return jax.random.wrap_key_data(saved, impl=implementations[0])

    leaves = [restored(prefix + name, x) for name, x in _leaves(abstract_state)]
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


def check(abstract_state: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
    """Raises `Mismatch` unless the arrays under `prefix` are just those of `abstract_state`.

    Left to itself, orbax would cast them.
    """
    wanted = {
        prefix + name: jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x
        for name, x in _leaves(abstract_state)
        if x.size
    }
    saved = {name: array for name, array in arrays.items() if name.startswith(prefix)}
    # A layer says more to the reader than the optimizer's flat vector does.
    for name in sorted({*wanted, *saved}, key=lambda name: (".weights." not in name, name)):
        was, now = _described(saved.get(name)), _described(wanted.get(name))
        if was != now:
            shown = re.sub(r"^learners\.([^.]*)\.weights\.(params\.)?", r"behavior \1's ", name)
            clause = f"{unquote(shown)} is {was} in the checkpoint, and {now} in this run"
            raise Mismatch(clause, in_weights=".weights." in name)


def weights_prefix(behavior: str) -> str:
    """Returns what the names of a behavior's `Weights` start with."""
    return f"learners.{escaped(behavior)}.weights."


def obs_samples_prefix(behavior: str) -> str:
    """Returns what the names of a behavior's `ObsSamples` start with."""
    return f"{STORED_NAMES[TrainState]['obs_samples']}.{escaped(behavior)}."


def pool_prefix(behavior: str | None) -> str:
    """Returns what the names of an `OpponentPool` start with. None is for that of a single behavior."""
    prefix = f"{STORED_NAMES[TrainState]['hook_states.self_play']}."
    return prefix if behavior is None else f"{prefix}{escaped(behavior)}."


def with_draws(saved: Mapping[str, Any], state: TrainState) -> dict[str, Any]:
    """Returns a checkpoint's arrays with just the `Draw`s of `state`, which a setting adds or removes."""
    prefix = pool_prefix(None)

    wanted = {
        prefix + name: x
        for name, x in _leaves(state.hook_states.get("self_play"))
        if f".{name}".endswith(_OF_A_DRAW)
    }
    first = {
        name: np.arange(x.size, dtype=x.dtype) if name.endswith(".lanes") else np.zeros(x.shape, x.dtype)
        for name, x in wanted.items()
    }
    return first | {
        name: x
        for name, x in saved.items()
        if name in wanted or not (name.startswith(prefix) and name.endswith(_OF_A_DRAW))
    }


@functools.cache  # each snapshot and export asks again, and holds the GIL meanwhile
def escaped(part: str) -> str:
    """Returns one part of a name. Users' keys may hold dots, slashes or anything else."""
    return quote(part, safe="").replace(".", "%2E")


def _leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its stored name, in the order of `jax.tree.leaves`."""
    return ((".".join(parts), leaf) for parts, leaf in _leaves_with_parts(tree))


def _leaves_with_parts(tree: Any) -> Iterator[tuple[list[str], Any]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: type(node) in STORED_NAMES):
        parts = [escaped(jax.tree_util.keystr((key,), simple=True)) for key in path]
        if type(node) not in STORED_NAMES:
            yield parts, node
            continue
        for field, child in node._asdict().items():
            for inner_parts, leaf in _leaves_with_parts(child):
                yield [*parts, *_renamed([field, *inner_parts], STORED_NAMES[type(node)])], leaf


def _renamed(parts: list[str], stored_names: Mapping[str, str]) -> list[str]:
    for path, stored_name in stored_names.items():
        if parts[: len(old_parts := path.split("."))] == old_parts:
            return [stored_name, *parts[len(old_parts) :]]
    return parts


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _described(x: Any) -> str:
    return "absent" if x is None else f"{np.dtype(x.dtype).name}{list(x.shape)}"
