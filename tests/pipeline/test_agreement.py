"""Whether two ranks have the same weights, where either may stream them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ggufkit.format.reader import read_model
from ggufkit.pipeline.agreement import _require_same_weights
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.group import Group


def compare(*models):
    """Each model is a rank's, and each rank is a thread."""
    values, barrier = [None] * len(models), threading.Barrier(len(models), timeout=60)

    class Threads(Group):
        def __init__(self, rank):
            self.rank, self.size = rank, len(models)

        def all_gather(self, value):
            barrier.wait()
            values[self.rank] = value
            barrier.wait()
            return list(values)

    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda rank: _require_same_weights(models[rank], Threads(rank), 1), range(len(models))))


def test_a_stream_is_compared_with_a_copy_by_its_weights(tiny_gguf):
    copy = read_model(tiny_gguf)
    streamed = replace(copy, origin="a/b at commit 1")
    compare(copy, streamed)
    norm = copy.tensors["output_norm.weight"]
    other = replace(norm, read=lambda start, stop: ~norm.read(start, stop))
    with pytest.raises(GgufkitError, match="other weights"):
        compare(copy, replace(streamed, tensors=copy.tensors | {norm.name: other}))


def test_streams_are_compared_by_their_commits_unread(tiny_gguf):
    model = read_model(tiny_gguf)
    model = replace(model, tensors={name: replace(each, read=None) for name, each in model.tensors.items()})
    first, second = (replace(model, origin=f"a/b at commit {number}") for number in (1, 2))
    compare(first, first)
    with pytest.raises(GgufkitError, match="another commit"):
        compare(first, second)
