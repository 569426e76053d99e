"""Our files against llama-quantize's, with the same importance matrix and stock llama.cpp as the judge."""

import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks.speed import generated_layers
from benchmarks.workspace import Workspace, arguments, digest, heading, row
from fixtures.readers import imatrix_of, types_of, values_of
from ggufkit.quantize.presets import PRESETS


def presets(space):
    """Every preset on the model's first layers: the types, and the squared error weighted by the imatrix."""
    sample, matrix = generated_layers(space, space.options.layers), imatrix_of(space.imatrix())
    source = values_of(sample)

    def errors(path):
        stored = values_of(path)
        return {
            name: float(
                np.square(stored[name] - source[name]).sum(axis=0, dtype=np.float64) @ sums[0] / counts[0]
            )
            for name, (sums, counts) in matrix.items()
            if name in source
        }

    def peer_result(preset):
        path, _ = space.peer_quantize(preset, sample)
        return {"types": types_of(path), "errors": errors(path)}

    heading("Preset", "Same types", "Weighted error over the peer's", "Worst tensor")
    for preset in (name for name, preset in PRESETS.items() if preset.is_quantized):
        peer = space.kept(
            f"errors-{sample.stem}-{space.imatrix().stem}-{preset}", lambda preset=preset: peer_result(preset)
        )
        path, _ = space.our_quantize(preset, sample, space.imatrix())
        ours = errors(path)
        ratio, worst = (
            sum(ours.values()) / sum(peer["errors"].values()),
            max(ours[name] / peer["errors"][name] for name in ours),
        )
        row(preset, "yes" if types_of(path) == peer["types"] else "**no**", f"{ratio:.3f}", f"{worst:.3f}")


def mean_divergence(space, file, text):
    common = [
        "-c",
        512,
        "-b",
        512,
        "--chunks",
        space.options.scored_chunks,
        "-t",
        space.options.judge_threads,
    ]
    base = space.folder / f"logits-{digest(text)}-{space.options.scored_chunks}.bin"
    if not base.exists():
        partial = base.with_suffix(".partial")
        space.llama.run(
            "llama-perplexity", "-m", space.f16, "-f", text, "--kl-divergence-base", partial, *common
        )
        partial.rename(base)
    done = space.llama.run(
        "llama-perplexity", "-m", file, "--kl-divergence-base", base, "--kl-divergence", *common
    )
    return float(re.search(r"Mean +KLD: +(\S+)", done.stdout + done.stderr)[1])


def _compare(labels, texts, first, second):
    heading("Text", *labels, "Ratio")
    ratios = []
    for text in texts:
        ours, theirs = first(text), second(text)
        ratios.append(ours / theirs)
        row(text.name, f"{ours:.4f}", f"{theirs:.4f}", f"{ratios[-1]:.2f}")
    row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}")


def divergence(space):
    """Mean KL divergence from the F16 file, ours over the peer's."""
    options = space.options
    peer, _ = space.peer_quantize(options.preset, weighted=not options.no_imatrix)
    ours, _ = space.our_quantize(options.preset, imatrix=None if options.no_imatrix else space.imatrix())

    def peers(text):
        return space.kept(
            f"kld-{peer.stem}-{digest(text)}-{options.scored_chunks}",
            lambda: mean_divergence(space, peer, text),
        )

    _compare(
        ("ggufkit", "llama-quantize"), options.score, lambda text: mean_divergence(space, ours, text), peers
    )


def shipped_text(space):
    """Our divergence when calibrated on the shipped text, over that when calibrated on --text."""
    scores = []
    for calibration in (space.shipped_text, space.text):
        ours, _ = space.our_quantize(space.options.preset, imatrix=space.imatrix(calibration))
        scores.append({text: mean_divergence(space, ours, text) for text in space.options.score})
    _compare(("shipped text", space.text.name), space.options.score, scores[0].get, scores[1].get)


JOBS = {job.__name__: job for job in (presets, divergence, shipped_text)}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--layers", type=int, default=2, help="for `presets`")
    parser.add_argument("--preset", default="Q4_K_M")
    parser.add_argument("--no-imatrix", action="store_true", help="for `divergence`")
    parser.add_argument(
        "--score", nargs="+", type=Path, help="texts that calibration never saw (default: the manual)"
    )
    parser.add_argument("--scored-chunks", type=int, default=6)
    parser.add_argument("--judge-threads", type=int, default=2, help="llama-perplexity's")
    workspace = Workspace(parser.parse_args())
    if not workspace.options.score:
        manual = workspace.folder / "manual.txt"
        manual.write_bytes(b"\n".join(page.read_bytes() for page in sorted(Path("docs").glob("*.md"))))
        workspace.options.score = [manual]
    JOBS[workspace.options.job](workspace)
