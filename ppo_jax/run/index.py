"""The checkpoints of a run as their files describe them: listing, checksums and retention. No jax."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.version import __version__

FORMAT = 1  # of a run directory and its checkpoints
RECORD = "checkpoint.json"
CHECKSUMS = "SHA256SUMS"


class Damaged(UsageError):
    """A checkpoint's files are not those that were written."""


def check_format(record: Mapping[str, Any], path: Path) -> None:
    if record["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {record['format']}, and ppo_jax {__version__} reads up to format {FORMAT}. "
            "Nothing was changed. Upgrade ppo-jax to open it."
        )


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. docs/runs.md lists the keys of `record`."""

    path: Path
    record: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """Checks its record against the checksums, and with `verify` its arrays too."""
        try:
            lines = (path / CHECKSUMS).read_text(encoding="utf-8").splitlines()
            sums = {line[66:]: line[:64] for line in lines}
            # A list that lost its end would otherwise vouch for fewer files.
            names = sorted({*sums, RECORD, *_files(path / "state", path)}) if verify else [RECORD]
            changed = [name for name in names if _sha256(path / name) != sums.get(name)]
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise Damaged(
                f"The checkpoint {path} is damaged: {Path(error.filename).name} is missing."
            ) from None
        except ValueError:
            changed = [CHECKSUMS]
        if changed:
            raise Damaged(f"The checkpoint {path} is damaged: {changed[0]} does not match its checksum.")
        record = json.loads((path / RECORD).read_bytes())
        check_format(record, path)
        return cls(path, record)

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def score(self) -> float | None:
        return self.record["score"]

    def config(self) -> Config:
        return Config(**self.record["settings"])

    def specs(self) -> dict[str, BehaviorSpec]:
        return {name: BehaviorSpec.from_json(spec) for name, spec in self.record["behaviors"].items()}


def _files(folder: Path, root: Path) -> list[str]:
    """Hidden files are left out: file managers and NFS add their own."""
    found = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path.relative_to(root).as_posix() for path in found)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(path: Path) -> None:
    """In the format of `sha256sum`. orbax restores flipped bits without a word."""
    lines = [f"{_sha256(path / name)}  {name}\n" for name in _files(path, path)]
    (path / CHECKSUMS).write_text("".join(lines), encoding="utf-8")


def step_folders(folder: Path) -> list[Path]:
    """The committed checkpoints in a run's `checkpoints`, oldest first, sound or not."""
    steps = [path for path in folder.glob("*") if path.name.isascii() and path.name.isdigit()]
    return sorted(steps, key=lambda path: int(path.name))


class Scored(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def score(self) -> float | None: ...


Entry = TypeVar("Entry", bound=Scored)


def ranked(entries: Iterable[Entry]) -> list[Entry]:
    """Those with a score, best first. Of two that tie, the one trained for longer wins."""
    scored = [entry for entry in entries if entry.score is not None]
    return sorted(scored, key=lambda entry: (entry.score, entry.step), reverse=True)


def best(entries: Iterable[Entry]) -> Entry | None:
    return next(iter(ranked(entries)), None)


def retained(entries: Sequence[Entry], keep_last: int, keep_best: int) -> list[Entry]:
    """What retention keeps of `entries`, which are oldest first."""
    steps = {entry.step for entry in (*entries[-keep_last:], *ranked(entries)[:keep_best])}
    return [entry for entry in entries if entry.step in steps]
