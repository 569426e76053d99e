"""Qwen's shared expert, which runs beside the routed ones and has a gate of its own."""

from ggufkit.engine.graph import Ops, Tensor
from ggufkit.engine.hparams import Hparams
from ggufkit.families.layers import decoder, experts, shared_experts
from ggufkit.families.table import Router
from ggufkit.format.metadata import Value, u32
from ggufkit.sources.config import Config

_MODULE = f"{decoder.MLP}.shared_expert"
_SIZE_KEY = "expert_shared_feed_forward_length"

WEIGHTS = {
    "blk.{n}.ffn_gate_inp_shexp.weight": Router(f"{_MODULE}_gate.weight", "hidden_size 1"),
    **shared_experts.shared_weights(_MODULE),
}
SHARED_INPUTS = (
    *experts.SHARED_INPUTS,
    "ffn_gate_inp ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp",
    "ffn_down_shexp",
)


class GatedExpertHparams(Hparams):
    @property
    def shexp_size(self) -> int:
        """The shared expert's intermediate size."""
        return self.count(_SIZE_KEY, 0) or self.intermediate_size


def describe(config: Config) -> dict[str, Value]:
    shared = config.count("shared_expert_intermediate_size")
    return experts.describe_experts(config) | {_SIZE_KEY: u32(shared)}


def output(m: Ops, x: Tensor) -> Tensor:
    return m.linear("ffn_gate_inp_shexp", x).sigmoid() * decoder.glu(m, m.silu, x, "_shexp")
