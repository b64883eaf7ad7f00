"""Lists, verifies and ranks a run's checkpoints without loading their arrays or jax."""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.run.record import CheckpointRecord
from ppo_jax.run.scoring import EarlyStopping, Objective
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import files

RECORD = "checkpoint.json"
CHECKSUMS = "SHA256SUMS"


class Damaged(UsageError):
    """This error says that a checkpoint's files are not those that were written."""


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint on disk."""

    path: Path
    record: CheckpointRecord

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """Reads a checkpoint's record. Raises Damaged if it, or with `verify` any file, has changed."""
        try:
            checksums = _parse_checksums((path / CHECKSUMS).read_bytes())
            # The files on disk count too, or a truncated list of checksums would pass.
            listed = {name for _, name in checksums}
            names = sorted({*listed, RECORD, *_list_files(path / "state", path)}) if verify else [RECORD]
            changed = [name for name in names if (_sha256(path / name), name) not in checksums]
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise Damaged(
                f"The checkpoint {path} is damaged: {Path(error.filename).name} is missing."
            ) from None
        except ValueError:
            changed = [CHECKSUMS]
        if changed:
            raise Damaged(f"The checkpoint {path} is damaged: {changed[0]} does not match its checksum.")
        return cls(path, CheckpointRecord.read((path / RECORD).read_bytes(), path / RECORD))

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def score(self) -> float | None:
        return self.record.score

    @property
    def is_provisional(self) -> bool:
        return self.record.is_provisional

    @property
    def objective(self) -> Objective:
        return self.record.objective

    def in_task(self, task_id: str) -> "Checkpoint":
        """Returns it as a run with this task sees it: without any score that it got in another."""
        if self.record.task_id == task_id:
            return self
        unscored: dict[str, object] = {"task_id": task_id, "score": None, "standing": EarlyStopping()}
        unscored |= {"is_provisional": False, "test": None, "behavior_tests": {}}
        return Checkpoint(self.path, self.record.model_copy(update=unscored))

    def with_record(self, record: CheckpointRecord) -> "Checkpoint":
        """Replaces the record on disk. In between both records have a checksum, so a kill damages nothing."""
        text, sums = record.text(), (self.path / CHECKSUMS).read_text(encoding="utf-8")
        line = f"{hashlib.sha256(text.encode()).hexdigest()}  {RECORD}\n"
        files.write_text(self.path / CHECKSUMS, line + sums)
        files.write_text(self.path / RECORD, text)
        others = [other for other in sums.splitlines(keepends=True) if other[66:-1] != RECORD]
        files.write_text(self.path / CHECKSUMS, "".join([line, *others]))
        return Checkpoint(self.path, record)

    def config(self) -> Config:
        """Returns the resolved settings with which it was trained."""
        return self.record.config()

    def specs(self) -> dict[str, BehaviorSpec]:
        """Returns the spaces of each behavior."""
        return {name: BehaviorSpec.from_json(spec) for name, spec in self.record.behaviors.items()}


def read_files(path: Path) -> dict[str, bytes]:
    """Returns the contents of a checkpoint's files by name. Raises Damaged unless they are as written."""
    try:
        contents = {CHECKSUMS: (path / CHECKSUMS).read_bytes()}
        checksums = _parse_checksums(contents[CHECKSUMS])
        contents |= {name: (path / name).read_bytes() for _, name in checksums}
        if all((hashlib.sha256(contents[name]).hexdigest(), name) in checksums for _, name in checksums):
            return contents
    except (FileNotFoundError, ValueError):
        pass
    raise Damaged(f"The checkpoint {path} is damaged.")


def _parse_checksums(text: bytes) -> set[tuple[str, str]]:
    """Returns the hash and the name from each line, which has 64 digits, 2 spaces and the name."""
    return {(line[:64], line[66:]) for line in text.decode().splitlines()}


def _list_files(folder: Path, root: Path) -> list[str]:
    """Lists the files in `folder`, relative to `root`, but not hidden ones, which NFS and desktops add."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path.relative_to(root).as_posix() for path in paths)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(path: Path) -> None:
    """Writes checksums in the format of `sha256sum`, since orbax does not notice flipped bits."""
    lines = [f"{_sha256(path / name)}  {name}\n" for name in _list_files(path, path)]
    (path / CHECKSUMS).write_text("".join(lines), encoding="utf-8")


def step_folders(folder: Path) -> list[Path]:
    """Returns the committed checkpoints' folders in a run's `checkpoints`, oldest first, damaged or not."""
    steps = [path for path in folder.glob("*") if path.name.isascii() and path.name.isdigit()]
    return sorted(steps, key=lambda path: int(path.name))


def intact(folder: Path, verify: bool = False) -> list[Checkpoint]:
    """Returns the checkpoints in a run's `checkpoints`, oldest first, without any damaged or just pruned.

    With `verify`, their arrays are compared with the checksums too.
    """
    found = []
    for path in step_folders(folder):
        with contextlib.suppress(Damaged):
            found.append(Checkpoint.open(path, verify))
    return found


class Scored(Protocol):
    """Anything with a step and an evaluation score, such as a checkpoint or a model."""

    @property
    def step(self) -> int: ...
    @property
    def score(self) -> float | None: ...
    @property
    def is_provisional(self) -> bool: ...
    @property
    def objective(self) -> Objective: ...


Entry = TypeVar("Entry", bound=Scored)


def ranked(entries: Iterable[Entry]) -> list[Entry]:
    """Returns the entries that have a score, best first. In a tie, the one trained for longer wins.

    A provisional score says too little to choose by, so such entries come last, the newest first.
    If the run has changed its objective, only the entries with that of the newest take part.
    """
    entries = list(entries)
    objective = max(entries, key=lambda entry: entry.step).objective if entries else Objective()
    scored = [entry for entry in entries if entry.score is not None and entry.objective == objective]

    def rank(entry: Entry) -> tuple[float, int]:
        return -math.inf if entry.is_provisional else objective.merit(entry.score or 0), entry.step

    return sorted(scored, key=rank, reverse=True)


def best(entries: Iterable[Entry]) -> Entry | None:
    return next(iter(ranked(entries)), None)


def retained(entries: Sequence[Entry], keep_last: int, keep_best: int) -> list[Entry]:
    """Returns the last `keep_last` and the best `keep_best` of `entries`, which are oldest first."""
    steps = {entry.step for entry in (*entries[-keep_last:], *ranked(entries)[:keep_best])}
    return [entry for entry in entries if entry.step in steps]
