"""The faults of a soak, in rounds that follow from a seed alone.

A round's faults overlap. Outages come in any number. Damage comes to one device in a round, and
the next round waits until a scrub finds the cluster whole: no layout promises more than that.
"""

import contextlib
import os
import time
from collections import Counter
from random import Random

from nvstore.base.checksum import BLOCK_BYTES
from tests.rig import eventually, stopped
from tests.soak.cluster import DEVICE_BYTES

_LENGTHS_S = (0.2, 0.5, 1, 2, 5, 9)
"""The longest outlasts the time to notice a death and `repair_after`, so that repair starts."""
_FIRST_DATA_BLOCK = DEVICE_BYTES // BLOCK_BYTES // 25
"""Past the index log. A device whose log is damaged is a dead drive."""
_PROBED_BLOCKS = 2000


class Faults:
    def __init__(self, cluster, seed, say):
        self.cluster, self.random, self._say = cluster, Random(seed), say
        self.inflicted = Counter()
        self.damaged_copies = 0
        """That scrubs found. Readers find others first."""

    def round(self, most):
        random, cluster = self.random, self.cluster
        count = min(most, random.choice((1, 2, 3, 3)))
        damage = random.choice((self._damage,) * 4 + (self._replace_drive,) + (None,) * 10)
        node = random.choice(cluster.nodes)
        spared = {node} if damage else set()
        with contextlib.ExitStack() as after, contextlib.ExitStack() as outages:
            for _ in range(count - bool(damage)):
                outage = random.choice((self._kill, self._stop, self._partition))
                outages.enter_context(outage(spared))
                time.sleep(random.random() / 2)
            if damage:
                after.enter_context(damage(node))
            time.sleep(random.choice(_LENGTHS_S))
        if damage:
            self.heal()
        time.sleep(random.choice((0.2, 1, 3)))

    def _note(self, kind, what):
        self.inflicted[kind] += 1
        self._say(f"{self.inflicted.total():3} {kind} {what}")

    def _victim(self, names, spared):
        spared.add(name := self.random.choice([name for name in names if name not in spared]))
        return name

    @contextlib.contextmanager
    def _kill(self, spared):
        self._note("kill", name := self._victim(["meta", *self.cluster.daemons], spared))
        assert name not in self.cluster.casualties(), f"{name} has failed by itself"
        self.cluster.kill(name)
        yield
        self.cluster.start(name)

    def _stop(self, spared):
        names = ["meta", *self.cluster.daemons, self.random.choice(self.cluster.mounts)]
        self._note("stop", name := self._victim(names, spared))
        return stopped(self.cluster.processes[name].pid)

    def _partition(self, spared):
        host = self.random.choice(self.cluster.hosts)
        others = [other for other in self.cluster.hosts if other != host]
        if self.random.random() < 0.6:
            others = self.random.sample(others, self.random.choice((1, 2, 3)))
        self._note("partition", f"{host} from {', '.join(others)}")
        return self.cluster.network.cut(host, others)

    @contextlib.contextmanager
    def _damage(self, node):
        self._note("damage", node)
        blocks = range(_FIRST_DATA_BLOCK, DEVICE_BYTES // BLOCK_BYTES)
        with self.cluster.image(node).open("r+b", buffering=0) as image:
            for block in self.random.sample(blocks, _PROBED_BLOCKS):
                if any(os.pread(image.fileno(), 16, block * BLOCK_BYTES)):
                    os.pwrite(image.fileno(), b"rot!" * (BLOCK_BYTES // 4), block * BLOCK_BYTES)
            os.fsync(image.fileno())
        yield

    @contextlib.contextmanager
    def _replace_drive(self, node):
        self._note("dead drive", node)
        cluster, old = self.cluster, self.cluster.device_ids[node]
        cluster.kill(node)
        cluster.device_ids[node] = cluster.format(node)
        cluster.start(node)
        yield
        # It is refused while the other copies are on nodes that have yet to come back.
        eventually(lambda: not cluster.run("device", "remove", old, check=False).returncode, 60)

    def heal(self):
        def is_whole():
            found = self.cluster.ask("scrub")
            self.damaged_copies += found["damaged_copies"]
            return not (found["damaged_copies"] or found["unchecked"] or found["degraded_extents"])

        self.cluster.await_nodes()
        eventually(is_whole, 120)
