"""Finds what is to be copied. Each checkpoint is listed apart, as it is copied all at once."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nvstore.api import copies
from nvstore.api.copies import Original
from nvstore.api.places import Place
from nvstore_client.copy.items import Item, last_name, named_item
from nvstore_client.copy.links import followed
from nvstore_client.copy.trees import Trees
from nvstore_client.progress import waiting


@dataclass(slots=True)
class Group:
    directories: list[Item] = field(default_factory=list)
    """Parents before their children."""
    files: list[Item] = field(default_factory=list)

    def moved_to(self, top: str) -> "Group":
        """Return the same below another destination for its first directory."""
        old = self.directories[0].destination.path

        def moved(item: Item) -> Item:
            path = os.path.join(top, item.destination.path.removeprefix(old).lstrip("/"))
            return replace(item, destination=replace(item.destination, path=path.rstrip("/")))

        return Group([*map(moved, self.directories)], [*map(moved, self.files)])


class SourceListing:
    def __init__(self, trees: Trees, keep_checkpoints: bool) -> None:
        self.plain = Group()
        self.checkpoints: list[tuple[Original, Group]] = []
        self.special_files: list[Place] = []
        self._trees = trees
        self._keep_checkpoints = keep_checkpoints

    @property
    def groups(self) -> list[Group]:
        return [self.plain, *(group for _, group in self.checkpoints)]

    def add(self, source: Place, destination: Place) -> None:
        top = named_item(self._trees, source, destination)
        if not stat.S_ISDIR(top.stat.st_mode):
            self.plain.files.append(top)
            return
        with waiting(f"Listing {source}"):
            if original := self._named_checkpoint(source, destination):
                self._add_checkpoint(original, top)
            else:
                self._walk(top, self.plain)

    def _add_checkpoint(self, original: Original, top: Item) -> None:
        self.checkpoints.append((original, group := Group()))
        # By its own name: a link that led to it, such as `latest`, may be moved on meanwhile.
        self._walk(replace(top, source=replace(top.source, path=original.path)), group)

    def _walk(self, top: Item, group: Group) -> None:
        tree, unread = self._trees.of(top.source), [top]
        while unread:
            group.directories.append(parent := unread.pop())
            below = {}
            for entry in tree.scandir(parent.source.path):
                places = parent.source / entry.name, parent.destination / entry.name
                item = Item(*places, entry.stat, entry.target, has_xattrs=entry.has_xattrs)
                if stat.S_ISDIR(entry.stat.st_mode):
                    below[entry.name] = item
                elif stat.S_ISREG(entry.stat.st_mode) or stat.S_ISLNK(entry.stat.st_mode):
                    group.files.append(item)
                else:
                    self.special_files.append(item.source)
            if group is self.plain:
                for name, original in self._find(parent.source, list(below)).items():
                    self._add_checkpoint(original, below.pop(name))
            unread += below.values()

    def _named_checkpoint(self, source: Place, destination: Place) -> Original | None:
        """`CHECKPOINT/.` stands for its contents, which become plain files."""
        if not (last_name(source.path) and last_name(destination.path)):
            return None
        place = followed(self._trees.of(source), replace(source, path=source.path.rstrip("/")))
        parent = replace(place, path=os.path.dirname(place.path.rstrip("/")) or ".")
        with suppress(PermissionError):  # One may be let into a directory, and not list its parent.
            return self._find(parent, [last_name(place.path)]).get(last_name(place.path))
        return None

    def _find(self, parent: Place, names: list[str]) -> dict[str, Original]:
        if not self._keep_checkpoints:
            return {}
        volume = self._trees.volume(parent.volume) if parent.volume else None
        return copies.find(volume, parent.path, names)
