"""The MIL programs of the embeddings, a chunk and the head, in the operations and layouts of ANEMLL's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufkit.coreml.decoder import EMBEDDING, HEAD
from ggufkit.coreml.layout import LONGEST_AXIS, Meta
from ggufkit.coreml.overflow import Scaling
from ggufkit.coreml.palette import GROUP, Palettized
from ggufkit.engine.device import CPU
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.rope import rotations
from ggufkit.engine.weights import load
from ggufkit.format.model import TensorType
from ggufkit.quantize.codecs.encoding import check_range

Var = Any  # a value in a MIL program
_NEVER = -30000  # the logit of a padding row
_READ_WEIGHTS = 1 << 20


def equal_slices(length: int, count: int) -> list[slice]:
    """Of whole groups, so the last may pass the end."""
    size = GROUP * -(-length // (GROUP * count))
    return [slice(index * size, (index + 1) * size) for index in range(count)]


def _slice(mb: Any, x: Var, begin: Sequence[int], end: Sequence[int]) -> Var:
    is_whole = [stop == length for stop, length in zip(end, x.shape, strict=True)]
    return mb.slice_by_index(x=x, begin=begin, end=end, end_mask=is_whole)


@dataclass(frozen=True)
class Programs:
    """Activations are [1, tokens, hidden size], but [1, channels, 1, tokens] for the convolutions."""

    ct: Any  # coremltools
    hparams: Hparams
    meta: Meta
    scaling: Scaling
    palette: Callable[[str], Palettized]

    @property
    def mb(self) -> Any:
        return self.ct.converters.mil.Builder

    def embeddings(self) -> Any:
        def forward(input_ids: Var) -> Var:
            table = self.mb.const(val=self._halves(EMBEDDING), name="token_embd_weight")
            return self.mb.gather(x=table, indices=input_ids, axis=0, name="hidden_states")

        return self._program(forward, self._input("int32", 1, self.ct.converters.mil.mil.get_new_symbol()))

    def head(self) -> Any:
        """Slices are equal, because a runner may count a token's id by the length of the first."""
        (tables, codes), slices = self.palette(HEAD), equal_slices(self._rows(HEAD), self.meta.split_lm_head)
        padded = slices[-1].stop
        bias = np.where(np.arange(padded) < len(codes), 0, _NEVER).astype(np.float16)
        tables = np.pad(tables, ((0, padded // GROUP - len(tables)), (0, 0)))
        whole = Palettized(tables, np.pad(codes, ((0, padded - len(codes)), (0, 0))))

        def forward(hidden_states: Var) -> list[Var]:
            x = self._to_channels(hidden_states)
            parts = (
                self._conv(x, HEAD, whole, rows, bias=bias if bias[rows].any() else None) for rows in slices
            )
            return [self._to_tokens(part, name=f"logits{number}") for number, part in enumerate(parts, 1)]

        return self._program(forward, self._input("fp16", 1, 1, self.hparams.hidden_size))

    def chunk(self, layers: range, tokens: int) -> Any:
        """Every chunk declares the whole model's cache: all keys, and then all values."""
        mb, hparams, context = self.mb, self.hparams, self.meta.context_length

        def forward(
            hidden_states: Var, position_ids: Var, causal_mask: Var, current_pos: Var, kv_cache: Var
        ) -> Var:
            x, turns = hidden_states, self._turns(position_ids)
            cache = _Cache(
                mb, kv_cache, mb.read_state(input=kv_cache), current_pos, mb.add(x=current_pos, y=tokens)
            )
            for layer in layers:
                x = mb.add(x=x, y=self._attention(x, layer, turns, causal_mask, cache))
                x = mb.add(x=x, y=self._feed_forward(x, f"blk.{layer}."))
            if layers.stop == hparams.layers:
                if tokens > 1:  # nothing reads a prefill's output, so ANEMLL's last chunk gives one token
                    x = _slice(mb, x, [0, tokens - 1, 0], x.shape)
                x = self._residual_norm(x, "output_norm")
            x.set_name("output_hidden_states")
            return x

        shape = 2 * hparams.layers, hparams.kv_heads, context, hparams.head_dim
        return self._program(
            forward,
            self._input("fp16", 1, tokens, hparams.hidden_size),
            self._input("int32", tokens),
            self._input("fp16", 1, 1, tokens, context),
            self._input("int32", 1),
            mb.StateTensorSpec(shape, dtype=self._type("fp16")),
        )

    def _attention(self, x: Var, layer: int, turns: list[Var], mask: Var, cache: "_Cache") -> Var:
        mb, hparams, prefix, tokens = self.mb, self.hparams, f"blk.{layer}.", x.shape[1]
        x = self._to_channels(self._residual_norm(x, f"{prefix}attn_norm"))

        def heads(name: str) -> Var:
            """[1, heads, tokens, head dim]"""
            split = mb.reshape(x=self._linear(x, prefix + name), shape=[1, -1, hparams.head_dim, tokens])
            y = mb.transpose(x=split, perm=[0, 1, 3, 2])
            if f"{prefix}{name}_norm.weight" in hparams.model.tensors:
                y = self._rms_norm(y, f"{prefix}{name}_norm", Scaling().epsilon(hparams.rms_epsilon))
            return y if name == "attn_v" else self._rope(y, *turns)

        def for_each_head(cached: Var) -> Var:
            if (repeats := hparams.heads // hparams.kv_heads) == 1:
                return cached
            groups = mb.reshape(x=cached, shape=[hparams.kv_heads, 1, *cached.shape[2:]])
            return mb.reshape(x=mb.tile(x=groups, reps=[1, repeats, 1, 1]), shape=[1, -1, *cached.shape[2:]])

        q, k, v = map(heads, ("attn_q", "attn_k", "attn_v"))
        keys, values = cache.write(layer, k), cache.write(hparams.layers + layer, v)
        q = mb.mul(x=q, y=np.float16(hparams.attention_scale))  # before the product, which could overflow
        scores = mb.add(x=mb.matmul(x=q, y=for_each_head(keys), transpose_y=True), y=mask)
        mixed = mb.matmul(x=mb.softmax(x=scores, axis=-1), y=for_each_head(values))
        mixed = mb.reshape(x=mb.transpose(x=mixed, perm=[0, 1, 3, 2]), shape=[1, -1, 1, tokens])
        return self._to_tokens(self._linear(mixed, f"{prefix}attn_output"))

    def _feed_forward(self, x: Var, prefix: str) -> Var:
        mb, size = self.mb, self.hparams.intermediate_size
        x, slices = (
            self._to_channels(self._residual_norm(x, f"{prefix}ffn_norm")),
            equal_slices(size, -(-size // LONGEST_AXIS)),
        )
        gates, ups = (
            [self._linear(x, prefix + name, rows) for rows in slices] for name in ("ffn_gate", "ffn_up")
        )
        parts = (
            self._linear(mb.mul(x=mb.silu(x=gate), y=up), f"{prefix}ffn_down", columns=columns)
            for gate, up, columns in zip(gates, ups, slices, strict=True)
        )
        return self._to_tokens(reduce(lambda total, part: mb.add(x=total, y=part), parts))

    def _turns(self, positions: Var) -> list[Var]:
        """The cosines and sines of those positions."""
        stored = self.hparams.model.tensors.get("rope_freqs.weight")
        table = rotations(
            self.hparams.rope, self.meta.context_length, load(stored)[0] if stored else None, CPU
        )
        rows = (
            self.mb.gather(x=part.half().numpy(), indices=positions, axis=0)
            for part in (table.real, table.imag)
        )
        return [self.mb.reshape(x=each, shape=[1, 1, *each.shape]) for each in rows]

    def _rope(self, x: Var, cos: Var, sin: Var) -> Var:
        mb, (first, second) = self.mb, (self._half(x, index) for index in range(2))
        turned = (
            mb.sub(x=mb.mul(x=first, y=cos), y=mb.mul(x=second, y=sin)),
            mb.add(x=mb.mul(x=second, y=cos), y=mb.mul(x=first, y=sin)),
        )
        return mb.concat(values=turned, axis=-1)

    def _half(self, x: Var, index: int) -> Var:
        *outer, length = x.shape
        begin = [0] * len(outer) + [index * length // 2]
        return _slice(self.mb, x, begin, [*outer, (index + 1) * length // 2])

    def _residual_norm(self, x: Var, name: str) -> Var:
        return self._rms_norm(x, name, self.scaling.epsilon(self.hparams.rms_epsilon))

    def _rms_norm(self, x: Var, name: str, epsilon: np.float16) -> Var:
        """x beside −x has a mean of zero, so its LayerNorm is the RMSNorm, with no square in float16."""
        mb = self.mb
        both = mb.concat(values=[x, mb.mul(x=x, y=np.float16(-1))], axis=-1)
        normed = self._half(mb.layer_norm(x=both, axes=[-1], epsilon=epsilon), 0)
        return mb.mul(x=normed, y=self._halves(f"{name}.weight")[0])

    def _to_channels(self, x: Var) -> Var:
        return self.mb.expand_dims(x=self.mb.transpose(x=x, perm=[0, 2, 1]), axes=[2])

    def _to_tokens(self, x: Var, **name: str) -> Var:
        return self.mb.transpose(x=self.mb.squeeze(x=x, axes=[2]), perm=[0, 2, 1], **name)

    def _linear(
        self, x: Var, name: str, rows: slice = slice(0, None), columns: slice = slice(0, None)
    ) -> Var:
        has_bias = f"{name}.bias" in self.hparams.model.tensors and not columns.start
        bias = self._halves(f"{name}.bias")[0] if has_bias else None
        return self._conv(x, f"{name}.weight", self.palette(f"{name}.weight"), rows, columns, bias)

    def _conv(
        self,
        x: Var,
        name: str,
        matrix: Palettized,
        rows: slice,
        columns: slice = slice(0, None),
        bias: NDArray[np.float16] | None = None,
    ) -> Var:
        codes = matrix.codes[rows, columns]
        tables = self._scaled(name, matrix.tables[rows.start // GROUP :][: len(codes) // GROUP])
        bits = tables.shape[1].bit_length() - 1
        indices = codes.astype(
            self.ct.converters.mil.mil.types.nptype_from_builtin(self._type(f"uint{bits}"))
        )
        weight = self.mb.constexpr_lut_to_dense(
            indices=indices[:, :, None, None],
            lut=tables[:, None, None, None, :, None],
            name=f"{name.replace('.', '_')}_{rows.start + columns.start}",
        )
        return self.mb.conv(x=x, weight=weight, **({} if bias is None else {"bias": bias[rows]}))

    def _halves(self, name: str) -> NDArray[np.float16]:
        tensor = self.hparams.model.tensors[name]
        pieces = (
            load(tensor.rows(*rows), torch.float32).numpy() for rows in tensor.row_ranges(_READ_WEIGHTS)
        )
        return np.concatenate([self._scaled(name, piece) for piece in pieces])

    def _scaled(self, name: str, values: NDArray[np.floating]) -> NDArray[np.float16]:
        scaled = values.astype(np.float32) * np.float32(self.scaling.of(name))
        check_range(name, float(np.abs(scaled).max()), TensorType.F16)
        return scaled.astype(np.float16)

    def _rows(self, name: str) -> int:
        return self.hparams.model.tensors[name].row_count

    def _type(self, name: str) -> Any:
        return self.ct.converters.mil.mil.types.string_to_builtin(name)

    def _input(self, kind: str, *shape: Any) -> Any:
        return self.mb.TensorSpec(shape, dtype=self._type(kind))

    def _program(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        return self.mb.program(input_specs=inputs, opset_version=self.ct.target.iOS18)(forward)


@dataclass
class _Cache:
    """Each write starts from the result of the last. Two reads of a state could be merged across a write."""

    mb: Any
    state: Var
    latest: Var
    start: Var
    stop: Var

    def write(self, index: int, new: Var) -> Var:
        """Gives that layer's keys or values at all positions."""
        mb, (_, heads, context, size) = self.mb, self.latest.shape
        begin = mb.concat(values=[[index], [0], self.start, [0]], axis=0)
        end = mb.concat(values=[[index + 1], [heads], self.stop, [size]], axis=0)
        masks = {name: [False] * 4 for name in ("begin_mask", "end_mask", "squeeze_mask")}
        updated = mb.slice_update(x=self.latest, update=new, begin=begin, end=end, stride=[1] * 4, **masks)
        self.latest = mb.coreml_update_state(state=self.state, value=updated)
        return _slice(mb, self.latest, [index, 0, 0, 0], [index + 1, heads, context, size])
