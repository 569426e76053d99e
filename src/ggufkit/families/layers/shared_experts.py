"""DeepSeekMoE, which many families follow: dense layers first, then routed experts beside shared ones."""

from gguf import ExpertGatingFuncType as Gating

from ggufkit.engine.graph import Ops, Step, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.layers import decoder, experts
from ggufkit.families.spec import Assembly
from ggufkit.families.table import Bias, FeedForward, Table, only
from ggufkit.format.metadata import Value, boolean, f32, u32
from ggufkit.sources.config import Config


class RoutedHparams(experts.FusableHparams):
    dense_layers = count_key("leading_dense_block_count", 0)
    groups = count_key("expert_group_count", 0)
    groups_used = count_key("expert_group_used_count", 0)
    gating = count_key("expert_gating_func", Gating.SIGMOID)
    shared_experts = count_key("expert_shared_count", 0)

    @property
    def is_dense(self) -> bool:
        return self.layer < self.dense_layers or not self.experts

    @property
    def normalises_shares(self) -> bool:
        return self.model.metadata.scalar(self.key("expert_weights_norm"), bool, False)

    @property
    def shexp_size(self) -> int:
        """The intermediate size of the shared experts together."""
        return self.count("expert_shared_feed_forward_length", 0) or self.expert_size * self.shared_experts


def shared_weights(module: str) -> Table:
    return {
        "blk.{n}.ffn_gate_shexp.weight": FeedForward(f"{module}.gate_proj.weight", "hidden_size shexp_size"),
        "blk.{n}.ffn_up_shexp.weight": FeedForward(f"{module}.up_proj.weight", "hidden_size shexp_size"),
        "blk.{n}.ffn_down_shexp.weight": FeedForward(f"{module}.down_proj.weight", "shexp_size hidden_size"),
    }


def selection_bias(name: str | Assembly, optional: bool = True) -> Table:
    """It decides which experts are chosen, and not their shares."""
    return {"blk.{n}.exp_probs_b.bias": Bias(name, "experts", optional=optional)}


_MIXTURE = {
    **experts.router_weight(f"{decoder.MLP}.gate.weight"),
    **selection_bias(f"{decoder.MLP}.gate.e_score_correction_bias"),
    **experts.fusable_expert_weights(f"{decoder.MLP}.experts"),
    **only(lambda layer: layer.shexp_size, shared_weights(f"{decoder.MLP}.shared_experts")),
}
WEIGHTS = {
    **only(lambda layer: layer.is_dense, decoder.FEED_FORWARD),
    **only(lambda layer: not layer.is_dense, _MIXTURE),
}


def leading_dense_layers(config: Config) -> int:
    kinds = config.texts("mlp_layer_types")
    dense = kinds.count("dense") if kinds else int(config.real("first_k_dense_replace", 0))
    if "dense" in kinds[dense:] or config.real("moe_layer_freq", 1) != 1:
        raise config.unsupported("dense layers between those with experts")
    return dense


def describe_routing(config: Config, gating: Gating = Gating.SIGMOID) -> dict[str, Value]:
    hparams = experts.describe_experts(config) | {
        "expert_gating_func": u32(gating),
        "expert_weights_norm": boolean(config.flag("norm_topk_prob", False)),
        "expert_weights_scale": f32(config.real("routed_scaling_factor", 1.0)),
    }
    groups = config.count("n_group", 1)
    if (used := config.count("topk_group", groups)) < groups:
        size, rest = divmod(hparams["expert_count"].data, groups)
        if rest or size < 2:
            raise config.unsupported(f"{groups} groups of experts (n_group)")
        hparams |= {"expert_group_count": u32(groups), "expert_group_used_count": u32(used)}
    return hparams


def describe(config: Config, gating: Gating = Gating.SIGMOID) -> dict[str, Value]:
    return describe_routing(config, gating) | {
        "leading_dense_block_count": u32(leading_dense_layers(config)),
        "expert_shared_count": u32(int(config.real("n_shared_experts", 0))),
    }


def route(m: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares. A group is as good as its two best experts."""
    layer, logits = m.hparams, m.linear("ffn_gate_inp", x)
    assert isinstance(layer, RoutedHparams)
    scores = logits.sigmoid() if layer.gating == Gating.SIGMOID else logits.softmax(-1)
    ranked = m.add_bias("exp_probs_b", scores.detach())
    if layer.groups > 1:
        grouped = ranked.reshape(*x.shape[:2], layer.groups, -1)
        worst = grouped.topk(2).values.sum(-1).topk(layer.groups - layer.groups_used, largest=False).indices
        ranked = grouped.scatter(2, worst[..., None].expand(-1, -1, -1, grouped.shape[-1]), -1e30).flatten(2)
    chosen = ranked.topk(layer.experts_used).indices
    shares = scores.gather(-1, chosen)
    if layer.normalises_shares:
        shares = shares / shares.sum(-1, keepdim=True).clamp(min=1e-20)
    return chosen, shares * (layer.real("expert_weights_scale", 0.0) or 1.0)


SHARED_INPUTS = (*experts.SHARED_INPUTS, "ffn_gate_inp ffn_gate_shexp ffn_up_shexp", "ffn_down_shexp")


def mixture(m: Ops, x: Tensor) -> Tensor:
    routed = experts.mix(m, x, *route(m, x), lambda gate, up: m.silu(gate) * up)
    return routed + decoder.glu(m, m.silu, x, "_shexp") if m.has("ffn_up_shexp") else routed


def feed_forward_steps(norm: str = "ffn_norm") -> tuple[Step, Step]:
    """For the dense layers, and for the others."""

    @step("ffn_gate ffn_up", "ffn_down", residual=True)
    def dense(m: Ops, x: Tensor) -> Tensor:
        return x + decoder.glu(m, m.silu, m.rms_norm(norm, x))

    @step(*SHARED_INPUTS)
    def routed(m: Ops, x: Tensor) -> Tensor:
        return x + mixture(m, m.rms_norm(norm, x))

    return dense.only(lambda layer: layer.is_dense), routed.only(lambda layer: not layer.is_dense)
