"""The background thread that keeps a mirror in line with a live run."""

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.run import index, sent_steps
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.logs import EVALUATIONS, METRICS
from ppo_jax.run.mirror import lineage
from ppo_jax.run.mirror import store as stores
from ppo_jax.run.mirror.journal import Journal
from ppo_jax.run.mirror.manifest import Manifest, MirroredCheckpoint
from ppo_jax.run.mirror.store import Store, sha256
from ppo_jax.run.record import FORMAT
from ppo_jax.utils.console import info, warn

HEARTBEAT_SECONDS = 30.0  # without a checkpoint, the logs are uploaded this often
LOG_PART_BYTES = 2**20
PATIENCE_SECONDS = 30.0  # at exit, for an upload that makes no progress
_SLOW_LINK = 1e6  # bytes a second; a transfer gets this long beside the patience
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30.0


class _Conflict(Exception):
    """Says why this trainer may not write to the mirror. Trying again cannot help."""


class _Outdated(Exception):
    """Ends an upload whose checkpoints were pruned meanwhile, or that nobody waits for any more."""


class MirrorThread:
    """Uploads whatever the run has and the mirror lacks, commits that, and deletes what the run has dropped.

    It always works towards the run's latest state, so an outage or a slow link builds up no queue.

    Args:
        was_read: Whether the mirror was read as this start was planned. If not, it may be ahead of the run.

    Attributes:
        longest: The seconds that the slowest complete upload took.
    """

    def __init__(self, store: Store, run: RunDirectory, kept: Sequence[Checkpoint], was_read: bool) -> None:
        self._store, self._run, self._kept = store, run, list(kept)
        self._start_step = math.inf if was_read else kept[-1].step if kept else 0
        self._is_claimed = self._is_closing = self._is_abandoned = False
        self._changed = threading.Condition()
        # These count requests, so that none that is made during an upload is lost.
        self._requested, self._completed = 1, 0
        self._expected_by = time.monotonic()  # when the transfer under way should be over
        self._outage: str | None = None
        self._failed_at = 0.0
        self._conflict: str | None = None
        self._committed: Manifest | None = None
        self._foreign_models: set[str] = set()  # which the user has been told of
        self._entries: dict[str, MirroredCheckpoint] = {}  # the manifest's checkpoints, by folder
        self._models: dict[str, str] = {}  # the hashes of the uploaded models
        self._model_versions: dict[str, tuple[int, int]] = {}
        self._full_log_parts: dict[str, list[str]] = {METRICS: [], EVALUATIONS: []}
        self.longest = 0.0
        lineage.mark_as_original(run, store.url)
        threading.Thread(target=self._follow, name="ppo_jax mirror", daemon=True).start()

    def update(self, kept: Sequence[Checkpoint] | None = None) -> None:
        """Asks for an upload, with the run's checkpoints if they have changed. Any thread may call it."""
        with self._changed:
            self._kept = self._kept if kept is None else list(kept)
            self._requested += 1
            self._changed.notify_all()

    def check(self) -> None:
        """Raises TrainingError if the mirror has turned out to be another trainer's."""
        if self._conflict:
            raise TrainingError(self._conflict)

    def close(self, deadline: float) -> str | None:
        """Waits until the mirror is complete, while it makes progress. Returns why it is not, or None."""
        began = time.monotonic()
        self._is_closing, self._expected_by = True, max(self._expected_by, began)
        self.update()
        try:
            while self._completed < self._requested and not self._conflict:
                keeps_failing = self._outage and self._failed_at > began + PATIENCE_SECONDS
                if keeps_failing or time.monotonic() > min(deadline, self._expected_by + PATIENCE_SECONDS):
                    is_late = time.monotonic() > deadline
                    return self._outage or ("the time limit came first" if is_late else "it does not answer")
                time.sleep(0.01)
            return self._conflict and "it is in use by another trainer or run"
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Ends the thread after the transfer under way, without waiting for that."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _follow(self) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._completed < self._requested or self._is_abandoned, HEARTBEAT_SECONDS
                )
                request, kept, began = self._requested, self._kept, time.monotonic()
            if self._is_abandoned:
                return
            try:
                self._upload(kept)
            except _Outdated:
                time.sleep(0.05)
                continue
            except (_Conflict, UsageError) as conflict:
                self._conflict = str(conflict)
                return
            except Exception as error:
                if not (self._outage or self._is_abandoned):
                    warn(
                        f"The mirror {self._store.url} cannot be written ({stores.describe_failure(error)}). "
                        "Training goes on, and the upload is tried again."
                    )
                self._outage = stores.describe_failure(error)
                self._store.disconnect()
                self._completed = min(self._completed, request - 1)
                self._failed_at = time.monotonic()
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closing, retry_seconds)
                time.sleep(_FIRST_RETRY_SECONDS * self._is_closing)
                retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
                continue
            if self._outage:
                info(f"The mirror {self._store.url} has caught up.")
            else:
                self.longest = max(self.longest, time.monotonic() - began)
            self._outage, self._completed, retry_seconds = None, request, _FIRST_RETRY_SECONDS

    def _upload(self, kept: list[Checkpoint]) -> None:
        self._run.check_owner(_Conflict)
        # A rerun needs the newest and the best. They are read first, since pruning does not wait.
        settings = self._run.config().checkpoint
        needed = index.retained(kept, 1, settings.keep_best)
        loaded = {c.step: self._read(c) for c in needed if self._folder(c) not in self._entries}
        self._keep_or_take_ownership()
        present, entries = self._store.names(), {}
        journal = Journal(self._store, str(self._run.record.start_id), present, self._committed)
        for checkpoint in sorted(kept, key=lambda c: (c in needed, c.step), reverse=True):
            with contextlib.suppress(*() if checkpoint in needed else (_Outdated,)):
                folder = self._folder(checkpoint)
                entry = self._entries.get(folder)
                if entry and present.issuperset(f"{folder}/{name}" for name in entry.files):
                    entries[folder] = entry
                elif checkpoint in needed or self._kept is kept:  # or else a newer one is waiting
                    entries[folder] = self._put_checkpoint(
                        checkpoint, folder, loaded.pop(checkpoint.step, None), journal
                    )
        manifest = Manifest(
            format=FORMAT,
            checkpoints=sorted(entries.values(), key=lambda entry: entry.step),
            logs={log: self._put_log(log, present, journal) for log in self._full_log_parts},
            models=self._put_models(present, journal),
            run=RunDirectory.open(self._run.path).record,
            updated=round(time.time()),
            sent=sent_steps.stored(self._run.path),
        )
        journal.note_dropped(manifest)
        self._keep_or_take_ownership()
        self._store.commit(manifest)
        self._committed, self._entries = manifest, entries
        for name in journal.obsolete(manifest):
            self._begin_transfer(0)
            self._store.delete([name])

    def _keep_or_take_ownership(self) -> None:
        """Claims the mirror, or checks the claim. The later trainer wins, as the earlier may be gone."""
        store, record = self._store, self._run.record
        assert record.start_id
        if self._is_abandoned:
            raise _Outdated
        if self._is_claimed and (owner := store.owner()):
            if owner != record.start_id:
                raise _Conflict(
                    f"Another trainer has taken over the mirror {store.url}, so this one has stopped"
                )
            return
        if not (manifest := store.manifest()):
            store.check_vacant()
        elif manifest.newest_step and manifest.run.run_id != record.run_id:
            raise _Conflict(
                f"The mirror {store.url} holds another run. Give this one its own checkpoint.mirror"
            )
        elif manifest.newest_step > self._start_step:
            raise _Conflict(
                f"The mirror {store.url} is ahead of this machine's copy. Rerun to continue from it"
            )
        elif lineage.changes_only_in(manifest.run, record, manifest.newest_step) or lineage.have_diverged(
            store, manifest, self._run, self._kept
        ):
            raise _Conflict(f"The run in the mirror {store.url} has gone another way, and was left alone")
        store.claim(record.start_id)
        self._committed = manifest
        if manifest:
            self._entries = {entry.folder: entry for entry in manifest.checkpoints}
            self._models = dict(manifest.models)
        self._is_claimed = True

    def _begin_transfer(self, size: int) -> None:
        if self._is_abandoned:
            raise _Outdated
        self._expected_by = time.monotonic() + size / _SLOW_LINK

    @staticmethod
    def _folder(checkpoint: Checkpoint) -> str:
        try:
            return stores.checkpoint_folder(checkpoint.step, (checkpoint.path / index.CHECKSUMS).read_bytes())
        except FileNotFoundError:
            raise _Outdated from None

    @staticmethod
    def _read(checkpoint: Checkpoint) -> dict[str, bytes]:
        try:
            return index.read_files(checkpoint.path)
        except index.Damaged:
            if checkpoint.path.exists():
                raise OSError(f"{checkpoint.path} does not match its checksums") from None
            raise _Outdated from None

    def _put_checkpoint(
        self, checkpoint: Checkpoint, folder: str, contents: dict[str, bytes] | None, journal: Journal
    ) -> MirroredCheckpoint:
        contents = contents or self._read(checkpoint)
        if folder != stores.checkpoint_folder(checkpoint.step, contents[index.CHECKSUMS]):
            raise _Outdated  # it has just been given its score
        self._begin_transfer(sum(map(len, contents.values())))
        journal.note(f"{folder}/{name}" for name in contents)
        self._store.write({f"{folder}/{name}": data for name, data in contents.items()})
        self._entries[folder] = MirroredCheckpoint(
            step=checkpoint.step, folder=folder, files=sorted(contents)
        )
        return self._entries[folder]

    def _put_log(self, log: str, present: set[str], journal: Journal) -> list[str]:
        """Uploads a log in parts, of which only the last one changes, and returns their names."""
        full_parts = self._full_log_parts[log]
        if not present.issuperset(full_parts):
            full_parts.clear()
        if not (path := self._run.path / log).exists():
            return list(full_parts)
        with path.open("rb") as file:
            file.seek(len(full_parts) * LOG_PART_BYTES)
            while data := file.read(LOG_PART_BYTES):
                if (name := f"logs/{log}/{len(full_parts):06}-{sha256(data)[:16]}") not in present:
                    self._begin_transfer(len(data))
                    journal.note([name])
                    self._store.publish(name, data)
                if len(data) < LOG_PART_BYTES:
                    return [*full_parts, name]
                full_parts.append(name)
        return list(full_parts)

    def _put_models(self, present: set[str], journal: Journal) -> dict[str, str]:
        """Uploads the models under the names that they have in the run, and returns their hashes."""
        run, hashes = self._run.path, {}
        paths = (*run.glob("exports/**/*.onnx"), *run.glob("policy*.onnx"))
        names = {path.relative_to(run).as_posix() for path in paths}
        foreign = set(filter(journal.is_foreign, names))
        for name in sorted(foreign - self._foreign_models):
            warn(
                f"The mirror {self._store.url} has a {name} that no trainer wrote, and it stays. Move it "
                "away to have the run's own model there."
            )
        self._foreign_models = foreign
        journal.note(names - present)
        for name in sorted(names - foreign):
            if (digest := self._put_model(run / name, name, name in present)) is not None:
                hashes[name] = digest
        self._models = hashes
        return hashes

    def _put_model(self, path: Path, name: str, is_present: bool) -> str | None:
        try:
            status = path.stat()
            version = status.st_ino, status.st_mtime_ns
            if is_present and name in self._models and self._model_versions.get(name) == version:
                return self._models[name]
            data = path.read_bytes()
        except FileNotFoundError:  # it was pruned
            return None
        if not is_present or self._models.get(name) != sha256(data):
            self._begin_transfer(len(data))
            self._store.publish(name, data)
        self._models[name], self._model_versions[name] = sha256(data), version
        return self._models[name]
