"""Knows which files of a mirror trainers wrote, since only those may be replaced or deleted."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable

from ppo_jax.run.mirror.manifest import DRAFT, Manifest
from ppo_jax.run.mirror.store import Store

_JOURNAL = re.compile(r"\.upload-\w+\.json")
_DRAFT = re.compile(rf"\.[0-9a-f]{{32}}\{DRAFT}")


class Journal:
    """The files that one upload adds to a mirror or drops from it, in a list that is kept there meanwhile.

    A name is noted before its file is written, and before the manifest stops listing it. So a later upload,
    from any machine, can clear up after one that was cut short.

    Args:
        present: All files of the mirror, as the upload begins.
        committed: The mirror's manifest.
    """

    def __init__(self, store: Store, start_id: str, present: set[str], committed: Manifest | None) -> None:
        self._store, self._name, self._present = store, f".upload-{start_id}.json", present
        self._committed = committed.listed_names() if committed else set()
        self._journals = set(filter(_JOURNAL.fullmatch, present))
        self._noted: set[str] = set()
        for journal in self._journals:
            with contextlib.suppress(FileNotFoundError):
                self._noted.update(json.loads(store.read(journal)))

    def is_foreign(self, name: str) -> bool:
        """Returns whether the mirror has a file of this name that no trainer wrote."""
        return name in self._present and name not in self._committed and name not in self._noted

    def note(self, names: Iterable[str]) -> None:
        if new := set(names) - self._noted:
            self._noted |= new
            self._store.publish(self._name, json.dumps(sorted(self._noted)).encode())
            self._journals.add(self._name)

    def note_dropped(self, manifest: Manifest) -> None:
        """Notes what the mirror stops listing once `manifest` is committed."""
        self.note(self._committed - manifest.listed_names())

    def obsolete(self, manifest: Manifest) -> list[str]:
        """Returns what to delete once `manifest` is committed, with the journals last."""
        folders = {"", *map(posixpath.dirname, self._noted | self._committed)}
        drafts = {
            name
            for name in self._present
            if posixpath.dirname(name) in folders and _DRAFT.fullmatch(posixpath.basename(name))
        }
        dropped = (self._noted & self._present) - manifest.listed_names()
        return [*sorted(dropped | drafts), *self._journals]
