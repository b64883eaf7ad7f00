"""Demonstrations as named arrays `[steps, ...]`, in the files of docs/imitation.md. No jax."""

import hashlib
import importlib.util
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.utils import files

MAX_BYTES = 2**32
MINARI = "minari:"

Arrays = dict[str, np.ndarray]

_SYNONYMS = {"observations": "obs", "observation": "obs", "actions": "action", "acts": "action"}
_SYNONYMS |= {"action_masks": "action_mask", "rewards": "reward"}
_ENDINGS = (
    "ended",
    "done",
    "dones",
    "terminated",
    "truncated",
    "terminations",
    "truncations",
    "terminals",
    "timeouts",
)


def read(source: str) -> Arrays:
    """With `ended`, and whichever of `obs...`, `action...`, `action_mask` and `reward` it has."""
    path = Path(source).expanduser()
    found = _minari(source, path) if source.startswith(MINARI) or path.is_dir() else _npz(path)
    arrays = {}
    for name, array in found.items():
        root, dot, rest = name.partition(".")
        arrays[_SYNONYMS.get(root, root) + dot + rest] = np.atleast_1d(array)
    actions = [array for name, array in arrays.items() if name.partition(".")[0] == "action"]
    if not actions or not len(actions[0]):
        raise UsageError(
            f"{source} has no actions. It holds: {', '.join(found) or 'nothing'}. Save obs and action."
        )
    ended = np.arange(len(actions[0])) == len(actions[0]) - 1
    for name in (*_ENDINGS, "episode_starts"):
        if (flags := arrays.pop(name, None)) is not None:
            if flags.size != len(ended):
                raise UsageError(f"{source} has {len(ended):,} actions, and {name} has shape {flags.shape}.")
            ended |= np.roll(flags.ravel() != 0, -(name == "episode_starts"))
    return arrays | {"ended": ended}


def _npz(path: Path) -> Arrays:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if archive.zip and sum(part.file_size for part in archive.zip.infolist()) > MAX_BYTES:
                raise UsageError(f"{path} unpacks to over the limit of 4 GiB. Keep fewer episodes.")
            return dict(archive)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(
            f"{path} cannot be read: {error.strerror}. Give imitation.demos an .npz file, the directory of a "
            f"Minari dataset, or {MINARI}ID."
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not arrays of numbers from numpy.savez: {error}") from None


def _minari(source: str, path: Path) -> Arrays:
    if not importlib.util.find_spec("minari"):
        raise UsageError(
            f"{source} needs a package that is not installed. Run: pip install 'ppo-jax[minari]'"
        )
    import minari

    try:
        if source.startswith(MINARI):
            dataset = minari.load_dataset(source.removeprefix(MINARI), download=False)
        else:
            dataset = minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        episodes, size = [], 0
        for episode in dataset.iterate_episodes():
            seen = spaces.flatten(dataset.observation_space, episode.observations, "obs")
            if (masks := (episode.infos or {}).get("action_mask")) is not None:
                seen["action_mask"] = masks
            own = {name: np.asarray(x)[: len(episode)] for name, x in seen.items()}  # all but the last
            own |= spaces.flatten(dataset.action_space, episode.actions, "action")
            episodes.append(
                own | {"reward": episode.rewards, "ended": np.arange(len(episode)) == len(episode) - 1}
            )
            if (size := size + sum(np.asarray(x).nbytes for x in own.values())) > MAX_BYTES:
                raise UsageError(f"{source} holds over the limit of 4 GiB. Make a dataset of fewer episodes.")
    except (OSError, ValueError, KeyError, AssertionError) as error:
        if isinstance(error, UsageError):
            raise
        hint = f"Fetch it with `minari download {source.removeprefix(MINARI)}`." * source.startswith(MINARI)
        raise UsageError(f"{source} cannot be read as a Minari dataset: {error} {hint}".rstrip()) from None
    return joined(episodes)


def joined(parts: Sequence[Mapping[str, Any]]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def write(path: Path, arrays: Arrays) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.publishing(path.absolute()) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give -o another file.") from None


def digest(sources: Sequence[str]) -> str | None:
    """Of the files among them, so that other demonstrations under the same name make another run."""
    digests = []
    for path in (Path(source).expanduser() for source in sources):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return "".join(digests) or None
