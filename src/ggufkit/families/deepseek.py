"""DeepSeek V2 and V3, and the models of their design: GLM-4.7-Flash, Kimi K2 and Kanana-2."""

import math
from dataclasses import replace
from functools import partial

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
from ggufkit.format.metadata import f32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # a tenth of mscale_all_dim
_LAYERS_OF_LITE_MODELS = (26, 27)  # llama.cpp knows them by this, and reads no q_lora_rank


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
    if rope.text("rope_type") != "yarn" or not factor or factor.data == 1:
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


def describe(config: Config, reporter: Reporter, gating: Gating = Gating.SIGMOID) -> Description:
    decoder.require_activation(config, "hidden_act", decoder.SILU)
    if config.real("q_lora_rank", 0) and config.count("num_hidden_layers") in _LAYERS_OF_LITE_MODELS:
        raise config.unsupported("a q_lora_rank in a model of 26 or 27 layers")
    if not config.real("n_shared_experts", 0):
        raise config.unsupported("no shared expert")
    if (scoring := config.text("scoring_func", gating.name.lower())) not in ("sigmoid", "softmax"):
        raise config.unsupported(f"the scoring_func {scoring!r}")
    if (method := config.text("topk_method", "noaux_tc")) == "greedy":
        config = replace(config, fields={**config.fields, "n_group": 1, "topk_group": 1})
    routing = shared_experts.describe(config, Gating[scoring.upper()])
    if method == "group_limited_greedy" and "expert_group_count" in routing:
        reporter.warn(
            "The source ranks a group of experts by its best one, and llama.cpp by its two best. "
            "A few tokens will get another expert."
        )
    rope = _describe_rope(config, reporter).hparams
    return decoder.describe_shape(config) | {**latent_attention.describe(config), **rope, **routing}


DEEPSEEK_V3 = Family(
    title="DeepSeek V2, V3 and R1, GLM-4.7-Flash, Kanana-2",
    architecture="deepseek2",
    model_type="deepseek_v3",
    other_model_types=("kimi_k2",),
    classes=("DeepseekV3ForCausalLM", "DeepseekV3Model"),
    weights=decoder.ENDS | decoder.NORMS | latent_attention.WEIGHTS | shared_experts.WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(latent_attention.attention, *shared_experts.feed_forward_steps()),
    hparams=DeepseekHparams,
    recognises=lambda model: bool(model.hparam("attention.key_length_mla")),  # older files are not absorbed
    config_keys="""aux_loss_alpha ep_size first_k_dense_replace moe_layer_freq n_group n_routed_experts
        n_shared_experts num_mtp_layers qk_head_dim rope_interleave scoring_func seq_aux topk_group
        topk_method""",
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
    describe=partial(describe, gating=Gating.SOFTMAX),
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
