"""The operations that families build their steps from. Hidden states are [batch, tokens, hidden size]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from gguf import PoolingType
from torch import Tensor
from torch.nn import functional

from ggufkit.engine.activations import HIDDEN, Activations
from ggufkit.engine.attention import attention, attention_mask, with_bidirectional_spans, within_chunks
from ggufkit.engine.batch import PADDING, Batch, Tokens
from ggufkit.engine.delta_rule import causal_conv1d, gated_delta_rule
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.image_ops import ImageOps
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Stage
from ggufkit.engine.rope import RopeType, rotate, rotations
from ggufkit.engine.ssm_scan import ssm_scan
from ggufkit.engine.weights import Weights


def run_stage(stage: Stage, batch: Batch, before: Activations, matmuls: Matmuls) -> Activations:
    """`before` stays as it is, so a stage can be run again."""
    after, tokens = dict(before), batch.stacks[stage.stack]
    ops = Ops(matmuls, stage.hparams, stage.prefix, batch, tokens, after)
    after[HIDDEN] = stage.step.forward(ops, tokens.ids if stage.takes_ids else before[HIDDEN])
    return after


@dataclass(frozen=True)
class Ops:
    """One step's view of the model, for one batch. Names are GGUF's, without the layer and `.weight`.

    `carried` holds what steps leave for later ones, the KV cache included.
    """

    matmuls: Matmuls
    hparams: Hparams
    prefix: str
    batch: Batch
    tokens: Tokens
    carried: Activations
    expert: int | None = None

    @property
    def weights(self) -> Weights:
        return self.matmuls.weights

    @property
    def encoder(self) -> "Ops":
        """This step, for the encoder's tokens."""
        return replace(self, tokens=self.batch.stacks[0])

    @property
    def merged(self) -> "Ops":
        """This step of a tower, for the merged patches."""
        return replace(self, tokens=self.batch.stacks[-1])

    @property
    def image(self) -> ImageOps:
        return ImageOps(self)

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return f"{self.prefix}{name}{suffix}" in self.weights

    def tensor(self, name: str, suffix: str = ".weight") -> Tensor:
        """A small tensor that is used as it is. Matrices go through `linear`."""
        whole = self.weights.get(f"{self.prefix}{name}{suffix}")
        return whole if self.expert is None else whole[self.expert]

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.weights.device.place)

    def add_bias(self, name: str, x: Tensor) -> Tensor:
        return x + self.tensor(name, ".bias") if self.has(name, ".bias") else x

    def add_residual(self, x: Tensor, output: Tensor) -> Tensor:
        """For the steps of a family that may scale what they add."""
        return x.add(output, alpha=self.hparams.residual_scale)

    def linear(self, name: str, x: Tensor) -> Tensor:
        rows = self.matmuls.linear(
            f"{self.prefix}{name}.weight", self.expert, self.tokens.unpad(x), self.tokens
        )
        return self.tokens.pad(self.add_bias(name, rows))

    def per_head(self, name: str, x: Tensor, first: int = 0) -> Tensor:
        """[batch, tokens, heads, head dim], each head through its own matrix of a stack, from `first` on."""
        heads = enumerate(x.unbind(2), first)
        return torch.stack([replace(self, expert=n).linear(name, head.contiguous()) for n, head in heads], 2)

    def embed(self, name: str, ids: Tensor) -> Tensor:
        real = torch.cat(list(self.tokens.sequences(ids)))
        return self.tokens.pad(self.matmuls.embed(f"{self.prefix}{name}.weight", real, self.tokens))

    def with_spans(self, x: Tensor, first_column: int = 0) -> Tensor:
        """x with each span's rows in their places. Of wider rows it takes the columns from that one on."""
        x = x.clone() if self.tokens.spans else x
        for span in self.tokens.spans:
            rows = torch.from_numpy(span.read()[:, first_column : first_column + x.shape[-1]])
            x[0, span.start : span.stop] = self.weights.device.upload(rows)
        return x

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=-1)

    def rms_norm(self, name: str | None, x: Tensor) -> Tensor:
        """Without a name, there is no learned scale."""
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        normed: Tensor = x * torch.rsqrt(mean_square + self.hparams.rms_epsilon)
        return normed.mul_(self.tensor(name)) if name else normed

    def layer_norm(self, name: str | None, x: Tensor, epsilon: float = 0.0) -> Tensor:
        epsilon = epsilon or self.hparams.real("attention.layer_norm_epsilon")
        if not name:
            return functional.layer_norm(x, x.shape[-1:], eps=epsilon)
        return self.add_bias(name, functional.layer_norm(x, x.shape[-1:], self.tensor(name), eps=epsilon))

    def silu(self, x: Tensor) -> Tensor:
        """May overwrite x, which is the largest tensor of a layer."""
        return functional.silu(x, inplace=not x.requires_grad)

    def gelu(self, x: Tensor) -> Tensor:
        """The tanh approximation, which is the one llama.cpp uses."""
        return functional.gelu(x, approximate="tanh")

    def softplus(self, x: Tensor) -> Tensor:
        return functional.softplus(x)

    def heads(self, x: Tensor) -> Tensor:
        """[batch, tokens, heads × head dim] as [batch, tokens, heads, head dim]."""
        return torch.unflatten(x, -1, (-1, self.hparams.head_dim))

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values in heads, from three matrices or a fused one."""
        if self.has("attn_qkv"):
            dims = [self.hparams.q_dim, self.hparams.kv_dim, self.hparams.kv_dim]
            q, k, v = torch.split(self.linear("attn_qkv", x), dims, dim=-1)
        else:
            q, k, v = (self.linear(name, x) for name in ("attn_q", "attn_k", "attn_v"))
        return self.heads(q), self.heads(k), self.heads(v)

    def rope(self, kind: RopeType, *heads: Tensor, freq_factors: str | None = None) -> list[Tensor]:
        """`freq_factors` names a tensor outside the layers that, if it exists, divides the frequencies."""
        weights, name = self.weights, f"{freq_factors}.weight"
        factors = weights.get(name) if name in weights else None
        rope, length = self.hparams.rope, self.tokens.longest
        table = weights.derived(
            (rope, length, name), lambda: rotations(rope, length, factors, weights.device)
        )
        turns = table[self.tokens.positions]
        if rope.axes and (positions := self.tokens.mrope_positions) is not None:
            turns = torch.stack(
                [table[positions[..., axis], pair] for pair, axis in enumerate(rope.axes)], -1
            )
        return [rotate(x, turns, kind) for x in heads]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = True,
        score_mod: Callable[[Tensor], Tensor] | None = None,
        sinks: Tensor | None = None,
        keys: Tokens | None = None,
        windows: Tensor | None = None,
    ) -> Tensor:
        """Attention within the layer's window, as [batch, tokens, heads × head dim].

        A causal layer keeps what it declares in the KV cache. `keys` are for cross-attention. `windows`
        numbers each patch of a tile, which then attends only to those with its own number.
        """
        if causal and self.hparams.cache.kv_dim:
            k, v = self._cached("keys", k), self._cached("values", v)
        mask = attention_mask(self.tokens, keys or self.tokens, k.shape[1], causal, self.hparams.window)
        if mask is not None and self.hparams.is_chunked and self.hparams.window:
            mask = within_chunks(mask, self.tokens, self.hparams.window)
        if windows is not None:
            mask = windows[:, None] == windows
        elif self.tokens.spans and self.hparams.has_bidirectional_images:
            mask = with_bidirectional_spans(mask, self.tokens, self.hparams.window)
        return attention(q, k, v, self.hparams.attention_scale, mask, causal, score_mod, sinks).flatten(2)

    def attention_to(self, latent: Tensor) -> Callable[[Tensor], Tensor]:
        """Causal attention to one key for each token, which is its value too. Heads may take it in turns."""
        k = self._cached("keys", latent)
        mask = attention_mask(self.tokens, self.tokens, k.shape[1], True, self.hparams.window)
        return partial(attention, k=k, v=k, scale=self.hparams.attention_scale, mask=mask, causal=True)

    def shared_kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and values of an earlier layer whose cache is declared as shared."""
        return self.carried[f"keys.{layer}"], self.carried[f"values.{layer}"]

    def _cached(self, name: str, x: Tensor) -> Tensor:
        cache, key = self.hparams.cache, f"{name}.{self.hparams.layer}"
        if self.tokens.has_past:
            x = torch.cat([self.carried[key], x], dim=1)
            x = x[:, -cache.window :] if cache.window else x  # generation adds one token at a time
        if self.batch.use_cache or cache.shared:
            self.carried[key] = x
        return x

    def causal_conv1d(self, name: str, x: Tensor) -> Tensor:
        kernels, key, count = self.tensor(name), f"conv.{self.hparams.layer}", x.shape[1]
        if self.tokens.has_past:
            x = torch.cat([self.carried[key], x], dim=1)
        if self.batch.use_cache:
            self.carried[key] = x[:, max(x.shape[1] - kernels.shape[1] + 1, 0) :].clone()
        return causal_conv1d(x, kernels)[:, -count:]

    def gated_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Padding comes first and has keys of zero, so it leaves the state empty."""
        return self._recurrent(gated_delta_rule, q, k, v, log_decay, beta)

    def ssm_scan(self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Padding gets time steps of zero, so it leaves the state empty."""
        return self._recurrent(ssm_scan, x, dt * (self.tokens.positions != PADDING)[..., None], a, b, c)

    def _recurrent(self, scan: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        key = f"state.{self.hparams.layer}"
        past = self.carried[key] if self.tokens.has_past else None
        output, state = scan(*inputs, past, self.weights.device.widest_float)
        if self.batch.use_cache:
            self.carried[key] = state
        return output

    def mix_experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        expert: Callable[["Ops", Tensor], Tensor],
        weigh_inputs: bool = False,
    ) -> Tensor:
        """Sum each token's `chosen` experts, weighted by `shares`. `expert` sees its part of each tensor.

        With `weigh_inputs`, a share multiplies the expert's input in place of its output.
        """
        used, x = chosen.shape[-1], self.tokens.unpad(x)
        chosen, shares = (self.tokens.unpad(values).flatten() for values in (chosen, shares))
        # The one thing that a layer reads back from a GPU: these counts are the sizes of its matmuls.
        ones = torch.ones_like(chosen)
        counts = chosen.new_zeros(self.hparams.experts).scatter_add_(0, chosen, ones).tolist()
        choices = torch.split(chosen.argsort(stable=True), counts)

        def add(mixed: Tensor, index: int) -> None:
            rows, share = choices[index] // used, shares[choices[index], None]
            inputs = x[rows] * share if weigh_inputs else x[rows]
            output = expert(replace(self, expert=index, tokens=self.tokens.select(rows)), inputs[None])
            mixed.index_add_(0, rows, output.squeeze(0) if weigh_inputs else output.squeeze(0) * share)

        return self.tokens.pad(self.matmuls.sum_experts(torch.zeros_like(x), counts, add))

    def pool(self, x: Tensor, pooling: int | None = None) -> Tensor:
        """Each sequence's embedding, as [batch, 1, hidden size]. The default is the file's pooling.

        Without any, every token's.
        """
        pooling, positions = (
            pooling or self.hparams.count("pooling_type", 0),
            self.tokens.positions[..., None],
        )
        if pooling == PoolingType.MEAN:
            return (x * (positions != PADDING)).sum(1, keepdim=True) / self.tokens.lengths[:, :1, None]
        if pooling == PoolingType.CLS:
            return (x * (positions == 0)).sum(1, keepdim=True)
        return x[:, -1:] if pooling == PoolingType.LAST else x
