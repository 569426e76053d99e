"""What the common suite leaves out of these families: other spellings, variants, tokenizers and refusals."""

import pytest
import torch
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import (
    DECODER,
    edit_config,
    edit_weights,
    reference_logits,
    run_reference,
)
from fixtures.comparison import FULL, IDS, LINEAR, NARROW, SLIDING, STRETCHED, TIED, assert_runs_as, convert
from fixtures.families import cohere, exaone3, gpt_neox, olmo, smollm3
from fixtures.readers import metadata_of
from fixtures.split_patterns import LLAMA3, O200K
from fixtures.tokenizers import ENGLISH, KOREAN, save_byte_level_bpe, write_json

pytestmark = pytest.mark.slow

OLMO3, SMOLLM3 = olmo.CASES["olmo3"]["yarn"], smollm3.CASES["smollm3"]["nope"]
NEOX, AYA, R7B = (
    gpt_neox.CASES["gpt_neox"]["parallel"],
    cohere.CASES["cohere"]["aya"],
    cohere.CASES["cohere2"]["r7b"],
)
NEW = "rope_parameters"


@pytest.mark.parametrize(
    ("save", "remove", "fields"),
    [
        (OLMO3, [NEW], {"rope_theta": 500000, "rope_scaling": olmo.YARN}),
        (OLMO3, ["layer_types"], {NEW: olmo.YARN | {"rope_theta": 500000}, "rope_theta": None}),  # 5.0 to 5.3
        (SMOLLM3, [NEW, "no_rope_layers", "layer_types"], {"rope_theta": 5e6, "rope_scaling": None}),
        (NEOX, [NEW, "attention_bias", "use_parallel_residual"], gpt_neox.PYTHIA | {"num_steps": "step1"}),
        (
            AYA,
            [NEW, "tie_word_embeddings"],
            cohere.AYA | {"max_position_embeddings": 64, "model_max_length": 1024},
        ),
        (R7B, [NEW, "layer_types"], cohere.R7B | {"auto_map": {"AutoModel": "modeling.Model"}}),
        (exaone3.save_as_llama, exaone3.LLAMAS_OWN, exaone3.PUBLISHED),
    ],
)
def test_transformers_4_and_5_give_one_file(save, remove, fields, tmp_path):
    folder = save(tmp_path / "model", **NARROW)
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, remove, **fields)
    assert convert(folder)[0].read_bytes() == expected


@pytest.mark.parametrize(
    ("save", "fields"),
    [
        (OLMO3, {"layer_types": [SLIDING, FULL] * 2, **TIED}),
        (OLMO3, {"layer_types": [FULL] * 4}),
        (SMOLLM3, {NEW: STRETCHED, "tie_word_embeddings": False}),
        (NEOX, {"use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 500, **TIED}),
        (NEOX, {"rotary_pct": 0.5, "save_options": {"save_original_format": False}}),  # polyglot-ko's share
        (AYA, {"num_hidden_layers": 64, "use_qk_norm": True}),  # Command R+
        (R7B, {"layer_types": [SLIDING, FULL] * 2, NEW: LINEAR}),
        (exaone3.save_as_llama, {"head_dim": 32, "save_options": {"save_original_format": False}, **TIED}),
    ],
)
def test_variant_runs_as_in_transformers(save, fields, llama, tmp_path):
    folder = save(tmp_path / "model", **NARROW | fields)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


def test_old_neox_buffers_are_not_weights(tmp_path):
    def add_buffers(tensors):
        attention = "gpt_neox.layers.0.attention"
        tensors[f"{attention}.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
        tensors[f"{attention}.masked_bias"] = torch.tensor(-1e9)
        tensors[f"{attention}.rotary_emb.inv_freq"] = torch.ones(2)

    folder = NEOX(tmp_path / "model", **NARROW)
    expected = convert(folder)[0].read_bytes()
    edit_weights(folder, add_buffers)
    assert convert(folder)[0].read_bytes() == expected


def test_cohere_biases_are_left_out_only_if_they_are_zero(tmp_path):
    def biases(value):
        names = "model.norm.bias", "model.layers.1.self_attn.o_proj.bias"
        return lambda tensors: tensors.update(
            zip(names, (torch.zeros(64), torch.eye(64)[9] * value), strict=True)
        )

    folder = R7B(tmp_path / "model", **NARROW)
    expected = convert(folder)[0].read_bytes()
    edit_weights(folder, biases(0))
    assert convert(folder)[0].read_bytes() == expected
    edit_weights(folder, biases(0.5))
    with pytest.raises(ggufkit.GgufkitError, match=r"o_proj\.bias is not zero"):
        convert(folder)


@pytest.mark.parametrize(
    ("save", "modules"),
    [
        (NEOX, ["query_key_value", "embed_in", "lm_head"]),
        (exaone3.save_published, ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens"]),
    ],
)
def test_an_adapter_merges_into_a_base_that_stores_other_names(save, modules, llama, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save(tmp_path / "model", **NARROW), trust_remote_code=False)
    trained = save_adapter(tmp_path / "adapter", base, target_modules=modules).get_base_model()
    assert_runs_as(run_reference(trained, IDS), convert(tmp_path / "adapter")[0], llama)


@pytest.mark.parametrize(
    ("save", "fields"), [(exaone3.save_published, {}), (OLMO3, {NEW: olmo.YARN | {"rope_theta": 500000}})]
)
def test_verify_compares_with_transformers(save, fields, gguf, tmp_path):
    edit_config(folder := save(tmp_path / "model", **NARROW), **fields)
    file, _ = convert(folder)
    checks = gguf("verify", file, "--source", "model", "--json").json["checks"]
    assert {check["name"]: check["status"] for check in checks}["logits"] == "passed"


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
WORDS, DIGITS = (
    pre_tokenizers.ByteLevel(add_prefix_space=False),
    pre_tokenizers.Digits(individual_digits=True),
)
IDLE_BERT = normalizers.BertNormalizer(False, False, False, False)


@pytest.mark.parametrize(
    ("steps", "normalizer", "pre"),
    [
        ([split(LLAMA3, "removed", invert=True), BYTES], None, "dbrx"),
        ([WORDS], normalizers.Sequence([normalizers.NFKC(), IDLE_BERT]), "gpt-2"),
        ([DIGITS, WORDS], normalizers.NFC(), "smollm"),
        ([DIGITS, WORDS], normalizers.NFKC(), "smollm"),
        ([split(r"\d{1,3}(?=(?:\d{3})*\b)"), split(O200K), BYTES], None, "tiny_aya"),
    ],
    ids=["OLMo", "polyglot-ko", "Command R", "EXAONE", "tiny-aya"],
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(steps, normalizer, pre, llama, tmp_path):
    text = "It's 1234567 lazy dogs \n\n  they've (x) 한국어 문장입니다."

    def save(folder):
        size = save_byte_level_bpe(
            folder, 900, pre_tokenizers.Sequence(steps), text=ENGLISH + KOREAN + text * 9
        )
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.normalizer = normalizer
        tokenizer.save(str(folder / "tokenizer.json"))
        return size

    file, _ = convert(folder := AYA(tmp_path / "model", tokenizer=save, **NARROW))
    assert metadata_of(file)["tokenizer.ggml.pre"] == pre
    with llama.load(file, vocab_only=True) as model:
        assert model.tokenize(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def test_smollm3_claims_only_the_window_that_llama_cpp_ignores(tmp_path):
    file, said = convert(SMOLLM3(tmp_path / "model", use_sliding_window=True, sliding_window=100, **NARROW))
    assert metadata_of(file)["smollm3.context_length"] == 100 and "sliding window" in said


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("olmo2", {"head_dim": 32}, "do not add up"),
        ("olmo2", {"rope_scaling": exaone3.LLAMA3}, "'llama3'"),
        ("olmo3", {NEW: {FULL: STRETCHED, SLIDING: STRETCHED}}, "sliding layers with rope scaling"),
        (
            "olmo3",
            {NEW: {FULL: {"rope_theta": 1e6}, SLIDING: {"rope_theta": 1e4}}},
            "rope_theta of their own",
        ),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1]}, "no_rope_layers"),
        ("gpt_neox", {"hidden_act": "relu"}, "'relu'"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("cohere", {"use_qk_norm": True}, "4 layers with use_qk_norm"),
        ("cohere", {"num_hidden_layers": 64}, "64 layers without use_qk_norm"),
        ("cohere", {}, "tie_word_embeddings"),
        ("cohere2", {"logit_scale": 0, **TIED}, "logit_scale"),
        ("cohere2", {"layer_types": [FULL, SLIDING] * 2, **TIED}, "layer_types"),
        ("exaone", {"activation_function": "gelu"}, "'gelu'"),
    ],
)
def test_config_that_llama_cpp_would_run_differently_is_refused(model_type, fields, cause, gguf, tmp_path):
    config = DECODER | {"model_type": model_type, "num_hidden_layers": 4} | fields
    write_json(tmp_path / "model" / "config.json", config)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)
