"""An image's tiles as chunks for its tower, and their embeddings as part of a prompt."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ggufkit.engine.spans import Grid, Span, SpannedChunk
from ggufkit.families.projectors.spec import Tile, Tower, VisionHparams

if TYPE_CHECKING:
    from PIL.Image import Image

Read = Callable[[], np.ndarray]


def patch_grid(tile: Tile, hparams: VisionHparams) -> Grid:
    width, height = tile.extent
    return height // hparams.patch_size, width // hparams.patch_size


def tile_chunk(tile: Tile, hparams: VisionHparams, image: Callable[[], "Image"], origin: str) -> SpannedChunk:
    """`image` gives it in RGB, each time that the pixels are needed. `origin` identifies its content."""
    from PIL.Image import Resampling

    (rows, columns), side = patch_grid(tile, hparams), hparams.patch_size
    mean, std = hparams.channels("image_mean"), hparams.channels("image_std")

    def patches() -> np.ndarray:
        pixels = np.asarray(image().resize(tile.size, Resampling.BICUBIC).crop(tile.box), np.float32)
        squares: np.ndarray = ((pixels / 255 - mean) / std).reshape(rows, side, columns, side, 3)
        return squares.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)

    span = Span(0, (rows, columns), f"{origin} {tile.size} {tile.box}", patches)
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
