"""An image's tiles as chunks for its tower, and their embeddings as part of a prompt."""

import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ggufkit.engine.spans import Grid, Span, SpannedChunk
from ggufkit.families.projectors.spec import Size, Tile, Tower, VisionHparams

if TYPE_CHECKING:
    from PIL.Image import Image

Read = Callable[[], np.ndarray]

_decoding = threading.Lock()  # so that only one image is in memory at its full size


def smart_resize(size: Size, side: int, min_tokens: int, max_tokens: int) -> Size:
    """The size that llama.cpp gives an image, in whole tokens of `side` pixels."""
    width, height = (max(1, math.floor(length / side + 0.5)) for length in size)
    if width * height > max_tokens:
        width, height = (max(1, math.floor(math.sqrt(max_tokens * a / b))) for a, b in (size, size[::-1]))
    elif width * height < min_tokens:
        width, height = (math.ceil(math.sqrt(min_tokens * a / b)) for a, b in (size, size[::-1]))
    return width * side, height * side


def _fitted(size: Size, within: Size) -> Size:
    scale = min(within[0] / size[0], within[1] / size[1])
    return min(math.ceil(size[0] * scale), within[0]), min(math.ceil(size[1] * scale), within[1])


def patch_grid(tile: Tile, hparams: VisionHparams) -> Grid:
    width, height = tile.extent
    return height // hparams.patch_size, width // hparams.patch_size


def tile_chunk(tile: Tile, hparams: VisionHparams, image: Callable[[], "Image"], origin: str) -> SpannedChunk:
    """`image` gives it in RGB, each time that the pixels are needed. `origin` identifies its content."""
    from PIL import ImageOps
    from PIL.Image import Resampling

    (rows, columns), side = patch_grid(tile, hparams), hparams.patch_size
    mean, std = hparams.channels("image_mean"), hparams.channels("image_std")

    def patches() -> np.ndarray:
        with _decoding:
            whole = image()
            inner = _fitted(whole.size, tile.size) if tile.padded else tile.size
            whole = whole.resize(inner, Resampling.BICUBIC)
        left, top = ((outer - length) // 2 for outer, length in zip(tile.size, inner, strict=True))
        border = left, top, tile.size[0] - inner[0] - left, tile.size[1] - inner[1] - top
        whole = ImageOps.expand(whole, border)
        pixels = np.asarray(whole.crop(tile.box), np.float32)
        pixels = pixels[: rows * side, : columns * side]  # a convolution drops what is less than a patch
        squares: np.ndarray = ((pixels / 255 - mean) / std).reshape(rows, side, columns, side, 3)
        return squares.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)

    span = Span(0, (rows, columns), f"{origin} {tile.size} {tile.box} {tile.padded}", patches)
    return SpannedChunk([0] * span.stop, [span])


def in_prompt(tower: Tower, tile: Tile, hparams: VisionHparams, origin: str, read: Read) -> list[str | Span]:
    """Text, and spans that start at 0. `read` gives the tower's output for the tile."""
    rows, columns = (count // hparams.merge_size for count in patch_grid(tile, hparams))
    if not tower.row_break:
        return [tile.before, Span(0, (rows, columns), origin, read), tile.after]

    def row(index: int) -> Span:
        return Span(0, (1, columns), f"{origin} {index}", lambda: read()[index * columns :][:columns])

    broken: list[str | Span] = [piece for index in range(rows) for piece in (tower.row_break, row(index))]
    return [tile.before, *broken[1:], tile.after]
