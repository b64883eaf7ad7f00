"""Brings a run back from its mirror before training, if the mirror is ahead of this machine."""

import concurrent.futures
import dataclasses
import sys
import threading
import time
from pathlib import Path

from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.run import changes, directory
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.mirror import download, lineage
from ppo_jax.run.mirror.manifest import Manifest
from ppo_jax.run.mirror.store import Store
from ppo_jax.run.mirror.url import place
from ppo_jax.run.record import RunRecord
from ppo_jax.training import parents
from ppo_jax.training.plan import check_continues, make_plan
from ppo_jax.training.request import RunRequest
from ppo_jax.utils import files, interrupts
from ppo_jax.utils.console import info, warn
from ppo_jax.utils.units import format_duration

WAIT_SECONDS = 10.0  # for a mirror's answer, if this machine has a checkpoint to go on from


def restore_from_mirror(request: RunRequest) -> bool:
    """Downloads what the run's mirror is ahead by. Returns whether the mirror could be read.

    Nothing is written unless the request may continue the mirror's run.
    """
    path = request.run_dir
    local = RunDirectory.open(path) if directory.is_run(path) else None
    is_given = "mirror" in request.config.checkpoint.model_fields_set
    if (url := (request.config if is_given or not local else local.config()).checkpoint.mirror_url()) is None:
        return True
    store, kept = Store(url), local.checkpoints(verify=True) if local else []
    if Path(place(url)).is_relative_to(path.resolve()):
        raise UsageError(
            f"The mirror {url} is inside the run's directory. Give it a place that outlives that."
        )
    if local:
        _refuse_changed_copy(request, url, local)
    try:
        manifest = _read_manifest(store, WAIT_SECONDS if kept else None)
    except TrainingError as error:
        if not kept:  # a new start might replace a long run
            raise
        warn(f"{error} Training goes on from this machine's checkpoint.")
        return False
    if not manifest:
        return True
    record = manifest.run
    if manifest.newest_step:
        _refuse_another_run(request, url, record, local.record if local and kept else None)
    is_superseded = bool(local and kept and _check_lineage(request, store, manifest, local, kept))
    if record.status == "running" and record.start_id != (local and local.record.start_id):
        warn(
            f"Another trainer wrote to {url} {format_duration(max(time.time() - manifest.updated, 0))} "
            f"ago, and did not sign off. This one takes over, and that one stops if it is still running."
        )
    if is_superseded or manifest.newest_step > (kept[-1].step if kept else 0):
        if not local:
            directory.check_vacant(path)
        try:
            check_continues(request, record, f"the run in the mirror {url}")
        except UsageError as refusal:  # another directory would meet the same mirror
            raise UsageError(str(refusal).replace("another --run-dir", "another checkpoint.mirror")) from None
        with directory.locked(path), download.reaching(store):
            if local and is_superseded:
                warn(
                    f"This machine had reached step {kept[-1].step:,} when it was cut off, and another has "
                    f"since gone on from the mirror. What was here is now in {lineage.set_aside(local)}."
                )
            info(f"Downloading {path} at step {manifest.newest_step:,} from {url}.")
            files.remove_partial_files(path)
            download.download(store, manifest, path)
    return True


def _refuse_changed_copy(request: RunRequest, url: str, local: RunDirectory) -> None:
    """Keeps a copy that was made to try something from taking the original's place in the mirror."""
    if not (original := lineage.original_of(local, url)):
        return
    if lineage.changes_only_in(local.record, original.record, sys.maxsize) or make_plan(request).changes:
        raise UsageError(
            f"{local.path} is a copy of {original.path}, and with other settings it would replace that run "
            f"in the mirror {url}. Give the copy a checkpoint.mirror of its own, or checkpoint.mirror=null."
        )


def _check_lineage(
    request: RunRequest, store: Store, manifest: Manifest, local: RunDirectory, kept: list[Checkpoint]
) -> bool:
    """Raises UsageError unless the mirror and the directory are one run, as the request means it.

    Returns whether the directory ends in work that another machine had to do again, as it was never uploaded.
    """
    ways_out = (
        f"Both were left alone. To continue {local.path}, give it a checkpoint.mirror of its own, or "
        "checkpoint.mirror=null. To continue the mirror's run, give its config and a new --run-dir."
    )
    theirs = lineage.changes_only_in(manifest.run, local.record, manifest.newest_step)
    ours = lineage.changes_only_in(local.record, manifest.run, kept[-1].step)
    differences = "".join(
        f"\n  {where}, from step {x.step:,}: {changes.Change(x.key, x.old, x.new)}"
        for where, own_changes in (("in the mirror", theirs), ("here", ours))
        for x in own_changes
    )
    with download.reaching(store):
        have_diverged = lineage.have_diverged(store, manifest, local, kept)
    was_cut_off = (
        local.record.status not in ("finished", "stopped")
        and not local.record.mirror_complete
        and place(local.config().checkpoint.mirror_url() or "") == place(store.url)
    )
    if have_diverged and (ours or not was_cut_off):
        raise UsageError(
            f"{local.path}, at step {kept[-1].step:,}, and the run in the mirror {store.url}, at step "
            f"{manifest.newest_step:,}, were trained apart and have diverged.{differences}\n{ways_out}"
        )
    if theirs and not _asks_for(request, local, manifest.run, {change.key for change in theirs}):
        raise UsageError(
            f"The run in the mirror {store.url} has gone on with changes that this command does not make:"
            f"{differences}\n{ways_out}"
        )
    return have_diverged


def _asks_for(request: RunRequest, local: RunDirectory, record: RunRecord, keys: set[str]) -> bool:
    """Returns whether the request would make of the local run what the changes of `keys` made of `record`."""
    same_preset = changes.preset_of(request.config) == local.record.preset
    wanted, _ = changes.continue_config(local.config(), request.config, same_preset)
    _, differences = changes.continue_config(record.config(), wanted, same_preset=True)
    try:
        changes.refuse_changes([change for change in differences if change.key in keys], local.path)
        check_continues(dataclasses.replace(request, allow_changes=False), record, local.path)
    except UsageError:
        return False
    return True


def _read_manifest(store: Store, patience: float | None) -> Manifest | None:
    """Reads on another thread, since a client may retry for minutes. An empty place is checked for use."""
    answer: concurrent.futures.Future[Manifest | None] = concurrent.futures.Future()

    def read() -> None:
        try:
            if not (manifest := store.manifest()):
                store.check_vacant()
                store.check_writable()
            answer.set_result(manifest)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=read, name="ppo_jax mirror", daemon=True).start()
    began = time.monotonic()
    with download.reaching(store):
        while not concurrent.futures.wait([answer], 0.05).done:
            interrupts.check()
            if patience and time.monotonic() - began > patience:
                raise TimeoutError(f"no answer in {patience:g} s")
        return answer.result()


def _refuse_another_run(
    request: RunRequest, url: str, record: RunRecord, local_record: RunRecord | None
) -> None:
    if local_record:
        is_same = local_record.run_id == record.run_id
    else:  # a branch has its parent's settings, and must not be taken for it
        sources = {"init_from": request.init_from, "resume_from": request.resume_from}
        is_same = all(parents.is_origin(record, key, path) for key, path in sources.items() if path)
    if not is_same:
        raise UsageError(
            f"The mirror {url} holds another run than {request.run_dir}, and was left alone. Give this run a "
            "checkpoint.mirror of its own, or continue the mirror's run in a new --run-dir."
        )
