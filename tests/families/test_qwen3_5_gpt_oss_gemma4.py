"""Qwen3.5, gpt-oss and Gemma 4, beyond the cases that every family has."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFReader, GGUFValueType, GGUFWriter
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import ggufkit
from fixtures.checkpoints import (
    DECODER,
    edit_config,
    edit_weights,
    mean_divergence,
    randomise,
    reference_logits,
)
from fixtures.comparison import IDS, NARROW, STRETCHED, TIED, assert_runs_as, convert
from fixtures.families import gemma4, gpt_oss, qwen3_5
from fixtures.families.gemma4 import FULL, SLIDING, save_gemma4
from fixtures.families.gpt_oss import save_gpt_oss
from fixtures.families.qwen3_5 import save_dense, save_mixture
from fixtures.readers import bytes_of, types_of, values_of
from fixtures.tokenizers import save_byte_level_bpe, write_json
from ggufkit.engine.delta_rule import gated_delta_rule

LINEAR = "linear_attention"
FEW_HEADS = NARROW | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
NO_INPUTS = {"hidden_size_per_layer_input": 0}
FUSED = {"save_options": {"save_original_format": False}}


def gemma4_rope(**full):
    sliding = {"rope_type": "default", "rope_theta": 500.0}
    return NO_INPUTS | {"rope_parameters": {SLIDING: sliding, FULL: {"rope_theta": 5000.0, **full}}}


VARIANTS = {
    "qwen-usual-layers": (save_dense, FEW_HEADS | TIED | {"layer_types": None, "num_hidden_layers": 5}),
    "qwen-equal-heads": (save_dense, FEW_HEADS | {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 3}),
    "qwen-wide-heads-yarn": (save_dense, FEW_HEADS | {"head_dim": 256, "rope_parameters": dict(STRETCHED)}),
    "qwen-fused-experts": (save_mixture, FEW_HEADS | FUSED),
    "gpt-oss-tied-no-window": (save_gpt_oss, TIED | {"layer_types": [FULL] * 2}),
    "gpt-oss-other-period": (save_gpt_oss, {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}),
    "gemma4-usual-layers": (save_gemma4, {"num_hidden_layers": 7, "vocab_size_per_layer_input": 512}),
    "gemma4-plain-rope": (save_gemma4, gemma4_rope(rope_type="default") | {"tie_word_embeddings": False}),
    "gemma4-linear-rope": (save_gemma4, gemma4_rope(rope_type="linear", factor=4.0)),
    "gemma4-slowed-rope": (
        save_gemma4,
        gemma4_rope(rope_type="proportional", factor=4.0, partial_rotary_factor=0.5),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("save", "fields"), VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_transformers(save, fields, llama, tmp_path):
    folder = save(tmp_path / "model", **NARROW | fields)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


SPELLINGS = {
    "qwen": (
        save_mixture,
        FEW_HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
        {"full_attention_interval": 2, "rope_theta": 1e7, "model_type": "qwen3_5_moe"},
        [
            "layer_types",
            "rope_parameters",
            "partial_rotary_factor",
            "architectures",
            "linear_conv_kernel_dim",
        ],
    ),
    "gpt-oss": (
        save_gpt_oss,
        {"rope_parameters": None},
        {"rope_theta": 150000, "rope_scaling": gpt_oss.YARN | {"truncate": False, "beta_fast": 32.0}},
        ["layer_types", "rope_parameters", "swiglu_alpha", "head_dim", "rms_norm_eps"],
    ),
    "gpt-oss-defaults": (save_gpt_oss, {"rope_parameters": None}, {}, ["rope_parameters"]),
    "gemma4": (
        save_gemma4,
        gemma4.EXPERTS,
        {"global_head_dim": 128, "num_global_key_value_heads": 1},
        ["per_layer_config", "layer_types", "rope_parameters", "tie_word_embeddings", "num_kv_shared_layers"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("save", "fields", "old", "removed"), SPELLINGS.values(), ids=SPELLINGS)
def test_both_config_spellings_give_one_file(save, fields, old, removed, tmp_path):
    folder = save(tmp_path / "model", **NARROW | fields)
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, remove=removed, **old)
    assert convert(folder)[0].read_bytes() == expected


QWEN_TOWERS = {"vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}}
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_TOWERS = {
    "vision_config": TOWER
    | {"num_key_value_heads": 2, "intermediate_size": 32, "position_embedding_size": 16},
    "audio_config": TOWER,
}
UNIFIED_TOWERS = {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}, "audio_config": {}}
WRAPPERS = {
    "qwen3_5": (qwen3_5.HYBRID | FEW_HEADS | TIED, QWEN_TOWERS),
    "qwen3_5_moe": (qwen3_5.HYBRID | FEW_HEADS | qwen3_5.EXPERTS, QWEN_TOWERS),
    "gemma4": (gemma4.SIZES | gemma4.SMALL, GEMMA_TOWERS),
    "gemma4_unified": (gemma4.SIZES | gemma4.LARGE, UNIFIED_TOWERS),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_multimodal_checkpoint_gives_its_text_model(wrapper, llama, tmp_path):
    fields, towers = WRAPPERS[wrapper]
    folder = tmp_path / "model"
    text = DECODER | fields | NARROW | {"vocab_size": save_byte_level_bpe(folder)}
    tied = text["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, tie_word_embeddings=tied, **towers)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    gemma4.set_scales(model.state_dict())
    model.save_pretrained(folder, save_original_format=False)
    in_memory_names = bytes_of(convert(folder, mmproj=False)[0])
    model.save_pretrained(folder)
    file, said = convert(folder, mmproj=False)
    assert bytes_of(file) == in_memory_names
    assert "Left out: the projector" in said
    assert_runs_as(model(input_ids=torch.tensor([IDS])).logits[0].detach().numpy(), file, llama)


REFUSALS = [
    ("qwen3_5", {"layer_types": [FULL, LINEAR]}, "fixed interval"),
    ("qwen3_5", {"num_hidden_layers": 3}, "all linear"),
    ("qwen3_5", {"layer_types": [FULL] * 2}, "all full"),
    ("qwen3_5", {"linear_value_head_dim": 64, "full_attention_interval": 2}, "linear_value_head_dim"),
    (
        "qwen3_5",
        {"linear_num_value_heads": 24, "full_attention_interval": 2},
        "24 value heads over 16 key heads",
    ),
    ("qwen3_5", {"attention_bias": True}, "biases"),
    ("qwen3_5_moe", {"hidden_act": "gelu"}, "'gelu'"),
    ("qwen3_5_moe", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3'"),
    ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit other than 7"),
    ("gpt_oss", {"swiglu_alpha": 1}, "swiglu_alpha"),
    ("gpt_oss", {"layer_types": [SLIDING] * 2}, "one type"),
    ("gpt_oss", {"attention_bias": False}, "without biases"),
    ("gpt_oss", {"layer_types": [FULL, SLIDING]}, "layer_types"),
    ("gpt_oss", {"rope_scaling": STRETCHED | {"beta_fast": 8}}, "beta_fast"),
    ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
    ("gemma4", {"layer_types": [FULL] * 2}, "without a sliding layer"),
    ("gemma4", {"attention_bias": True}, "biases"),
    ("gemma4", {"hidden_activation": "silu"}, "'silu'"),
    ("gemma4", {"rope_parameters": {FULL: STRETCHED}}, "'yarn'"),
    ("gemma4", {"per_layer_config": {"0": {"sliding_window": 8}}}, "sliding_window in per_layer_config"),
    ("gemma4", {"num_hidden_layers": 3, "per_layer_config": {"0": {"head_dim": 8}}}, "head_dim that differs"),
    ("gemma4", {"num_hidden_layers": 9, "num_kv_shared_layers": 2}, "shared keys"),
    ("gemma4", {"num_kv_shared_layers": 2}, "shared keys"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "fields", "cause"), REFUSALS)
def test_config_that_llama_cpp_would_run_differently_is_refused(model_type, fields, cause, gguf, tmp_path):
    write_json(tmp_path / "model" / "config.json", DECODER | {"model_type": model_type} | fields)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)


@pytest.mark.parametrize("tokens", [1, 64, 200])
@pytest.mark.parametrize("forgetting", [0.001, 1, 300])
def test_delta_rule_in_blocks_equals_the_recurrence(tokens, forgetting):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, tokens, 2, 16, generator=generator) + 1
    decays, strengths = torch.rand(2, tokens, 2, generator=generator)
    inputs = q, k, v, -forgetting * decays**8, strengths
    [expected], _ = torch_recurrent_gated_delta_rule(*(x[None] for x in inputs), use_qk_l2norm_in_kernel=True)
    [output], _ = gated_delta_rule(*(x[None] for x in inputs), None, torch.float64)
    np.testing.assert_allclose(output, expected, atol=1e-5)


def rewritten(file, tensors, **keys):
    """A copy with these tensors, and with whole numbers set under the architecture. None removes a key."""
    fields = {name: field for name, field in GGUFReader(file).fields.items() if not name.startswith("GGUF.")}
    architecture = fields.pop("general.architecture").contents()
    writer = GGUFWriter(copy := file.with_name("copy.gguf"), architecture)
    for name, field in fields.items():
        if name.removeprefix(f"{architecture}.") not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, number in keys.items():
        if number is not None:
            writer.add_key_value(f"{architecture}.{name}", number, GGUFValueType.UINT32)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return copy


def test_qwen_prediction_layer_is_passed_over_in_other_files(llama, tmp_path):
    folder = save_mixture(tmp_path / "model", **FEW_HEADS)
    expected = reference_logits(folder, IDS)
    file, _ = convert(folder)

    tensors = values_of(file)
    for block in ("blk.0", "blk.1"):
        halves = [tensors.pop(f"{block}.ffn_{half}_exps.weight") for half in ("gate", "up")]
        tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    tensors |= {name.replace("blk.1.", "blk.2."): values for name, values in tensors.items()}
    for name, shape in {"eh_proj": (64, 128), "enorm": 64, "hnorm": 64}.items():
        tensors[f"blk.2.nextn.{name}.weight"] = np.ones(shape, np.float32)
    assert_runs_as(expected, rewritten(file, tensors, block_count=3, nextn_predict_layers=1), llama)


def test_gemma4_unused_keys_are_left_out_and_passed_over_in_other_files(llama, tmp_path):
    folder = save_gemma4(
        tmp_path / "model",
        **gemma4.SMALL | gemma4.LARGE | NARROW | {"layer_types": gemma4.SMALL["layer_types"]},
    )
    expected = reference_logits(folder, IDS)
    edit_weights(folder, lambda t: t.update({"model.layers.3.self_attn.k_proj.weight": torch.ones(128, 64)}))
    file, said = convert(folder)
    assert "Left out: keys and values that no layer uses (1 tensor" in said

    tensors = values_of(file)
    for name in ("attn_k", "attn_k_norm", "attn_v"):
        tensors[f"blk.3.{name}.weight"] = tensors[f"blk.0.{name}.weight"]
    assert_runs_as(expected, rewritten(file, tensors, **{"attention.k_eq_v": None}), llama)


def test_gemma4_lost_value_matrix_is_an_error(tmp_path):
    folder = save_gemma4(tmp_path / "model", **NARROW, **NO_INPUTS)
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.self_attn.v_proj.weight"))
    with pytest.raises(ggufkit.GgufkitError, match=r"missing tensors: .*1\.self_attn\.v_proj"):
        convert(folder)


def test_gemma4_experts_stored_one_by_one_give_the_same_tensors(tmp_path):
    def separate(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            block, _, projection = name.rpartition(".")
            kinds = projection.split("_")[:-1]
            for expert, matrix in enumerate(tensors.pop(name)):
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{block}.{expert}.{kind}_proj.weight"] = part.clone()

    folder = save_gemma4(tmp_path / "model", **gemma4.EXPERTS, **NARROW)
    expected = bytes_of(convert(folder)[0])
    edit_weights(folder, separate)
    assert bytes_of(convert(folder)[0]) == expected


def test_gpt_oss_warns_how_far_llama_cpp_turns_from_the_published_yarn(llama, tmp_path):
    folder = save_gpt_oss(tmp_path / "model", **NARROW, rope_parameters=None)
    file, said = convert(folder)
    rotary = transformers.models.gpt_oss.modeling_gpt_oss.GptOssRotaryEmbedding
    published = rotary(transformers.AutoConfig.from_pretrained(folder)).inv_freq
    edit_config(folder, rope_parameters=gpt_oss.YARN)
    drift = (rotary(transformers.AutoConfig.from_pretrained(folder)).inv_freq - published).abs()
    assert f"{drift.count_nonzero()} of a head's 32 pairs" in said
    assert f"{1000 * drift.max():.2g} radians over 1,000 tokens" in said
    assert_runs_as(reference_logits(folder, IDS), file, llama)


@pytest.fixture
def mxfp4(tmp_path):
    """A checkpoint as gpt-oss is published, and its twin with the experts as transformers unpacks them."""
    twin, packed = save_gpt_oss(tmp_path / "twin" / "model", dtype="bfloat16"), {}
    generator = torch.Generator().manual_seed(0)

    def unpack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors[name].shape
            packed[name] = gpt_oss.random_mxfp4(experts, outputs, inputs, generator)
            tensors[name] = convert_moe_packed_tensors(*packed[name])

    def pack(tensors):
        for name, (blocks, scales) in packed.items():
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    edit_weights(twin, unpack)
    folder = shutil.copytree(twin, tmp_path / "model")
    edit_weights(folder, pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder, twin


@pytest.mark.slow
def test_mxfp4_experts_are_kept_exactly(mxfp4, llama, tmp_path):
    folder, twin = mxfp4
    file, unpacked = convert(folder)[0], values_of(convert(twin)[0])
    np.testing.assert_equal(values_of(file), unpacked)
    calibration = ggufkit.Calibration(chunk_size=64, chunks=2)
    small = ggufkit.quantize_model(folder, "Q4_K_M", tmp_path / "q.gguf", calibrate=calibration).path
    kept = [name for name, kind in types_of(small).items() if kind == "MXFP4"]
    assert kept and kept == [name for name in unpacked if name.endswith("_exps.weight")]
    assert all(bytes_of(small)[name] == bytes_of(file)[name] for name in kept)
    # llama.cpp rounds activations to 8 bits before it multiplies them with MXFP4.
    with llama.load(file) as model:
        assert mean_divergence(reference_logits(twin, IDS), model.logits(IDS)) < 1e-3


SCALES = "model.layers.1.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop(SCALES), "missing tensors"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES][:2].clone()}), "are not MXFP4"),
        (lambda tensors: tensors[SCALES][1, 2].fill_(255), "NaN"),
    ],
)
def test_damaged_mxfp4_is_refused(damage, cause, mxfp4, gguf):
    edit_weights(mxfp4[0], damage)
    assert gguf("convert", mxfp4[0], status=1).failed_with(SCALES, cause)
