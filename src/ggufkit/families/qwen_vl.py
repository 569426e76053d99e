"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen2's and Qwen3's, with M-RoPE."""

from dataclasses import replace

from ggufkit.engine.graph import Graph, Ops, Step, Tensor, step
from ggufkit.families import qwen
from ggufkit.families.layers import decoder, experts, mrope
from ggufkit.families.spec import Description
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

DEEPSTACK_FIELD, _DEEPSTACK_KEY = "deepstack_visual_indexes", "n_deepstack_layers"


class Qwen2VLHparams(mrope.MropeHparams):
    is_interleaved = False


def deepstack_layers(tower: Config, text_layers: int) -> list[int]:
    """The tower's layers whose features the text model takes.

    Those for its last layer would change no token after an image, and llama.cpp aborts on them.
    """
    stated = tower.whole_numbers(DEEPSTACK_FIELD, [8, 16, 24])
    return sorted({layer for layer in stated if 0 <= layer < tower.count("depth", 27)})[: text_layers - 1]


def describe_qwen2_vl(config: Config, reporter: Reporter) -> Description:
    return mrope.with_consecutive_sections(qwen.describe_qwen2(config, reporter), config, [16, 24, 24])


def _with_images(description: Description, config: Config, reporter: Reporter) -> Description:
    tower, layers = config.section("vision_config"), config.count("num_hidden_layers")
    count = len(deepstack_layers(tower, layers)) if "vision_config" in config else 0
    description = mrope.with_interleaved_sections(description, config, [24, 20, 20], reporter)
    return replace(description, ignored_window=0) | {
        _DEEPSTACK_KEY: u32(count),
        # Only Ollama reads these. It crashes unless it is told that the tower is not in this file.
        "vision.block_count": u32(0),
        "mrope_sections": description.hparams[mrope.SECTIONS_KEY],
    }


def describe_qwen3_vl(config: Config, reporter: Reporter) -> Description:
    return _with_images(qwen.describe_qwen(config, reporter), config, reporter)


def describe_qwen3_vl_moe(config: Config, reporter: Reporter) -> Description:
    normalised = replace(config, fields={**config.fields, "norm_topk_prob": True})  # transformers ignores it
    return _with_images(qwen.describe_qwen3_moe(normalised, reporter), config, reporter)


@step()
def add_deepstack(m: Ops, x: Tensor) -> Tensor:
    """Each image token's embedding is followed by a row of features for each of the first layers."""
    if not m.tokens.spans:
        return x
    return x + m.with_spans(x.new_zeros(x.shape), (m.hparams.layer + 1) * x.shape[-1])


def _graph(feed_forward: Step) -> Graph:
    deepstack = add_deepstack.only(lambda hparams: hparams.layer < hparams.count(_DEEPSTACK_KEY, 0))
    return decoder.decoder_graph(qwen.qwen3_attention, feed_forward, deepstack)


def _classes(*names: str) -> tuple[str, ...]:
    return tuple(name + kind for name in names for kind in ("ForConditionalGeneration", "Model", "TextModel"))


QWEN2_VL = qwen.QWEN2.variant(
    title="Qwen2-VL, Qwen2.5-VL",
    limits="No SWA",
    architecture="qwen2vl",
    model_type="qwen2_vl",
    other_model_types=("qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
    classes=_classes("Qwen2VL", "Qwen2_5_VL"),
    describe=describe_qwen2_vl,
    config_keys=f"{qwen.QWEN2.config_keys} mrope_section",
    hparams=Qwen2VLHparams,
    config_defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    },
)
QWEN3_VL = qwen.QWEN3.variant(
    title="Qwen3-VL",
    architecture="qwen3vl",
    model_type="qwen3_vl",
    other_model_types=("qwen3_vl_text",),
    classes=_classes("Qwen3VL"),
    describe=describe_qwen3_vl,
    config_keys=f"{qwen.QWEN3.config_keys} mrope_section",
    graph=_graph(decoder.gated_feed_forward),
    hparams=mrope.MropeHparams,
    config_defaults={"max_position_embeddings": 128000, "rope_theta": 5e5},
)
QWEN3_VL_MOE = qwen.QWEN3_MOE.variant(
    title="Qwen3-VL-MoE",
    limits="Needs experts in every layer or in none",
    architecture="qwen3vlmoe",
    model_type="qwen3_vl_moe",
    other_model_types=("qwen3_vl_moe_text",),
    classes=_classes("Qwen3VLMoe"),
    describe=describe_qwen3_vl_moe,
    config_keys=f"{qwen.QWEN3_MOE.config_keys} mrope_section",
    graph=_graph(experts.feed_forward),
    hparams=mrope.MropeHparams,
    config_defaults={
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "moe_intermediate_size": 1408,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
    },
)
