"""Whether a model fits: the `fit` part of a summary."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ggufkit.fit.buffers import RunOptions, buffers_for, decoder_of
from ggufkit.fit.offload import largest_target, longest_context, place_weights, vram_reserve
from ggufkit.fit.projector import projector_memory
from ggufkit.format.header import Header, aligned
from ggufkit.format.model import Model, TensorInfo, TensorType
from ggufkit.format.reader import read_model
from ggufkit.pipeline.specs import in_bytes
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.plan.target import possible_sizes
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter

_FALLBACK_CONTEXT = 4096  # to estimate for, when none fits
_MAX_CONTEXT = 2**32 - 1
# These fields are null until they are worked out. `unknown` says why they cannot be.
_UNANSWERED = "kv_cache recurrent_state compute_buffer total fits longest_context target_size unknown"


def _smallest_size(tensor: TensorInfo) -> int:
    is_free = is_quantizable(tensor) and tensor.type is not TensorType.MXFP4
    return min(possible_sizes(tensor).values()) if is_free else aligned(tensor.byte_count)


@dataclass(frozen=True)
class FitQuestion:
    context: int | None
    vram: int | None
    options: RunOptions

    @classmethod
    def of(
        cls, context: int | None, vram: int | str | None, cache_type: str, flash_attention: bool, slots: int
    ) -> Self | None:
        """None if nothing is asked."""
        options = RunOptions(cache_type.strip().lower(), flash_attention, slots)
        if context is None and vram is None:
            if options != RunOptions():
                raise UsageError("--cache-type, --no-flash-attn and --slots need --ctx or --vram.")
            return None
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
        weights = place_weights(model)
        best = {file["purpose"]: file for file in reversed(beside) if not file["problems"]}
        projector, fixed = None, 0
        if file := best.pop("projector", None):
            memory = projector_memory(read_model(Path(file["path"])), self.options.flash_attention)
            projector, fixed = {"path": file["path"], **asdict(memory)}, memory.total
        fit = {
            "context": self.context,
            **asdict(self.options),
            "weights_on_card": weights.on_gpu,
            "weights_on_cpu": weights.on_cpu,
            "projector": projector,
            "not_counted": list(best.values()),
            "vram": self.vram,
            "reserve": self.vram and vram_reserve(self.vram),
            **dict.fromkeys(_UNANSWERED.split()),
        }
        try:
            decoder = decoder_of(model)
        except GgufkitError as error:
            return fit | {"unknown": error.message}
        trained = decoder.trained_context
        context = self.context or trained
        if context > trained:
            reporter.warn(f"The model was trained for {trained:,} tokens, fewer than --ctx {context}.")
        if self.vram:
            usable = self.vram - vram_reserve(self.vram) - fixed
            fit["longest_context"] = longest = longest_context(decoder, usable - weights.on_gpu, self.options)
            if self.context is None:
                context = longest or min(trained, _FALLBACK_CONTEXT)
        buffers = buffers_for(decoder, context, self.options)
        fit |= {"context": context, **asdict(buffers), "total": weights.on_gpu + buffers.total + fixed}
        if self.vram:
            fit["fits"] = weights.on_gpu + buffers.total <= usable
            fit["target_size"] = largest_target(
                model, usable - buffers.total, header.data_start, _smallest_size
            )
        return fit
