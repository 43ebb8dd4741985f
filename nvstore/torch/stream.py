"""One rank's share of a Dataset, in a seeded order that can be resumed anywhere.

An epoch is one order of all the samples. Ranks take from it in turn, and a rank's workers take its
batches in turn, as DataLoader collects them. So what has been consumed is always a prefix of that
order, and its length is all the state there is, whatever the numbers of ranks and workers.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.utils.data

from nvstore.api.ranks import rank_and_world_size
from nvstore.base.errors import Error, InvalidArgument
from nvstore.torch.shuffling import shuffled

if TYPE_CHECKING:
    from nvstore.torch.dataset import Dataset

_FETCHES_AT_ONCE = 4
_PLANNED_SAMPLES = 16384


class Stream(torch.utils.data.IterableDataset[Any]):
    def __init__(
        self,
        dataset: "Dataset",
        batch_size: int,
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        prefetch: int,
    ) -> None:
        if batch_size < 1 or prefetch < 1:
            raise InvalidArgument("batch_size and prefetch are numbers of samples, at least 1")
        self.dataset = dataset
        self.rank, self.world_size = rank_and_world_size(rank, world_size, alone_by_default=True)
        self._batch_size = batch_size
        self._seed = seed if shuffle else None
        self._drop_last = drop_last
        self._prefetch = prefetch
        # Shared, so that `set_epoch` reaches workers that outlive an epoch.
        self._position = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order, and skip the `start` samples that all ranks together have consumed."""
        if start < 0:
            raise InvalidArgument("start is a number of samples, and cannot be negative")
        self._position.copy_(torch.tensor([epoch, start]))

    def __len__(self) -> int:
        """All ranks get as many samples: the epoch's first are used again, or its last left out."""
        left = max(0, len(self.dataset) - int(self._position[1]))
        if self._drop_last:
            return left // (self.world_size * self._batch_size) * self._batch_size
        return -(-left // self.world_size)

    def __iter__(self) -> Iterator[Any]:
        numbers = itertools.chain.from_iterable(self._plan(len(self), *self._position.tolist()))
        return itertools.chain.from_iterable(self._fetch(numbers))

    def _plan(self, length: int, epoch: int, start: int) -> Iterator[list[int]]:
        worker, size, count = (
            torch.utils.data.get_worker_info(),
            self._batch_size,
            len(self.dataset),
        )
        own, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        for first in itertools.count(0, _PLANNED_SAMPLES):
            batch, within = np.divmod(np.arange(first, first + _PLANNED_SAMPLES), size)
            of_rank = (batch * workers + own) * size + within
            if not len(of_rank := of_rank[of_rank < length]):
                return
            order = (start + of_rank * self.world_size + self.rank) % count
            yield (
                order if self._seed is None else shuffled(order, count, self._seed, epoch)
            ).tolist()

    def _fetch(self, numbers: Iterator[int]) -> Iterator[list[Any]]:
        dataset, most = self.dataset, -(-self._prefetch // _FETCHES_AT_ONCE)
        ahead: deque[tuple[list[int], Callable[[], list[bytes | Error]]]] = deque()

        def ask(count: int) -> None:
            if wanted := list(itertools.islice(numbers, count)):
                ahead.append((wanted, dataset.paths.prefetch(wanted, errors=dataset.errors)))

        ask(size := min(self._batch_size, most))  # Few at first, since the GPU waits for them.
        while ahead:
            wanted, wait = ahead.popleft()
            fetched = wait()
            for _ in range(min(2, self._prefetch - len(ahead), _FETCHES_AT_ONCE - len(ahead))):
                ask(size := min(2 * size, most))
            for first in range(0, len(wanted), self._batch_size):
                part = slice(first, first + self._batch_size)
                yield dataset.samples(wanted[part], fetched[part])
