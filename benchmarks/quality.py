"""Our files against those of llama-quantize, from the same imatrix: weighted error and KL divergence."""

import sys

import numpy as np

from benchmarks import kld, modes, ratios
from benchmarks.efforts import read_preset
from benchmarks.workspace import Workspace, arguments, digest, heading, key_of, row
from fixtures.readers import imatrix_of, types_of, values_of
from ggufkit.quantize.plan.presets import PRESETS


def _chosen(space):
    return space.options.only or [name for name, preset in PRESETS.items() if preset.is_quantized]


def presets(space):
    """Every preset on the model's first layers: the types, and the squared error weighted by the imatrix."""
    sample, imatrix = space.first_layers(space.options.layers), imatrix_of(space.imatrix())
    source = values_of(sample)

    def errors(path):
        stored = values_of(path)
        return {
            name: float(
                np.square(stored[name] - source[name]).sum(axis=0, dtype=np.float64) @ sums[0] / counts[0]
            )
            for name, (sums, counts) in imatrix.items()
            if name in source
        }

    def their_result(preset):
        path, _ = space.llama_quantize(preset, sample, space.imatrix())
        return {"types": types_of(path), "errors": errors(path)}

    heading("Preset", "Same types", "Weighted error over llama-quantize's", "Worst tensor")
    for preset in _chosen(space):
        theirs = space.kept(
            f"errors-{sample.stem}-{space.imatrix().stem}-{preset}",
            lambda preset=preset: their_result(preset),
        )
        path, _ = space.our_quantize(preset, sample, space.imatrix())
        ours = errors(path)
        ratio, worst = (
            sum(ours.values()) / sum(theirs["errors"].values()),
            max(ours[name] / theirs["errors"][name] for name in ours),
        )
        row(preset, "yes" if types_of(path) == theirs["types"] else "**no**", f"{ratio:.3f}", f"{worst:.3f}")


def divergence(space):
    """Every preset's KL divergence over llama-quantize's. Only the scores are kept, not the files."""
    scorer, maker, weighted = kld.Scorer(space), modes.Maker(space), not space.options.no_imatrix
    mode, losses = "imatrix" if weighted else "plain", []
    inputs = key_of([scorer.name, scorer.texts, digest(space.f16), weighted and space.imatrix().name])

    def scored(file, was_there):
        result = file.path.stat().st_size, scorer.divergences(file.path)
        if file.path not in was_there:
            file.path.unlink()
        return result

    def results(preset):
        there = {*space.folder.glob("*.gguf"), *maker.folder(mode).glob("*.gguf")}
        return (
            space.kept(f"theirs-{preset}-{inputs}", lambda: scored(maker.baseline(preset, weighted), there)),
            space.kept(
                f"ours-{maker.label}/{preset}-{inputs}",
                lambda: scored(maker.files(mode, [preset])[preset], there),
            ),
        )

    print(f"{space.folder.name}, label {maker.label}, scored by {scorer}.\n")
    heading("Preset", "llama-quantize's KLD", "Bytes", *ratios.columns(scorer.texts))
    for preset in _chosen(space):
        (their_size, theirs), (size, ours) = results(preset)
        row(
            preset,
            f"{ratios.mean_divergence(theirs):.5f}",
            f"{size - their_size:+,}",
            *ratios.ratio_cells(ours, theirs),
        )
        if not ratios.ratio(ours, theirs).value <= 1:
            losses.append(preset)
    if losses:
        sys.exit(f"Our mean is above llama-quantize's for {', '.join(losses)}.")


JOBS = {job.__name__: job for job in (presets, divergence)}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--only", nargs="+", type=read_preset, help="presets (default: all)")
    parser.add_argument("--layers", type=int, default=2, help="for `presets`")
    parser.add_argument("--no-imatrix", action="store_true", help="for `divergence`, with --only")
    kld.add_options(parser)
    modes.add_options(parser)
    parser.set_defaults(chunks=64)
    workspace = Workspace(parser.parse_args())
    if workspace.options.no_imatrix and not workspace.options.only:
        parser.error("--no-imatrix needs --only, because some presets cannot do without one")
    JOBS[workspace.options.job](workspace)
