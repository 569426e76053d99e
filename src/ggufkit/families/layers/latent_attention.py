"""Multi-head latent attention (MLA), in the absorbed form that llama.cpp runs.

Each head's query is taken into the latent space, where all heads share one key. That is also their value.
"""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import LATENT_HEADS, Hparams, LayerCache, count_key
from ggufkit.families.layers.decoder import SELF_ATTN
from ggufkit.families.table import Attention, Norm, PerHead, only
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.format.views import stacked, transposed
from ggufkit.sources.config import Config


class LatentHparams(Hparams):
    q_rank = count_key("attention.q_lora_rank", 0)
    kv_rank = count_key("attention.kv_lora_rank")
    query_dim = count_key("attention.key_length_mla")  # of a head
    value_dim = count_key("attention.value_length_mla")
    rope_dim = count_key("rope.dimension_count")

    @property
    def nope_dim(self) -> int:
        return self.query_dim - self.rope_dim

    @property
    def cache(self) -> LayerCache:
        return LayerCache(self.kv_dim, has_values=False)


def describe(config: Config) -> dict[str, Value]:
    if config.flag("attention_bias", False):
        raise config.unsupported("biases in attention")
    if not config.flag("rope_interleave", True):
        raise config.unsupported("NeoX rope (rope_interleave)")
    rank, rope_dim = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
    return {
        "attention.head_count_kv": u32(1),
        "attention.key_length": u32(rank + rope_dim),
        "attention.value_length": u32(rank),
        "attention.key_length_mla": u32(config.count("qk_nope_head_dim") + rope_dim),
        "attention.value_length_mla": u32(config.count("v_head_dim")),
        "attention.q_lora_rank": u32(int(config.real("q_lora_rank", 0))),
        "attention.kv_lora_rank": u32(rank),
    }


def _of_each_head(tensor: model.Tensor, hparams: LatentHparams, first: int, count: int) -> model.Tensor:
    """The checkpoint has one matrix, with each head's key and then its value."""
    size = hparams.nope_dim + hparams.value_dim
    if tensor.row_count != hparams.heads * size:
        return tensor  # for the check of shapes to report
    return stacked([tensor.rows(start, start + count) for start in range(first, tensor.row_count, size)])


def _keys(tensor: model.Tensor, hparams: LatentHparams) -> model.Tensor:
    return transposed(_of_each_head(tensor, hparams, 0, hparams.nope_dim))


def _values(tensor: model.Tensor, hparams: LatentHparams) -> model.Tensor:
    return _of_each_head(tensor, hparams, hparams.nope_dim, hparams.value_dim)


_FULL_QUERY = {
    "blk.{n}.attn_q.weight": Attention(f"{SELF_ATTN}.q_proj.weight", "hidden_size heads*query_dim")
}
_LOW_RANK_QUERY = {
    "blk.{n}.attn_q_a.weight": Attention(f"{SELF_ATTN}.q_a_proj.weight", "hidden_size q_rank"),
    "blk.{n}.attn_q_a_norm.weight": Norm(f"{SELF_ATTN}.q_a_layernorm.weight", "q_rank"),
    "blk.{n}.attn_q_b.weight": Attention(f"{SELF_ATTN}.q_b_proj.weight", "q_rank heads*query_dim"),
}
WEIGHTS = {
    **only(lambda hparams: not hparams.q_rank, _FULL_QUERY),
    **only(lambda hparams: hparams.q_rank, _LOW_RANK_QUERY),
    "blk.{n}.attn_kv_a_mqa.weight": Attention(f"{SELF_ATTN}.kv_a_proj_with_mqa.weight", "hidden_size kv_dim"),
    "blk.{n}.attn_kv_a_norm.weight": Norm(f"{SELF_ATTN}.kv_a_layernorm.weight", "kv_rank"),
    "blk.{n}.attn_k_b.weight": PerHead(f"{SELF_ATTN}.kv_b_proj.weight", "nope_dim kv_rank heads", _keys),
    "blk.{n}.attn_v_b.weight": PerHead(f"{SELF_ATTN}.kv_b_proj.weight", "kv_rank value_dim heads", _values),
    "blk.{n}.attn_output.weight": Attention(f"{SELF_ATTN}.o_proj.weight", "heads*value_dim hidden_size"),
}


@step("attn_kv_a_mqa attn_q attn_q_a", "attn_q_b", "attn_k_b", "attn_v_b", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    sizes, normed = LatentHparams(m.hparams.model), m.rms_norm("attn_norm", x)
    latent, k_pe = m.linear("attn_kv_a_mqa", normed)[:, :, None].tensor_split([sizes.kv_rank], dim=-1)
    if sizes.q_rank:
        q = m.linear("attn_q_b", m.rms_norm("attn_q_a_norm", m.linear("attn_q_a", normed)))
    else:
        q = m.linear("attn_q", normed)
    q_nope, q_pe = q.reshape(*x.shape[:2], sizes.heads, -1).tensor_split([sizes.nope_dim], dim=-1)
    q_pe, k_pe = m.rope("interleaved", q_pe, k_pe)
    k = m.concat(m.rms_norm("attn_kv_a_norm", latent), k_pe)
    attend, outputs = m.attention_to(k), []
    for first in range(0, sizes.heads, LATENT_HEADS):
        heads = slice(first, first + LATENT_HEADS)
        mixed = attend(m.concat(m.per_head("attn_k_b", q_nope[:, :, heads], first), q_pe[:, :, heads]))
        outputs.append(m.per_head("attn_v_b", mixed[..., : sizes.kv_rank], first).flatten(2))
    return x + m.linear("attn_output", m.concat(*outputs))
