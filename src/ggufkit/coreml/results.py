"""What `export_coreml` returns."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.pipeline.results import Estimate


@dataclass(frozen=True)
class CoreMLPackage:
    """`lut` is its bits per weight, or None for float16. `layers` are a chunk's first and last."""

    path: Path
    size: int
    lut: int | None
    layers: tuple[int, int] | None


@dataclass(frozen=True)
class CoreMLFolder:
    """A folder that was written or, after a dry run, would be. Sizes are then estimates."""

    path: Path
    written: bool
    size: int
    context: int
    batch: int
    packages: tuple[CoreMLPackage, ...]
    oldest_system: str
    compiled: Path | None = None  # the folder of compiled models, which only a Mac makes
    estimate: Estimate | None = None  # after a dry run
