"""Rounding one matrix to minimise trace(G · E · H · Eᵀ), for its error E and its two Hessians.

H, of the columns, comes from the matrix's inputs: with H alone this is GPTQ. G, of the rows, comes from the
gradients at its outputs: with both it is YAQA. Those round each weight once, and leave its error to the ones
that follow. Sweeps of block coordinate descent then round it again, knowing the errors of all others.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from ggufkit.engine.device import CPU, Device
from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, shifted
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.gptq.columns import Gptq
from ggufkit.quantize.gptq.factors import Factor
from ggufkit.quantize.gptq.mirror import Mirror
from ggufkit.simd import LANES

GPTQ_JOB_ROWS = 128
_LEAST_GPU_TILES = 2  # in a job of YAQA. Smaller ones would wait for their turn on the GPU
_YAQA_BATCHES = 16  # but for the last ones, which are smaller
_LAST_BATCHES = 5  # a batch is at most so small a part of the rows that are left
_SWEEPS = 2  # a third lowers the loss by half a percent
# A batch's rows are rounded at once, so a sweep does harm where they depend on each other this much.
_LEAST_SHARE_LEFT = 0.6


def round_matrix(
    weights: Floats, codec: BlockCodec, columns: Factor, rows: Factor | None, pool: Executor, threads: int
) -> QuantizedTensor:
    """By YAQA if the rows have a Hessian too, and otherwise by GPTQ. `threads` is its share of `pool`."""
    gptq = Gptq(codec.for_matrix(weights, columns.costs[np.argsort(columns.order)]), columns)
    sweeps = _SWEEPS if gptq.can_refine and (rows is None or rows.share_left >= _LEAST_SHARE_LEFT) else 0
    if rows is not None:
        return _Yaqa(weights[rows.order], gptq, rows, pool, threads, columns.device).round(sweeps)

    def round_job(start: int) -> QuantizedTensor:
        job = weights[places := slice(start, start + GPTQ_JOB_ROWS)]
        blocks = gptq.round(job, places)
        for _ in range(sweeps):
            gptq.refine(blocks, job)
        return QuantizedTensor(blocks.pack(), blocks.values(len(job)))

    done = list(pool.map(round_job, range(0, len(weights), GPTQ_JOB_ROWS)))
    return QuantizedTensor(np.concatenate([piece.data for piece in done]), done[0].intended)


@dataclass(frozen=True)
class _Yaqa:
    """Rounds batches of rows by GPTQ, each making up for the errors of the other batches."""

    weights: Floats  # in the order of `rows`
    gptq: Gptq
    rows: Factor
    pool: Executor
    threads: int
    device: Device

    def round(self, sweeps: int) -> QuantizedTensor:
        errors, blocks = Mirror(np.zeros_like(self.weights), self.device), dict[int, Blocks]()
        for sweep in range(1 + sweeps):
            for batch in self._batches():
                self._round_batch(batch, errors, blocks, is_first=not sweep)
        places = np.argsort(self.rows.order)
        data = np.concatenate(list(self.pool.map(lambda start: blocks[start].pack(), sorted(blocks))))
        sample = places[:GPTQ_JOB_ROWS]
        return QuantizedTensor(data[places], self.weights[sample] - errors.values[sample])

    def _batches(self) -> Iterator[slice]:
        """No row makes up for the last batch, so they shrink toward the end."""
        stop = len(self.weights)
        while stop:
            size = min(len(self.weights) // _YAQA_BATCHES, stop // _LAST_BATCHES)
            yield slice(start := max(stop - LANES * max(1, round(size / LANES)), 0), stop)
            stop = start

    def _round_batch(self, batch: slice, errors: Mirror, blocks: dict[int, Blocks], is_first: bool) -> None:
        coupling, others = self.rows.feedback, slice(batch.stop, None)
        if not is_first and self.rows.hessian is not None:
            coupling, others = self.rows.hessian, slice(None)
        feedback = np.linalg.inv(coupling[batch, batch]) @ coupling[batch, others]  # `solve` is far slower
        if others.start is None:  # a batch does not make up for its own errors
            feedback[:, batch] = 0
        tiles = -(-len(feedback) // (LANES * self.threads))
        size = LANES * (tiles if self.device is CPU else max(tiles, _LEAST_GPU_TILES))
        jobs = [slice(start, min(start + size, batch.stop)) for start in range(batch.start, batch.stop, size)]

        def round_job(job: slice) -> Floats:
            shift = errors.combined(feedback[job.start - batch.start :][:size], others)
            targets = shifted(self.weights[job], shift)
            if is_first:
                blocks[job.start] = self.gptq.round(targets, self.rows.order[job])
            else:
                self.gptq.refine(blocks[job.start], targets)
            return blocks[job.start].values(len(targets))

        errors.values[batch] = self.weights[batch] - np.concatenate(list(self.pool.map(round_job, jobs)))
        errors.changed(batch)
