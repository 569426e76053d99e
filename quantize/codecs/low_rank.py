"""GPTQ at the price of plain rounding, for a Hessian that is a diagonal plus a few principal components.

The columns are cut into panels. Each is encoded as usual, but toward targets that make up for the error that
the earlier panels have left along the components.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import USUAL_SUB_BLOCK, BlockCodec, rounding_loss, shifted
from ggufkit.quantize.codecs.codec import QuantizedTensor

_PANELS = 12  # no panel makes up for the last, and each costs some calls
_SHORTEST_PANEL = 192  # a shorter row often looks far from Gaussian by chance, and gets the slow search
_LEAST_UNEXPLAINED = 0.2  # of a column's energy
_SINK_WEIGHT = 50  # tokens. All later ones attend to the first, and see its error
# In ordinary tokens. The next norm divides a massive activation's error away, so it must not set the shifts.
_STRONGEST_SINK = 2
_LEAST_IMPORTANCE = 1e-12  # of the largest


class _Panel(NamedTuple):
    columns: slice
    costs: Floats
    gain: Floats  # [component, column]: from the errors along the components to the shift of the targets
    components: Floats  # [column, component]


class LowRankHessian:
    """`components` reads [1 + rank, column], in shares of each column's RMS. The attention sink is first."""

    def __init__(self, diagonal: Floats, components: Callable[[], np.ndarray]) -> None:
        self._diagonal, self._components = diagonal, components
        self._plans: dict[int, list[_Panel]] = {}
        self._lock = threading.Lock()

    def share_left(self) -> float:
        """Of the loss that plain rounding has."""
        costs = np.concatenate([panel.costs for panel in self._plan(USUAL_SUB_BLOCK)])
        return min(1, rounding_loss(costs) / rounding_loss(self._energies()))

    def encode(self, codec: BlockCodec, rows: Floats, sample_rows: int) -> QuantizedTensor:
        panels = self._plan(codec.sub_block_length * codec.sub_block_count)
        errors, data = np.zeros((len(rows), len(panels[0].gain)), np.float32), {}
        intended, limit = np.empty_like(rows[:sample_rows]), codec.max_magnitude
        for panel in panels:
            weights = targets = np.ascontiguousarray(rows[:, panel.columns])
            if panel is not panels[0]:
                targets = shifted(weights, errors @ panel.gain)
                targets.clip(-limit, limit, out=targets)
            blocks = codec.rounded(targets, panel.costs)
            values = blocks.values(len(intended) if panel is panels[-1] else len(rows))
            if panel is not panels[-1]:
                errors += (weights - values) @ panel.components
            data[panel.columns.start], intended[:, panel.columns] = blocks.pack(), values[:sample_rows]
        return QuantizedTensor(np.concatenate([data[start] for start in sorted(data)], axis=1), intended)

    def _energies(self) -> np.ndarray:
        diagonal = self._diagonal.astype(np.float64)
        return np.asarray((diagonal / diagonal.max().clip(min=1e-300)).clip(min=_LEAST_IMPORTANCE))

    def _plan(self, block_length: int) -> list[_Panel]:
        with self._lock:
            if block_length not in self._plans:
                self._plans[block_length] = self._factorise(block_length)
            return self._plans[block_length]

    def _factorise(self, block_length: int) -> list[_Panel]:
        """A block LDL, through Woodbury's identity. The costliest panel is rounded first."""
        energies, components = self._energies(), self._components().astype(np.float64)
        unexplained = energies * (1 - np.square(components).sum(axis=0)).clip(min=_LEAST_UNEXPLAINED)
        components *= np.sqrt(energies)
        most = _STRONGEST_SINK * len(energies) * np.median(energies)
        components[0] *= min(_SINK_WEIGHT, most / max(components[0] @ components[0], 1e-300)) ** 0.5
        blocks = -(-len(energies) // block_length)
        count = max(1, min(_PANELS, blocks, len(energies) // _SHORTEST_PANEL))
        edges = [blocks * index // count * block_length for index in range(count + 1)]
        precision, panels = np.eye(len(components)), []
        for columns in sorted(map(slice, edges, edges[1:]), key=lambda columns: unexplained[columns].sum()):
            part, diagonal = components[:, columns], unexplained[columns]
            costs = diagonal + (part * np.linalg.solve(precision, part)).sum(axis=0)
            precision += part / diagonal @ part.T
            arrays = costs, np.linalg.solve(precision, part / diagonal), part.T
            panels.append(_Panel(columns, *(np.ascontiguousarray(array, np.float32) for array in arrays)))
        return panels[::-1]
