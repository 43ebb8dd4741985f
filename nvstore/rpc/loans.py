"""Replies that leave a server's buffers uncopied. A buffer is reused only after its receipt."""

from collections.abc import Sequence

import trio

from nvstore.base.buffers import Budget, BufferPool, Bytes, capacity_bytes
from nvstore.rpc.framing import FramedStream

RECEIPT_S = 0.25
"""A buffer is written off if its receipt takes longer."""


class Loans:
    """Of one connection. All connections share `lendable`."""

    def __init__(self, frames: FramedStream, pool: BufferPool, lendable: Budget) -> None:
        self._frames = frames
        self._pool = pool
        self._lendable = lendable
        self._receipts: dict[int, trio.Event] = {}

    def allow(self, payload: Sequence[Bytes], borrowed: Sequence[memoryview]) -> bool:
        fits = 0 < sum(map(capacity_bytes, borrowed)) <= self._lendable.free_bytes
        return fits and self._frames.gains_by_lending(payload)

    async def send(
        self, number: int, frame: bytes, payload: Sequence[Bytes], borrowed: list[memoryview]
    ) -> None:
        """Call straight after `allow`. What is left in `borrowed` may go back to the pool."""
        receipt = self._receipts[number] = trio.Event()
        await self._lendable.take(size_bytes := sum(map(capacity_bytes, borrowed)))
        try:
            await self._frames.send(frame, payload, lent=True)
            with trio.move_on_after(RECEIPT_S):
                await receipt.wait()
        finally:
            self._receipts.pop(number, None)
            self._lendable.give(size_bytes)
            while borrowed and not receipt.is_set():
                self._pool.write_off(borrowed.pop())

    def note_receipt(self, number: int) -> None:
        if (receipt := self._receipts.get(number)) is not None:
            receipt.set()
