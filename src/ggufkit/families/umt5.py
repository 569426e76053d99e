"""UMT5: mT5 with position biases in every layer."""

from ggufkit.families import t5
from ggufkit.families.t5_encoder import encoder_of
from ggufkit.families.table import Bias

_BIAS = "block.{n}.layer.0.SelfAttention.relative_attention_bias.weight"
WEIGHTS = {name: weight for name, weight in t5.WEIGHTS.items() if ".attn_rel_b." not in name} | {
    "enc.blk.{n}.attn_rel_b.weight": Bias(
        f"encoder.{_BIAS}", "heads buckets", when=lambda hparams: not hparams.is_idle
    ),
    "dec.blk.{n}.attn_rel_b.weight": Bias(f"decoder.{_BIAS}", "heads buckets"),
}

UMT5 = t5.T5.variant(
    model_type="umt5",
    classes=("UMT5ForConditionalGeneration", "UMT5Model"),
    weights=WEIGHTS,
    config_defaults=t5.GATED,
    config_keys=f"{t5.T5.config_keys} scalable_attention",
)
UMT5_ENCODER = encoder_of(UMT5, "UMT5EncoderModel")
