"""Tells whether a run's directory and its mirror hold one history, of which either may have more."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ppo_jax.errors import UsageError
from ppo_jax.run import directory, index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import EVALUATIONS, METRICS, Row, parse_row, rows_backwards
from ppo_jax.run.mirror.manifest import Manifest
from ppo_jax.run.mirror.store import Store, checkpoint_folder
from ppo_jax.run.mirror.url import place
from ppo_jax.run.record import RunRecord, SettingChange
from ppo_jax.utils import files

SUPERSEDED = "superseded"
_ORIGINALS = ".mirrored.json"  # by mirror, the directory that began to write to it


def changes_only_in(record: RunRecord, other: RunRecord, before_step: int) -> list[SettingChange]:
    """Returns the changes that `record` was trained with before a step, and that `other` never had."""
    return [change for change in record.changes if change.step < before_step and change not in other.changes]


def have_diverged(store: Store, manifest: Manifest, run: RunDirectory, kept: Sequence[Checkpoint]) -> bool:
    """Returns whether the mirror and the directory differ at the last step that both have saved.

    The settings and the log decide that. Any difference in the weights shows in the losses that follow it,
    and two machines that have computed the very same have not diverged.
    """
    if not (step := min(manifest.newest_step, kept[-1].step if kept else 0)):
        return False
    if changes_only_in(manifest.run, run.record, step) or changes_only_in(run.record, manifest.run, step):
        return True
    checksums = run.checkpoint_folder / str(step) / index.CHECKSUMS
    folders = [entry.folder for entry in manifest.checkpoints]
    if checksums.exists() and checkpoint_folder(step, checksums.read_bytes()) in folders:
        return False
    try:
        theirs = _results_at(step, _mirrored_rows_backwards(store, manifest))
    except FileNotFoundError:  # a live trainer has replaced the log's last part, or the mirror is damaged
        current = store.manifest()
        return bool(current and current != manifest and have_diverged(store, current, run, kept))
    ours = _results_at(step, rows_backwards(run.path / METRICS))
    return bool(ours and theirs and ours != theirs)


def _results_at(step: int, newest_first: Iterable[Row]) -> Row:
    """Returns the last row up to a step, without its timings."""
    row = next((row for row in newest_first if row["step"] <= step), {})
    return {key: value for key, value in row.items() if key not in ("elapsed_seconds", "steps_per_second")}


def _mirrored_rows_backwards(store: Store, manifest: Manifest) -> Iterator[Row]:
    head = b""  # the end of a line that begins in an earlier part
    for part in reversed(manifest.logs[METRICS]):
        head, *lines = (store.read(part) + head).split(b"\n")
        yield from filter(None, map(parse_row, reversed(lines)))
    yield from filter(None, [parse_row(head)])


def set_aside(run: RunDirectory) -> Path:
    """Moves a run's checkpoints and models into a run of their own, in `superseded/`, and returns that.

    The checkpoints go last, so that after a kill a rerun finds the same divergence, and goes on here.
    """
    (aside := run.path / SUPERSEDED / str(run.record.start_id)).mkdir(parents=True, exist_ok=True)
    for name in (directory.RECORD, directory.CONFIG, METRICS, EVALUATIONS):
        if (run.path / name).exists():
            files.copy(run.path / name, aside / name)
    for path in itertools.chain(*map(run.path.glob, ("policy*.onnx", "exports", "checkpoints"))):
        path.rename(aside / path.name)
    return aside


def original_of(run: RunDirectory, url: str) -> RunDirectory | None:
    """Returns the directory that `run` was copied from, if that is still in place and has this mirror."""
    if (path := _originals(run).get(place(url))) is None:
        return None
    try:
        original = RunDirectory.open(path)
    except UsageError:
        return None
    mirror = original.config().checkpoint.mirror_url()
    is_this_run = original.record.run_id == run.record.run_id and mirror and place(mirror) == place(url)
    return original if is_this_run and not original.path.samefile(run.path) else None


def mark_as_original(run: RunDirectory, url: str) -> None:
    """Notes in the directory where it is, which tells a copy of it from a directory that has moved."""
    if not original_of(run, url):
        originals = _originals(run) | {place(url): str(run.path.resolve())}
        files.write_text(run.path / _ORIGINALS, json.dumps(originals))


def _originals(run: RunDirectory) -> dict[str, str]:
    try:
        return json.loads((run.path / _ORIGINALS).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
