"""What the kernels of GPTQ's pass over some rows are given. Rows are in whole tiles."""

from typing import NamedTuple

from ggufkit.format.model import Floats


class Problem(NamedTuple):
    """Columns are rounded in panels, which are counted from the last column.

    A panel's loss is Σ costs × (feedback · its errors + from_others · what the others couple into it)².
    """

    weights: Floats  # [column, row]
    errors: Floats  # [column, row]
    changes: Floats  # [tile, column × lane]: of the errors, in this pass
    coupling: Floats  # [column, column]
    feedback: Floats  # [column, column of its panel]
    from_others: Floats  # likewise, or empty for the identity
    costs: Floats
    is_first: bool  # else the columns have errors already, and rows keep those unless they gain


class Span(NamedTuple):
    """Whole panels that one matrix product serves."""

    start: int
    stop: int
    coupled: Floats  # its rows of coupling · errors, from before any of its panels was rounded
