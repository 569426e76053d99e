"""What the cache of a stream asks for, with a file in memory in the Hub's place."""

import threading
import weakref

import numpy as np
import pytest

from ggufkit.format.model import Tensor, TensorType
from ggufkit.format.views import reordered_rows
from ggufkit.pipeline.scheduler import Scheduler
from ggufkit.pipeline.specs import Compute
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.read_ahead import ReadAhead
from ggufkit.sources.hub.session import hub_session

MIB = 1 << 20
CAPACITY, BLOCK = 8 * MIB, MIB // 4
DATA = np.random.default_rng(0).integers(0, 256, 24 * MIB, np.uint8)


class Stream:
    """Blocks that are asked for ahead arrive at once, so what a reader has to wait for is exact."""

    def __init__(self, monkeypatch):
        self.cache, self.requests, self.waited_for, self.alive = ReadAhead(CAPACITY, pytest.fail), [], [], []
        self.peak, self._is_ahead = 0, False
        monkeypatch.setattr(self.cache._pool, "submit", self._at_once)

    def _at_once(self, function, *arguments):
        self._is_ahead = True
        function(*arguments)
        self._is_ahead = False

    def fetch(self, start, stop):
        self.requests.append(stop - start)
        self.waited_for += [start] * (not self._is_ahead)
        self.alive.append(weakref.ref(data := DATA[start:stop].copy()))
        self.peak = max(self.peak, sum(each().size for each in self.alive if each() is not None))
        return memoryview(data)

    def tensor(self, name, offset, size, stripe=0):
        reader = self.cache.reader(name, self.fetch, offset, size, stripe)

        def read(start=0, stop=size, step=100_000):
            for first in range(offset + start, offset + stop, step):
                last = min(first + step, offset + stop)
                assert np.array_equal(reader(first, last), DATA[first:last])

        return read


@pytest.fixture
def stream(monkeypatch):
    return Stream(monkeypatch)


def test_a_large_tensor_comes_once_in_large_requests_and_bounded_memory(stream):
    stream.tensor("lm_head.weight", 0, len(DATA))(step=300_000)
    assert stream.requests == [BLOCK] * (len(DATA) // BLOCK) and stream.waited_for == [0]
    assert CAPACITY // 2 < stream.peak <= CAPACITY


@pytest.mark.parametrize("layers", [range(12), range(11, -1, -1)], ids=["forward", "backward"])
def test_later_layers_are_fetched_ahead_in_the_order_of_the_first(stream, layers):
    order = [f"experts.{expert}.{kind}" for kind in ("gate", "up", "down") for expert in range(4)]
    names, size = sorted(f"layers.{layer}.{end}" for layer in layers for end in order), 150_000
    tensors = {name: stream.tensor(name, place * size, size) for place, name in enumerate(names)}
    for layer in layers:
        for end in order:
            tensors[f"layers.{layer}.{end}"]()
    assert len(stream.requests) == len(names) and len(stream.waited_for) <= len(order) + 12
    assert len(stream.waited_for) < len(names) // 5


def test_the_halves_of_fused_experts_are_not_fetched_for_each_other(stream):
    read = stream.tensor("layers.0.gate_up_proj", 0, len(DATA), stripe := 3 * MIB // 8)
    for half in (0, stripe):
        for start in range(half, len(DATA), 2 * stripe):
            read(start, start + stripe, step=stripe)
    assert sum(stream.requests) == len(DATA) and len(stream.waited_for) == 2
    read(5, 3 * stripe, step=3 * stripe)  # across them


def test_scattered_rows_of_a_large_embedding_are_fetched_alone_and_once(stream):
    read, rows = stream.tensor("embed_tokens.weight", 0, len(DATA)), range(0, 3000, 70)
    for row in (*rows, *rows):
        read(row * 8192, (row + 1) * 8192)
    assert stream.requests == [8192] * len(rows)


def test_scattered_rows_of_a_remote_tensor_are_read_side_by_side():
    together, rows = threading.Barrier(4, timeout=10), DATA[:400].reshape(100, 4)

    def read(start, stop):
        together.wait()
        return rows[start:stop]

    tensor, order = Tensor("a", (1, 100), TensorType.F32, read, is_remote=True), np.array([3, 4, 9, 50, 7])
    assert np.array_equal(reordered_rows(tensor, order).read(0, 5), rows[order])


def test_the_cache_counts_towards_the_memory_of_a_job():
    compute = Compute.of(1, "64G")
    with hub_session(compute.max_memory) as session:
        without = Scheduler(compute, Reporter()).fit(Footprint(0)).peak
        session.read_ahead.reader("a", None, 0, 1 << 32)
        assert Scheduler(compute, Reporter()).fit(Footprint(0)).peak - without > 256 * MIB
    with hub_session(1 << 29) as session:
        session.read_ahead.reader("a", None, 0, 1 << 32)
        assert session.read_ahead.room <= 40 * MIB
