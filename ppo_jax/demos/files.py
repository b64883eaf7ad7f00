"""Reads and writes demonstrations, in the formats of docs/imitation.md.

Demonstrations are named arrays `[steps, ...]`, with the episodes concatenated. It does not import jax.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ppo_jax import spaces
from ppo_jax.demos.godot import read_godot_demos
from ppo_jax.errors import UsageError
from ppo_jax.spaces import Arrays
from ppo_jax.utils import files, imports
from ppo_jax.utils.npz import read_npz

MAX_BYTES = 2**32
MINARI = "minari:"

_SYNONYMS = {"observations": "obs", "observation": "obs", "actions": "action", "acts": "action"}
_SYNONYMS |= {"action_masks": "action_mask", "rewards": "reward"}
_END_FLAGS = ("ended", "done", "dones", "episode_starts")
_TERMINATION_FLAGS = ("terminated", "terminations", "terminals")
_TRUNCATION_FLAGS = ("truncated", "truncations", "timeouts")


def read(source: str, unity_kwargs: Mapping[str, object] = {}) -> Arrays:
    """Returns the demonstrations of an `.npz`, `.json` or `.demo` file, a folder, or `minari:ID`.

    The result has `ended`, which is true at each episode's last step; `truncated`, at those which the source
    shows to be cut short; and whichever of `obs...`, `action...`, `action_mask` and `reward` the source has.
    """
    path = Path(source).expanduser()
    if demo_files := _demo_files(path):
        return _read_demo_files(demo_files, unity_kwargs)
    if source.startswith(MINARI) or path.is_dir():
        stored = _read_minari(source, path)
    else:
        stored = read_godot_demos(path) if path.suffix.lower() == ".json" else _read_npz(path)
    arrays = {}
    for name, array in stored.items():
        root, dot, rest = name.partition(".")
        arrays[_SYNONYMS.get(root, root) + dot + rest] = np.atleast_1d(array)
    actions = [array for name, array in arrays.items() if name.partition(".")[0] == "action"]
    if not actions or not len(actions[0]):
        raise UsageError(
            f"{source} has no actions. It holds: {', '.join(stored) or 'nothing'}. Save obs and action."
        )
    steps = len(actions[0])
    flags = {
        name: _checked_flags(arrays.pop(name), name, steps, source)
        for name in (*_END_FLAGS, *_TERMINATION_FLAGS, *_TRUNCATION_FLAGS)
        if name in arrays
    }
    return arrays | _ends(flags, steps)


def _checked_flags(flags: np.ndarray, name: str, steps: int, source: str) -> np.ndarray:
    if flags.size != steps:
        raise UsageError(f"{source} has {steps:,} actions, and {name} has shape {flags.shape}.")
    if (other := ~np.isin(flags, (0, 1))).any():
        raise UsageError(
            f"Step {other.argmax():,} of {source} has {name} = {flags[other].tolist()[0]!r:.60}. "
            "Give 1 or True, and 0 or False."
        )
    return flags.ravel() != 0


def _ends(flags: Arrays, steps: int) -> Arrays:
    """Returns `ended` and `truncated`, from whichever flags a source has."""

    def any_of(names: Iterable[str]) -> np.ndarray:
        return np.any([np.zeros(steps, bool), *(flags[name] for name in names if name in flags)], 0)

    if "episode_starts" in flags:
        flags = flags | {"episode_starts": np.roll(flags["episode_starts"], -1)}
    ended = any_of(flags) | (np.arange(steps) == steps - 1)
    if flags.keys() & _TERMINATION_FLAGS:
        return {"ended": ended, "truncated": ended & ~any_of(_TERMINATION_FLAGS)}
    return {"ended": ended, "truncated": any_of(_TRUNCATION_FLAGS) | (ended & ~any_of(flags))}


def _demo_files(path: Path) -> list[Path]:
    """Returns the files of ML-Agents that a source stands for: itself, or those in it."""
    return [
        file
        for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        if file.suffix.lower() == ".demo"
    ]


def _read_demo_files(paths: Sequence[Path], unity_kwargs: Mapping[str, object]) -> Arrays:
    from ppo_jax.envs.ml_agents_demo import read_demo

    parts = [read_demo(path, MAX_BYTES // len(paths), unity_kwargs) for path in paths]
    shapes = [{name: array.shape[1:] for name, array in part.items()} for part in parts]
    for path, shape in zip(paths, shapes, strict=True):
        if shape != shapes[0]:
            raise UsageError(
                f"{paths[0]} and {path} are of different behaviors. Keep each in its own folder."
            )
    return concatenate(parts)


def _read_npz(path: Path) -> Arrays:
    try:
        return read_npz(path, MAX_BYTES, "Keep fewer episodes.")
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}. Give imitation.demos an .npz, .demo or .json file, "
            f"the directory of a Minari dataset, or {MINARI}ID."
        ) from None


def _read_minari(source: str, path: Path) -> Arrays:
    imports.require_extra(source, "minari", "minari")
    import minari

    try:
        if source.startswith(MINARI):
            dataset = minari.load_dataset(source.removeprefix(MINARI), download=False)
        else:
            dataset = minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        episodes, num_bytes = [], 0
        for episode in dataset.iterate_episodes():
            observed = spaces.flatten(dataset.observation_space, episode.observations, "obs")
            if (masks := (episode.infos or {}).get("action_mask")) is not None:
                observed["action_mask"] = masks
            # An episode's final observation has no action.
            arrays = {name: np.asarray(x)[: len(episode)] for name, x in observed.items()}
            arrays |= spaces.flatten(dataset.action_space, episode.actions, "action")
            ended = np.arange(len(episode)) == len(episode) - 1
            flags = {"ended": ended, "terminated": episode.terminations}
            episodes.append(arrays | flags | {"reward": episode.rewards})
            num_bytes += sum(np.asarray(x).nbytes for x in arrays.values())
            if num_bytes > MAX_BYTES:
                raise UsageError(f"{source} holds over the limit of 4 GiB. Make a dataset of fewer episodes.")
    except UsageError:
        raise
    except ImportError as error:  # Minari imports what a dataset's format needs, and names the extra
        raise UsageError(f"{source} is in a format that needs another package: {error}") from None
    except (OSError, ValueError, TypeError, KeyError, AssertionError) as error:
        message = f"{source} cannot be read as a Minari dataset: {error}"
        if source.startswith(MINARI):
            message += f" Fetch it with `minari download {source.removeprefix(MINARI)}`."
        raise UsageError(message.rstrip()) from None
    return concatenate(episodes)


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Returns the arrays of several episodes or files, concatenated by name."""
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def write(path: Path, arrays: Arrays) -> None:
    """Writes demonstrations to a compressed `.npz` file, atomically."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(path.absolute()) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give -o another file.") from None


def digest(sources: Sequence[str]) -> str | None:
    """Returns a hash of those sources that are files, or None if there are none.

    With it, other demonstrations under the same file name count as a different run.
    """
    digests = []
    paths = [Path(source).expanduser() for source in sources]
    for path in (file for source in paths for file in _demo_files(source) or [source]):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return "".join(digests) or None
