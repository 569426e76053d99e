"""Whether a model fits: the `fit` part of a summary."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from ggufkit.fit.buffers import Decoder, RunOptions, buffers_for, decoder_of
from ggufkit.fit.offload import largest_target, longest_context, place_weights, vram_reserve
from ggufkit.fit.projector import ProjectorMemory, projector_memory
from ggufkit.format.header import Header, aligned
from ggufkit.format.model import Model, TensorInfo, TensorType
from ggufkit.format.reader import read_model
from ggufkit.pipeline.specs import in_bytes
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.plan.target import possible_sizes
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import parse_tokens

FALLBACK_CONTEXT = 4096  # to estimate for, when none fits
_MAX_CONTEXT = 2**32 - 1
# These fields are null until they are worked out. `unknown` says why they cannot be.
_UNANSWERED = "kv_cache recurrent_state compute_buffer total fits longest_context target_size unknown"


def smallest_size(tensor: TensorInfo) -> int:
    is_free = is_quantizable(tensor) and tensor.type is not TensorType.MXFP4
    return min(possible_sizes(tensor).values()) if is_free else aligned(tensor.byte_count)


def planned_model(plan: FilePlan) -> Model:
    """The header that the file will have. Its tensors cannot be read."""
    return Model(plan.metadata, {c.source.name: replace(c.source, type=c.type) for c in plan.choices})


@dataclass(frozen=True)
class FitQuestion:
    context: int | None
    vram: int | None
    options: RunOptions

    @classmethod
    def of(
        cls,
        context: int | str | None,
        vram: int | str | None,
        cache_type: str,
        flash_attention: bool,
        slots: int,
    ) -> Self | None:
        """None if nothing is asked."""
        options = RunOptions(cache_type.strip().lower(), flash_attention, slots)
        if context is None and vram is None:
            if options != RunOptions():
                raise UsageError("--cache-type, --no-flash-attn and --slots need --ctx or --vram.")
            return None
        context = None if context is None else parse_tokens(context)
        if context is not None and not 0 <= context <= _MAX_CONTEXT:
            raise UsageError(f"--ctx must be from 0 to {_MAX_CONTEXT:,}, not {context:,}.")
        size = in_bytes(vram)
        if size is not None and size < 1 << 20:
            raise UsageError(f"--vram {vram} is only {size:,} bytes.", "Give a unit, as in 8GiB.")
        return cls(context, size, options)

    def answer(
        self, model: Model, header: Header, beside: Sequence[dict[str, Any]], reporter: Reporter
    ) -> dict[str, Any]:
        """`beside` is the summary's `other_files`. Of those, only the projector is counted."""
        if header.metadata.optional("split.no", int):
            raise GgufkitError(
                f"{header.path} is not the first shard of its set, which --ctx and --vram need."
            )
        if not model.tensors:
            raise GgufkitError(f"{header.path} holds no tensors, so there is nothing to fit.")
        best = {file["purpose"]: file for file in reversed(beside) if not file["problems"]}
        projector, fixed = None, 0
        if file := best.pop("projector", None):
            memory = self.projector_memory(read_model(Path(file["path"])))
            projector, fixed = {"path": file["path"], **asdict(memory)}, memory.total
        fit = self.estimate(model, header.data_start, fixed, reporter)
        return fit | {"projector": projector, "not_counted": list(best.values())}

    def projector_memory(self, projector: Model) -> ProjectorMemory:
        return projector_memory(projector, self.options.flash_attention)

    def context_for(self, decoder: Decoder, reporter: Reporter) -> int:
        trained = decoder.trained_context
        if (context := self.context or trained) > trained:
            reporter.warn(f"The model was trained for {trained:,} tokens, fewer than --ctx {context}.")
        return context

    def estimate(self, model: Model, header_size: int, fixed: int, reporter: Reporter) -> dict[str, Any]:
        """`fixed` is what a projector takes."""
        weights = place_weights(model)
        fit = {
            "context": self.context,
            **asdict(self.options),
            "weights_on_card": weights.on_gpu,
            "weights_on_cpu": weights.on_cpu,
            "projector": None,
            "not_counted": [],
            "vram": self.vram,
            "reserve": self.vram and vram_reserve(self.vram),
            **dict.fromkeys(_UNANSWERED.split()),
        }
        try:
            decoder = decoder_of(model)
        except GgufkitError as error:
            return fit | {"unknown": error.message}
        context = self.context_for(decoder, reporter)
        if self.vram:
            usable = self.vram - vram_reserve(self.vram) - fixed
            fit["longest_context"] = longest = longest_context(decoder, usable - weights.on_gpu, self.options)
            if self.context is None:
                context = longest or min(decoder.trained_context, FALLBACK_CONTEXT)
        buffers = buffers_for(decoder, context, self.options)
        fit |= {"context": context, **asdict(buffers), "total": weights.on_gpu + buffers.total + fixed}
        if self.vram:
            fit["fits"] = weights.on_gpu + buffers.total <= usable
            fit["target_size"] = largest_target(model, usable - buffers.total, header_size, smallest_size)
        return fit


@dataclass(frozen=True)
class FileFit:
    """A file, or a preset of a checkpoint. `fit` is as in the summary of one file."""

    name: str  # a file's path, or a preset's name
    file_type: str | None
    size: int
    bits_per_weight: float
    fit: dict[str, Any]


@dataclass(frozen=True)
class FitComparison:
    """`files` are the largest first, and a checkpoint's presets the best first."""

    files: tuple[FileFit, ...]
    best: str | None  # the name of the one to take, if any fits
    checkpoint: str | None  # whose presets `files` are
    skipped: tuple[str, ...] = ()  # the files that are no text models
