"""Fills a round from an export, or from objects. Any error here aborts the round."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nvstore.base.errors import Corrupt, IsADirectory, NotFound, Unsupported
from nvstore_client.archive import manifest
from nvstore_client.archive.manifest import MANIFEST, UNFINISHED, Manifest
from nvstore_client.objects.entries import End, ObjectEntry
from nvstore_client.objects.folders import Folder
from nvstore_client.objects.transfer import Totals, Transfer


@dataclass(frozen=True, slots=True)
class Import:
    source: End
    manifest: Manifest | None
    entries: list[ObjectEntry]
    """As they are at the source."""

    def copy_to(self, staging: Folder) -> Totals:
        if not (promised := self.manifest):
            transfer = Transfer(self.source, staging, _refuse)
            transfer.run(self.entries)
            return transfer.totals

        def check(entry: ObjectEntry, digest: str) -> None:
            if digest != promised.digests[entry.name]:
                raise _altered(self.source, entry, "differs from its digest in the manifest")

        found = {entry.name: entry for entry in self.entries}
        staging.restore(promised.entries)
        transfer = Transfer(self.source, staging, _refuse, on_digest=check, resumes=False)
        transfer.run(
            replace(found[one.name], mode=one.mode, owner=one.owner, mtime_ns=one.mtime_ns)
            for one in promised.files
        )
        return transfer.totals


def examine(source: End) -> Import:
    """Refuse all that shows without reading the files."""
    if source.is_remote and source.is_empty():
        raise NotFound(f"there is nothing in {source.place()}")
    promised = manifest.read(source, MANIFEST)
    entries = list(source.walk(_refuse if source.is_remote or promised else lambda *_: None))
    if promised:
        _compare(source, promised, entries)
    else:
        _require_no_export(source, entries)
    return Import(source, promised, entries)


def _require_no_export(source: End, entries: Iterable[ObjectEntry]) -> None:
    for entry in entries:
        directory, _, name = entry.name.rpartition("/")
        if name in (MANIFEST, UNFINISHED) and directory:
            raise IsADirectory(
                f"{source.place()} holds exports, such as {directory};"
                " name one, which 'nvstore checkpoint latest' finds"
            )
        if name in (MANIFEST, UNFINISHED):
            raise Corrupt(f"the export in {source.place()} is unfinished; import another one")


def _compare(source: End, promised: Manifest, entries: list[ObjectEntry]) -> None:
    found = {entry.name: entry for entry in entries if not entry.is_directory}
    for entry in promised.entries:
        there = found.pop(entry.name, None)
        if not entry.is_file:  # The manifest alone says what links and directories there are.
            continue
        if not (there and there.is_file):
            raise _altered(source, entry, "is missing")
        if there.size_bytes != entry.size_bytes:
            raise _altered(source, entry, f"has {there.size_bytes} of {entry.size_bytes} bytes")
    for name in found.keys() - {MANIFEST, UNFINISHED}:
        raise Corrupt(f"{source.place(name)} is not in the export's manifest; move it away first")


def _altered(source: End, entry: ObjectEntry, how: str) -> Corrupt:
    return Corrupt(f"{source.place(entry.name)} {how}; import another export")


def _refuse(place: str, reason: str) -> None:
    raise Unsupported(f"cannot import {place}: {reason}")
