"""Random reads and changes of one file, by every route, checked against a copy in memory."""

import contextlib
import mmap
import os
import random

from tests.client.fuse import calls

_SECTOR = 512


class Exerciser:
    """Moves between `paths`, which are one file. It keeps a few descriptors open at a time."""

    def __init__(self, paths, seed, most_bytes):
        self._paths = paths
        self._rng = random.Random(seed)
        self._most_bytes = most_bytes
        self._model = bytearray()
        self._history = []
        self._fds = contextlib.ExitStack()

    def run(self, steps):
        actions = [self._read, self._write, self._map_read, self._map_write] * 2
        actions += [self._truncate, self._allocate, self._punch, self._zero, self._copy]
        actions += [self._direct_read, self._direct_write, self._send, self._append, self._seek]
        with self._fds:
            self._reopen()
            for step in range(steps):
                if self._rng.random() < 0.05:
                    self._reopen()
                action = self._rng.choice(actions)
                offset = self._rng.randrange(self._most_bytes)
                length = self._rng.randrange(1, self._most_bytes // self._rng.choice([4, 64, 999]))
                self._history.append(f"{step} {action.__name__} {offset} {length}")
                action(offset, length)
                if self._rng.random() < 0.3:  # A stat commits, which would hide buffered writes.
                    assert os.fstat(self._fd).st_size == len(self._model), self._story()
        for path in self._paths:
            self._expect(path.read_bytes(), 0, len(self._model))

    def _reopen(self):
        self._fds.close()
        path = self._rng.choice(self._paths)
        self._history.append(f"open {path}")
        self._fd, self._direct_fd, self._append_fd = (
            self._fds.enter_context(calls.opened(path, os.O_RDWR | os.O_CREAT | flag))
            for flag in (0, os.O_DIRECT, os.O_APPEND)
        )

    def _story(self):
        return "\n".join(self._history[-25:])

    def _expect(self, found, offset, length):
        wanted = self._model[offset : offset + length]
        if found != wanted:
            pairs = enumerate(zip(found, wanted, strict=False))
            at = next((offset + i for i, (one, other) in pairs if one != other), "the end")
            raise AssertionError(f"{len(found)} of {len(wanted)}, wrong at {at}\n{self._story()}")

    def _grow(self, size):
        self._model.extend(bytes(max(0, size - len(self._model))))

    def _store(self, offset, data):
        self._grow(offset)
        self._model[offset : offset + len(data)] = data
        return data

    def _inside(self, offset, length):
        offset %= max(1, len(self._model))
        return offset, min(length, len(self._model) - offset)

    def _read(self, offset, length):
        self._expect(os.pread(self._fd, length, offset), offset, length)

    def _write(self, offset, length):
        data = self._store(offset, self._rng.randbytes(length))
        assert os.pwrite(self._fd, data, offset) == length

    def _append(self, _, length):
        data = self._store(len(self._model), self._rng.randbytes(length % 5000))
        assert os.write(self._append_fd, data) == len(data)

    def _map_read(self, offset, length):
        offset, length = self._inside(offset, length)
        if length:
            with mmap.mmap(self._fd, 0, prot=mmap.PROT_READ) as view:
                self._expect(view[offset : offset + length], offset, length)

    def _map_write(self, offset, length):
        if offset + length > len(self._model):
            self._truncate(offset + length, 0)
        with mmap.mmap(self._fd, 0) as view:
            view[offset : offset + length] = self._store(offset, self._rng.randbytes(length))
            if self._rng.random() < 0.5:
                view.flush()
            self._read(offset, length)

    def _direct_read(self, offset, length):
        offset, length = offset - offset % _SECTOR, length + -length % _SECTOR
        with mmap.mmap(-1, length) as buffer:
            self._expect(buffer[: os.preadv(self._direct_fd, [buffer], offset)], offset, length)

    def _direct_write(self, offset, length):
        offset, length = offset - offset % _SECTOR, length + -length % _SECTOR
        with mmap.mmap(-1, length) as buffer:
            buffer[:] = self._store(offset, self._rng.randbytes(length))
            assert os.pwrite(self._direct_fd, buffer, offset) == length

    def _send(self, offset, length):
        with open(os.memfd_create("sink"), "rb") as sink:
            os.sendfile(sink.fileno(), self._fd, offset, length)
            self._expect(os.pread(sink.fileno(), length, 0), offset, length)

    def _truncate(self, size, _):
        os.ftruncate(self._fd, size)
        self._grow(size)
        del self._model[size:]

    def _allocate(self, offset, length):
        mode = self._rng.choice([0, calls.KEEP_SIZE])
        calls.fallocate(self._fd, mode, offset, length)
        self._grow(0 if mode else offset + length)

    def _punch(self, offset, length, mode=calls.PUNCH_HOLE):
        calls.fallocate(self._fd, mode | calls.KEEP_SIZE, offset, length)
        if offset < len(self._model):
            self._store(offset, bytes(min(length, len(self._model) - offset)))

    def _zero(self, offset, length):
        if self._rng.random() < 0.5:
            self._punch(offset, length, calls.ZERO_RANGE)
        else:
            calls.fallocate(self._fd, calls.ZERO_RANGE, offset, length)
            self._store(offset, bytes(length))

    def _copy(self, target, length):
        source, length = self._inside(self._rng.randrange(self._most_bytes), length)
        if length := min(length, abs(target - source)):
            assert os.copy_file_range(self._fd, self._fd, length, source, target) == length
            self._store(target, self._model[source : source + length])

    def _seek(self, offset, _):
        """Whatever is passed over as a hole must be zeros."""
        data = calls.outcome(os.lseek, self._fd, offset, os.SEEK_DATA)
        skipped = self._model[offset : None if data == "ENXIO" else data]
        assert skipped == bytes(len(skipped)), self._story()
