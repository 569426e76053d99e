"""Mamba-2's selective scan, in the chunked form of Dao and Gu's "Transformers are SSMs" (2024)."""

import torch
from torch import Tensor

from ggufkit.engine.delta_rule import BLOCK, decay


def ssm_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, past: Tensor | None, sum_type: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output and the last state of h = exp(dt a) h + dt b ⊗ x, and y = c h.

    x is [batch, tokens, heads, head dim] and dt [batch, tokens, heads]. b and c are [batch, tokens, groups,
    state size], and a group serves neighbouring heads. Within a block of tokens the recurrence is a masked
    attention with c for queries and b for keys, so a state is only formed at the end of each block.
    """
    groups, size = b.shape[2:]
    state = x.new_zeros(len(x), groups, size, x[0, 0].numel() // groups) if past is None else past
    # These two are [batch, groups, tokens, heads of the group, head dim or 1].
    x, dt = (torch.unflatten(t, 2, (groups, -1)).transpose(1, 2) for t in (x, dt[..., None]))
    inputs, outputs = (x, dt, b.transpose(1, 2), c.transpose(1, 2)), []
    for block, steps, keys, queries in zip(*(torch.split(t, BLOCK, dim=2) for t in inputs), strict=True):
        values, elapsed = block * steps, (steps * a.reshape(groups, 1, -1, 1)).to(sum_type).cumsum(2)
        since_start, by_head = decay(elapsed), elapsed.transpose(2, 3)
        scores = decay(by_head - by_head.mT) * (queries @ keys.mT).tril()[:, :, None]
        within = (scores @ values.transpose(2, 3)).transpose(2, 3)
        outputs.append((within + since_start * (queries @ state).view_as(values)).transpose(1, 2))
        kept = since_start[:, :, -1:].expand_as(values[:, :, -1:]).flatten(3)
        state = kept * state + keys.mT @ (decay(elapsed[:, :, -1:] - elapsed) * values).flatten(3)
    return torch.cat(outputs, dim=1).flatten(2, 3), state
