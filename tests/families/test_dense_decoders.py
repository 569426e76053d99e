"""Gemma 2 and 3, Phi-3, GPT-2, Ministral and EXAONE 4, beyond the cases that every family has."""

import pytest
import torch
import transformers

import ggufkit
from fixtures.checkpoints import (
    DECODER,
    edit_config,
    edit_weights,
    randomise,
    reference_logits,
    save_checkpoint,
)
from fixtures.comparison import FULL, IDS, NARROW, SLIDING, STRETCHED, TIED, assert_runs_as, convert
from fixtures.families.gemma import GEMMA2, GEMMA3
from fixtures.families.ministral import YARN
from fixtures.families.phi import longrope
from fixtures.readers import metadata_of, types_of
from fixtures.tokenizers import save_byte_level_bpe, write_json
from ggufkit.format.reader import read_model

HYBRID = NARROW | {"num_hidden_layers": 64, "sliding_window": 16}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VARIANTS = {
    "gemma2-defaults": ("gemma2", TIED | {"head_dim": 16}),
    "gemma2-uncapped": ("gemma2", TIED | {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma2-no-window": ("gemma2", GEMMA2 | {"layer_types": [FULL] * 2, "rope_parameters": STRETCHED}),
    "gemma2-27b": ("gemma2", GEMMA2 | {"num_hidden_layers": 46, "head_dim": 32, "query_pre_attn_scalar": 16}),
    "gemma3-defaults": ("gemma3_text", {"head_dim": 16}),
    "gemma3-capped": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 6.0}),
    "gemma3-no-window": ("gemma3_text", {"layer_types": [FULL] * 2}),
    "gemma3-yarn": ("gemma3_text", GEMMA3 | {"rope_parameters": {FULL: STRETCHED}}),
    "gemma3-27b": (
        "gemma3_text",
        {"num_hidden_layers": 62, "head_dim": 32, "query_pre_attn_scalar": 16, "sliding_window": 16},
    ),
    "phi3-defaults": ("phi3", {}),
    "gpt2-untied": ("gpt2", {}),
    "ministral3-defaults": ("ministral3", {}),
    "ministral3-attention-factor": ("ministral3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "exaone4-defaults": ("exaone4", {}),
    "exaone4-hybrid": ("exaone4", HYBRID | {"sliding_window_pattern": 3}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "fields"), VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_transformers(model_type, fields, llama, tmp_path):
    folder = save_checkpoint(tmp_path / "model", model_type, **NARROW | fields)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


LONGROPE = longrope(24, 256)
FACTORS = {name: LONGROPE["rope_parameters"][name] for name in ("short_factor", "long_factor")}
OLD_SPELLINGS = {
    "gemma2": (TIED, {}, ["head_dim", "query_pre_attn_scalar", "sliding_window", "tie_word_embeddings"]),
    "gemma3_text": (
        GEMMA3,
        {
            "sliding_window_pattern": 2,
            "rope_theta": 50000.0,
            "rope_local_base_freq": 500.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        ["tie_word_embeddings", "hidden_activation", "rms_norm_eps"],
    ),
    "phi3": (
        LONGROPE,
        {"rope_theta": 5000.0, "partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **FACTORS}},
        ["rms_norm_eps"],
    ),
    "ministral3": ({}, {}, ["head_dim", "rms_norm_eps", "sliding_window"]),
    "exaone4": (HYBRID | {"sliding_window_pattern": 3}, {"sliding_window_pattern": "LLG"}, ["rms_norm_eps"]),
    "gpt2": (TIED, {}, ["tie_word_embeddings", "n_positions", "n_inner", "architectures"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", OLD_SPELLINGS)
def test_both_config_spellings_give_one_file(model_type, tmp_path):
    fields, old, defaulted = OLD_SPELLINGS[model_type]
    folder = save_checkpoint(tmp_path / "model", model_type, **fields)
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, remove=["rope_parameters", "layer_types", *defaulted], **old)
    assert convert(folder)[0].read_bytes() == expected


WRAPPERS = {
    "gemma3": ("gemma3", "gemma3_text", GEMMA3),
    "mistral-small": ("mistral3", "mistral", {"sliding_window": None}),
    "ministral3": ("mistral3", "ministral3", TIED | {"rope_parameters": YARN}),
}


@pytest.mark.slow
@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(("wrapper", "text_type", "fields"), WRAPPERS.values(), ids=WRAPPERS)
def test_multimodal_checkpoint_gives_its_text_model(
    wrapper, text_type, fields, original_names, llama, tmp_path
):
    folder = tmp_path / "model"
    text = DECODER | NARROW | fields | {"model_type": text_type, "vocab_size": save_byte_level_bpe(folder)}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=dict(VISION), tie_word_embeddings=text["tie_word_embeddings"]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomise(model).eval().save_pretrained(folder, save_original_format=original_names)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS])).logits[0].numpy()
    file, said = convert(folder, mmproj=False)
    assert "Left out: the projector" in said
    assert_runs_as(expected, file, llama)


REFUSALS = [
    ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
    ("gemma2", {"hidden_activation": "relu"}, "'relu'"),
    ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types"),
    ("gemma2", {"layer_types": [SLIDING]}, "1 layer_types for 2 layers"),
    ("gemma2", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3'"),
    ("gemma3_text", {"layer_types": ["chunked_attention", FULL]}, "'chunked_attention'"),
    ("gemma3_text", GEMMA3 | {"rope_parameters": {SLIDING: {"type": "linear", "factor": 2}}}, "'linear'"),
    (
        "gemma3_text",
        GEMMA3 | {"rope_parameters": {FULL: STRETCHED | {"attention_factor": 2}}},
        "attention factor",
    ),
    ("phi3", {"head_dim": 32}, "do not add up"),
    ("phi3", {"rope_scaling": {"type": "longrope", **FACTORS}}, "long_factor to be 32 positive numbers"),
    ("gpt2", {"activation_function": "relu"}, "'relu'"),
    ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("exaone4", {"num_hidden_layers": 4}, "4 layers, not 64"),
    ("exaone4", HYBRID | {"layer_types": [FULL] * 64}, "layers of one type"),
    ("exaone4", HYBRID | {"sliding_window": None}, "layers of one type"),
    ("gemma2", {"num_hidden_layers": 1}, "layers of one type"),
    ("ministral3", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ("llama", {"rope_scaling": STRETCHED | {"beta_fast": 8}}, "beta_fast"),
    ("llama", {"rope_scaling": {"type": "longrope", **FACTORS}}, "'longrope'"),
    ("llama", {"rope_parameters": {FULL: STRETCHED}}, "each type of layer"),
    ("llama", {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "novel"}}, "'novel'"),
    ("qwen3", {"is_causal": False}, "bidirectional"),
    ("gpt2", {"is_causal": False}, "bidirectional"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "fields", "cause"), REFUSALS)
def test_config_that_llama_cpp_would_run_differently_is_refused(model_type, fields, cause, gguf, tmp_path):
    write_json(tmp_path / "model" / "config.json", DECODER | TIED | {"model_type": model_type} | fields)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", ["phi3", "ministral", "ministral3", "exaone4", "gemma2", "gemma3_text"]
)
def test_ignored_window_is_the_context_and_matches_within_it(model_type, llama, tmp_path):
    fields = {"head_dim": 16, "sliding_window": len(IDS), "layer_types": [SLIDING] * 2}
    folder = save_checkpoint(tmp_path / "model", model_type, **NARROW, **TIED, **fields)
    file, said = convert(folder)
    assert f"sliding window of {len(IDS)} tokens" in said
    assert read_model(file).hparam("context_length") == len(IDS)
    assert_runs_as(reference_logits(folder, IDS), file, llama)


def test_longrope_says_which_context_matches_the_source(tmp_path):
    assert "-c 256 or less" in convert(save_checkpoint(tmp_path / "model", "phi3", **LONGROPE))[1]


def test_gemma2_head_may_only_repeat_the_embedding(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "gemma2", **NARROW, **TIED)
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert "output.weight" not in types_of(convert(folder)[0])
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][-1].neg_())
    with pytest.raises(ggufkit.GgufkitError, match=r"lm_head\.weight differs"):
        convert(folder)


def test_gpt2_skips_its_masks_and_nothing_else(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "gpt2", **NARROW, **TIED)
    expected = types_of(convert(folder)[0])
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(folder, lambda tensors: tensors.update(masks))
    assert types_of(convert(folder)[0]) == expected
    edit_weights(folder, lambda tensors: tensors.update({"h.0.attn.gate.bias": torch.ones(8)}))
    with pytest.raises(ggufkit.GgufkitError, match=r"h\.0\.attn\.gate\.bias"):
        convert(folder)


@pytest.fixture(scope="module")
def published_gpt2(download):
    files = ("config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt")
    return download("openai-community/gpt2", *files)


@pytest.mark.slow
def test_published_gpt2_matches_transformers(published_gpt2, llama, tmp_path):
    text = "The capital of France is Paris, and the capital of Germany is Berlin.\n  It's 1,050 km away."
    ids = transformers.AutoTokenizer.from_pretrained(published_gpt2).encode(text)
    file = ggufkit.convert_model(published_gpt2, tmp_path / "f32.gguf", outtype="f32").path
    with llama.load(file, vocab_only=True) as model:
        assert model.tokenize(text) == ids
    assert_runs_as(reference_logits(published_gpt2, ids), file, llama, ids)


@pytest.mark.slow
def test_published_gpt2_generates_as_a_calibrated_q4_k_m(published_gpt2, llama, tmp_path):
    calibration = ggufkit.Calibration(chunks=2)
    file = ggufkit.quantize_model(published_gpt2, "Q4_K_M", tmp_path / "q.gguf", calibrate=calibration).path
    assert metadata_of(file)["quantize.imatrix.entries_count"] == 48
    assert types_of(file)["blk.0.ffn_up.weight"] == "Q4_K"
    assert "Thursday, Friday" in llama.complete(file, "Sunday, Monday, Tuesday, Wednesday,")
