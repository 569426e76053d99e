"""What the backward pass and compensation need. Both hold a whole step's weights, all experts included."""

from collections.abc import Sequence

from ggufkit.format.model import TensorInfo
from ggufkit.forward.backward import logits_at_once
from ggufkit.forward.device import Device
from ggufkit.forward.footprint import FLOAT, chunk_bytes, state_bytes, step_matrices, values_a_token
from ggufkit.forward.settings import Settings
from ggufkit.quantize.compensation.gradients import BAND
from ggufkit.quantize.moments import TOKENS_AT_ONCE
from ggufkit.runtime.budget import Footprint

Chunks = Sequence[Sequence[int]]
_LOGIT_FORMS = 7  # the copies of a job's logits, with the results that wait and the holes between them


def _weights(matrices: Sequence[TensorInfo]) -> int:
    return sum(tensor.weight_count for tensor in matrices)


def _row_hessians(matrices: Sequence[TensorInfo]) -> int:
    return sum(t.row_count * min(t.row_count, BAND) for t in matrices if t.matrix_count == 1)


def backward_footprints(settings: Settings, chunks: Chunks, device: Device, listens: bool) -> list[Footprint]:
    """The head's and the layers'. If it `listens`, the pass also gathers Hessians."""
    steps, size = list(step_matrices(settings.model).values()), device.compact_type.itemsize
    head = settings.vocabulary * settings.width * size + 3 * FLOAT * settings.width**2 * listens

    def step_bytes(step: Sequence[TensorInfo]) -> int:
        largest = max(tensor.weight_count // tensor.matrix_count for tensor in step)
        weights = _weights(step) * (size + (1 if device.multiplies_bytes else FLOAT)) + FLOAT * largest
        waiting = TOKENS_AT_ONCE * values_a_token(settings, step)
        inputs = sum(min(tensor.row_length, BAND) ** 2 for tensor in step)
        return weights + int(FLOAT * (_row_hessians(step) + waiting + 2 * inputs)) * listens

    disk = (
        state_bytes(settings, chunks) * (len(steps) // 2 + 4) + 2 * sum(map(_row_hessians, steps)) * listens
    )
    return [
        Footprint(head, _LOGIT_FORMS * FLOAT * logits_at_once(settings)),
        Footprint(max(map(step_bytes, steps)), 2 * chunk_bytes(settings, chunks), disk=disk),
    ]


def compensation_footprint(settings: Settings, chunks: Chunks, device: Device) -> Footprint:
    steps = list(step_matrices(settings.model).values())

    def step_bytes(step: Sequence[TensorInfo]) -> int:
        weights = 2 * _weights(step) * device.compact_type.itemsize
        summing = max(t.matrix_count * t.row_length * (t.row_length + TOKENS_AT_ONCE) for t in step)
        # A Hessian, its factor, and a band of rows in several forms.
        rounding = max(
            t.row_length * ((t.matrix_count + 1) * t.row_length + 6 * min(t.row_count, BAND)) for t in step
        )
        return max(weights + FLOAT * summing, FLOAT * rounding)

    widest = max(tensor.row_length for step in steps for tensor in step if tensor.matrix_count == 1)
    rounded = sum(map(_weights, steps)) * 5 // 8
    disk = 4 * state_bytes(settings, chunks) + 2 * widest * sum(map(len, chunks)) + rounded
    return Footprint(max(map(step_bytes, steps)), 2 * chunk_bytes(settings, chunks), disk=disk)
