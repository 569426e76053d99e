"""Calibration against release 0.1.0, which comes from the clone's history, and against its own estimate."""

import io
import subprocess
import sys
import tarfile
from dataclasses import asdict

from benchmarks.workspace import GGUF, Cost, generated, key_of, measure, predicted, row, shown, whole
from fixtures.readers import imatrix_difference

_COMMIT = "75d4ad7"
_BEST_CHUNKS = 203  # all of the release's shipped text
_COMPARED_CHUNKS = 2  # conda-forge's llama-imatrix is slow


def _released(space):
    """Its `gguf` command, which runs on this Python's packages."""
    if not (folder := space.options.work_dir.absolute() / _COMMIT).exists():
        archive = subprocess.check_output(["git", "archive", _COMMIT])
        with whole(folder) as partial, tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial, filter="data")
    return ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-m", "ggufkit"]


def _compare(space, label, goal, command, source, *options):
    output = space.folder / "ours.gguf"
    small = generated(space.options.work_dir / "small-1", "small_checkpoint", 1)

    def line(program, model):
        return [*program, command, model, *options, "-t", space.threads, "-o", output]

    def run(program):
        measure([*line(program, small), "--chunks", 2], writes=output)  # warms the kernel cache
        return measure(line(program, source), [source], output)

    name = f"{_COMMIT}-{command}-{key_of(list(map(str, line([], source))))}"
    theirs, ours = Cost(**space.kept(name, lambda: asdict(run(_released(space))))), run(GGUF)
    ratio = f"{theirs.seconds / ours.seconds:.2f}× the speed"
    row(label, shown(ours), f"0.1.0: {shown(theirs)}", ratio, goal)
    estimate = predicted([*line(GGUF, source), "--force"])
    time, peak = estimate.seconds / ours.seconds, estimate.peak_mb / ours.peak_mb
    row("its estimate", shown(estimate), "", f"{time:.2f} of the time, {peak:.2f} of the peak", "0.7 to 1.3")


def calibrate(space):
    """Each with its own default text."""
    label, goal = "`quantize Q4_K_M --calibrate`", "3× with bfloat16 or VNNI, else 1.5×"
    _compare(space, label, goal, "quantize", space.f16, "Q4_K_M", "--calibrate")


def imatrix(space):
    label, goal = f"`imatrix`, {space.options.chunks} chunks", "2× with bfloat16, else 1.2×"
    _compare(space, label, goal, "imatrix", space.f16, "-f", space.text, "--chunks", space.options.chunks)
    options = ["-m", space.f16, "-f", space.text, "--chunks", _COMPARED_CHUNKS, "-t", space.threads, "-o"]
    ours, theirs = space.folder / "ours.gguf", space.folder / "theirs.gguf"
    our_cost = measure([*GGUF, "imatrix", *options, ours], [space.f16], ours)
    their_cost = measure(space.llama.command("llama-imatrix", *options, theirs), [space.f16], theirs)
    row(
        f"`imatrix`, {_COMPARED_CHUNKS} chunks",
        shown(our_cost),
        f"`llama-imatrix`: {shown(their_cost)}",
        f"entries differ by at most {imatrix_difference(ours, theirs):.2%}",
        "1%",
    )


def best(space):
    layers, options = space.options.best_layers, ["--effort", "best", "--target-bpw", 4.9]
    label = f"`{' '.join(map(str, options))}`, {_BEST_CHUNKS} chunks" + f", {layers} of the layers" * bool(
        layers
    )
    source = space.first_layers(layers) if layers else space.f16
    _compare(space, label, "2×", "quantize", source, *options, "--chunks", _BEST_CHUNKS)
