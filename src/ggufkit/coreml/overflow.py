"""Keeping activations within float16, in which the Neural Engine computes.

A norm divides any factor of the residual stream away, and the MLP is linear in its up projection. So both can
be scaled down by powers of two, which change no result.
"""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ggufkit.coreml.decoder import EMBEDDING, decoder_network
from ggufkit.engine.batch import Chunks
from ggufkit.engine.graph import Ops, Tensor
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.format.model import Model
from ggufkit.quantize.codecs.kernels import HALF_MAX
from ggufkit.runtime.errors import BrokenModelError, GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.storage.store import Store

_ROOM = 4  # that scaling leaves for other text
_LEAST_ROOM = 1.25  # where nothing can be scaled
_COARSE_SCORES = 2048  # from which float16's step is 2, or a factor of seven in an attention weight
_EPSILON_ERROR = 0.01  # of the least mean square that a norm divides by
_SCALABLE = ("residual", "added", "gated")


@dataclass(frozen=True)
class Scaling:
    residual: float = 1.0
    gated: dict[str, float] = field(default_factory=dict)  # by a layer's prefix

    def of(self, name: str) -> float:
        """The factor of a weight or a bias."""
        prefix, _, kind = name.rpartition(".")[0].rpartition(".")
        gated = self.gated.get(f"{prefix}.", 1.0)
        if kind == "ffn_down":
            return self.residual / gated if name.endswith(".weight") else self.residual
        if name == EMBEDDING or kind == "attn_output":
            return self.residual
        return gated if kind == "ffn_up" else 1.0

    def epsilon(self, given: float) -> np.float16:
        """Of a norm of the residual stream."""
        return max(np.float16(given * self.residual**2), np.finfo(np.float16).smallest_subnormal)


class _Ranges:
    def __init__(self) -> None:
        self.peaks = defaultdict[tuple[str, str], float](float)
        self.least_square = math.inf  # of a token's residual stream, but for all zeros
        self._lock = threading.Lock()

    def see(self, name: str, m: Ops, x: Tensor) -> Tensor:
        peak, least = float(x.abs().max().nan_to_num(math.inf, math.inf)), math.inf
        if name == "residual":
            squares = m.tokens.unpad(x).square().mean(-1)
            least = float(squares.masked_fill(squares == 0, math.inf).min())
        with self._lock:
            self.peaks[m.prefix, name] = max(self.peaks[m.prefix, name], peak)
            self.least_square = min(self.least_square, least)
        return x


def _factor(peak: float) -> float:
    return 2.0 ** -max(0, math.ceil(math.log2(max(peak, 1) * _ROOM / HALF_MAX)))


def find_scaling(model: Model, chunks: Chunks, machine: Machine, store: Store, reporter: Reporter) -> Scaling:
    """Refuses a model that no scaling can fit."""
    ranges = _Ranges()
    network = decoder_network(model, ranges.see)
    advance = reporter.task("Checking float16's range", len(network.layer_stages) * len(chunks))
    Runner(network, machine, bits=16).final_states(chunks, store, advance=advance)
    peaks = ranges.peaks
    _check_unscalable(peaks, reporter)
    stream = max(peak for (_, name), peak in peaks.items() if name in ("residual", "added"))
    gated = {prefix: _factor(peak) for (prefix, name), peak in peaks.items() if name == "gated"}
    scaling = Scaling(_factor(stream), {prefix: factor for prefix, factor in gated.items() if factor < 1})
    if scaling.residual < 1:
        epsilon = network.hparams.rms_epsilon
        error = abs(float(scaling.epsilon(epsilon)) / scaling.residual**2 - epsilon)
        if error > _EPSILON_ERROR * (ranges.least_square + epsilon):
            raise GgufkitError(
                f"The residual stream reaches {stream:.3g}, and is also as small as "
                f"{ranges.least_square**0.5:.2g}. No scale fits both into the Neural Engine's float16."
            )
        reporter.note(
            f"The residual stream reaches {stream:,.0f}, and float16 ends at {HALF_MAX:,.0f}. "
            f"It is divided by {1 / scaling.residual:.0f}, which changes no result."
        )
    if scaling.gated:
        reporter.note(
            f"In {plural(len(scaling.gated), 'layer')}, the MLP's activations are scaled down to fit float16."
        )
    return scaling


def _check_unscalable(peaks: dict[tuple[str, str], float], reporter: Reporter) -> None:
    for (prefix, name), peak in peaks.items():
        if not math.isfinite(peak):
            raise BrokenModelError(
                f"The activation {prefix}{name} became NaN or infinite.",
                "A weight before it is broken: `gguf convert` or `gguf verify` names the tensor.",
            )
        if name not in _SCALABLE and peak * _LEAST_ROOM > HALF_MAX:
            raise GgufkitError(
                f"The activation {prefix}{name} reaches {peak:,.0f}, and cannot be scaled down. "
                f"The Neural Engine computes in float16, which ends at {HALF_MAX:,.0f}."
            )
    score, prefix = max((peak, prefix) for (prefix, name), peak in peaks.items() if name == "scores")
    if score > _COARSE_SCORES:
        reporter.warn(
            f"Attention scores reach {score:,.0f} in {prefix[:-1]}, where float16 is too coarse for them. "
            "`gguf verify --source` measures what that costs."
        )
