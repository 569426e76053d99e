"""The lines of `gguf inspect` that say whether a model fits on a GPU."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ggufkit.cli.report import shell_path
from ggufkit.cli.terminal import columns
from ggufkit.runtime.errors import listing
from ggufkit.runtime.units import human_size, plural

if TYPE_CHECKING:
    from ggufkit import FileFit, FitComparison


def _mebibytes(size: int) -> str:
    """The unit of llama.cpp's log."""
    return f"{size / 2**20:,.{0 if size >= 10 << 20 else 2}f} MiB"


def fit_lines(fit: dict[str, Any]) -> list[str]:
    weights = ("Weights", fit["weights_on_card"], f"and {_mebibytes(fit['weights_on_cpu'])} on the CPU")
    projector = fit["projector"]
    if fit["unknown"]:
        rows = [(weights[0], _mebibytes(weights[1]), weights[2]), ("KV cache", "unknown", fit["unknown"])]
        hint = "  llama.cpp's own `llama-fit-params -m FILE -c N -fitp on` estimates any model that it runs."
        last = ["  The files beside it are not counted."] * bool(projector or fit["not_counted"]) + [hint]
        return ["Estimated memory, with every layer on one GPU", *columns(rows, right=[1]), *last]
    slots = plural(fit["slots"], "slot")
    attention = f"estimate, {'with' if fit['flash_attention'] else 'without'} flash attention"
    parts = [
        weights,
        ("KV cache", fit["kv_cache"], f"{fit['cache_type']}, {slots}"),
        ("Recurrent state", fit["recurrent_state"], f"f32, {slots}"),
        ("Compute buffer", fit["compute_buffer"], attention),
        *(_projector_rows(projector) if projector else ()),
        ("Total", fit["total"], f"estimate, {human_size(fit['total'])}"),
    ]
    return [
        f"Estimated memory for {plural(fit['context'], 'token')}, with every layer on one GPU",
        *columns([(name, _mebibytes(size), remark) for name, size, remark in parts if size], right=[1]),
        *(f"  {line}" for line in _not_counted(fit)),
        *(_vram_lines(fit) if fit["vram"] else ()),
    ]


def _projector_rows(projector: dict[str, Any]) -> list[tuple[str, int, str]]:
    return [
        ("Projector", projector["weights"], PurePath(projector["path"]).name),
        ("Its compute buffer", projector["compute_buffer"] or 0, "estimate, for the largest image"),
    ]


def _not_counted(fit: dict[str, Any]) -> Iterator[str]:
    if not fit["projector"] and not fit["not_counted"]:
        yield "No projector or draft is counted: none of this model is beside the file."
    if fit["projector"] and fit["projector"]["compute_buffer"] is None:
        yield "The projector's compute buffer is not known, and is not counted."
    for file in fit["not_counted"]:
        name, size = PurePath(file["path"]).name, _mebibytes(file["size"])
        yield f"The draft {name} is optional and not counted. It adds up to {size}, and its own buffers."


def _vram_lines(fit: dict[str, Any]) -> list[str]:
    longest, target = fit["longest_context"], fit["target_size"]
    spare = fit["vram"] - fit["reserve"] - fit["total"]
    context = plural(fit["context"], "token")
    verdict = f"fit, with {_mebibytes(spare)} to spare" if fit["fits"] else f"need {_mebibytes(-spare)} more"
    largest = target and f"--target-size {target / 10**6:.10g}M, for {context}"
    rows = [
        (context, verdict),
        ("Longest context", plural(longest, "token") if longest else "none"),
        ("Largest file", largest or "none that `gguf quantize` can make"),
    ]
    vram, reserve = human_size(fit["vram"]), _mebibytes(fit["reserve"])
    return ["", f"Estimated fit in {vram}, of which {reserve} is left for the driver", *columns(rows)]


def comparison_lines(comparison: "FitComparison") -> list[str]:
    fits = [file.fit for file in comparison.files]
    contexts = {fit["context"] for fit in fits}
    context = (
        plural(fits[0]["context"], "token")
        if len(contexts) == 1 and fits[0]["context"]
        else "each file's context"
    )
    title = f"Estimated memory for {context}, with every layer on one GPU"
    if vram := fits[0]["vram"]:
        title += f" of {human_size(vram)}, of which {_mebibytes(fits[0]['reserve'])} is left for the driver"
    heading = [
        "preset" if comparison.checkpoint else "file",
        "size",
        "bpw",
        "VRAM",
        "longest context",
        "fits",
    ]
    rows = [heading, *map(_comparison_row, comparison.files)]
    lines = [title, *columns(rows if vram else [row[:4] for row in rows], right=[1, 2, 3, 4])]
    lines += [f"  {line}" for line in _left_out(comparison)]
    return [*lines, "", *_advice(comparison)] if vram and not all(fit["unknown"] for fit in fits) else lines


def _comparison_row(file: "FileFit") -> list[str]:
    fit, start = file.fit, [file.name, human_size(file.size), f"{file.bits_per_weight:.2f}"]
    if fit["unknown"]:
        return [*start, "unknown", "", ""]
    longest = f"{fit['longest_context']:,}" if fit["longest_context"] else "none"
    return [*start, _mebibytes(fit["total"]), longest, "yes" if fit["fits"] else "no"]


def _left_out(comparison: "FitComparison") -> Iterator[str]:
    fits = [file.fit for file in comparison.files]
    yield from dict.fromkeys(fit["unknown"] for fit in fits if fit["unknown"])
    if projectors := [fit["projector"] for fit in fits if fit["projector"]]:
        size = max(each["weights"] + (each["compute_buffer"] or 0) for each in projectors)
        yield f"A model's projector is counted, with {_mebibytes(size)}."
    elif not comparison.checkpoint:
        yield "No projector is counted: none is beside these files on this machine."
    if any(fit["not_counted"] for fit in fits):
        yield "Drafts are optional, and are not counted."
    if comparison.skipped:
        yield f"These are no text models: {listing([PurePath(name).name for name in comparison.skipped])}."


def _advice(comparison: "FitComparison") -> list[str]:
    best, fit = comparison.best, comparison.files[0].fit
    verdict = f"Take {best}." if best else "None of them fits."
    if not best and any(file.fit["longest_context"] for file in comparison.files):
        verdict = "None of them fits at this context. Some do with a shorter --ctx."
    if not comparison.checkpoint or not fit["target_size"] or fit["fits"]:
        return [verdict]
    vram = fit["vram"] if fit["vram"] % 2**20 else f"{fit['vram'] >> 20}MiB"
    options = ["--vram", vram if fit["vram"] % 2**30 else f"{fit['vram'] >> 30}GiB", "--ctx", fit["context"]]
    options += ["--cache-type", fit["cache_type"]] * (fit["cache_type"] != "f16")
    options += ["--no-flash-attn"] * (not fit["flash_attention"]) + ["--slots", fit["slots"]] * (
        fit["slots"] > 1
    )
    command = f"gguf quantize {shell_path(comparison.checkpoint)} {' '.join(map(str, options))}"
    return [f"{verdict} For the best file that fits, with types chosen by measurement:", f"  {command}"]
