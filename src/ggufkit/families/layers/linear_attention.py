"""Qwen3.5's linear-attention layer, a gated delta network: its tensors, hyperparameters and step."""

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, LayerCache, count_key
from ggufkit.families.layers.transforms import depthwise_kernels
from ggufkit.families.table import Attention, Bias, Convolution, Norm, Parameter
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.format.views import computed, reordered_columns, reordered_rows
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
    return computed(_v_columns(tensor, hparams), lambda logarithms: -np.exp(logarithms))


_ATTN = "model.layers.{n}.linear_attn"
WEIGHTS = {
    "blk.{n}.attn_qkv.weight": Attention(f"{_ATTN}.in_proj_qkv.weight", "hidden_size conv_dim", _v_rows),
    "blk.{n}.attn_gate.weight": Attention(f"{_ATTN}.in_proj_z.weight", "hidden_size value_dim", _v_rows),
    "blk.{n}.ssm_alpha.weight": Attention(f"{_ATTN}.in_proj_a.weight", "hidden_size value_heads", _v_rows),
    "blk.{n}.ssm_beta.weight": Attention(f"{_ATTN}.in_proj_b.weight", "hidden_size value_heads", _v_rows),
    "blk.{n}.ssm_conv1d.weight": Convolution(
        f"{_ATTN}.conv1d.weight", "conv_kernel conv_dim", _kernels, float32=True
    ),
    "blk.{n}.ssm_a": Parameter(f"{_ATTN}.A_log", "value_heads", _decay_rates),
    "blk.{n}.ssm_dt.bias": Bias(f"{_ATTN}.dt_bias", "value_heads", _v_columns),
    "blk.{n}.ssm_norm.weight": Norm(f"{_ATTN}.norm.weight", "state_size"),
    "blk.{n}.ssm_out.weight": Attention(f"{_ATTN}.out_proj.weight", "value_dim hidden_size", _v_columns),
}


@step("attn_qkv ssm_alpha ssm_beta attn_gate", "ssm_out", residual=True)
def gated_delta_net(m: Ops, x: Tensor) -> Tensor:
    sizes, normed = LinearHparams(m.hparams.model), m.rms_norm("attn_norm", x)
    mixed = m.silu(m.causal_conv1d("ssm_conv1d", m.linear("attn_qkv", normed)))
    heads = mixed.reshape(*x.shape[:2], -1, sizes.state_size)
    q, k, v = heads.tensor_split([sizes.key_heads, 2 * sizes.key_heads], dim=2)
    dt = m.softplus(m.linear("ssm_alpha", normed) + m.tensor("ssm_dt", ".bias"))
    output = m.gated_delta_rule(q, k, v, dt * m.tensor("ssm_a", ""), m.linear("ssm_beta", normed).sigmoid())
    gated = m.rms_norm("ssm_norm", output).flatten(2) * m.silu(m.linear("attn_gate", normed))
    return x + m.linear("ssm_out", gated)
