"""A measured run's check of its own result, on text that it did not calibrate on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.corpus.chunks import longest_chunk
from ggufkit.engine.batch import Chunks
from ggufkit.engine.device import CPU, Device
from ggufkit.engine.footprint import forward_footprint
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.engine.spans import spans_of
from ggufkit.engine.timing import decoding_seconds, forward_seconds
from ggufkit.evaluate.divergence import comparison_footprint, comparison_seconds
from ggufkit.evaluate.logits import Doubles
from ggufkit.evaluate.paired import Scorer, is_clearly_worse, metric_of, scorer_against
from ggufkit.format.model import Bytes, Floats, Model, Tensor, TensorType
from ggufkit.format.writer import Writer
from ggufkit.pipeline.calibration import CalibrationData, open_corpus, tokenize_corpus
from ggufkit.pipeline.mixing import in_turns
from ggufkit.pipeline.results import QualityCheck
from ggufkit.pipeline.specs import Calibration
from ggufkit.quantize.codecs.encoding import ENCODING
from ggufkit.quantize.codecs.timing import encoding_seconds
from ggufkit.quantize.importance import Encoder, Importances, encoder_of
from ggufkit.quantize.plan.file_plan import Choice, FilePlan
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.errors import BrokenModelError
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

_ONE_IN = 8  # chunks, at most, is held out
_MAX_TOKENS = 2048
_MIN_TOKENS = 128
_MIN_CHUNK_SIZE = 8
_SHIPPED_TOKENS, _SHIPPED_CHUNK_SIZE = 512, 128
_SHIPPED_QUERIES = 8
_PIECE_WEIGHTS = 1 << 19
_ENCODERS = 4  # that are kept, for the tensors of one step


@dataclass(frozen=True)
class HeldOut:
    network: Network
    chunks: Chunks
    text: Literal["held-back", "shipped evaluation"]  # a tower or a draft with few chunks has no check

    def footprints(self, device: Device) -> list[Footprint]:
        """The layers' and the head's. Weights are encoded or decoded as they are loaded."""
        if not self.chunks:
            return []
        layers = forward_footprint(self.network, self.chunks, device)
        head = comparison_footprint(self.network.hparams, self.chunks)
        passes = replace(layers, disk=2 * layers.disk), head
        return [replace(part, each_job=part.each_job + ENCODING.each_job) for part in passes]

    def tasks(self, plain: FilePlan | None, is_first: bool, machine: Machine) -> Tasks:
        """For one file of a run. Its weights are decoded as they are loaded, and the preset's encoded."""
        if not self.chunks:
            return []
        network, machine = self.network, machine.alone
        layers = forward_seconds(network, self.chunks, machine)
        heads = comparison_seconds(network.hparams, sum(map(len, self.chunks)) // 2, machine)
        decoding = decoding_seconds(network.model.tensors.values(), machine)
        found = [("Running the reference", layers)] * is_first + [
            ("Running the new", layers + decoding),
            ("Scoring", heads),
        ]
        if plain:
            encoding = sum(encoding_seconds(choice.target, has_components=True) for choice in plain.choices)
            found += [("Running plain", layers + encoding / machine.ahead), ("Scoring", heads)]
        return found


class Checker:
    """Checks the files of a run. The reference runs once, and so does a preset that several must beat."""

    def __init__(self, held_out: HeldOut, machine: Machine, store: Store, reporter: Reporter) -> None:
        self._held_out, self._source = held_out, held_out.network.model
        self._machine, self._store, self._reporter = machine, store, reporter
        self._plain_errors: dict[tuple[TensorType, ...], Doubles | None] = {}

    @cached_property
    def _score(self) -> Scorer:
        return scorer_against(self._source, self._held_out.chunks, self._machine, self._store, self._reporter)

    def _errors_of(self, plain: FilePlan, importance: Importances, pool: Executor | None) -> Doubles | None:
        """It is never written: its rows are encoded when they are read."""
        if (types := tuple(choice.type for choice in plain.choices)) not in self._plain_errors:
            encoder = lru_cache(_ENCODERS)(
                lambda name: encoder_of(self._source.tensors[name], importance.get(name))
            )
            rounded = [
                (choice.source, partial(_rounded, choice, encoder))
                for choice in plain.choices
                if choice.type is not choice.source.type
            ]
            model = _with_values(self._source, rounded, pool)
            self._plain_errors[types] = self._score(model, f"plain {plain.preset.name}")
        return self._plain_errors[types]

    def compare(self, file: Writer, plain: FilePlan | None, importance: Importances) -> QualityCheck | None:
        """`file` has all its tensors. `importance` is for `plain`, and is the same at every call."""
        source, held_out, reporter = self._source, self._held_out, self._reporter
        if not held_out.chunks:
            return None
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self._machine.ahead) as cores:
            pool = cores if self._machine.device is CPU else None  # beside a GPU, all threads read anyway
            written = [(tensor := file.written(name), tensor.values) for name in source.tensors]
            ours = self._score(_with_values(source, written, pool), "the new file")
            theirs = self._errors_of(plain, importance, pool) if plain else None
        check = QualityCheck(
            metric=metric_of(source),
            measured=_mean(ours),
            preset=plain.preset.name if plain else None,
            plain=_mean(theirs),
            delivered="preset" if is_clearly_worse(ours, theirs) else "measured",
            chunks=len(held_out.chunks),
            text="held-back images" if source.purpose == "projector" else held_out.text,
        )
        if check.measured is None and check.delivered == "measured":
            raise BrokenModelError(
                "The quantized model's outputs are NaN or infinite, so it was not written.",
                "Choose a larger size or type. `gguf verify` looks for a broken weight in the source.",
            )
        (reporter.warn if check.delivered == "preset" else reporter.note)(check.summary)
        return check


def hold_out(data: CalibrationData) -> tuple[HeldOut, CalibrationData]:
    """The chunks for the check, and those left for calibration. A short text is left whole."""
    count = min(len(data.chunks) // _ONE_IN, max(1, _MAX_TOKENS // data.chunk_size))
    if ranks := data.network.model.purpose == "reranker":  # a pair gives one number, so a few say little
        count = 0
    needs_spans = data.network.model.purpose in ("projector", "draft")  # which cannot take plain text
    order = np.random.default_rng(1).permutation(len(data.chunks)).tolist()
    order = [index for index in order if needs_spans or not spans_of(data.chunks[index])]
    held = set(in_turns(order, data.mixed_in)[:count])
    chunks = [data.chunks[index] for index in sorted(held)]
    if needs_spans or sum(len(chunk) for chunk in chunks if len(chunk) >= _MIN_CHUNK_SIZE) >= _MIN_TOKENS:
        left = [chunk for index, chunk in enumerate(data.chunks) if index not in held]
        return HeldOut(data.network, chunks, "held-back"), replace(data, chunks=left)
    size = min(_SHIPPED_CHUNK_SIZE, longest_chunk(model := data.network.model))
    options, quiet = (
        Calibration(chunks=_SHIPPED_QUERIES if ranks else _SHIPPED_TOKENS // size, chunk_size=size),
        Reporter(),
    )
    shipped = tokenize_corpus(open_corpus(options, quiet, for_evaluation=True), model, quiet)
    return HeldOut(data.network, shipped.chunks, "shipped evaluation"), data


def _mean(errors: Doubles | None) -> float | None:
    return None if errors is None else max(0.0, float(errors.mean()))  # rounding can take it just below


def _rounded(choice: Choice, encoder: Callable[[str], Encoder], start: int, stop: int) -> Floats:
    """Rows of one expert, as the plain encoders would store them."""
    encoded = encoder(choice.source.name)(start, choice.source.read(start, stop), choice.type, stop - start)
    return np.ascontiguousarray(encoded.intended, np.float32)


def _with_values(
    model: Model, tensors: Sequence[tuple[Tensor, Callable[[int, int], Floats]]], pool: Executor | None
) -> Model:
    """Those tensors' rows come from their functions, on any `pool`: the runner's workers wait for them."""

    def replaced(tensor: Tensor, values: Callable[[int, int], Floats]) -> Tensor:
        step = 16 * max(1, _PIECE_WEIGHTS // (16 * tensor.row_length))

        def read(start: int, stop: int) -> Bytes:
            starts = range(start, stop, step)
            if pool is None or len(starts) == 1:
                return np.ascontiguousarray(values(start, stop)).view(np.uint8)
            return np.concatenate(list(pool.map(values, starts, [*starts[1:], stop]))).view(np.uint8)

        return Tensor(tensor.name, tensor.shape, TensorType.F32, read)

    return replace(model, tensors=model.tensors | {part[0].name: replaced(*part) for part in tensors})
