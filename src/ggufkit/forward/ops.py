"""The operations that families build their steps from."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from ggufkit.forward.cpu import multiply
from ggufkit.forward.rope import rotations
from ggufkit.forward.settings import Rope, Settings
from ggufkit.forward.weights import Weights

Tap = Callable[[str, Tensor], None]


@lru_cache(maxsize=4)
def _turns(rope: Rope, positions: int, divisors: tuple[float, ...] | None) -> Tensor:
    return torch.from_numpy(rotations(rope, positions, divisors))[:, None]


class Ops:
    """One step's view of the model, for one chunk. Names are GGUF's, without the layer and `.weight`."""

    def __init__(self, weights: Weights, settings: Settings, prefix: str, tap: Tap) -> None:
        self.settings = settings
        self._weights = weights
        self._prefix = prefix
        self._tap = tap

    def has(self, name: str) -> bool:
        return f"{self._prefix}{name}.weight" in self._weights

    def linear(self, name: str, x: Tensor) -> Tensor:
        """Every product with a weight matrix comes through here, so that its input can be observed."""
        weight, bias = f"{self._prefix}{name}.weight", f"{self._prefix}{name}.bias"
        self._tap(weight, x)
        y = multiply(x, self._weights[weight])
        return y + self._weights[bias] if bias in self._weights else y

    def embed(self, name: str, ids: Tensor) -> Tensor:
        return self._weights.rows(f"{self._prefix}{name}.weight", ids)

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        return (x * torch.rsqrt(mean_square + self.settings.epsilon)).mul_(
            self._weights[f"{self._prefix}{name}.weight"]
        )

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """Overwrites `gate`, which is the largest array of a layer."""
        return functional.silu(gate, inplace=True).mul_(up)

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, head length]."""
        q, k, v = (
            self.linear(name, x).view(len(x), -1, self.settings.head_length)
            for name in ("attn_q", "attn_k", "attn_v")
        )
        return q, k, v

    def rope(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate each pair of neighbouring values by its position."""
        stored = "rope_freqs.weight"
        divisors = tuple(self._weights[stored].tolist()) if stored in self._weights else None
        turns = _turns(self.settings.rope, len(q), divisors)

        def rotate(x: Tensor) -> Tensor:
            return torch.view_as_real(torch.view_as_complex(torch.unflatten(x, -1, (-1, 2))) * turns).flatten(-2)

        return rotate(q), rotate(k)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention, giving [tokens, heads × head length]."""
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=self.settings.attention_scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)
