"""A sound as a chunk for Gemma 4's audio tower: the log-mel spectrogram whose settings llama.cpp fixes."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np

from ggufkit.engine.spans import Span, SpannedChunk
from ggufkit.sources.config import Config

SAMPLING_RATE = 16000
SUBSAMPLING = 4  # frames to a token
_FRAME, _HOP, _FFT, _FLOOR = 320, 160, 512, 1e-3
# The feature extractor takes its lengths in milliseconds, and saves them in samples.
_FIXED = {
    "sampling_rate": SAMPLING_RATE,
    "frame_length_ms": 20,
    "frame_length": _FRAME,
    "hop_length_ms": 10,
    "hop_length": _HOP,
    "fft_length": _FFT,
    "min_frequency": 0,
    "max_frequency": SAMPLING_RATE / 2,
    "mel_floor": _FLOOR,
    "preemphasis": 0,
    "input_scale_factor": 1,
}


def require_values(config: Config, fixed: Mapping[str, float]) -> None:
    for field, value in fixed.items():
        if not math.isclose(given := config.real(field, value), value, rel_tol=1e-6):
            raise config.unsupported(f"{field} {given:g} in place of {value:g}")


def require_features(extractor: Config) -> None:
    require_values(extractor, _FIXED)
    if extractor.flag("fft_overdrive", False):
        raise extractor.unsupported("fft_overdrive")
    for field, neutral in (("per_bin_mean", 0), ("per_bin_stddev", 1)):
        values = extractor.fields.get(field) or []
        if not isinstance(values, list) or any(value != neutral for value in values):
            raise extractor.unsupported(field)


def _filters(bins: int) -> np.ndarray:
    """Triangles that are evenly spaced on HTK's mel scale, as [frequency, mel bin]."""
    corners = 700 * np.expm1(np.linspace(0, math.log1p(SAMPLING_RATE / 2 / 700), bins + 2))
    frequencies = np.fft.rfftfreq(_FFT, 1 / SAMPLING_RATE)
    return np.stack([np.interp(frequencies, corners[n : n + 3], (0, 1, 0)) for n in range(bins)], axis=1)


def sound_chunk(samples: np.ndarray, bins: int) -> SpannedChunk:
    """Of 16 kHz mono samples. llama.cpp takes at most 30 s at once. The span's rows are the frames."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (_FRAME // 2, 0)), _FRAME + 1)[
        ::_HOP, :-1
    ]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(_FRAME + 1)[:-1], _FFT))
    features = np.log(magnitudes @ _filters(bins) + _FLOOR).astype(np.float32)
    tokens = math.ceil(len(features) / SUBSAMPLING)
    origin = hashlib.sha256(features.tobytes()).hexdigest()
    return SpannedChunk([0] * tokens, [Span(0, (1, tokens), origin, lambda: features)])
