"""The KL divergence of `gguf coreml` at each effort over that of plain k-means, on unseen kinds of text.

Each folder is written by the command, and its weights are read back from the packages.
"""

import numpy as np

from benchmarks import engine_scores, kld, modes, ratios
from benchmarks.workspace import GGUF, Workspace, arguments, heading, in_child, key_of, measure, progress, row

EFFORTS = {"plain": [], "calibrate": ["--calibrate"], "best": ["--effort", "best"]}
_SAMPLED_GROUPS = 200


def folder_model(folder, reference):
    from ggufkit.coreml.folder import Folder
    from ggufkit.coreml.weights import with_folder_weights
    from ggufkit.format.reader import read_model

    return with_folder_weights(read_model(reference), Folder.read(folder))


def divergences(folder, reference, chunks, *options):
    return engine_scores.model_divergences(folder_model(folder, reference), reference, chunks, *options)


def error_over_exact(reference, bits):
    """Our plain k-means against coremltools' exact one, which ANEMLL uses, on some groups of rows."""
    from ggufkit.coreml.palette import GROUP, PaletteCodec
    from ggufkit.coreml.tools import coremltools
    from ggufkit.format.reader import read_model

    random, errors = np.random.default_rng(0), np.zeros(2)
    matrices = [tensor for tensor in read_model(reference).tensors.values() if len(tensor.shape) == 2]
    for index in random.choice(len(matrices), _SAMPLED_GROUPS):
        start = GROUP * random.integers(matrices[index].row_count // GROUP)
        rows = matrices[index].values(start, start + GROUP)
        values, counts = np.unique(rows, return_counts=True)
        with coremltools() as ct:
            clusters, centres = ct._deps._kmeans1d.cluster(values, 1 << bits, weights=counts)
        ours = PaletteCodec.of(bits).encode(rows, None, GROUP).intended
        errors += np.square(ours - rows).sum(), counts @ np.square(np.float16(centres)[clusters] - values)
    return errors[0] / errors[1]


def scores(space, scorer, bits, effort):
    options = space.options
    label, chunks = options.label or modes.code_digest(), [c for text in scorer.texts.values() for c in text]
    more = ["--chunks", options.chunks] if options.chunks and effort != "plain" else []
    name = f"coreml-{label}/{effort}-{bits}-{options.chunks if more else 'default'}"

    def export():
        progress(f"Making {name}")
        command = ["coreml", space.f16, "-o", space.folder / name, "--lut", bits, *EFFORTS[effort], *more]
        return vars(measure([*GGUF, *command, "-t", space.threads, "--force"]))

    def score():
        given = space.folder / name, space.f16, chunks, scorer.folder / "states", True, space.threads
        return in_child(divergences, *given)

    cost, each = space.kept(name, export), iter(space.kept(f"{name}-{key_of(chunks)}", score))
    return {text: [next(each) for _ in own] for text, own in scorer.texts.items()}, cost


def main():
    parser = arguments(__doc__)
    kld.add_options(parser)
    parser.add_argument("--label", help="folders are kept under it (default: a digest of ggufkit's code)")
    parser.add_argument("--luts", nargs="+", type=int, default=[4, 6])
    parser.add_argument("--efforts", nargs="+", choices=list(EFFORTS)[1:], default=list(EFFORTS)[1:])
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", chunks=None, scorer="engine-all")
    space = Workspace(parser.parse_args())
    scorer = kld.Scorer(space)
    print(f"{space.folder.name}, scored by {scorer}.\n")
    heading("LUT", "Options", *ratios.columns(scorer.texts), "Time", "Peak")
    for bits in space.options.luts:
        plain = None
        for effort in ("plain", *space.options.efforts):
            found, cost = scores(space, scorer, bits, effort)
            cells = ratios.ratio_cells(found, plain) if plain else ratios.baseline_cells(plain := found)
            title = f"`{' '.join(EFFORTS[effort])}`" if EFFORTS[effort] else "plain k-means' KLD"
            row(bits, title, *cells, f"{cost['seconds']:,.0f} s", f"{cost['peak_mb']:,.0f} MB")
    for bits in space.options.luts:
        ratio = in_child(error_over_exact, space.f16, bits)
        print(f"\nAt {bits} bits, plain k-means has {ratio:.3f} times the squared error of the exact one.")


if __name__ == "__main__":
    main()
