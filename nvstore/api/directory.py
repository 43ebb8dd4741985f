"""A directory that is held open, so that it stays the same one whatever happens to its name."""

from typing import Self

from nvstore.api import paths, portal
from nvstore.api.finalizers import finalizer
from nvstore.api.link import ClusterLink
from nvstore.api.paths import AnyPath, Where
from nvstore.api.tree import Tree
from nvstore.base.errors import InvalidArgument
from nvstore.fs.file import Handle
from nvstore.fs.filesystem import FileSystem


class Directory(Tree):
    """Paths are relative to it. If it is a checkpoint, it stays whole until it is closed."""

    _handle: Handle | None = None

    def __init__(self, link: ClusterLink, volume: str, where: Where) -> None:
        super().__init__(link, volume, where.umask)
        self._portal = portal.current()
        self._run(self._hold, Where(where.path + b"/", where.umask, where.start))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @finalizer
    def __del__(self) -> None:
        if self._handle is not None and portal.is_current(self._portal):
            self._link.start(self._volume, paths.release, self._handle)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None and portal.is_current(self._portal) and not self._link.closed:
            self._run(paths.release, handle)

    def _where(self, path: AnyPath) -> Where:
        if self._handle is None:
            raise InvalidArgument("the directory is closed")
        return super()._where(path)

    async def _hold(self, filesystem: FileSystem, where: Where) -> None:
        attr = await paths.resolve(filesystem, where)
        handle = await filesystem.open(attr, writable=False)
        await filesystem.confirm(handle)
        self._top, self._handle = attr.inode, handle
