"""Mixtures of experts: stacking them as they stream, and routing tokens to them."""

from collections.abc import Callable
from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.spec import Assembly, Stored
from ggufkit.families.table import Experts, Router, Table, first_of
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.format.views import joined, stacked, transposed
from ggufkit.sources.config import Config


def _experts(
    blocks: tuple[str, ...], names: str, fused: str, half: int | None = None, input_first: bool = False
) -> Assembly:
    """One tensor for each expert, or transformers 5's single one, with gate and up as its two halves."""

    def assemble(stored: Stored, hparams: Hparams) -> model.Tensor:
        for block in blocks:
            if f"{block}.{fused}" in stored:
                whole = stored.take(f"{block}.{fused}")
                whole = transposed(whole) if input_first else whole
                if half is None or len(whole.shape) != 3 or whole.shape[1] % 2:
                    return whole
                rows = whole.shape[1] // 2
                return stacked(
                    [whole.part(e).rows(half * rows, (half + 1) * rows) for e in range(whole.matrix_count)]
                )
        spellings = [f"{block}.{{e}}.{name}.weight" for block in blocks for name in names.split()]
        spelling = next((name for name in spellings if name.replace("{e}", "0") in stored), spellings[0])
        return stacked([stored.take(spelling.replace("{e}", str(e))) for e in range(hparams.experts)])

    return assemble


def expert_weights(*blocks: str, input_first: bool = False) -> Table:
    """The three stacked matrices. `blocks` are the names that the module holding the experts may have.

    `input_first` says that its fused tensors are [expert, input, output].
    """
    gate = _experts(blocks, "gate_proj w1", "gate_up_proj", 0, input_first)
    up = _experts(blocks, "up_proj w3", "gate_up_proj", 1, input_first)
    down = _experts(blocks, "down_proj w2", "down_proj", None, input_first)
    return {
        "blk.{n}.ffn_gate_exps.weight": Experts(gate, "hidden_size expert_size experts"),
        "blk.{n}.ffn_up_exps.weight": Experts(up, "hidden_size expert_size experts"),
        "blk.{n}.ffn_down_exps.weight": Experts(down, "expert_size hidden_size experts"),
    }


def ungated_expert_weights(block: str, size: str) -> Table:
    """For experts of two matrices. `size` is that of their inputs and outputs."""
    up, down = (_experts((block,), name, name) for name in ("up_proj", "down_proj"))
    return {
        "blk.{n}.ffn_up_exps.weight": Experts(up, f"{size} expert_size experts"),
        "blk.{n}.ffn_down_exps.weight": Experts(down, f"expert_size {size} experts"),
    }


class FusableHparams(Hparams):
    """For the families whose files may hold each expert's gate and up as one matrix."""

    fused_by_default = False  # which is what llama.cpp's converter writes

    def holds(self, name: str) -> bool:
        """Whether the file has this layer's tensor. While a checkpoint is being mapped, it has none."""
        return f"blk.{self.layer}.{name}.weight" in self.model.tensors

    @property
    def is_fused(self) -> bool:
        return self.holds("ffn_gate_up_exps") or (self.fused_by_default and not self.holds("ffn_gate_exps"))


def fusable_expert_weights(block: str) -> Table:
    """As `expert_weights`, for a family with `FusableHparams`."""
    table = expert_weights(block)

    def assemble(stored: Stored, hparams: Hparams) -> model.Tensor:
        if f"{block}.gate_up_proj" in stored:
            return stored.take(f"{block}.gate_up_proj")
        names = (f"{block}.{e}.{half}_proj.weight" for e in range(hparams.experts) for half in ("gate", "up"))
        parts = [stored.take(name) for name in names]
        return joined(parts, (parts[0].row_length, 2 * parts[0].row_count, hparams.experts))

    for name in ("blk.{n}.ffn_gate_exps.weight", "blk.{n}.ffn_up_exps.weight"):
        table[name] = replace(table[name], when=lambda hparams: not hparams.is_fused)
    fused = Experts(assemble, "hidden_size 2*expert_size experts", when=lambda hparams: hparams.is_fused)
    return {"blk.{n}.ffn_gate_up_exps.weight": fused} | table


def router_weight(*names: str) -> Table:
    return {"blk.{n}.ffn_gate_inp.weight": Router(first_of(*names), "hidden_size experts")}


def describe_experts(config: Config, used_field: str = "num_experts_per_tok") -> dict[str, Value]:
    count = config.count(
        next((name for name in ("n_routed_experts", "num_experts") if name in config), "num_local_experts")
    )
    if (used := config.count(used_field)) > count:
        raise config.unsupported(f"{used} of {count} experts for each token")
    hparams = {"expert_count": u32(count), "expert_used_count": u32(used)}
    if "moe_intermediate_size" in config:
        hparams["expert_feed_forward_length"] = u32(config.count("moe_intermediate_size"))
    return hparams


SHARED_INPUTS = ("ffn_gate_up_exps ffn_gate_exps ffn_up_exps", "ffn_down_exps")


def route(m: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's best experts, and their shares, which sum to one."""
    scores, chosen = m.linear("ffn_gate_inp", x).topk(m.hparams.experts_used)
    return chosen, scores.softmax(-1)


def mix(m: Ops, x: Tensor, chosen: Tensor, shares: Tensor, glu: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The chosen experts' weighted sum. `glu` joins the outputs of an expert's gate and up matrices."""

    def run_expert(expert: Ops, x: Tensor) -> Tensor:
        if expert.has("ffn_gate_up_exps"):
            gate, up = expert.linear("ffn_gate_up_exps", x).chunk(2, dim=-1)
        else:
            gate, up = expert.linear("ffn_gate_exps", x), expert.linear("ffn_up_exps", x)
        return expert.linear("ffn_down_exps", glu(gate, up))

    return m.mix_experts(x, chosen, shares, run_expert)


def swiglu_experts(m: Ops, x: Tensor) -> Tensor:
    return mix(m, x, *route(m, x), lambda gate, up: m.silu(gate) * up)


@step("ffn_gate_inp", *SHARED_INPUTS)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + swiglu_experts(m, m.rms_norm("ffn_norm", x))
