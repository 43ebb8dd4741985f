"""The name cache against a model of the server, with replies and recalls in any order."""

import stat
from dataclasses import replace
from random import Random

import pytest

from nvstore.fs.cache import Cache
from nvstore.protocol.files import Attr, Entry, Facts
from nvstore.protocol.leases import Renewed

DIRECTORY = Attr(1, stat.S_IFDIR, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 1, b"", 0)
NAMES = [b"a", b"b", b"c", b"d"]


class Server:
    """One directory. A change is over once its reply, or its recall, has been acted on."""

    def __init__(self):
        self.stamp = 0
        self.attr, self.names = DIRECTORY, {}
        self.history = [(0, self.attr, {})]
        self.unfinished = {}

    def change(self, name):
        self.stamp += 1
        if not self.names.pop(name, None):
            self.names[name] = 100 + self.stamp
        self.attr = replace(self.attr, size=len(self.names), ctime_ns=self.stamp)
        self.history.append((self.stamp, self.attr, dict(self.names)))
        self.unfinished[self.stamp] = name

    def facts(self, names, with_attr):
        entries = tuple(Entry(1, name, self.names.get(name, 0)) for name in names)
        return Facts(self.stamp, (self.attr,) if with_attr else (), entries)

    def acceptable(self, name):
        """What the name has been since the last change to it that is over."""
        values, previous = set(), None
        for stamp, _, names in self.history:
            if names.get(name, 0) != previous and stamp not in self.unfinished:
                values.clear()
            values.add(previous := names.get(name, 0))
        return values


@pytest.mark.parametrize("capacity", [6, 1000])
def test_the_cache_never_answers_with_what_a_finished_change_replaced(capacity):
    answers = 0
    for seed in range(400):
        random, server, cache, in_flight = Random(seed), Server(), Cache(capacity), []
        for _ in range(60):
            name, action = random.choice(NAMES), random.random()
            if action < 0.12:
                server.change(name)
                in_flight.append((server.facts([name], True), server.stamp))
            elif action < 0.18:
                server.change(name)
                in_flight.append((Renewed(server.stamp, (1,), random.random() < 0.2), server.stamp))
            elif action < 0.5:
                server.stamp += 1
                page = sorted(server.names)[random.randrange(2) :][: random.randrange(5)]
                asked = random.choice([([name], False), (page, True)])
                in_flight.append((server.facts(*asked), None))
            elif in_flight:
                message, finished = in_flight.pop(random.randrange(len(in_flight)))
                cache.learn(message, 0) if isinstance(message, Facts) else cache.recall(message)
                server.unfinished.pop(finished, None)
            for name in NAMES:
                answer = cache.child(1, name)
                assert answer is None or answer in server.acceptable(name), (seed, name)
                answers += answer is not None
            if attr := cache.attr(1):
                over = [stamp for stamp, *_ in server.history if stamp not in server.unfinished]
                assert attr.ctime_ns >= over[-1], seed
    assert answers > 10_000


def test_a_listing_in_pages_shows_that_other_names_are_missing():
    server, cache = Server(), Cache()
    server.change(b"a")
    server.change(b"b")
    cache.learn(server.facts([b"a"], True), 0)
    assert cache.child(1, b"c") is None
    cache.learn(server.facts([b"b"], True), 0)
    assert cache.child(1, b"c") == 0
    server.change(b"c")
    cache.learn(server.facts([b"c"], True), 0)
    assert (cache.child(1, b"c"), cache.child(1, b"d")) == (server.names[b"c"], 0)
