"""Writing planned files: stream each tensor through its codecs on all cores, then read the files back."""

import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.format.metadata import ValueType
from ggufkit.format.model import Bytes, Floats, Model, Tensor, TensorType, bits_per_weight, decode
from ggufkit.format.rules import model_problems
from ggufkit.format.writer import Writer
from ggufkit.quantize.codecs.blocks import BlockCodec
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.encoding import ENCODING, check_range
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.importance import Importance, Importances, encoder_of
from ggufkit.quantize.plan.file_plan import Choice, FilePlan
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order
from ggufkit.storage.output import Output

# Large enough to hide Python's share of a job, small enough to stay in the processor's cache.
JOB_WEIGHTS = 1 << 20
_SAMPLE_ROWS = 2
_BYTES_PER_STRING = 160  # of a vocabulary's tokens and merges, while a header is encoded or read back
_CACHED_MATRICES = 6  # of those that are read whole, a few stay in memory


@dataclass(frozen=True)
class _Sample:
    name: str
    start: int
    intended: Floats | Bytes

    def reads_back(self, written: Model) -> bool:
        tensor = written.tensors[self.name]
        stored = tensor.read(self.start, self.start + len(self.intended))
        if self.intended.dtype == np.uint8:
            return np.array_equal(stored, self.intended)
        # The decoder may multiply in another order, which moves the last bit.
        tolerance = 1e-6 * np.abs(self.intended).max()
        return bool((np.abs(decode(stored, tensor.type) - self.intended) <= tolerance).all())


class PlanWriter:
    """Writes one plan. It takes the tensors that GPTQ has rounded, and encodes the rest itself."""

    def __init__(self, plan: FilePlan, writer: Writer) -> None:
        self._writer = writer
        self._samples: list[_Sample] = []
        self.waiting = {choice.source.name: choice for choice in plan.choices}
        self.bits_per_weight = bits_per_weight(choice.target for choice in plan.choices)

    def codec(self, name: str) -> BlockCodec | None:
        choice = self.waiting.get(name)
        return BLOCK_CODECS[choice.type] if choice and choice.is_quantized else None

    def check_range(self, name: str, peak: float) -> None:
        check_range(name, peak, self.waiting[name].type)

    def put(self, name: str, start: int, encoded: QuantizedTensor) -> None:
        self._writer.put(name, start, encoded.data)
        if len(encoded.intended):
            self._samples.append(_Sample(name, start, encoded.intended[:_SAMPLE_ROWS].copy()))

    def close(self, name: str) -> Tensor:
        """Take a tensor as finished, and give it as the file holds it."""
        del self.waiting[name]
        return self._writer.written(name)

    def encode_rest(self, importance: Importances, threads: int, reporter: Reporter, task: str) -> None:
        """Encode every waiting tensor. The files get their names only in `commit`."""
        _encode_waiting([self], importance, threads, reporter, task)

    def commit(self) -> None:
        self._writer.commit(self._problems)

    def _problems(self, written: Model) -> list[str]:
        wrong = dict.fromkeys(sample.name for sample in self._samples if not sample.reads_back(written))
        unreadable = [f"{name} does not read back as it was encoded" for name in wrong]
        return model_problems(written.metadata, written.tensors.values()) + unreadable[:5]


def writing_footprint(model: Model, files: int = 1) -> Footprint:
    """The memory for encoding the model's tensors into some files at once, and checking those."""
    strings = sum(len(value.data) for value in model.metadata.values() if value.item_type is ValueType.STRING)
    matrices = (t.byte_count // t.matrix_count for t in model.tensors.values() if t.is_read_whole)
    cached = _CACHED_MATRICES * max(matrices, default=0)
    return replace(ENCODING, fixed=strings * _BYTES_PER_STRING * (3 + files) // 4 + cached)


def _jobs(writers: Sequence[PlanWriter], choice: Choice, importance: Importance | None) -> list[partial[int]]:
    """Each job encodes some rows of one tensor for all the writers, and returns its count of weights."""
    source = choice.source
    writers_by_type: dict[TensorType, list[PlanWriter]] = {}
    for writer in writers:
        writers_by_type.setdefault(writer.waiting[source.name].type, []).append(writer)
    ranges = list(source.row_ranges(JOB_WEIGHTS))
    encoder = encoder_of(source, importance)

    def encode(index: int) -> int:
        start, stop = ranges[index]
        stored = source.read(start, stop)
        sample_rows = _SAMPLE_ROWS if index in (0, len(ranges) // 2, len(ranges) - 1) else 0
        for kind, takers in writers_by_type.items():
            encoded = encoder(start, stored, kind, sample_rows)
            for writer in takers:
                writer.put(source.name, start, encoded)
        return (stop - start) * source.row_length

    return [partial(encode, index) for index in range(len(ranges))]


def _encode_waiting(
    writers: Sequence[PlanWriter], importance: Importances, threads: int, reporter: Reporter, task: str
) -> None:
    waiting = writers[0].waiting
    advance = reporter.task(task, sum(choice.source.weight_count for choice in waiting.values()))
    jobs = (job for name, choice in waiting.items() for job in _jobs(writers, choice, importance.get(name)))
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        for weights in in_order(pool, operator.call, jobs, ahead=4 * threads):
            advance(weights)


def write_plans(
    plans: Sequence[tuple[FilePlan, Output]],
    importance: Importances,
    threads: int,
    reporter: Reporter,
    task: str,
) -> None:
    """Plans of one model. Each tensor is read once, and encoded once for each type that they give it."""
    with ExitStack() as files:
        writers = []
        for plan, output in plans:
            file = files.enter_context(Writer(output, plan.layout))
            file.reserve()
            writers.append(PlanWriter(plan, file))
        _encode_waiting(writers, importance, threads, reporter, task)
        for writer in writers:
            writer.commit()
