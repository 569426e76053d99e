"""How much text `--calibrate` needs: its matrices' output error on the tuning texts, by count of chunks.

A whole model's KL divergence has the luck of one rounding in it, which would hide these differences.
"""

from collections import defaultdict

import numpy as np

from benchmarks import kld
from benchmarks.efforts import read_preset
from benchmarks.workspace import GGUF, Workspace, arguments, heading, in_child, measure, row, shown
from ggufkit.format.reader import read_model

_ROWS = 128  # of each matrix


class _Errors:
    """Sums the squared errors of each file's outputs, without those of the attention sink."""

    def __init__(self, source, files):
        self._models, self._errors = [source, *files], {}
        self.sums = defaultdict(float)

    def _error(self, name):
        count = self._models[0].tensors[name].row_count
        starts = range(0, count, max(1, count // _ROWS))
        exact, *rounded = (
            np.concatenate([model.tensors[name].values(start, start + 1) for start in starts])
            for model in self._models
        )
        return np.array(rounded) - exact

    def measure(self, name, expert, x, tokens):
        if name not in self._errors:
            self._errors[name] = self._error(name)
        later = x[tokens.unpad(tokens.positions) > 0].numpy()
        squares = np.square(self._errors[name] @ later.T).sum(axis=(1, 2), dtype=np.float64)
        return lambda: self.sums.update({name: self.sums[name] + squares})

    def end_layer(self):
        self._errors.clear()


def output_errors(source, files, chunks, threads):
    """For each file, the geometric mean over its matrices."""
    from ggufkit.engine.machine import Machine
    from ggufkit.engine.runner import Runner
    from ggufkit.families import network_of
    from ggufkit.storage.store import Store

    errors = _Errors(model := read_model(source), map(read_model, files))
    Runner(network_of(model), Machine(threads), 16).final_states(chunks, Store(), errors)
    return np.exp(np.log([*errors.sums.values()]).mean(axis=0))


def main():
    parser = arguments(__doc__)
    kld.add_options(parser)
    parser.add_argument("--counts", nargs="+", type=int, default=[8, 16, 32, 64])
    parser.add_argument("--preset", type=read_preset, default="Q4_K_M")
    parser.set_defaults(set="tuning", scored_chunks=2)
    space = Workspace(options := parser.parse_args())
    files = [space.folder / f"amount-{count}.gguf" for count in options.counts]
    command = [*GGUF, "quantize", space.f16, options.preset, "-t", space.threads, "--calibrate", "--chunks"]
    costs = [
        measure([*command, count, "-o", file], [space.f16], file)
        for count, file in zip(options.counts, files, strict=True)
    ]
    chunks = [chunk for text in in_child(kld.cut_texts, space).values() for chunk in text]
    errors = in_child(output_errors, space.f16, files, chunks, space.threads)
    heading("Chunks", "Cost", "Output error")
    for count, cost, error in zip(options.counts, costs, errors / errors[-1], strict=True):
        row(count, shown(cost), f"{error:.3f}")


if __name__ == "__main__":
    main()
