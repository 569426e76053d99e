"""The files that go beside a text model: their types and their names."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ggufkit.convert.options import MMPROJ, MTP
from ggufkit.families.projectors import towers_of_model
from ggufkit.format.model import FLOAT_TYPES, Model, TensorType
from ggufkit.format.views import cast
from ggufkit.pipeline.specs import Destination, model_stem
from ggufkit.quantize.plan.file_plan import FilePlan, plan_file
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import COPY, PRESETS, Preset
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size
from ggufkit.storage.output import Output


def sixteen_bit(part: Model) -> Preset:
    """The one that it is stored in, since some models overflow F16."""
    weights: Counter[TensorType] = Counter()
    for tensor in part.tensors.values():
        weights[tensor.type] += tensor.weight_count
    return PRESETS["BF16" if weights[TensorType.BF16] > weights[TensorType.F16] else "F16"]


def plan_part(
    part: Model, preset: Preset, overrides: Overrides, has_imatrix: bool, reporter: Reporter
) -> FilePlan:
    """As `plan_file`, for a model that may be a projector."""
    planner = _plan_projector if part.purpose == "projector" else plan_file
    return planner(part, preset, overrides, has_imatrix, reporter)


def _plan_projector(
    projector: Model, preset: Preset, overrides: Overrides, has_imatrix: bool, reporter: Reporter
) -> FilePlan:
    """Only a vision tower's matrices are quantized. llama.cpp reads most other tensors as F32.

    An audio tower cannot be calibrated, and llama.cpp's developers found Gemma 4's worse even in Q8_0.
    """
    tensors, kept, audio_bytes = dict(projector.tensors), set(), 0
    floats = (sixteen_bit(projector) if preset.is_quantized else preset).base
    for tower in towers_of_model(projector).values():
        for name, weight, _ in tower.table(tower.hparams(projector)):
            is_audio_matrix = tower.modality == "audio" and weight.role.is_quantized
            if name not in tensors or (weight.role.is_quantized and not is_audio_matrix):
                continue
            kept.add(name)
            if (
                preset is not COPY
                and (weight.any_float or is_audio_matrix)
                and tensors[name].type in FLOAT_TYPES
            ):
                tensors[name] = cast(tensors[name], floats)
                audio_bytes += tensors[name].byte_count * is_audio_matrix
    if audio_bytes and preset.is_quantized:
        reporter.note(
            f"The audio tower stays {floats.name} ({human_size(audio_bytes)}), because it cannot be "
            "calibrated and is sensitive to quantization."
        )
    model = replace(projector, tensors=tensors)
    return plan_file(model, preset, replace(overrides, kept=frozenset(kept)), has_imatrix, reporter)


def output_beside(name: str, part: Model, label: str, text: Output) -> Output:
    """A draft belongs to one file, and takes its name. A projector serves every type of its model.

    One that is there already stays, if it is the same.
    """
    file = f"{MTP}-{text.path.name}" if name == MTP else f"{MMPROJ}-{model_stem(part)}-{label}.gguf"
    file = re.sub(r"(\.gguf)?\Z", ".gguf", file, count=1, flags=re.I)
    return replace(
        text, path=text.path.with_name(file), inputs=[*text.inputs, *part.files], keeps_identical=True
    )


def require_distinct(outputs: Iterable[Output]) -> None:
    """Some file systems ignore the case of names."""
    seen = set()
    for path in (output.path for output in outputs):
        if (key := str(path.resolve()).casefold()) in seen:
            raise UsageError(f"Two of this run's files would both be {path}.", "Choose another name with -o.")
        seen.add(key)


def output_alone(name: str, part: Model, label: str, destination: Destination) -> Output:
    """For a part that is written without its text model. A name that the user gave stands as it is."""
    output = destination.output_for(part, label)
    return output_beside(name, part, label, output) if destination.is_folder else output


def output_of(model: Model, label: str, destination: Destination) -> Output:
    """MODEL may be the file of a projector or a draft, which must not take its text model's name."""
    name = {"projector": MMPROJ, "draft": MTP}.get(model.purpose)
    return output_alone(name, model, label, destination) if name else destination.output_for(model, label)


def imatrix_output(model: Model | None, destination: Destination, suffix: str = ".gguf") -> Output:
    """A projector has its text model's name, so its imatrix needs another label."""
    is_projector = model and model.purpose == "projector" and destination.is_folder
    return destination.output_for(model, f"{MMPROJ}-imatrix" if is_projector else "imatrix", suffix)
