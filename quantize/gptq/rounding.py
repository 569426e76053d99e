"""Rounding one matrix to minimise trace(G · E · H · Eᵀ), for its error E and its two Hessians.

H, of the columns, comes from the matrix's inputs: with H alone this is GPTQ. G, of the rows, comes from the
gradients at its outputs: with both it is YAQA. Each Hessian comes as its LDL factorisation.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial

import numpy as np

from ggufkit.format.model import Bytes, Floats, TensorType
from ggufkit.quantize.codecs.blocks import Sweep, by_column
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.gptq.factors import Factor
from ggufkit.simd import LANES

_PANEL = 128  # GPTQ's lazy batch: the codec feeds errors back within it, and a matrix product beyond it
_GPTQ_JOB_ROWS = 128
_YAQA_BATCHES = 16
_LONGEST_SHIFT = 0.5  # of the row that it is added to


class Gptq:
    """Rounds columns from the last to the first, each making up for the errors of those already rounded."""

    def __init__(self, kind: TensorType, columns: Factor) -> None:
        self._codec, self._factor = BLOCK_CODECS[kind], columns
        self._costs, self._run_inverses = columns.costs, None
        if self._codec.run_length > 1:
            # Columns that are rounded together pass no errors to each other. The inverse of their diagonal
            # block takes that part out of the feedback, as in a block LDL.
            runs = np.arange(len(columns.costs)).reshape(-1, self._codec.run_length)
            within = columns.feedback[runs[:, :, None], runs[:, None, :]]
            self._costs = np.einsum("oi,oij->oj", columns.costs[runs], np.square(within)).reshape(-1)
            self._run_inverses = np.asarray(np.linalg.inv(within), np.float32)

    def round(self, rows: Floats) -> QuantizedTensor:
        """The rows do not affect each other."""
        order, limit = self._factor.order, self._codec.max_magnitude
        rows = np.ascontiguousarray(rows.clip(-limit, limit))
        blocks, weights = self._codec.fit(rows, self._costs[np.argsort(order)]), by_column(rows)[order]
        errors = np.empty_like(weights)
        blocks.round_with_feedback(Sweep(order, self._costs, weights, errors, self._panels(weights, errors)))
        return QuantizedTensor(blocks.pack(), blocks.values(len(rows)))

    def _panels(self, weights: Floats, errors: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
        feedback, run = self._factor.feedback, self._codec.run_length
        for stop in range(len(weights), 0, -_PANEL):
            panel = slice(max(stop - _PANEL, 0), stop)
            shift, within = feedback[panel, stop:] @ errors[stop:], feedback[panel, panel]
            if self._run_inverses is not None:
                inverses = self._run_inverses[panel.start // run : stop // run]
                shift = (inverses @ shift.reshape(len(inverses), run, -1)).reshape(shift.shape)
                within = (inverses @ within.reshape(len(inverses), run, -1)).reshape(within.shape)
            yield panel, weights[panel] + shift, np.ascontiguousarray(within)


def round_matrix(
    weights: Floats, kind: TensorType, columns: Factor, rows: Factor | None, pool: Executor, threads: int
) -> QuantizedTensor:
    """By YAQA if the rows have a Hessian too, and otherwise by GPTQ."""
    gptq = Gptq(kind, columns)
    if rows is not None:
        return _yaqa(weights, gptq, rows, pool, threads)
    done = list(pool.map(gptq.round, np.split(weights, range(_GPTQ_JOB_ROWS, len(weights), _GPTQ_JOB_ROWS))))
    return QuantizedTensor(np.concatenate([piece.data for piece in done]), done[0].intended)


def _yaqa(weights: Floats, gptq: Gptq, rows: Factor, pool: Executor, threads: int) -> QuantizedTensor:
    """Rounds batches of rows by GPTQ, each making up for the errors of the batches already rounded."""
    weights = weights[rows.order]
    errors, pieces = np.empty_like(weights), list[Bytes]()
    batch_rows = LANES * -(-len(weights) // (LANES * _YAQA_BATCHES))
    job_rows = LANES * -(-batch_rows // (LANES * threads))

    def round_job(earlier_errors: Floats, job: Floats, feedback: Floats) -> QuantizedTensor:
        return gptq.round(shifted(job, feedback @ earlier_errors))

    for stop in range(len(weights), 0, -batch_rows):
        batch = slice(max(stop - batch_rows, 0), stop)
        feedback = np.linalg.solve(rows.feedback[batch, batch], rows.feedback[batch, stop:])
        cuts = range(job_rows, len(feedback), job_rows)
        jobs = np.split(weights[batch], cuts), np.split(feedback, cuts)
        done = list(pool.map(partial(round_job, errors[stop:]), *jobs))
        errors[batch] = weights[batch] - np.concatenate([piece.intended for piece in done])
        pieces[:0] = [piece.data for piece in done]
    places = np.argsort(rows.order)
    return QuantizedTensor(np.concatenate(pieces)[places], (weights - errors)[places])


def shifted(weights: Floats, shift: Floats) -> Floats:
    """A correction is meant to be small. A dead or faint row that it would swamp stays as it is."""
    with np.errstate(all="ignore"):
        is_small = np.vecdot(shift, shift) <= _LONGEST_SHIFT**2 * np.vecdot(weights, weights)
    return np.add(weights, shift, out=weights.copy(), where=is_small[:, None])
