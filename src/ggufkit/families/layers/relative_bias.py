"""T5's positions: a learned bias on each attention score, by the distance between query and key."""

import math
from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor

MAX_DISTANCE = 128  # which llama.cpp fixes


def position_bias(m: Ops, keys: int, causal: bool) -> Tensor:
    """[batch, heads, queries, keys]. Near distances have a bucket each, and far ones share wider ones.

    An encoder keeps the second half of its buckets for keys that come after the query.
    """
    first_layer = replace(m, prefix="dec.blk.0." if causal else "enc.blk.0.")
    biases = (m if m.has("attn_rel_b") else first_layer).tensor("attn_rel_b")
    each_way = len(biases) if causal else len(biases) // 2
    near, distances = each_way // 2, m.arange(MAX_DISTANCE + 1)
    buckets = distances.clamp(max=near)
    for far in range(1, each_way - near):
        buckets += distances >= math.ceil(near * (MAX_DISTANCE / near) ** (far / (each_way - near)) - 1e-6)
    ago = m.tokens.distances(keys)
    bucket = buckets[ago.abs().clamp(max=MAX_DISTANCE)]
    return biases.T[:, bucket if causal else bucket + each_way * (ago < 0)].transpose(0, 1)
