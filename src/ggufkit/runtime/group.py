"""The ranks that share a job. Every rank must make the same calls here, in the same order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from ggufkit.runtime.errors import GgufkitError

if TYPE_CHECKING:
    import numpy as np

Key = TypeVar("Key")
Value = TypeVar("Value")


class Group:
    """One process by itself. `engine/distributed.py` has the group that torchrun starts."""

    rank = 0
    size = 1
    local_rank = 0
    sharing_memory = 1  # the ranks on this machine
    sharing_cores = 1  # those of them that may run on this one's cores

    @property
    def is_first(self) -> bool:
        """Rank 0 writes and prints."""
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Each rank's, in their order."""
        return [value]

    def all_reduce(self, arrays: Mapping[Key, np.ndarray]) -> Mapping[Key, np.ndarray]:
        """The sum under each key that any rank has. It may overwrite the arrays."""
        return arrays

    def offer(self, gpu: object) -> None:
        """This rank's, through which sums may go. The others need not call this."""

    def barrier(self) -> None:
        self.all_gather(None)

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """This rank's, which may be none."""
        return items[self.rank :: self.size]

    def joined(self, own: Iterable[Value], count: int) -> Iterator[Value]:
        """A result for each of `count` items, in their order, from the results for this rank's `share`."""
        results = iter(own)
        for start in range(0, count, self.size):
            found = self.all_gather([next(results)] if start + self.rank < count else [])
            yield from (result for one in found for result in one)

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does it alone, and all get its result."""
        with using(ALONE):
            results = [work()] if self.is_first else []
        return self.all_gather(results)[0][0]

    def agree(self, describe: Callable[[], object]) -> bool:
        """Whether all ranks describe the same. One process need not."""
        return self.size == 1 or len(set(self.all_gather(repr(describe())))) == 1

    def require_same(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """A key completes "Rank 1 was given ... than rank 0", as "another model" does."""
        if self.size == 1:
            return
        first, *others = self.all_gather({what: repr(value) for what, value in describe().items()})
        for rank, other in enumerate(others, 1):
            if what := next((what for what in first | other if first.get(what) != other.get(what)), None):
                raise GgufkitError(
                    f"Rank {rank} was given {what} than rank 0.",
                    "Run the same command on every machine, with copies of the same model and text.",
                )


ALONE = _current = Group()


def current_group() -> Group:
    """Only the command line joins one: a training script calls the Python functions on one of its ranks."""
    return _current


@contextmanager
def using(group: Group) -> Iterator[None]:
    global _current
    before, _current = _current, group
    try:
        yield
    finally:
        _current = before
