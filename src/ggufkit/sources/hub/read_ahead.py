"""Serving many small reads of tensors from few large requests, which are sent before they are needed."""

import re
import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ggufkit.format.model import Bytes
from ggufkit.runtime.errors import GgufkitError

ReadRange = Callable[[int, int], memoryview]  # of one file

_LEAST_CACHE, _MOST_CACHE = 32 << 20, 256 << 20
_BLOCKS = 32  # that fill the cache
_THREADS = 8
_MOST_AHEAD = 64  # blocks, however small
_SCATTERED_BYTES = 256 << 10
_BLOCK_OVERHEAD = 1 << 10
_LAYER = re.compile(r"(?<=\.)\d{1,6}(?=\.)")


def cache_size(max_memory: int | None) -> int:
    return _MOST_CACHE if max_memory is None else min(max(max_memory // 16, _LEAST_CACHE), _MOST_CACHE)


@dataclass(eq=False)
class _Span:
    """A tensor's bytes, or those of them that are read one after another, cut into blocks."""

    source: ReadRange
    blocks: list[tuple[int, int]]
    size: int
    kind: tuple[str, int]  # what it has in common with its like in other layers
    layer: int | None
    last_stop: int = -1
    precedent: range = range(0)  # the part of the history that is expected to repeat after it


@dataclass(eq=False)
class _Block:
    source: ReadRange
    start: int
    stop: int
    is_used: bool = False
    data: Bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cost(self) -> int:
        return self.stop - self.start + _BLOCK_OVERHEAD


class ReadAhead:
    """A cache of blocks, of which up to half are fetched ahead.

    Files hold tensors in alphabetical order, and no pass reads them so. But every pass treats one layer like
    another, so what follows a tensor is taken to be what followed its like in the layer that was read last.
    """

    def __init__(self, capacity: int, fail: Callable[[GgufkitError], None]) -> None:
        self._capacity, self._block_size, self._fail = capacity, capacity // _BLOCKS, fail
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(_THREADS)
        self._cache: OrderedDict[tuple[ReadRange, int, int], _Block] = OrderedDict()
        self._ahead: dict[_Block, _Span] = {}
        self._held = self._total = 0
        self._spans: dict[tuple[tuple[str, int], int | None], _Span] = {}
        self._history: list[_Span] = []
        self._latest: dict[tuple[str, int], int] = {}  # each kind's place in the history

    @property
    def room(self) -> int:
        """A block that is evicted while it is being fetched stays until that ends."""
        return max(0, min(self._total, self._capacity + _THREADS * self._block_size) - self._held)

    def close(self) -> None:
        with self._lock:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._cache.clear()
            self._ahead.clear()

    def reader(
        self, name: str, source: ReadRange, offset: int, size: int, stripe: int = 0
    ) -> Callable[[int, int], Bytes]:
        """For the file's bytes within one tensor. With `stripe`, it alternates two that are read apart."""
        lanes, stripe = (2, stripe) if stripe >= self._block_size // 8 else (1, max(size, 1))
        layer, end, spans = _LAYER.search(name), offset + size, []
        for lane in range(lanes):
            blocks = [
                (start, min(start + self._block_size, first + stripe, end))
                for first in range(offset + lane * stripe, end, lanes * stripe)
                for start in range(first, min(first + stripe, end), self._block_size)
            ]
            kind = _LAYER.sub("", name, 1), lane
            spans.append(span := _Span(source, blocks, size, kind, int(layer[0]) if layer else None))
            self._spans[kind, span.layer] = span
        self._total += size

        def read(start: int, stop: int) -> Bytes:
            data, at = np.empty(stop - start, np.uint8), start
            while at < stop:
                index = (at - offset) // stripe
                until = min(stop, offset + (index + 1) * stripe)
                self._copy(spans[index % lanes], at, data[at - start : until - start])
                at = until
            return data

        return read

    def _copy(self, span: _Span, start: int, into: Bytes) -> None:
        stop = start + len(into)
        # For a few rows of a large embedding, whole blocks would soon add up to many times its size.
        is_scattered = len(into) < _SCATTERED_BYTES and span.size > self._capacity // 2
        is_scattered, span.last_stop = is_scattered and start != span.last_stop, stop
        for index in range(bisect_right(span.blocks, (start + 1,)) - 1, bisect_left(span.blocks, (stop,))):
            first, last = span.blocks[index]
            low, high = max(first, start), min(last, stop)
            with self._lock:
                if is_scattered and (span.source, first, last) not in self._cache:
                    block = self._block(span.source, low, high)
                elif not (block := self._block(span.source, first, last)).is_used and not is_scattered:
                    block.is_used = True
                    self._reached(span, index)
            into[low - start : high - start] = self._data(block)[low - block.start : high - block.start]

    def _data(self, block: _Block) -> Bytes:
        """Whoever asks first fetches it, so no reader waits in the queue of those that are ahead."""
        with block.lock:
            if block.data is None:
                try:
                    data = np.frombuffer(block.source(block.start, block.stop), np.uint8)
                except GgufkitError as error:
                    self._fail(error)
                    raise
                block.data = data
            return block.data

    def _block(self, source: ReadRange, start: int, stop: int) -> _Block:
        if block := self._cache.get(key := (source, start, stop)):
            self._cache.move_to_end(key)
            return block
        block = self._cache[key] = _Block(source, start, stop)
        self._held += block.cost
        while self._held > self._capacity:
            _, oldest = self._cache.popitem(last=False)
            self._held -= oldest.cost
            self._ahead.pop(oldest, None)
        return block

    def _reached(self, span: _Span, index: int) -> None:
        if not index and span.layer is not None:
            now = len(self._history)
            span.precedent = range(self._latest.get(span.kind, now + 1), now + 1)
            self._history.append(span)
            self._latest[span.kind] = now
        here = span.blocks[index][0]
        self._ahead = {block: of for block, of in self._ahead.items() if of is not span or block.start > here}
        room = self._capacity // 2 - sum(block.cost for block in self._ahead)
        left = self._capacity // 2
        for owner, (start, stop) in islice(self._following(span, index), _MOST_AHEAD):
            is_new = (owner.source, start, stop) not in self._cache
            if (left := left - (stop - start)) < 0 or (is_new and (room := room - (stop - start)) < 0):
                break
            block = self._block(owner.source, start, stop)
            if is_new:
                self._ahead[block] = owner
                self._pool.submit(self._prefetch, (owner.source, start, stop))

    def _following(self, span: _Span, index: int) -> Iterator[tuple[_Span, tuple[int, int]]]:
        yield from ((span, block) for block in span.blocks[index + 1 : index + 1 + _MOST_AHEAD])
        if not span.precedent:
            return
        like, *followers = (self._history[place] for place in span.precedent[: 1 + _MOST_AHEAD])
        shift = (span.layer or 0) - (like.layer or 0)
        for earlier in followers:
            if later := self._spans.get((earlier.kind, (earlier.layer or 0) + shift)):
                yield from ((later, block) for block in later.blocks)

    def _prefetch(self, key: tuple[ReadRange, int, int]) -> None:
        if block := self._cache.get(key):
            with suppress(GgufkitError):  # it has stopped the job, so the next request raises it
                self._data(block)
