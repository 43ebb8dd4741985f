"""Copies one published checkpoint out, with its files as they are. `manifest` has the steps."""

import contextlib
import os
from collections.abc import Iterator

from nvstore.api.catalog import Catalog
from nvstore.api.mounted import MountedCatalog
from nvstore.api.places import Place
from nvstore.base.errors import AlreadyExists, Busy, NotEmpty, NotFound, Stale, Unsupported
from nvstore.protocol.checkpoints import CheckpointInfo, Origin
from nvstore_client.archive import exports, manifest
from nvstore_client.archive.manifest import MANIFEST, UNFINISHED, Manifest, is_same_checkpoint
from nvstore_client.copy.trees import DRAFT_PREFIX
from nvstore_client.objects.ends import Ends
from nvstore_client.objects.entries import End, ObjectEntry
from nvstore_client.objects.folders import Folder
from nvstore_client.objects.transfer import Totals, Transfer

# Stock PyTorch knows nothing of the manifest, and takes a directory with this file for whole.
_PYTORCH_INDEX = ".metadata"


class NotPublished(NotFound):
    """There is no such checkpoint, or no longer."""


def export(
    ends: Ends, place: Place, destination: End, verify: bool, listed: CheckpointInfo | None = None
) -> Totals:
    """Run again, it sends only what is missing. With `listed`, the place must still be that one."""
    with _held(ends, place, listed) as (source, plan):
        for entry in plan.entries:
            reserved = entry.name in (MANIFEST, UNFINISHED) and "an export needs its name"
            if flaw := reserved or (entry.is_file and destination.flaw(entry.name)):
                _refuse(source.place(entry.name), flaw)
        resumes = _begin(destination, plan)
        if isinstance(destination, Folder):
            destination.restore(plan.entries)
            destination.sync()

        def note(entry: ObjectEntry, digest: str) -> None:
            plan.digests[entry.name] = digest

        transfer = Transfer(source, destination, _refuse, True, verify, note, resumes)
        transfer.run(one for one in plan.files if one.name != _PYTORCH_INDEX)
        transfer.run(one for one in plan.files if one.name == _PYTORCH_INDEX)
    assert len(plan.digests) == len(plan.files)
    begun = manifest.read(destination, UNFINISHED) or manifest.read(destination, MANIFEST)
    if not (begun and is_same_checkpoint(begun.origin, plan.origin)):
        raise Busy(f"another export has taken {destination.place()}; choose another destination")
    plan.write(destination, MANIFEST)
    manifest.remove(destination, UNFINISHED)
    return transfer.totals


def catalog_of(ends: Ends, place: Place) -> Catalog:
    return ends.volume(place.volume).checkpoints if place.volume else MountedCatalog()


def origin_of(info: CheckpointInfo) -> Origin:
    return Origin(info.published_ns, info.number, info.attempt, info.world_size, info.pinned)


@contextlib.contextmanager
def _held(
    ends: Ends, place: Place, listed: CheckpointInfo | None
) -> Iterator[tuple[Folder, Manifest]]:
    """List the checkpoint, and keep it from `keep` meanwhile.

    It stops being published as soon as anything in it is removed. So if it is the same one before
    and after the listing and the hold, the listing is complete and the hold in time.
    """
    catalog = catalog_of(ends, place)

    def published() -> CheckpointInfo:
        with contextlib.suppress(NotFound):
            if info := catalog.show(place.path).checkpoint:
                return info
        raise NotPublished(f"{place} is not a published checkpoint; see 'nvstore checkpoint list'")

    with contextlib.ExitStack() as stack:
        before = listed or published()
        try:
            if place.volume:
                directory = stack.enter_context(
                    ends.volume(place.volume).open_directory(place.path)
                )
                source = Folder(directory, place, ends.workers, ".")
            else:
                source = ends.folder(place)
            entries = [*filter(None, [source.look("")]), *source.walk(_refuse)]
            if not place.volume and (file := next((e for e in entries if e.is_file), None)):
                stack.enter_context(open(source.place(file.name), "rb"))
        except (FileNotFoundError, Stale):
            published()
            raise
        after = published()
        if (after.inode, after.published_ns) != (before.inode, before.published_ns):
            raise NotPublished(f"{place} was replaced as its export began; export it again")
        yield source, Manifest(os.fsdecode(after.name), origin_of(after), entries)


def _begin(destination: End, plan: Manifest) -> bool:
    """Return whether files of this checkpoint may be there already.

    A whole export is never replaced, since being killed would then leave neither.
    """
    whole = manifest.read(destination, MANIFEST)
    if whole and not is_same_checkpoint(whole.origin, plan.origin):
        raise AlreadyExists(
            f"{destination.place()} holds the export of another checkpoint;"
            " remove it, or choose another destination"
        )
    earlier = whole or manifest.read(destination, UNFINISHED)
    known = {UNFINISHED, MANIFEST, *(one.name for one in earlier.entries)} if earlier else set()
    for entry in () if destination.is_empty() else destination.walk(_refuse_foreign):
        if entry.name not in known and not os.path.basename(entry.name).startswith(DRAFT_PREFIX):
            _refuse_foreign(destination.place(entry.name), "")
    resumes = earlier is not None and is_same_checkpoint(earlier.origin, plan.origin)
    if earlier and not resumes:
        exports.remove_contents(destination, earlier)
    exports.remove_drafts(destination)
    if not whole:
        plan.write(destination, UNFINISHED)
    return resumes


def _refuse(place: str, reason: str) -> None:
    raise Unsupported(f"cannot export {place}: {reason}")


def _refuse_foreign(place: str, _: str) -> None:
    raise NotEmpty(f"{place} is in the way: an export needs a directory or a prefix of its own")
