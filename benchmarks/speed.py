"""Time and peak memory of whole processes, as ratios to other programs'. Run it on an idle machine."""

import shutil
import sys
from collections import ChainMap
from dataclasses import asdict
from pathlib import Path

from benchmarks import ranks, release
from benchmarks.workspace import (
    GGUF,
    Cost,
    Workspace,
    arguments,
    digest,
    generated,
    heading,
    measure,
    python,
    row,
    shown,
)
from ggufkit.format.reader import read_model
from ggufkit.quantize.plan.presets import PRESETS

_QUICK = ("Q8_0", "MXFP4_MOE")  # llama-quantize takes under 30 s for these
SPEED_UPS = {name: 10 for name, preset in PRESETS.items() if preset.is_quantized and name not in _QUICK}
SPEED_UPS["Q4_K_M"] = 20


def quantize(space):
    for preset in space.options.presets:
        layers = space.options.iq_layers * preset.startswith("IQ")
        source = space.first_layers(layers) if layers else None
        _, theirs = space.llama_quantize(preset, source, space.imatrix())
        space.our_quantize(preset, space.first_layers(1), space.imatrix())  # warms the kernel cache
        _, ours = space.our_quantize(preset, source, space.imatrix(), repeats=3)
        row(
            f"{preset} with an imatrix" + (f", {layers} layers" if layers else ""),
            shown(ours),
            f"`llama-quantize`: {shown(theirs)}",
            f"{theirs.seconds / ours.seconds:.1f}× the speed",
            f"{SPEED_UPS[preset]}×, 600 MB",
        )


def many_types(space):
    presets, folder = ("Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"), space.folder / "many"
    options = ["-f", space.text, "--chunks", space.options.chunks, "-t", space.threads, "-o", folder]

    def run(types):
        """The cost, and each model's checksum."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        cost = measure([*GGUF, "quantize", space.f16, types, *options], [space.f16])
        checksums = {path.name: digest(path) for path in folder.glob("*Q?_*.gguf")}
        shutil.rmtree(folder)
        return cost, checksums

    for preset in presets:
        space.our_quantize(preset, space.first_layers(1))  # warms the kernel cache
    costs, checksums = zip(*map(run, presets), strict=True)
    singly = Cost(sum(cost.seconds for cost in costs), max(cost.peak_mb for cost in costs))
    ours, together = run(",".join(presets))
    if len(together) != len(presets) or together != dict(ChainMap(*checksums)):
        sys.exit("One run of four types did not give the files of four single runs.")
    row(
        f"{', '.join(presets)} in one run, calibrated on {space.options.chunks} chunks",
        shown(ours),
        f"four runs of ours: {shown(singly)}",
        f"{singly.seconds / ours.seconds:.1f}× the speed",
        "above 1×",
    )


def _against_cp(space, checkpoint, label, goal, repeats):
    weights, copy, output = (
        sorted(checkpoint.glob("*.safetensors")),
        space.folder / "copy",
        space.folder / "ours.gguf",
    )
    copy.mkdir(exist_ok=True)
    command = [*GGUF, "convert", checkpoint, "--outtype", "f16", "-t", space.threads, "-o", output]
    pairs = []
    for _ in range(repeats):  # in turns, because a disk's speed drifts
        theirs = measure(["cp", *weights, copy], weights)
        for file in copy.iterdir():
            file.unlink()
        pairs.append((measure(command, weights, output), theirs))
        output.unlink()
    ours, theirs = (
        sorted(costs, key=lambda cost: cost.seconds)[repeats // 2] for costs in zip(*pairs, strict=True)
    )
    row(
        label,
        shown(ours),
        f"`cp`: {theirs.seconds:.3g} s",
        f"{ours.seconds / theirs.seconds:.2f}× the time",
        goal,
    )


def convert(space):
    _against_cp(space, space.checkpoint, "`convert` to F16", "1.5×, 600 MB", repeats=5)


def experts(space):
    checkpoint = generated(space.options.work_dir / "experts", "expert_checkpoint")
    size = sum(path.stat().st_size for path in checkpoint.iterdir()) / 1e9
    _against_cp(space, checkpoint, f"`convert` of a generated Mixtral of {size:.1f} GB", "600 MB", repeats=1)


def vocabulary(space):
    folder = space.options.tokenizer or generated(space.options.work_dir / "vocabulary", "large_vocabulary")
    output = space.folder / "ours.gguf"
    ours = measure([*GGUF, "convert", folder, "--vocab-only", "-o", output], writes=output, repeats=3)
    pieces = len(read_model(output).metadata["tokenizer.ggml.tokens"].data)
    row(f"`convert --vocab-only`, {pieces:,} pieces", shown(ours), "", "", "5 s")


def integers(space):
    *ours, theirs = map(float, python("-m", "benchmarks.inputs", "integer_rates").split())
    for kind, rate in zip(("int16", "int8"), ours, strict=True):
        row(
            f"the {kind} matmul, 512 × 2048 × 2048 on one thread",
            f"{rate / 1e9:.0f} GOPS",
            f"numpy in float32: {theirs / 1e9:.0f} GFLOPS",
            f"{rate / theirs:.1f}× the speed",
            "",
        )


def inspect(space):
    file = generated(space.options.work_dir / "large-header.gguf", "large_header")
    dump = [Path(sys.executable).with_name("gguf-dump"), file]
    theirs = Cost(**space.kept("gguf-dump", lambda: asdict(measure(dump, [file]))))
    ours = measure([*GGUF, "inspect", file], [file], repeats=9)
    row(
        "`inspect`, 128,000 tokens and 280,000 merges",
        shown(ours),
        f"`gguf-dump`: {shown(theirs)}",
        f"{theirs.seconds / ours.seconds:.1f}× the speed",
        "20×",
    )


def help_screen(space):
    theirs = measure([sys.executable, "-c", "import typer, rich, numpy"], repeats=15)
    ours = measure([*GGUF, "--help"], repeats=15)
    row(
        "`gguf --help`",
        f"{ours.seconds:.3g} s",
        f"importing typer, rich and numpy: {theirs.seconds:.3g} s",
        f"{ours.seconds / theirs.seconds:.2f}× the time",
        "1.5×",
    )


_CALIBRATION = release.calibrate, release.imatrix, release.best, ranks.two_ranks
_OTHERS = quantize, many_types, convert, integers, inspect, help_screen, vocabulary, experts
JOBS = {job.__name__: job for job in (*_CALIBRATION, *_OTHERS)}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--presets", nargs="+", choices=SPEED_UPS, default=list(SPEED_UPS), metavar="PRESET")
    parser.add_argument(
        "--iq-layers", type=int, default=3, help="for the IQ presets, or 0 for all, which takes an hour"
    )
    parser.add_argument(
        "--best-layers", type=int, default=1, help="for best effort, or 0 for all, which takes hours"
    )
    parser.add_argument("--tokenizer", type=Path, help="a folder for --vocab-only (default: a generated one)")
    workspace = Workspace(parser.parse_args())
    heading("Work", "ggufkit", "Baseline", "Ratio", "Target")
    for name in workspace.options.only:
        JOBS[name](workspace)
