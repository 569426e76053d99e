"""Reading the targets of a run from its types and its lists of sizes."""

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace

from ggufkit.fit.buffers import RunOptions
from ggufkit.imatrix.formats import DEFAULT_CHUNK_SIZE
from ggufkit.pipeline.fitting import FitQuestion
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.target import Target
from ggufkit.quantize.plan.presets import COPY, Preset, find_preset
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.lists import bpw_list, size_list
from ggufkit.runtime.units import parse_size

_PRESET_LIKE = re.compile(r"(UD-)?[IT]?Q\d.*|B?FP?\d\d|[A-Z]{2}FP4.*|COPY", re.I)
_WITH_LARGE_EMBEDDINGS = {
    "Q2_K_L": "Q2_K",
    "Q3_K_XL": "Q3_K_L",
    "Q4_K_L": "Q4_K_M",
    "Q5_K_L": "Q5_K_M",
    "Q6_K_L": "Q6_K",
}


def read_targets(file_types: Sequence[str | None], options: Quantization, model: str) -> list[Target]:
    """Refuses options that do not go together. `model` is for the advice."""
    if (effort := options.effort.strip().lower()) not in ("fast", "best"):
        raise UsageError(f"Unknown effort {options.effort!r}.", "Choose fast or best.")
    presets = [_preset(name) for name in file_types if name is not None]
    if sizes := _read_sizes(options, effort):
        targets = _with_labels(sizes, presets)
    elif not (targets := [Target(preset, effort) for preset in presets]):
        raise UsageError("The type to quantize to is missing.", "Give one, or a target size.")
    for target in targets:
        if target.uses_gptq and not target.preset.is_quantized:
            raise UsageError(f"--effort best has nothing to improve in {target.preset.name}.")
    _refuse_conflicts(targets := list(dict.fromkeys(targets)), options, model)
    return targets


def _read_sizes(options: Quantization, effort: str) -> list[Target]:
    kinds = {"--target-size": options.target_size, "--target-bpw": options.target_bpw, "--vram": options.vram}
    if len(given := [option for option, value in kinds.items() if value is not None]) > 1:
        raise UsageError(f"{given[0]} and {given[1]} cannot be used together.")
    if gpus := _read_gpus(options):
        return [Target(None, effort, gpu=gpu) for gpu in gpus]
    if options.target_bpw is not None:
        return [Target(None, effort, bpw=_above_zero(bpw, bpw)) for bpw in bpw_list(options.target_bpw)]
    if options.target_size is not None:
        return [_read_size(size, effort) for size in size_list(options.target_size, "--target-size")]
    return []


def _read_gpus(options: Quantization) -> list[FitQuestion | None]:
    running = options.cache_type, options.flash_attention, options.slots
    if options.vram is None:
        if options.context is not None:
            hint = "For the length of the calibration's chunks, use -c."
            raise UsageError("--ctx is the context that a file must run at, and needs --vram.", hint)
        if running != astuple(RunOptions()):
            raise UsageError("--cache-type, --no-flash-attn and --slots need --vram.")
        return []
    if options.context is None:
        hint = "Give the tokens that you will run it with, such as 16k, or 0 for the trained context."
        if options.calibration.chunk_size != DEFAULT_CHUNK_SIZE:
            hint += " Here -c is only the length of the calibration's chunks."
        raise UsageError("--vram needs --ctx, because the KV cache takes its room from the weights.", hint)
    return [FitQuestion.of(options.context, vram, *running) for vram in size_list(options.vram, "--vram")]


def _read_size(size: int | str, effort: str) -> Target:
    if isinstance(size, str) and _PRESET_LIKE.fullmatch(size):
        if (preset := _preset(size)) is COPY:
            raise UsageError("COPY has no size of its own.", "Give a size, or a preset such as Q4_K_M.")
        return Target(preset, effort, size_of=preset)
    return Target(None, effort, int(_above_zero(parse_size(size) if isinstance(size, str) else size, size)))


def _above_zero(number: float, given: object) -> float:
    if not 0 < number < math.inf:
        raise UsageError(f"The target must be above zero, not {given}.")
    return number


def _with_labels(sizes: list[Target], labels: Sequence[Preset]) -> list[Target]:
    """A type beside a size only names the file."""
    if len(set(sizes)) == 1:
        sizes, labels = sizes[:1], list(dict.fromkeys(labels))
    if not labels:
        return sizes
    if len(labels) > len(sizes):
        hint = "For files of the presets' sizes, list the presets in --target-size."
        raise UsageError("A target size describes one file, so it takes at most one type.", hint)
    targets = [replace(size, named=label) for size, label in zip(sizes, labels, strict=False)]
    if len({target.named for target in targets}) < len(set(sizes)):
        hint = "Leave TYPE out, or give each size a type of its own."
        raise UsageError("Files of several sizes cannot all be named after one type.", hint)
    for target in targets:
        if target.named and target.size_of and target.named is not target.size_of:
            raise UsageError(
                f"A file of {target.size_of.name}'s size cannot be named {target.named.name}.",
                f"For both files, give `--target-size {target.size_of.name},{target.named.name}`.",
            )
    return targets


def _preset(name: str) -> Preset:
    _refuse_publishers_name(name)
    return find_preset(name)


def _refuse_publishers_name(file_type: str) -> None:
    """These are file names on the Hub, and no preset of llama-quantize."""
    name = file_type.strip().upper()
    if preset := _WITH_LARGE_EMBEDDINGS.get(name):
        line = f"{preset} --token-embedding-type q8_0 --output-tensor-type q8_0 -o NAME-{name}.gguf"
        message = f"{name} is no preset, but {preset} with its embedding and output tensor in Q8_0."
    elif re.fullmatch(r"UD-\w+|Q\d_K_XL", name):
        line = "--target-size SIZE"
        message = f"{name} is no preset, but a publisher's own choice of types for each tensor."
    else:
        return
    raise UsageError(message, f"`gguf quantize MODEL {line}` makes such a file.")


def _refuse_conflicts(targets: Sequence[Target], options: Quantization, model: str) -> None:
    target = targets[0]
    option = "--effort best" if target.uses_gptq else "A target size"
    if target.measures and options.imatrix:
        raise UsageError(
            f"{option} cannot work from an importance matrix: it has to run the model on text.",
            f"Leave out --imatrix: `{_command_for(targets, model)}` calibrates by itself. "
            "Give it the imatrix's text with -f, or nothing for the shipped text.",
        )
    if target.measures and options.selects_weights:
        raise UsageError(
            f"{option} calibrates every matrix, so --include-weights and --exclude-weights do not apply."
        )
    if target.has_size and options.pure:
        raise UsageError("--pure gives all tensors one type, so it cannot meet a target size.")
    if options.imatrix and options.calibrates:
        hint = "To add text to an imatrix, use `gguf imatrix --in-file`."
        raise UsageError("--imatrix and --calibrate cannot be used together.", hint)
    if options.include_weights and options.exclude_weights:
        raise UsageError("--include-weights and --exclude-weights cannot be used together.")


def _command_for(targets: Sequence[Target], model: str) -> str:
    def joined(values: Iterable[object]) -> str:
        return ",".join(str(value) for value in values if value)

    types = joined(target.named and not target.size_of and target.named.name for target in targets)
    flags = {
        "--effort": "best" * targets[0].uses_gptq,
        "--target-size": joined(target.size_of.name if target.size_of else target.size for target in targets),
        "--target-bpw": joined(target.bpw for target in targets),
        "--vram": joined(target.gpu and target.gpu.vram for target in targets),
        "--ctx": str(gpu.context) if (gpu := targets[0].gpu) else "",
    }
    words = [model, types, *(word for flag in flags.items() if flag[1] for word in flag)]
    return f"gguf quantize {shlex.join(filter(None, words))}"
