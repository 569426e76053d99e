"""Linear attention by the gated delta rule, and the short convolution before it."""

import torch
from torch import Tensor

BLOCK = 64
_NORM_EPSILON = 1e-6
# A decay below this counts as zero: products of smaller ones are subnormal, and many times slower.
_LEAST_LOG_DECAY = -30.0


def causal_conv1d(x: Tensor, kernels: Tensor) -> Tensor:
    """Each channel of x, [batch, tokens, channels], over its own past. A kernel's last tap is the present."""
    taps = kernels.T.flip(0)
    mixed = x * taps[0]
    for ago in range(1, min(len(taps), x.shape[1])):
        mixed[:, ago:] += x[:, :-ago] * taps[ago]
    return mixed


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    past: Tensor | None,
    sum_type: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The output and the last state, which maps keys to values. Inputs are [batch, tokens, heads, ...].

    At each token the state decays, and its answer to the key moves toward the value by `beta`. Within a
    block of tokens those corrections depend linearly on the earlier ones, so one triangular solve gives
    them all. Value head i uses key head i modulo their number, as in llama.cpp.
    """
    repeats, head_dim = v.shape[2] // k.shape[2], k.shape[3]
    q, k = (_l2_norm(x).repeat(1, 1, repeats, 1) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], head_dim, v.shape[3]) if past is None else past
    inputs, outputs = (q * head_dim**-0.5, k, v, log_decay[..., None], beta[..., None]), []
    for queries, keys, values, decays, betas in zip(
        *(x.transpose(1, 2).split(BLOCK, dim=2) for x in inputs), strict=True
    ):
        elapsed = decays.to(sum_type).cumsum(2)
        since_start, between = decay(elapsed), decay(elapsed - elapsed.mT).tril()
        corrections = torch.linalg.solve_triangular(
            betas * between * (keys @ keys.mT),
            betas * (values - since_start * (keys @ state)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(since_start * (queries @ state) + (between * (queries @ keys.mT)) @ corrections)
        state = since_start[:, :, -1:] * state + (keys.mT * between[:, :, -1:]) @ corrections
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON)


def decay(logarithm: Tensor) -> Tensor:
    return logarithm.float().clamp(_LEAST_LOG_DECAY, 0).exp() * (logarithm > _LEAST_LOG_DECAY)
