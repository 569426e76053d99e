"""The gated delta network of Qwen3-Next and Qwen3.5: its tensors, hyperparameters and steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, LayerCache, count_key
from ggufkit.families.layers.transforms import depthwise_kernels
from ggufkit.families.table import Attention, Bias, Convolution, Norm, Parameter
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.format.views import computed, reordered_columns, reordered_rows
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config


class LinearHparams(Hparams):
    """llama.cpp keeps these sizes under the keys that it made for Mamba."""

    conv_kernel = count_key("ssm.conv_kernel")
    state_size = count_key("ssm.state_size")
    key_heads = count_key("ssm.group_count")
    value_heads = count_key("ssm.time_step_rank")

    @property
    def value_dim(self) -> int:
        return self.value_heads * self.state_size

    @property
    def conv_dim(self) -> int:
        """Queries, keys and values together."""
        return 2 * self.key_heads * self.state_size + self.value_dim

    @property
    def recurrent_cache(self) -> LayerCache:
        """The convolution's last inputs, and each head's state."""
        return LayerCache(state=(self.conv_kernel - 1) * self.conv_dim + self.state_size * self.value_dim)


def describe(config: Config) -> dict[str, Value]:
    head_dim = config.count("linear_key_head_dim")
    key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if config.count("linear_value_head_dim") != head_dim:
        raise config.unsupported("a linear_value_head_dim other than linear_key_head_dim")
    if value_heads % key_heads:
        raise config.unsupported(f"{value_heads} value heads over {key_heads} key heads")
    return {
        "ssm.conv_kernel": u32(config.count("linear_conv_kernel_dim")),
        "ssm.state_size": u32(head_dim),
        "ssm.group_count": u32(key_heads),
        "ssm.time_step_rank": u32(value_heads),
        "ssm.inner_size": u32(value_heads * head_dim),
    }


def _value_order(size: int, hparams: LinearHparams) -> np.ndarray:
    """transformers puts a key head's value heads side by side; llama.cpp cycles through the key heads.

    The values are the end of an axis of this size, with a number or a whole vector for each head.
    """
    order = np.arange(size)
    if size in (hparams.value_heads, hparams.value_dim, hparams.conv_dim):
        values = order[-hparams.value_dim :]
        by_key_head = values.reshape(hparams.key_heads, -1, len(values) // hparams.value_heads)
        values[:] = by_key_head.swapaxes(0, 1).ravel()
    return order


def _v_rows(tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    """With the value heads in llama.cpp's order."""
    return reordered_rows(tensor, _value_order(tensor.row_count, hparams))


def _v_columns(tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    return reordered_columns(tensor, _value_order(tensor.row_length, hparams))


def _kernels(tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    return _v_rows(depthwise_kernels(tensor, hparams), hparams)


def _decay_rates(tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    return computed(tensor, lambda logarithms: -np.exp(logarithms))


def _v_decay_rates(tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    return _decay_rates(_v_columns(tensor, hparams), hparams)


def _parts(wanted: slice, tensor: model.Tensor, hparams: LinearHparams) -> model.Tensor:
    """Of a matrix in which each key head has its query, its key, its values and their gates."""
    if tensor.row_count != hparams.conv_dim + hparams.value_dim:
        raise GgufkitError(f"{tensor.name} has {tensor.row_count} rows, which the linear heads do not give.")
    by_key_head = np.arange(tensor.row_count).reshape(hparams.key_heads, -1)
    sizes = hparams.state_size, hparams.state_size, hparams.value_dim // hparams.key_heads
    order = np.concatenate([part.ravel() for part in np.hsplit(by_key_head, np.cumsum(sizes))[wanted]])
    return replace(reordered_rows(tensor, order), shape=(tensor.row_length, len(order)))


_ATTN = "model.layers.{n}.linear_attn"
_QKVZ = f"{_ATTN}.in_proj_qkvz.weight"
# Qwen3-Next's value heads stay grouped by key head, as in transformers.
GROUPED_WEIGHTS = {
    "blk.{n}.attn_qkv.weight": Attention(_QKVZ, "hidden_size conv_dim", partial(_parts, slice(0, 3))),
    "blk.{n}.attn_gate.weight": Attention(_QKVZ, "hidden_size value_dim", partial(_parts, slice(3, 4))),
    "blk.{n}.ssm_ba.weight": Attention(f"{_ATTN}.in_proj_ba.weight", "hidden_size 2*value_heads"),
    "blk.{n}.ssm_conv1d.weight": Convolution(
        f"{_ATTN}.conv1d.weight", "conv_kernel conv_dim", depthwise_kernels, float32=True
    ),
    "blk.{n}.ssm_a": Parameter(f"{_ATTN}.A_log", "value_heads", _decay_rates),
    "blk.{n}.ssm_dt.bias": Bias(f"{_ATTN}.dt_bias", "value_heads"),
    "blk.{n}.ssm_norm.weight": Norm(f"{_ATTN}.norm.weight", "state_size"),
    "blk.{n}.ssm_out.weight": Attention(f"{_ATTN}.out_proj.weight", "value_dim hidden_size"),
}
WEIGHTS = {
    "blk.{n}.attn_qkv.weight": Attention(f"{_ATTN}.in_proj_qkv.weight", "hidden_size conv_dim", _v_rows),
    "blk.{n}.attn_gate.weight": Attention(f"{_ATTN}.in_proj_z.weight", "hidden_size value_dim", _v_rows),
    "blk.{n}.ssm_alpha.weight": Attention(f"{_ATTN}.in_proj_a.weight", "hidden_size value_heads", _v_rows),
    "blk.{n}.ssm_beta.weight": Attention(f"{_ATTN}.in_proj_b.weight", "hidden_size value_heads", _v_rows),
    "blk.{n}.ssm_conv1d.weight": Convolution(
        f"{_ATTN}.conv1d.weight", "conv_kernel conv_dim", _kernels, float32=True
    ),
    "blk.{n}.ssm_a": Parameter(f"{_ATTN}.A_log", "value_heads", _v_decay_rates),
    "blk.{n}.ssm_dt.bias": Bias(f"{_ATTN}.dt_bias", "value_heads", _v_columns),
    "blk.{n}.ssm_norm.weight": Norm(f"{_ATTN}.norm.weight", "state_size"),
    "blk.{n}.ssm_out.weight": Attention(f"{_ATTN}.out_proj.weight", "value_dim hidden_size", _v_columns),
}


def _queries_keys_values(m: Ops, x: Tensor) -> Sequence[Tensor]:
    sizes, mixed = LinearHparams(m.hparams.model), m.linear("attn_qkv", x)
    heads = m.silu(m.causal_conv1d("ssm_conv1d", mixed)).reshape(*x.shape[:2], -1, sizes.state_size)
    return heads.tensor_split([sizes.key_heads, 2 * sizes.key_heads], dim=2)


def _attend(m: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    log_decay = m.softplus(alpha + m.tensor("ssm_dt", ".bias")) * m.tensor("ssm_a", "")
    output = m.rms_norm("ssm_norm", m.gated_delta_rule(q, k, v, log_decay, beta.sigmoid()))
    return m.linear("ssm_out", output.flatten(2) * m.silu(m.linear("attn_gate", x)))


@step("attn_qkv ssm_alpha ssm_beta attn_gate", "ssm_out", residual=True)
def gated_delta_net(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("attn_norm", x)
    q, k, v = _queries_keys_values(m, normed)
    return x + _attend(m, normed, q, k, v, m.linear("ssm_alpha", normed), m.linear("ssm_beta", normed))


@step("attn_qkv ssm_ba attn_gate", "ssm_out", residual=True)
def grouped_delta_net(m: Ops, x: Tensor) -> Tensor:
    """For `GROUPED_WEIGHTS`. Each key head has its value heads' betas, and then their alphas."""
    normed = m.rms_norm("attn_norm", x)
    q, k, v = _queries_keys_values(m, normed)
    by_key_head = m.linear("ssm_ba", normed).reshape(*k.shape[:3], 2, -1)
    beta, alpha = (half.flatten(2) for half in by_key_head.unbind(3))
    q, k = (heads.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for heads in (q, k))
    return x + _attend(m, normed, q, k, v, alpha, beta)
