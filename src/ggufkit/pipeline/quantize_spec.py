"""The options of a quantization, named as the public keywords are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ggufkit.convert.options import MMPROJ, Parts
from ggufkit.pipeline.specs import Calibration, StrPath
from ggufkit.runtime.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How tensors get their types and values. It holds for every type that a run writes."""

    imatrix: StrPath | None = None
    calibrate: bool | Calibration | StrPath | Iterable[Any] = False
    effort: str = "fast"
    target_size: int | str | Sequence[int | str] | None = None
    target_bpw: float | str | Sequence[float] | None = None
    vram: int | str | Sequence[int | str] | None = None
    context: int | str | None = None
    cache_type: str = "f16"
    flash_attention: bool = True
    slots: int = 1
    save_plan: StrPath | None = None
    cache_dir: StrPath | None = None
    allow_other_imatrix: bool = False
    include_weights: Sequence[str] = ()
    exclude_weights: Sequence[str] = ()
    pure: bool = False
    tensor_types: Sequence[str] = ()
    tensor_type_files: Sequence[StrPath] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    leave_output_tensor: bool = False
    allow_requantize: bool = False
    override_kv: Sequence[str] = ()
    mmproj: bool = True
    mmproj_type: str | None = None
    mtp: bool = True

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration.of(self.calibrate)

    @property
    def calibrates(self) -> bool:
        """Not the truth of `calibrate`, which may be a dataset."""
        return bool(self.calibrate) if isinstance(self.calibrate, int | None) else True

    @property
    def paths(self) -> list[StrPath | None]:
        """The files that these options name, and that an output must not replace."""
        return [*self.calibration.paths, *self.tensor_type_files, self.imatrix]

    @property
    def parts(self) -> Parts:
        if self.mmproj_type and not self.mmproj:
            raise UsageError("--mmproj-type asks for a projector, which --no-mmproj leaves out.")
        parts = Parts.of(None if self.mmproj else False, None if self.mtp else False)
        return replace(parts, required=(MMPROJ,) * bool(self.mmproj_type))

    @property
    def selects_weights(self) -> bool:
        return bool(self.include_weights or self.exclude_weights)

    def selects(self, name: str) -> bool:
        """Whether the imatrix applies to this tensor."""
        included = not self.include_weights or any(part in name for part in self.include_weights)
        return included and not any(part in name for part in self.exclude_weights)
