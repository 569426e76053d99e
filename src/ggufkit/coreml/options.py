"""What a user may decide about a Core ML folder."""

from dataclasses import dataclass

from ggufkit.coreml.layout import LONGEST_AXIS
from ggufkit.pipeline.specs import Calibration
from ggufkit.runtime.errors import UsageError


@dataclass(frozen=True)
class CoreMLOptions:
    lut: int
    context: int
    batch: int
    max_chunk_size: int
    effort: str
    calibration: Calibration | None
    force: bool

    def __post_init__(self) -> None:
        if self.lut not in (4, 6, 8):
            raise UsageError(f"--lut must be 4, 6 or 8, not {self.lut}.")
        if self.effort not in ("fast", "best"):
            raise UsageError(f"Unknown effort {self.effort!r}.", "Choose fast or best.")
        if not 2 <= self.context <= LONGEST_AXIS:
            raise UsageError(f"--ctx must be from 2 to {LONGEST_AXIS:,}, the Neural Engine's longest axis.")
        if self.batch < 2 or self.context % self.batch:
            raise UsageError(
                f"--batch must be at least 2 and divide --ctx ({self.context:,}), and it is {self.batch:,}.",
                "A prompt is padded to whole batches, which must fit into the cache.",
            )
        if self.calibration and self.calibration.images:
            raise UsageError("A Core ML folder holds only a text model, so there is no use for images.")
