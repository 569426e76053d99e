"""The operations of a vision tower. A batch is one tile, whose patches come row by row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from ggufkit.engine.rope import RopeType, rotate
from ggufkit.engine.spans import Grid

if TYPE_CHECKING:
    from ggufkit.engine.ops import Ops


@dataclass(frozen=True)
class ImageOps:
    ops: "Ops"

    @property
    def grid(self) -> Grid:
        """Of the tile's patches."""
        return self.ops.batch.stacks[0].spans[0].grid

    def pixels(self) -> Tensor:
        """[1, patches, channels × patch size × patch size], normalised."""
        return self.ops.weights.device.upload(torch.from_numpy(self.ops.batch.stacks[0].spans[0].read()))[
            None
        ]

    def convolve(self, pixels: Tensor, kernels: Tensor) -> Tensor:
        """A convolution whose stride is the patch size."""
        return self.ops.weights.device.matmul(pixels[0], kernels.flatten(1))[None]

    def halve(self, x: Tensor, kernels: Tensor) -> Tensor:
        """A 3 × 3 convolution with a stride of 2, of [1, rows, columns, channels]."""
        return functional.conv2d(x.movedim(-1, 1), kernels, stride=2, padding=1).movedim(1, -1)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """Each patch's row and column."""
        rows, columns = self.grid
        index = self.ops.arange(rows * columns)
        return index // columns, index % columns

    def resized(self, table: Tensor, *, align_corners: bool = False, antialias: bool = False) -> Tensor:
        """A square table of position embeddings, interpolated bilinearly to one for each patch."""
        side = round(len(table) ** 0.5)
        planes = table.T.reshape(1, -1, side, side)
        options = {"mode": "bilinear", "align_corners": align_corners, "antialias": antialias}
        return functional.interpolate(planes, self.grid, **options).flatten(2).mT  # type: ignore[arg-type]

    def rope(self, kind: RopeType, angles: list[Tensor], *heads: Tensor) -> list[Tensor]:
        """Rotates the first pairs of each head by `angles`, which are [patches, pairs] when joined."""
        joined = torch.cat(angles, dim=-1).float()
        return [rotate(x, torch.complex(joined.cos(), joined.sin())[None], kind) for x in heads]

    def squares(self, x: Tensor, side: int) -> Tensor:
        """Neighbouring patches together, as [1, squares, side × side, hidden size]."""
        rows, columns = self.grid
        squares = x.reshape(rows // side, side, columns // side, side, -1).transpose(1, 2)
        return squares.reshape(1, -1, side * side, x.shape[-1])
