"""A projector's embeddings of a picture or a sound, in our engine, against its source's in transformers.

Both get one tile, at the size that llama.cpp gives it. So neither resamples, and what is left to differ is
in the file: its tensors, and the keys that say how pixels are scaled and patches merged.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.engine.runner import Runner
from ggufkit.engine.spans import SpannedChunk
from ggufkit.families.projectors.mel import sound_chunk
from ggufkit.families.projectors.pixels import tile_chunk
from ggufkit.families.projectors.spec import Tile, Tower, VisionHparams
from ggufkit.format.model import Model
from ggufkit.runtime.checks import Finding
from ggufkit.verify.pairing import deepstack_count
from ggufkit.verify.samples import sample_picture, sample_sound
from ggufkit.verify.source_model import quiet_transformers
from ggufkit.verify.source_towers import SourceTowers

_PICTURE_SIZE = 448, 224
# Squared relative errors, which are twice the cosine distances. The second leaves room for what no key can
# say, such as which approximation of GELU a tower has.
_SAME, _LIBERTIES = 2e-3, 2e-2
_WARN_TIMES, _FAIL_TIMES = 2.0, 3.0  # times the error that RTN gives


def compare_embeddings(tower: Tower, model: Model, load: Callable[[], SourceTowers], threads: int) -> Finding:
    network = tower.network(model)
    with quiet_transformers(threads):
        source = load()
        what, chunk, reference = _sample(tower, network, source)
        expected = reference()
        if not np.isfinite(expected).all():
            return "not run", "the source's own embeddings are NaN or infinite"
        [got] = Runner(network, Machine(threads)).outputs([chunk])
        if not np.isfinite(got).all():
            return "failed", "the file's embeddings are NaN or infinite"
        if got.shape != expected.shape:
            ours, theirs = ("{:,} tokens of {:,} values".format(*x.shape) for x in (got, expected))
            return "failed", f"for {what} the file gives {ours}, and the source {theirs}"
        error, rtn = _squared_error(expected, got), 0.0
        found = f"mean cosine {_cosines(expected, got).mean():.5f} and a relative error of {error**0.5:.2%}"
        found += f" over the {len(got)} tokens of {what}"
        if source.round_like(list(network.layer_matrices.values())):
            rtn = _squared_error(expected, reference())
            found += f"; rounding the source to nearest at as many bits gives {rtn**0.5:.2%}"
    if error > _LIBERTIES + _FAIL_TIMES * rtn:
        return "failed", f"{found}, so quantizing does not explain it" if rtn else found
    if _FAIL_TIMES * rtn > 1:
        return "warning", f"{found}, which could hide a fault"
    return ("warning" if error > _SAME + _WARN_TIMES * rtn else "passed"), found


def _sample(
    tower: Tower, network: Network, source: SourceTowers
) -> tuple[str, SpannedChunk, Callable[[], np.ndarray]]:
    """What it is, the engine's input, and transformers' run on it."""
    hparams, published = network.hparams, tower.published_processor
    if not isinstance(hparams, VisionHparams):
        chunk = sound_chunk(samples := sample_sound(), hparams.count("num_mel_bins"))
        return "a sound", chunk, partial(source.audio_embeddings, samples, published)
    assert tower.tiles
    picture = sample_picture(tower.tiles(hparams, _PICTURE_SIZE)[0].extent)
    chunk = tile_chunk(Tile(picture.size), hparams, lambda: picture, "")
    # Without settings of the checkpoint's own, the processor's defaults need not suit the tower's sizes.
    sizes = dict.fromkeys(("patch_size", "encoder_patch_size"), hparams.patch_size)
    sizes |= dict.fromkeys(("merge_size", "pooling_kernel_size"), hparams.merge_size)
    published = {**published, **sizes, "max_image_size": {"longest_edge": hparams.image_size}}
    run = partial(
        source.image_embeddings, picture, hparams.patch_size, deepstack_count(network.model), published
    )
    return f"a {picture.width} x {picture.height} picture", chunk, run


def _squared_error(expected: np.ndarray, got: np.ndarray) -> float:
    """Unlike a cosine, it also sees a wrong scale."""
    wanted = expected.astype(np.float64)
    return float(np.square(got - wanted).sum() / max(np.square(wanted).sum(), 1e-30))


def _cosines(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(got, axis=1)
    return np.asarray((expected * got).sum(1) / np.maximum(lengths, 1e-30))
