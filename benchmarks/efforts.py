"""Each effort's KL divergence over llama-quantize's, at no more bytes and on unseen kinds of text.

Files and scores are kept in the work folder, so the same command goes on after an interruption.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks import greedy, kld, modes, ratios, rounding
from benchmarks.workspace import Workspace, arguments, heading, row
from ggufkit.evaluate.plot import Point, check_plot, write_plot
from ggufkit.quantize.plan.presets import PRESETS
from ggufkit.storage.output import Output

BASELINE = "`llama-quantize`"
ROWS = (
    "imatrix:Q4_K_M,IQ2_M",
    "calibrate:Q4_K_M",
    "target:Q4_K_M",
    "best-target:Q4_K_M,IQ3_M,IQ2_M",
    f"{modes.OUR_TEXT}:Q4_K_M",
)


@dataclass(frozen=True)
class Entry:
    preset: str
    title: str
    file: modes.File
    baseline: modes.File

    @property
    def is_baseline(self):
        return self.title == BASELINE

    @property
    def size(self):
        return self.file.path.stat().st_size


def read_preset(name):
    if name.upper() not in PRESETS:
        raise argparse.ArgumentTypeError(f"{name!r} is not a preset")
    return name.upper()


def read_row(text):
    mode, _, presets = text.partition(":")
    if mode not in modes.MODES:
        raise argparse.ArgumentTypeError(f"{mode!r} is not one of {', '.join(modes.MODES)}")
    return mode, [*map(read_preset, (presets or "Q4_K_M").split(","))]


def made_entries(maker, rows, more_baselines):
    """Each preset's baseline and then the files of its size, as they are made."""
    made = {}
    for preset in dict.fromkeys([*(name for _, presets in rows for name in presets), *more_baselines]):
        baseline = maker.baseline(preset)
        yield Entry(preset, BASELINE, baseline, baseline)
        for index, (mode, presets) in enumerate(rows):
            if preset in presets:
                made[index] = made.get(index) or maker.files(mode, presets)
                yield Entry(preset, modes.title(mode), made[index][preset], baseline)


def cost_cells(file):
    if not file.cost:
        return "", ""
    shared = f" for {file.among}" if file.among > 1 else ""
    return f"{file.cost.seconds:,.0f} s{shared}", f"{file.cost.peak_mb:,.0f} MB"


def compare(scorer, entries):
    """Prints a row for each entry, and returns them."""
    heading("Size", "File", "Bytes", *ratios.columns(scorer.texts), "Time", "Peak")
    done = []
    for entry in entries:
        ours, theirs = scorer.divergences(entry.file.path), scorer.divergences(entry.baseline.path)
        if entry.is_baseline:
            size, cells = f"{entry.size:,}", ratios.baseline_cells(ours)
        else:
            size, cells = (
                f"{entry.size - entry.baseline.path.stat().st_size:+,}",
                ratios.ratio_cells(ours, theirs),
            )
        row(entry.preset, entry.title, size, *cells, *cost_cells(entry.file))
        done.append(entry)
    return done


def plot(scorer, entries, output):
    series = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (not entry.is_baseline, entry.size)):
        name = entry.title.replace("`", "")
        mean = ratios.mean_divergence(scorer.divergences(entry.file.path))
        point = Point(entry.preset if entry.is_baseline else "", entry.size, mean)
        series[f"gguf quantize {name}" if name.startswith("-") else name].append(point)
    title = f"{scorer.space.folder.name} on {len(scorer.texts)} unseen kinds of text"
    write_plot(series, output, title=title, joined=True)


def main():
    parser = arguments(__doc__)
    kld.add_options(parser)
    modes.add_options(parser)
    parser.set_defaults(chunks=64)
    parser.add_argument(
        "--rows",
        nargs="*",
        type=read_row,
        default=[*map(read_row, ROWS)],
        metavar="MODE:PRESET,...",
        help=f"of the modes {', '.join(modes.MODES)} (default: {' '.join(ROWS)})",
    )
    parser.add_argument("--baselines", nargs="+", type=read_preset, default=[], help="more, for the plot")
    parser.add_argument("--greedy", type=int, metavar="PROMPTS", help="compare replies with the source's")
    parser.add_argument(
        "--rounding", type=int, metavar="TOKENS", help="of each text, with rounded activations"
    )
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if output := options.plot and Output(options.plot, overwrite=True):
        check_plot(output)
    space = Workspace(options)
    scorer, maker = kld.Scorer(space), modes.Maker(space)
    print(f"{space.folder.name}, label {maker.label}, scored by {scorer}.")
    print(f"llama-quantize has an imatrix of {options.chunks} chunks of {space.text.name}.\n")
    entries = compare(scorer, made_entries(maker, options.rows, options.baselines))
    if output:
        plot(scorer, entries, output)
    for job, count in ((greedy, options.greedy), (rounding, options.rounding)):
        if count:
            print()
            job.report(scorer, entries, count)


if __name__ == "__main__":
    main()
