"""A program that appends numbered lines to a file, and syncs each.

It is a process of its own: a child of the test would else inherit the file, and wait in `close`.
"""

import os
import select
import subprocess
import sys
import time


class Appender:
    """Leaving the block fails if it saw an error, or if the file is not what it wrote."""

    def __init__(self, path):
        self._path = path
        self._count = 0

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, __file__, self._path], bufsize=0, **pipes)
        self.await_more()
        return self

    def await_more(self):
        """Return once it has synced a line that it began after this call."""
        output = self._process.stdout
        while select.select([output], [], [], 0)[0] and (done := output.read(65536)):
            self._count += len(done)
        for _ in range(2):
            assert output.read(1), "the appender failed"
            self._count += 1

    def __exit__(self, *_):
        self._count += len(self._process.communicate()[0])
        assert self._process.returncode == 0
        assert self._path.read_bytes().split() == [b"%d" % n for n in range(self._count)]


def _append(path):
    with open(path, "ab", buffering=0) as file:
        for number in range(sys.maxsize):
            if select.select([sys.stdin], [], [], 0)[0]:
                return
            file.write(b"%d\n" % number)
            os.fsync(file.fileno())
            os.write(1, b".")
            time.sleep(0.02)


if __name__ == "__main__":
    _append(sys.argv[1])
