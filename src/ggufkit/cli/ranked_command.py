"""A command that all ranks must be given alike. Rank 0 runs it alone, unless it runs the model."""

from collections.abc import Mapping
from typing import Any

from ggufkit.cli.pasted import PastedCommand
from ggufkit.runtime.group import ALONE, current_group, using
from ggufkit.runtime.version import VERSION

# Parameters that may differ between machines. The plan that `words` lead to is compared later.
_OWN = {"threads", "max_memory", "device", "work_dir", "output", "force", "quiet", "as_json", "words"}
# Of these, the ranks compare whether they are given, and later what they hold.
_PATHS = {"model", "flagged_model", "reference", "base", "files", "texts", "images", "tensor_type_file"}
_PATHS |= {"imatrix", "in_files", "eval_file", "cache_dir", "save_plan", "plot"}
_CALIBRATING = ("calibrate", "files", "images", "target_size", "target_bpw", "vram")


class RankedCommand(PastedCommand):
    def invoke(self, ctx: Any) -> Any:
        group = current_group()
        group.require_same(lambda: self._described(ctx.params))
        if self._runs_the_model(ctx.params):
            return super().invoke(ctx)
        with using(ALONE):
            return super().invoke(ctx) if group.is_first else None

    def _runs_the_model(self, given: Mapping[str, Any]) -> bool:
        if self.name == "quantize":
            return given["effort"].lower() != "fast" or any(given[name] for name in _CALIBRATING)
        return self.name in ("imatrix", "eval")

    def _described(self, given: Mapping[str, Any]) -> dict[str, object]:
        described: dict[str, object] = {"another version of ggufkit": VERSION, "another command": self.name}
        for parameter in (each for each in self.params if each.name in given.keys() - _OWN):
            value, name = given[str(parameter.name)], max(parameter.opts, key=len)
            described[f"another {name}"] = bool(value) if parameter.name in _PATHS else value
        return described
