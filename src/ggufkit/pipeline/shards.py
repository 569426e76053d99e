"""Splitting a GGUF file into shards and merging them, and what other jobs check of their shards."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.format.header import read_header
from ggufkit.format.layout import Layout
from ggufkit.format.local_paths import without_local_paths
from ggufkit.format.model import Model
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.format.shards import Split, prefix_of, shards_on_disk
from ggufkit.format.writer import write_unchanged
from ggufkit.pipeline.preflight import warn_of_faults
from ggufkit.pipeline.results import Shard
from ggufkit.pipeline.source import is_from_gguf, locate_file
from ggufkit.pipeline.specs import Destination, StrPath
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size
from ggufkit.sources.hub.header import HubGguf
from ggufkit.storage.output import Output

_DEFAULT_TENSORS = 128  # as in llama-gguf-split
UNSPLIT_ADAPTER = "A LoRA adapter cannot be split: llama.cpp would apply only its first shard."


@dataclass(frozen=True)
class CopyPlan:
    model: Model
    layout: Layout
    output: Output

    @property
    def shards(self) -> tuple[Shard, ...]:
        return describe_shards(self.layout, self.output.path)


def plan_split(file: StrPath, destination: Destination, reporter: Reporter) -> CopyPlan:
    split = replace(destination.split or Split(), always_numbered=True)
    if not split.max_size and not split.max_tensors:
        split = replace(split, max_tensors=_DEFAULT_TENSORS)
    model = join_shards(read_shards(read_header(locate_file(file, reporter))))
    if model.purpose == "adapter":
        raise GgufkitError(UNSPLIT_ADAPTER)
    require_splittable(model, split)
    return _plan_copy(model, destination, split, reporter)


def require_splittable(model: Model, split: Split | None) -> None:
    if split and model.purpose == "projector":
        raise GgufkitError("A projector cannot be split: llama.cpp reads only the one file after --mmproj.")


def plan_merge(file: StrPath, destination: Destination, reporter: Reporter) -> CopyPlan:
    first = read_header(locate_file(file, reporter))
    if not first.metadata.optional("split.count", int):
        raise GgufkitError(f"{first.path} is a whole file, not a shard, so there is nothing to merge.")
    return _plan_copy(join_shards(read_shards(first)), destination, None, reporter)


def _plan_copy(model: Model, destination: Destination, split: Split | None, reporter: Reporter) -> CopyPlan:
    before, after = model.metadata, without_local_paths(model.metadata)
    if cut := [key for key, value in after.items() if value is not before[key] and value != before[key]]:
        reporter.note(f"The copy leaves out the local folders that are recorded in {listing(cut)}.")
    model, path = replace(model, metadata=after), destination.path
    if destination.is_folder:
        path /= f"{prefix_of(model.files[0])}.gguf"
    warn_of_faults(model, reporter)
    output = Output(path, model.files, destination.force)
    layout = Layout(model.metadata, model.tensors.values(), split)
    require_room_for_keys(layout)
    report_split(layout, output, reporter)
    return CopyPlan(model, layout, output)


def execute(plan: CopyPlan, reporter: Reporter) -> tuple[Shard, ...]:
    size = sum(tensor.byte_count for tensor in plan.model.tensors.values())
    advance = reporter.task("Copying tensors", size)
    write_unchanged(plan.model, plan.output, advance=advance, split=plan.layout.split)
    return plan.shards


def describe_shards(layout: Layout, path: Path) -> tuple[Shard, ...]:
    return tuple(
        Shard(shard, file.size, len(file.positions))
        for shard, file in zip(layout.paths(path), layout.files, strict=True)
    )


def kept_split(model: Model, reporter: Reporter) -> Split | None:
    """The cuts of the set that a model was read from."""
    if len(model.files) < 2 or not is_from_gguf(model):
        reporter.note("--keep-split has no effect: the model is not a set of GGUF shards.")
        return None
    if isinstance(model, HubGguf):
        return Split(counts=model.tensor_counts)
    return Split(counts=tuple(len(read_header(path).descriptors) for path in model.files))


def require_room_for_keys(layout: Layout) -> None:
    first, limit = layout.files[0], layout.split.max_size if layout.split else 0
    if limit and first.size > limit:
        raise GgufkitError(
            f"Shards of {limit:,} bytes are too small: the metadata alone takes {human_size(first.size)}.",
            "A bare number is bytes. For example: --split-max-size 48G",
        )


def report_split(layout: Layout, output: Output, reporter: Reporter) -> None:
    if layout.split is None:
        inputs = {path.resolve() for path in output.inputs}
        if left := [path.name for path in shards_on_disk(output.path) if path.resolve() not in inputs]:
            reporter.warn(f"Earlier shards stay beside {output.path}: {listing(left)}.")
        return
    limit = layout.split.max_size
    if large := [name for file in layout.files if 0 < limit < file.size for name in file.positions]:
        reporter.warn(
            f"A tensor is never divided, so these each get a shard above {human_size(limit)}: "
            f"{listing(large)}."
        )
