"""The Mamba-2 layer of hybrid models: its tensors, hyperparameters and step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, LayerCache, count_key
from ggufkit.families.layers.transforms import depthwise_kernels
from ggufkit.families.spec import Description, Stored
from ggufkit.families.table import Attention, Bias, Convolution, Norm, Parameter, Table, only
from ggufkit.format import model
from ggufkit.format.metadata import ValueType, numbers, u32
from ggufkit.format.views import computed, reshaped
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config

MAMBA, ATTENTION = "mamba", "attention"
_NEWER_KINDS = {"linear_attention": MAMBA, "full_attention": ATTENTION}  # transformers 5's names
_CONV_BIAS = "blk.{n}.ssm_conv1d.bias"
_NO_LIMIT = 1e9  # strict JSON has no infinity, so some configs give a large number


class MambaHparams(Hparams):
    conv_kernel = count_key("ssm.conv_kernel")
    inner_size = count_key("ssm.inner_size")
    state_size = count_key("ssm.state_size")
    ssm_groups = count_key("ssm.group_count")
    ssm_heads = count_key("ssm.time_step_rank")

    @property
    def is_mamba(self) -> bool:
        return self.count("attention.head_count_kv", self.heads) == 0

    @property
    def group_size(self) -> int:
        return self.inner_size // self.ssm_groups

    @property
    def conv_dim(self) -> int:
        """x, B and C together."""
        return self.inner_size + 2 * self.ssm_groups * self.state_size

    @property
    def projected_dim(self) -> int:
        """The gate, the convolution's input and the time steps."""
        return self.inner_size + self.conv_dim + self.ssm_heads

    @property
    def cache(self) -> LayerCache:
        """The convolution's last inputs, and each head's state."""
        if not self.is_mamba:
            return super().cache
        return LayerCache(state=(self.conv_kernel - 1) * self.conv_dim + self.state_size * self.inner_size)


def layer_kinds(config: Config, field: str) -> list[str]:
    return [_NEWER_KINDS.get(kind, kind) for kind in config.texts(field)]


def _limits_time_steps(config: Config) -> bool:
    """transformers 5 writes infinity as an object, and other tools as a string or a null."""
    if (limits := config.fields.get("time_step_limit")) is None:
        return False
    if not isinstance(limits, list) or len(limits) != 2:
        raise GgufkitError(f"{config.path} gives time_step_limit as {limits!r}, where a pair is needed.")
    least, most = limits
    return bool(least) or (isinstance(most, int | float) and most < _NO_LIMIT)


def describe(config: Config, description: Description, kinds: Sequence[str], inner_size: int) -> Description:
    """Adds the Mamba layers to the description of the others. The fields have Granite's names."""
    heads, groups = config.count("mamba_n_heads"), config.count("mamba_n_groups")
    kernel, state_size = config.count("mamba_d_conv"), config.count("mamba_d_state")
    if not {MAMBA, ATTENTION} <= set(kinds):  # llama.cpp aborts on this and the next
        raise config.unsupported("a model without both Mamba and attention layers")
    if inner_size % heads or inner_size % state_size or heads % groups:
        raise config.unsupported(
            f"Mamba layers of {inner_size} channels in {heads} heads and {groups} groups, "
            f"with a state size of {state_size}"
        )
    if config.flag("mamba_proj_bias", False):
        raise config.unsupported("biases in the Mamba layers' projections")
    if _limits_time_steps(config):
        raise config.unsupported("a time_step_limit")
    kv_heads = description.hparams["attention.head_count_kv"].data
    description |= {
        "attention.head_count_kv": numbers(ValueType.INT32, [kv_heads * (k == ATTENTION) for k in kinds]),
        "ssm.conv_kernel": u32(kernel),
        "ssm.inner_size": u32(inner_size),
        "ssm.state_size": u32(state_size),
        "ssm.group_count": u32(groups),
        "ssm.time_step_rank": u32(heads),
    }
    if config.flag("mamba_conv_bias", False):
        return description
    zeros = np.zeros(inner_size + 2 * groups * state_size)  # llama.cpp needs the tensor
    biases = (model.array_tensor(_CONV_BIAS.format(n=n), zeros) for n, k in enumerate(kinds) if k == MAMBA)
    return replace(description, tensors=(*description.tensors, *biases))


def _in_rows(tensor: model.Tensor, length: int, count: int) -> model.Tensor:
    """A vector of another size stays as it is, for the check of shapes to report."""
    return reshaped(tensor, (length, count)) if tensor.shape == (length * count,) else tensor


def _by_head(tensor: model.Tensor, hparams: MambaHparams) -> model.Tensor:
    return _in_rows(tensor, 1, hparams.ssm_heads)


def _by_group(tensor: model.Tensor, hparams: MambaHparams) -> model.Tensor:
    return _in_rows(tensor, hparams.group_size, hparams.ssm_groups)


def _decay_rates(tensor: model.Tensor, hparams: MambaHparams) -> model.Tensor:
    return computed(_by_head(tensor, hparams), lambda logarithms: -np.exp(logarithms))


def weights(module: str) -> Table:
    def conv_bias(stored: Stored, hparams: Hparams) -> model.Tensor:
        zeros = hparams.model.tensors.get(_CONV_BIAS.format(n=hparams.layer))
        return zeros or stored.take(f"{module}.conv1d.bias")

    conv = f"{module}.conv1d.weight"
    table = {
        "blk.{n}.ssm_in.weight": Attention(f"{module}.in_proj.weight", "hidden_size projected_dim"),
        "blk.{n}.ssm_conv1d.weight": Convolution(conv, "conv_kernel conv_dim", depthwise_kernels),
        _CONV_BIAS: Bias(conv_bias, "conv_dim"),
        "blk.{n}.ssm_dt.bias": Bias(f"{module}.dt_bias", "ssm_heads"),
        "blk.{n}.ssm_a": Parameter(f"{module}.A_log", "1 ssm_heads", _decay_rates),
        "blk.{n}.ssm_d": Parameter(f"{module}.D", "1 ssm_heads", _by_head),
        "blk.{n}.ssm_norm.weight": Norm(f"{module}.norm.weight", "group_size ssm_groups", _by_group),
        "blk.{n}.ssm_out.weight": Attention(f"{module}.out_proj.weight", "inner_size hidden_size"),
    }
    return only(lambda layer: layer.is_mamba, table)


@step("ssm_in", "ssm_out", residual=True)
def mixer(m: Ops, x: Tensor) -> Tensor:
    """The gate comes before the norm, which takes each group by itself."""
    sizes, tokens = MambaHparams(m.hparams.model), x.shape[:2]
    projected = m.linear("ssm_in", m.rms_norm("attn_norm", x))
    gate, mixed, dt = projected.tensor_split([sizes.inner_size, -sizes.ssm_heads], dim=-1)
    mixed = m.silu(m.add_bias("ssm_conv1d", m.causal_conv1d("ssm_conv1d", mixed)))
    heads = mixed[..., : sizes.inner_size].reshape(*tokens, sizes.ssm_heads, -1)
    b, c = mixed[..., sizes.inner_size :].reshape(*tokens, -1, sizes.state_size).chunk(2, dim=2)
    y = m.ssm_scan(heads, m.softplus(m.add_bias("ssm_dt", dt)), m.tensor("ssm_a", ""), b, c)
    gated = y.addcmul(heads, m.tensor("ssm_d", "")).flatten(2) * m.silu(gate)
    normed = m.rms_norm("ssm_norm", gated.reshape(*tokens, sizes.ssm_groups, -1))
    return m.add_residual(x, m.linear("ssm_out", normed.flatten(2)))
