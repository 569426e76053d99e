"""Mixtures of experts: stacking them as they stream, and routing tokens to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ggufkit.families.parts.decoder import swiglu
from ggufkit.families.parts.family import Assembly, Stored, Weight
from ggufkit.families.parts.transforms import row_slice, stacked
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.forward.settings import Settings
from ggufkit.sources.config import Config

if TYPE_CHECKING:
    from torch import Tensor

    from ggufkit.forward.ops import Ops


def _experts(
    blocks: tuple[str, ...], names: tuple[str, ...], fused: str, half: int | None = None
) -> Assembly:
    """One tensor for each expert, or transformers 5's single one, which holds gate and up as its two halves."""

    def assemble(stored: Stored, settings: Settings) -> model.Tensor:
        for block in blocks:
            if f"{block}.{fused}" in stored:
                whole = stored.take(f"{block}.{fused}")
                if half is None or len(whole.shape) != 3 or whole.shape[1] % 2:
                    return whole
                rows = whole.shape[1] // 2
                return stacked(
                    [row_slice(whole.part(e), half * rows, rows) for e in range(whole.matrix_count)]
                )
        spellings = [f"{block}.{{e}}.{name}.weight" for block in blocks for name in names]
        spelling = next((name for name in spellings if name.replace("{e}", "0") in stored), spellings[0])
        return stacked([stored.take(spelling.replace("{e}", str(e))) for e in range(settings.experts)])

    return assemble


def expert_weights(*blocks: str) -> dict[str, Weight]:
    """The three stacked matrices. `blocks` are the names that the module holding the experts may have."""
    return {
        "blk.{n}.ffn_gate_exps.weight": Weight(
            _experts(blocks, ("gate_proj", "w1"), "gate_up_proj", 0), "width expert_width experts"
        ),
        "blk.{n}.ffn_up_exps.weight": Weight(
            _experts(blocks, ("up_proj", "w3"), "gate_up_proj", 1), "width expert_width experts"
        ),
        "blk.{n}.ffn_down_exps.weight": Weight(
            _experts(blocks, ("down_proj", "w2"), "down_proj"), "expert_width width experts"
        ),
    }


def router_weight(*names: str) -> dict[str, Weight]:
    def assemble(stored: Stored, settings: Settings) -> model.Tensor:
        return stored.take(next((name for name in names if name in stored), names[0]))

    return {"blk.{n}.ffn_gate_inp.weight": Weight(assemble, "width experts", float32=True)}


def describe_experts(config: Config) -> dict[str, Value]:
    count = config.count("num_experts" if "num_experts" in config else "num_local_experts")
    if (used := config.count("num_experts_per_tok")) > count:
        raise config.unsupported(f"{used} of {count} experts for each token")
    settings = {"expert_count": u32(count), "expert_used_count": u32(used)}
    if "moe_intermediate_size" in config:
        settings["expert_feed_forward_length"] = u32(config.count("moe_intermediate_size"))
    return settings


def route(m: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's best experts, and their shares, which sum to one."""
    scores, chosen = m.linear("ffn_gate_inp", x).topk(m.settings.experts_used)
    return chosen, scores.softmax(-1)


def swiglu_experts(m: Ops, x: Tensor) -> Tensor:
    return m.mix_experts(x, *route(m, x), lambda expert, tokens: swiglu(expert, tokens, "_exps"))


def expert_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + swiglu_experts(m, m.rms_norm("ffn_norm", x))
