"""DeepSeek V2 and V3, and the models of their design: GLM-4.7-Flash, Kimi K2 and Kanana-2."""

import math
from dataclasses import replace

from gguf import ExpertGatingFuncType as Gating

from ggufkit.engine.hparams import YARN_BETA_FAST, YARN_BETA_SLOW, Rope, yarn_mscale
from ggufkit.families.config.rope import (
    ATTENTION_FACTOR,
    RopeSupport,
    describe_rope,
    rope_fields,
    yarn_attention_factor,
)
from ggufkit.families.layers import decoder, latent_attention, shared_experts
from ggufkit.families.spec import Description, Family
from ggufkit.format.metadata import Value, f32
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # a tenth of mscale_all_dim
_ROUTING_METHODS = ("noaux_tc", "greedy", "group_limited_greedy")
_WITHOUT_LORA = ("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b")


class DeepseekHparams(latent_attention.LatentHparams, shared_experts.RoutedHparams):
    @property
    def gating(self) -> int:  # type: ignore[override]
        is_glm = self.layers in (47, 48) and self.vocab_size == 154880  # as llama.cpp guesses for old files
        return self.count("expert_gating_func", 0) or (Gating.SIGMOID if is_glm else Gating.SOFTMAX)

    @property
    def rope(self) -> Rope:
        """With a log multiplier, YaRN scales all of the scores, and not the rotated part alone."""
        rope = super().rope
        return replace(rope, attention_factor=1 / yarn_mscale(rope.factor)) if self._mscale else rope

    @property
    def attention_scale(self) -> float:
        return yarn_mscale(self.rope.factor**self._mscale) ** 2 / math.sqrt(self.query_dim)

    @property
    def _mscale(self) -> float:
        return 10 * self.real(_LOG_MULTIPLIER, 0.0)


def _describe_rope(config: Config, reporter: Reporter) -> Description:
    description = describe_rope(config, config.count("qk_rope_head_dim"), RopeSupport(yarn_keys=True))
    rope, factor = rope_fields(config), description.hparams.get("rope.scaling.factor")
    if not factor:  # Ollama's own engine would take the logarithm of zero
        return description | {"rope.scaling.factor": f32(1)}
    if rope.text("rope_type") != "yarn" or factor.data == 1:
        return description
    if not math.isclose(yarn_attention_factor(rope, factor.data), 1):
        raise config.unsupported("YaRN whose mscale is not its mscale_all_dim")
    fast, slow = (description.hparams[f"rope.scaling.yarn_beta_{end}"].data for end in ("fast", "slow"))
    if (fast, slow) != (YARN_BETA_FAST, YARN_BETA_SLOW):
        reporter.warn(
            "llama.cpp does not read this model's YaRN ramp from the file. To match the source, run it "
            f"with --yarn-beta-fast {fast:g} --yarn-beta-slow {slow:g}."
        )
    hparams = {key: value for key, value in description.hparams.items() if key != ATTENTION_FACTOR}
    return Description(hparams | {_LOG_MULTIPLIER: f32(rope.real("mscale_all_dim") / 10)})


def _describe_routing(config: Config, reporter: Reporter, gating: Gating) -> dict[str, Value]:
    if not config.real("n_shared_experts", 0):
        raise config.unsupported("no shared expert")
    if (scoring := config.text("scoring_func", gating.name.lower())) not in ("sigmoid", "softmax"):
        raise config.unsupported(f"the scoring_func {scoring!r}")
    if (method := config.text("topk_method", "noaux_tc")) not in _ROUTING_METHODS:
        raise config.unsupported(f"the topk_method {method!r}")
    if method == "greedy":
        config = config.with_fields(n_group=1, topk_group=1)
    routing = shared_experts.describe(config, Gating[scoring.upper()])
    if method == "group_limited_greedy" and "expert_group_count" in routing:
        reporter.warn(
            "The source ranks a group of experts by its best one, and llama.cpp by its two best, so some "
            "tokens get other experts. No key changes that: every GGUF file of this model differs from it."
        )
    return routing


def describe(config: Config, reporter: Reporter, gating: Gating = Gating.SIGMOID) -> Description:
    decoder.require_activation(config, "hidden_act", decoder.SILU)
    # llama.cpp knows DeepSeek-V2-Lite, GigaChat 3 and Kanana-2 by these sizes, and reads no q_lora_rank.
    layers = config.count("num_hidden_layers")
    is_lite = layers in (26, 27) or (layers, config.real("vocab_size", 0)) == (48, 128256)
    if is_lite and config.real("q_lora_rank", 0):
        raise config.unsupported(f"a q_lora_rank in a model of {layers} layers")
    routing, rope = _describe_routing(config, reporter, gating), _describe_rope(config, reporter).hparams
    return decoder.describe_shape(config) | {**latent_attention.describe(config), **rope, **routing}


def describe_v2(config: Config, reporter: Reporter) -> Description:
    if config.flag("norm_topk_prob", False):  # transformers ignores it, and DeepSeek's code drops the scale
        raise config.unsupported("expert shares that are normalised (norm_topk_prob)")
    return describe(config, reporter, Gating.SOFTMAX)


def _recognises(model: Model) -> bool:
    """Older files are not absorbed. Others hold a prediction layer, or Mistral Large 3's temperature."""
    foreign = ("nextn_predict_layers", "attention.temperature_length")
    return bool(model.hparam("attention.key_length_mla")) and not any(map(model.hparam, foreign))


DEEPSEEK_V3 = Family(
    title="DeepSeek V2, V3 and R1, GLM-4.7-Flash, Kimi K2, Kanana-2",
    limits="See [DeepSeek](#deepseek)",
    architecture="deepseek2",
    model_type="deepseek_v3",
    other_model_types=("kimi_k2",),
    classes=("DeepseekV3ForCausalLM", "DeepseekV3Model"),
    weights=decoder.ENDS | decoder.NORMS | latent_attention.WEIGHTS | shared_experts.WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(latent_attention.attention, *shared_experts.feed_forward_steps()),
    hparams=DeepseekHparams,
    recognises=_recognises,
    without_lora=("output.weight", *(f"blk.{{n}}.{name}.weight" for name in _WITHOUT_LORA)),
    config_keys="""aux_loss_alpha ep_size first_k_dense_replace moe_layer_freq n_group n_routed_experts
        n_shared_experts num_mtp_layers qk_head_dim rope_interleave scoring_func seq_aux topk_group
        topk_method ignore_index use_unified_vision_chunk""",
    config_defaults={
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    },
)
DEEPSEEK_V2 = DEEPSEEK_V3.variant(
    model_type="deepseek_v2",
    other_model_types=(),
    classes=("DeepseekV2ForCausalLM", "DeepseekV2Model"),
    describe=describe_v2,
    config_defaults={
        "n_shared_experts": 2,
        "topk_method": "greedy",
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": False,
    },
)
GLM4_MOE_LITE = DEEPSEEK_V3.variant(
    model_type="glm4_moe_lite",
    other_model_types=(),
    classes=("Glm4MoeLiteForCausalLM", "Glm4MoeLiteModel"),
    config_defaults={
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
    },
)
