"""Two of torchrun's ranks on a core each, against one process on one core."""

import os
import sys
from contextlib import contextmanager

from benchmarks.workspace import GGUF, measure, row, shown
from fixtures.readers import imatrix_difference

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]


@contextmanager
def on_cores(count):
    """Children inherit them. Where there is no affinity, only their thread count holds them back."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def two_ranks(space):
    """Prints the row. The times include starting torchrun."""
    one, two = space.folder / "one-rank.gguf", space.folder / "two-ranks.gguf"
    command = [*space.imatrix_command(space.text), "-t", 1, "--device", "cpu", "-o"]
    measure([*GGUF, *command, one, "--chunks", 1, "-c", 32], writes=one)  # warms the kernel cache
    with on_cores(1):
        alone = measure([*GGUF, *command, one], [space.f16], one)
    with on_cores(2):
        shared = measure([*TORCHRUN, 2, "-m", "ggufkit", *command, two], [space.f16], two)
    difference = imatrix_difference(two, one)
    row(
        "`imatrix` on two ranks, one core each",
        shown(shared),
        f"one rank on one core: {shown(alone)}",
        f"{alone.seconds / shared.seconds:.2f}× the speed; entries differ by {difference:.0e}",
        "1.7×, 1e-3",
    )
