"""When to fetch a directory's entries ahead of the lookups that will want them."""

from dataclasses import dataclass

from nvstore.protocol.files import Attr, Facts, List

_PAGE_ENTRIES = 256
_MISSES_FIRST = 3
_DIRECTORIES = 256


@dataclass(slots=True)
class _Pattern:
    version: int
    misses: int = 0
    hits: int = 0
    after: bytes | None = b""
    """How far the whole directory has been fetched. None once it all has."""


class Prefetch:
    """A directory that fits the cache is fetched whole, a page for each miss, so that any order
    of reading gains. In a larger one, the names after a miss are fetched while that pays."""

    def __init__(self, fitting_entries: int) -> None:
        self._fitting_entries = fitting_entries
        self._patterns: dict[int, _Pattern] = {}

    def hit(self, directory: int) -> None:
        if pattern := self._patterns.get(directory):
            pattern.hits += 1

    def miss(self, directory: Attr, name: bytes) -> List | None:
        pattern = self._patterns.get(directory.inode)
        if pattern is None or pattern.version != directory.ctime_ns:  # A busy one is soon recalled.
            if len(self._patterns) >= _DIRECTORIES:
                del self._patterns[next(iter(self._patterns))]
            pattern = self._patterns[directory.inode] = _Pattern(directory.ctime_ns)
        hits, pattern.hits = pattern.hits, 0
        pattern.misses += 1
        if pattern.misses < _MISSES_FIRST:
            return None
        if directory.size <= self._fitting_entries and pattern.after is not None:
            return List(directory.inode, pattern.after, _PAGE_ENTRIES, with_maps=True)
        if hits > 1 or pattern.misses % 16 == _MISSES_FIRST:
            return List(directory.inode, name, min(_PAGE_ENTRIES, max(4, 2 * hits)), with_maps=True)
        return None

    def fetched(self, request: List, page: Facts) -> None:
        pattern = self._patterns.get(request.directory)
        if pattern and pattern.after == request.after:
            pattern.after = page.entries[-1].name if page.more else None
