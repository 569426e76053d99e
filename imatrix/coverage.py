"""How well calibration reached each layer and each expert."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ggufkit.engine.network import Network
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter

# The mean of n squared normal values is off by sqrt(2 / n): a quarter, here.
ENOUGH_TOKENS = 32


@dataclass(frozen=True)
class Coverage:
    """Experts are counted in every layer. `thin` ones were reached, but by too few tokens."""

    experts: int
    unreached: int
    thin: int
    least_tokens: int
    median_tokens: int


def expert_coverage(tokens: Mapping[str, np.ndarray]) -> Coverage | None:
    # An imatrix file comes without its model. All of one layer's expert matrices see the same tokens.
    stacks = {name: counts for name, counts in tokens.items() if len(counts) > 1 and ".attn_" not in name}
    by_layer = {name.rsplit(".", 2)[0]: counts for name, counts in stacks.items()}
    if not by_layer:
        return None
    counts = np.concatenate(list(by_layer.values()))
    unreached, few = int((counts == 0).sum()), int((counts < ENOUGH_TOKENS).sum())
    return Coverage(len(counts), unreached, few - unreached, int(counts.min()), int(np.median(counts)))


def report_coverage(tokens: Mapping[str, np.ndarray], reporter: Reporter) -> None:
    """`tokens` has each matrix's count for each expert."""
    if not (coverage := expert_coverage(tokens)):
        return
    if not coverage.unreached and not coverage.thin:
        reporter.note(
            f"Expert coverage: all {coverage.experts:,} experts were reached, each by at least "
            f"{coverage.least_tokens:,} tokens (median {coverage.median_tokens:,})."
        )
        return
    reporter.warn(
        f"Expert coverage: of {coverage.experts:,} experts over all layers, "
        f"{coverage.unreached:,} saw no token "
        f"and get neutral weights, and {coverage.thin:,} saw fewer than {ENOUGH_TOKENS}.\n"
        "More text, and more varied text, is needed to reach them: raise --chunks (-1 for all), "
        "or add -f files."
    )


def report_idle_layers(network: Network, reporter: Reporter) -> None:
    """Names the layers that a file holds and the forward pass skips, such as prediction layers."""
    if network.model.purpose == "draft":  # it counts the text model's layers, and holds none of them
        return
    stacks = [stack for stack in network.graph.stacks if stack.embed]
    layers = [f"{stack.prefix}.{n}" for stack in stacks for n in range(stack.depth(network.hparams))]
    if idle := [layer for layer in layers if f"{layer}." not in network.layers]:
        reporter.note(f"Calibration never runs {listing(idle)}, whose tensors get no entry in the imatrix.")
