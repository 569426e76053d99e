"""DeepSeek's family as it is published, and where llama.cpp runs it differently."""

import numpy as np
import pytest
import torch

import ggufkit
from fixtures import tokenizers as make
from fixtures.checkpoints import edit_config, edit_weights, mean_divergence, reference_logits
from fixtures.comparison import IDS, NARROW, assert_runs_as, convert
from fixtures.families.deepseek import FP8, SHAPES, V2_LITE, V3, case, in_fp8, yarn
from fixtures.readers import metadata_of
from fixtures.real_shapes import shaped_model
from fixtures.split_patterns import KIMI
from ggufkit.families import known_family
from ggufkit.format.metadata import f32, u32

pytestmark = pytest.mark.slow

SMALL = NARROW | {"moe_intermediate_size": 32, "kv_lora_rank": 64}
# What the published configs have beyond transformers' own fields.
OWN_CODE = {
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "rope_theta": 10000,
    "seq_aux": True,
}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"weights": {"group_size": 32, "num_bits": 4, "symmetric": True, "type": "int"}}
    },
}


def as_published(folder, fields, **more):
    newer = ["rope_parameters", "head_dim", "qk_head_dim", "rope_interleave"]
    edit_config(folder, remove=newer, **OWN_CODE, rope_scaling=fields["rope_scaling"], **more)


def test_v3_in_fp8_with_its_prediction_layer(llama, tmp_path):
    """kv_a_proj_with_mqa has 288 rows, so its last blocks are partial, and so are kv_b_proj's heads."""
    folder, stored = case("deepseek_v3", V3)(tmp_path / "model"), {}

    def round_to_fp8(tensors):
        for name, weight in tensors.items():
            stored.update(parts := in_fp8(name, weight))
            if (scales := parts.get(f"{name}_scale_inv")) is not None:
                spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
                tensors[name] = parts[name].float() * spread

    edit_weights(folder, round_to_fp8)
    expected = reference_logits(folder, IDS)
    stored |= {
        name.replace("layers.1.", "layers.2."): t.clone() for name, t in stored.items() if "layers.1." in name
    }
    for name in ("embed_tokens", "enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head"):
        stored[f"model.layers.2.{name}.weight"] = torch.ones(4, 4)
    edit_weights(folder, lambda tensors: tensors.update(stored))
    as_published(folder, V3, **SIGMOID, quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    file, said = convert(folder)
    assert "Left out: the multi-token prediction layers" in said
    assert_runs_as(expected, file, llama)


def test_kimi_k2_in_int4_with_its_tokenizer(llama, tmp_path):
    def save_tokenizer(folder):
        make.save_byte_level_bpe(tmp_path, splitter=make.split_by(KIMI))
        return make.save_tiktoken(folder, tmp_path / "tokenizer.json")

    def round_to_int4(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            groups = tensors[name].unflatten(1, (-1, 32))
            scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
            codes = (groups / scales).round()
            tensors[name] = (codes * scales).flatten(1)
            words = (codes.long().view(len(codes), -1, 8) + 8 << 4 * torch.arange(8)).sum(-1).int()
            shape = torch.tensor(tensors[name].shape)
            packed[name] = {f"{name}_packed": words, f"{name}_scale": scales[..., 0], f"{name}_shape": shape}

    def pack(tensors):
        for name, parts in packed.items():
            del tensors[name]
            tensors |= parts

    fields, packed = V3 | SMALL | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}, {}
    folder = case("deepseek_v3", fields)(tmp_path / "model", tokenizer=save_tokenizer)
    edit_weights(folder, round_to_int4)
    expected = reference_logits(folder, IDS)
    edit_weights(folder, pack)
    as_published(folder, V3, **SIGMOID, quantization_config=INT4)
    with pytest.raises(ggufkit.GgufkitError, match="already quantized"):
        convert(folder)
    edit_config(folder, model_type="kimi_k2")
    file, _ = convert(folder)
    assert metadata_of(file)["tokenizer.ggml.pre"] == "kimi-k2"
    assert_runs_as(expected, file, llama)
    edit_weights(folder, lambda tensors: tensors.pop(f"{min(packed)}_scale"))
    with pytest.raises(ggufkit.GgufkitError, match="a scale for each 32"):
        convert(folder)


def test_kimis_yarn_ramp_needs_the_option_that_the_warning_names(llama, tmp_path):
    fields = V3 | SMALL | yarn(1.0)
    fields["rope_scaling"]["beta_fast"] = 1.0
    file, said = convert(folder := case("deepseek_v3", fields)(tmp_path / "model"))
    assert "--yarn-beta-fast 1 --yarn-beta-slow 1" in said
    expected = reference_logits(folder, IDS)
    with llama.load(file) as model:
        assert mean_divergence(expected, model.logits(IDS)) > 0.01
        assert mean_divergence(expected, model.logits(IDS, yarn_fast=1, yarn_slow=1)) < 1e-4


def test_v2s_groups_give_some_tokens_other_experts(llama, tmp_path):
    routing = {"n_routed_experts": 24, "n_group": 8, "topk_group": 3, "num_experts_per_tok": 6}
    fields = V2_LITE | SMALL | routing | {"topk_method": "group_limited_greedy", "q_lora_rank": 64}
    folder = case("deepseek_v2", fields)(tmp_path / "model")
    expected = reference_logits(folder, IDS)
    as_published(folder, fields, scoring_func="softmax")
    file, said = convert(folder)
    with llama.load(file) as model:
        same = np.abs(model.logits(IDS) - expected).max(1) < 1e-3
    assert "other experts" in said and 0.3 < same.mean() < 1


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        ("deepseek_v3", {"num_hidden_layers": 27}, "q_lora_rank"),
        ("deepseek_v3", {"num_hidden_layers": 48, "vocab_size": 128256}, "q_lora_rank"),
        ("deepseek_v3", {"topk_method": "hash"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "dense layers between"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(model, fields, cause):
    with pytest.raises(ggufkit.GgufkitError, match=cause):
        shaped_model(SHAPES[model] | fields)


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.key_length_mla": u32(0)},
        {"nextn_predict_layers": u32(1)},
        {"attention.temperature_length": u32(8192), "attention.temperature_scale": f32(0.1)},
    ],
)
def test_other_layouts_of_the_architecture_are_not_taken_for_the_family(keys):
    model = shaped_model(SHAPES["glm4_moe_lite"])
    assert known_family(model)
    model.metadata.update({f"deepseek2.{key}": value for key, value in keys.items()})
    assert not known_family(model)
