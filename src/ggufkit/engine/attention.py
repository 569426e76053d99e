"""Scaled dot-product attention over a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ggufkit.engine.batch import PADDING, Tokens

_Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
_QUERIES_AT_ONCE = 128


def attention_mask(queries: Tokens, keys: Tokens, key_count: int, causal: bool, window: int) -> Tensor | None:
    """Which of the last `key_count` keys each query sees: [batch, 1, queries, keys].

    None where `causal` alone says it, which fused kernels are fastest with.
    """
    has_window = window > 0 and (window if causal else window // 2 + 1) < key_count
    if not (keys.has_padded_keys or has_window or queries.has_past):
        return None
    # Padding attends to padding, because a softmax over nothing is NaN.
    mask = (keys.key_positions[:, None, -key_count:] != PADDING) | (queries.positions[:, :, None] == PADDING)
    if causal:
        distances = queries.distances(key_count)
        mask = mask & (distances >= 0) & (distances < (window or keys.longest))
    elif has_window:  # llama.cpp's symmetric window has half of its tokens on each side
        is_padding = queries.positions[:, :, None] == PADDING
        mask = mask & ((queries.distances(key_count).abs() <= window // 2) | is_padding)
    return mask[:, None]


def within_chunks(mask: Tensor, tokens: Tokens, chunk: int) -> Tensor:
    """A sliding window's mask, without the keys from before the chunk that each query is in."""
    keys = tokens.key_positions[:, None, -mask.shape[-1] :]
    return mask & (tokens.positions[:, :, None] // chunk == keys // chunk)[:, None]


def with_bidirectional_spans(mask: Tensor | None, tokens: Tokens, window: int) -> Tensor:
    """A causal layer's mask, in which a span's tokens also see the later ones of that span."""
    distances = tokens.distances(tokens.positions.shape[1])[:, None]
    seen = (distances >= 0) if mask is None else mask.clone()
    for span in tokens.spans:
        inside = slice(span.start, span.stop)
        seen[..., inside, inside] = distances[..., inside, inside] < (window or tokens.longest)
    return seen


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    causal: bool,
    score_mod: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each is [batch, tokens, heads, head dim], and keys and values may have fewer heads.

    `score_mod` changes the scaled scores, [batch, heads, queries, keys]. `sinks` gives each head a further
    score, which takes its share of the softmax and adds nothing.
    """
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    in_blocks = q.is_cpu and causal and mask is None and not any(x.requires_grad for x in (q, k, v))
    if in_blocks:  # a head's strided rows would not stay in the cache
        k, v = k.contiguous(), v.contiguous()
    # Not `enable_gqa`: on MPS, torch 2.6 ends the process on it, and not every fused kernel takes it.
    if (repeats := q.shape[1] // k.shape[1]) > 1:  # a single head is not copied
        k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))

    def eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q * scale) @ k.mT
        scores = score_mod(scores) if score_mod else scores
        if mask is not None or causal:
            seen = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril_() if mask is None else mask
            scores.masked_fill_(~seen, -torch.inf)
        mixed = scores.softmax(-1) @ v
        if sinks is not None:
            mixed = mixed * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[:, None, None])
        return mixed

    fused = partial(
        nn.functional.scaled_dot_product_attention,
        attn_mask=mask,
        is_causal=causal and mask is None,
        scale=scale,
    )
    if score_mod or sinks is not None:
        return eager(q, k, v).transpose(1, 2)
    if in_blocks:
        return _causal_on_cpu(q, k, v, scale)
    mixed: Tensor = fused(q, k, v) if q.is_cpu else _Deterministic.apply(q, k, v, fused, eager)  # type: ignore[no-untyped-call]
    return mixed.transpose(1, 2)


def _causal_on_cpu(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """torch's CPU kernel skips later keys only in blocks of 512, so it would compute all of a usual chunk."""
    parts = []
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        queries = q[:, :, start : start + _QUERIES_AT_ONCE]
        stop = start + queries.shape[2]
        mask = q.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
        seen = k[:, :, :stop], v[:, :, :stop]
        parts.append(nn.functional.scaled_dot_product_attention(queries, *seen, mask, scale=scale))
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1)


class _Deterministic(torch.autograd.Function):
    """A GPU's fused backward pass adds in an order that varies. This one recomputes one head at a time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, fused: _Attention, eager: _Attention) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.eager = eager
        return fused(q, k, v)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        heads = []
        for gradient, *inputs in zip(
            *(x.split(1, dim=1) for x in (*gradients, *ctx.saved_tensors)), strict=True
        ):
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in inputs]
                heads.append(torch.autograd.grad(ctx.eager(*leaves), leaves, gradient))
        return *(torch.cat(parts, dim=1) for parts in zip(*heads, strict=True)), None, None
