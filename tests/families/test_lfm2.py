"""LFM2's published spellings, and the settings that llama.cpp cannot run."""

import pytest
from transformers import AutoTokenizer

from fixtures.checkpoints import DECODER, edit_config, edit_weights, reference_logits
from fixtures.comparison import IDS, assert_runs_as, convert
from fixtures.families.lfm2 import DENSE, MIXTURE, save_dense, save_mixture
from fixtures.tokenizers import save_byte_level_bpe, split_by, write_json

pytestmark = pytest.mark.slow

WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"


@pytest.mark.parametrize(
    ("remove", "fields"),
    [
        (  # LFM2-1.2B
            ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"],
            {"block_ff_dim": 640, "rope_theta": 1e6, "num_heads": 4, "use_pos_enc": True},
        ),
        (  # LFM2.5, in which the old names prevail
            ["full_attn_idxs", "norm_eps"],
            {"block_auto_adjust_ff_dim": False, "block_ff_dim": 512, "intermediate_size": 640}
            | {"tie_embedding": True, "tie_word_embeddings": False},
        ),
        ([], {"intermediate_size": 768, "block_ffn_dim_multiplier": None, "block_multiple_of": 1000}),
        ([], {"intermediate_size": 300, "block_ffn_dim_multiplier": 2.0}),
    ],
)
def test_each_spelling_gives_one_file(remove, fields, tmp_path):
    folder = save_dense(tmp_path / "model")
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, remove, **fields)
    assert convert(folder)[0].read_bytes() == expected


def test_convolutions_saved_by_mlx_give_the_same_file(tmp_path):
    def channels_last(tensors):
        name = "model.layers.0.conv.conv.weight"
        tensors[name] = tensors[name].transpose(1, 2).contiguous()

    folder = save_dense(tmp_path / "model")
    expected = convert(folder)[0].read_bytes()
    edit_weights(folder, channels_last)
    assert convert(folder)[0].read_bytes() == expected


def test_routers_without_a_bias_and_fused_experts_run_as_in_transformers(llama, tmp_path):
    fields = {"use_expert_bias": False, "num_dense_layers": 0, "conv_L_cache": 4}
    folder = save_mixture(tmp_path / "model", save_options={"save_original_format": False}, **fields)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


@pytest.mark.parametrize(
    "pattern",
    [
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{WORDS}|\s*[\r\n]+|\s+(?!\S)|\s+",
        rf"'(?i:[sdmt]|ll|ve|re)|{WORDS}|\s*[\r\n]|\s+(?!\S)|\s+",
    ],
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(pattern, llama, tmp_path):
    folder = save_dense(
        tmp_path / "model", tokenizer=lambda to: save_byte_level_bpe(to, 512, split_by(pattern))
    )
    file, said = convert(folder)
    text = "It'S 1234567 lazy dogs \n\n  they've\r\nété,  (x)"
    with llama.load(file, vocab_only=True) as model:
        assert model.tokenize(text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert "pre-tokenizer" not in said


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2", {"full_attn_idxs": None}, "all attention"),
        ("lfm2", {"full_attn_idxs": []}, "all convolutions"),
        ("lfm2", {"full_attn_idxs": 1}, "a list"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "'sliding_attention'"),
        ("lfm2", {"layer_types": ["conv"]}, "1 layer_types for 2 layers"),
        ("lfm2", {"head_dim": 32}, "do not add up"),
        ("lfm2_moe", MIXTURE | {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2_moe", MIXTURE | {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
    ],
)
def test_config_that_llama_cpp_would_run_differently_is_refused(model_type, fields, cause, gguf, tmp_path):
    write_json(tmp_path / "model" / "config.json", DECODER | DENSE | {"model_type": model_type} | fields)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)
