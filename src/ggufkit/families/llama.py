"""Llama 1 to 3, SmolLM2, Mistral and Mixtral."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.config.windows import sliding_layers
from ggufkit.families.layers import decoder, experts
from ggufkit.families.layers.decoder import MLP, SELF_ATTN
from ggufkit.families.layers.transforms import permute_qk
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, biases
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

ATTENTION = decoder.ATTENTION | {
    "blk.{n}.attn_q.weight": Attention(f"{SELF_ATTN}.q_proj.weight", "hidden_size q_dim", permute_qk),
    "blk.{n}.attn_k.weight": Attention(f"{SELF_ATTN}.k_proj.weight", "hidden_size kv_dim", permute_qk),
}
BODY = decoder.ENDS | decoder.ROPE_FREQS | decoder.NORMS | ATTENTION | biases(ATTENTION, optional=True)
EXPERTS = {
    **experts.router_weight("model.layers.{n}.block_sparse_moe.gate.weight", f"{MLP}.gate.weight"),
    **experts.expert_weights("model.layers.{n}.block_sparse_moe.experts", f"{MLP}.experts"),
}


class LlamaHparams(Hparams):
    @property
    def attention_scale(self) -> float:
        return self.real("attention.scale", 0.0) or super().attention_scale


def describe_mistral(config: Config, reporter: Reporter) -> Description:
    """With `layer_types`, transformers runs it as a Ministral."""
    slides = any(sliding_layers(config, period=0))
    return decoder.ignoring_window(decoder.describe_decoder(config, reporter), config, slides)


def describe_mixtral(config: Config, reporter: Reporter) -> Description:
    description = decoder.describe_decoder(config, reporter) | experts.describe_experts(config)
    return decoder.ignoring_window(description, config)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("interleaved", q, k, freq_factors="rope_freqs")
    return x + m.linear("attn_output", m.attend(q, k, v))


LLAMA = Family(
    title="Llama 1 to 3, SmolLM2, Kanana 1 and 1.5, HyperCLOVA X SEED Text",
    limits="RoPE scaling must be linear, YaRN, llama3 or dynamic",
    tested_on="SmolLM2 135M and 1.7B",
    architecture="llama",
    model_type="llama",
    classes=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    weights=BODY | decoder.FEED_FORWARD | biases(decoder.FEED_FORWARD, optional=True),
    describe=decoder.describe_decoder,
    graph=decoder.decoder_graph(attention, decoder.gated_feed_forward),
    hparams=LlamaHparams,
    config_keys="is_llama_config",
    config_defaults={
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
)
MISTRAL = LLAMA.variant(
    title="Mistral, Mixtral, Ministral, Mistral 3",
    limits="No SWA",
    model_type="mistral",
    classes=("MistralForCausalLM", "MistralModel"),
    describe=describe_mistral,
    config_defaults={
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
)
MIXTRAL = MISTRAL.variant(
    model_type="mixtral",
    classes=("MixtralForCausalLM", "MixtralModel"),
    weights=BODY | EXPERTS,
    describe=describe_mixtral,
    graph=decoder.decoder_graph(attention, experts.feed_forward),
    config_defaults={
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)
