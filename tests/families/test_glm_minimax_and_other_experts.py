"""GLM, MiniMax-M2, Qwen3-Next, Qwen2-MoE and EXAONE-MoE: as published, and as llama.cpp converts them."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import DECODER, edit_config, edit_weights, reference_logits
from fixtures.comparison import FULL, IDS, SLIDING, TIED, assert_runs_as, convert
from fixtures.families import all_cases
from fixtures.families.exaone3 import LLAMA3 as LLAMA3_ROPE
from fixtures.families.exaone_moe import K_EXAONE
from fixtures.families.glm import CHAT, GLM_0414
from fixtures.families.glm4_moe import GLM_4_6, save_with_selection_bias
from fixtures.families.minimax import M2
from fixtures.families.qwen2_moe import A2_7B
from fixtures.families.qwen3_next import NEXT, YARN
from fixtures.mlx import mlx_layout
from fixtures.readers import metadata_of
from fixtures.real_shapes import CONFIGS, shaped_model
from fixtures.rewriting import altered
from fixtures.split_patterns import LLAMA3, O200K
from fixtures.tokenizers import (
    add_tokens,
    edit_tokenizer,
    read_json,
    save_byte_level_bpe,
    split_by,
    update_json,
    write_json,
)
from ggufkit.families import known_family
from ggufkit.format.metadata import ValueType, numbers, u32
from ggufkit.format.model import array_tensor
from ggufkit.format.reader import read_model

PUBLISHED = {
    "qwen3_next": NEXT,
    "qwen2_moe": A2_7B,
    "glm": CHAT,
    "glm4": GLM_0414,
    "glm4_moe": GLM_4_6,
    "minimax_m2": M2,
    "exaone_moe": K_EXAONE,
}
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "head_dim": 32,
    "moe_intermediate_size": 32,
    "rotary_dim": 16,
}
AS_IN_MEMORY = {"save_options": {"save_original_format": False}}
SCALED = {"rope_scaling": YARN}


def narrowed(model_type):
    return {key: NARROW.get(key, value) for key, value in (DECODER | PUBLISHED[model_type]).items()}


def save(folder, model_type, **fields):
    torch.manual_seed(0)  # for the rates of decay, which start at random
    return save_with_selection_bias(folder / "model", model_type, **narrowed(model_type) | fields)


def copy_last_layer(tensors, source, target):
    for name in [name for name in tensors if name.startswith(source)]:
        tensors[name.replace(source, target)] = tensors[name].clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fields", "prediction_layer"),
    [
        ("qwen3_next", {}, "mtp.layers.0."),
        ("qwen2_moe", {}, None),
        ("glm", {}, None),
        ("glm4", {}, None),
        ("glm4_moe", {}, "model.layers.2."),
        ("minimax_m2", {}, None),
        ("exaone_moe", {"architectures": ["ExaoneMoEForCausalLM"]}, "mtp.layers.0."),
    ],
)
def test_the_published_form_gives_the_file_of_transformers_5s(model_type, fields, prediction_layer, tmp_path):
    expected = convert(save(tmp_path / "new", model_type, **AS_IN_MEMORY))[0].read_bytes()
    folder = save(tmp_path / "old", model_type)
    saved = read_json(folder / "config.json")
    kept = {key: saved[key] for key in ("architectures", "model_type", "vocab_size")}
    code = {"auto_map": {"AutoConfig": "code.Config"}}
    write_json(folder / "config.json", kept | narrowed(model_type) | fields | code)
    if prediction_layer:
        edit_weights(folder, lambda tensors: copy_last_layer(tensors, "model.layers.1.", prediction_layer))
    file, said = convert(folder)
    assert file.read_bytes() == expected
    assert ("Left out: the multi-token prediction layers" in said) == bool(prediction_layer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3_next", TIED | SCALED | {"linear_num_value_heads": 2}),
        ("qwen2_moe", TIED | {"qkv_bias": False}),
        ("glm", TIED | {"attention_bias": False, "partial_rotary_factor": 1.0}),  # GLM-Edge
        ("glm4", SCALED | {"attention_bias": False, "head_dim": 64}),  # GLM-Z1-32B
        ("glm4_moe", {"use_qk_norm": False, "n_group": 2, "n_shared_experts": 2, "norm_topk_prob": False}),
        ("minimax_m2", TIED | {"rotary_dim": 8}),
        ("exaone_moe", TIED | SCALED | {"num_shared_experts": 2}),
        ("exaone_moe", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5000.0}, "rope_theta": None}),
    ],
)
def test_variants_run_as_in_transformers(model_type, fields, llama, tmp_path):
    folder = save(tmp_path, model_type, **fields)
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_next", "minimax_m2"])
def test_a_checkpoint_saved_by_mlx_runs_as_its_source(model_type, llama, tmp_path):
    def as_in_mlx(tensors):
        held = mlx_layout(tensors, model_type)
        tensors.clear()
        tensors.update(held)

    expected = reference_logits(folder := save(tmp_path, model_type), IDS)
    edit_weights(folder, as_in_mlx)
    assert_runs_as(expected, convert(folder)[0], llama)


@pytest.mark.slow
def test_solar_open_has_its_own_defaults(llama, tmp_path):
    fields = {"n_routed_experts": 4, "num_experts_per_tok": 2}
    folder = save_with_selection_bias(tmp_path / "model", "solar_open", **NARROW | fields)
    edit_config(folder, ["rope_parameters", "partial_rotary_factor"])
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


@pytest.mark.slow
def test_minimax_in_fp8_gives_the_file_of_its_values(tmp_path):
    def rounded(tensors, keep_codes):
        for name in [name for name in tensors if "_proj" in name or ".experts." in name]:
            rows, columns = (torch.arange(size // 128) for size in tensors[name].shape)
            scales = 2.0 ** -(6 + (rows[:, None] + 2 * columns) % 4)
            each = torch.kron(scales, torch.ones(128, 128))
            codes = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors[name] = codes if keep_codes else codes.float() * each
            tensors |= {f"{name}_scale_inv": scales} if keep_codes else {}

    folder = all_cases()["minimax_m2-m2"](tmp_path / "model")
    edit_weights(folder, lambda tensors: rounded(tensors, keep_codes=False))
    expected = convert(folder)[0].read_bytes()
    edit_weights(folder, lambda tensors: rounded(tensors, keep_codes=True))
    fp8 = {"activation_scheme": "dynamic", "fmt": "float8_e4m3fn", "quant_method": "fp8"}
    fp8 |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["gate", "lm_head"]}
    edit_config(folder, quantization_config=fp8)
    assert convert(folder)[0].read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "like_layer"), [("glm4_moe", 1), ("exaone_moe", 0)])
def test_a_prediction_layer_from_llama_cpps_converter_is_skipped(model_type, like_layer, llama, tmp_path):
    file = convert(folder := save(tmp_path, model_type))[0]
    model, source = read_model(file), f"blk.{like_layer}."
    layer = [replace(t, name=n.replace(source, "blk.2.")) for n, t in model.tensors.items() if source in n]
    for part, shape in {"eh_proj": (128, 256), "enorm": 128, "hnorm": 128, "shared_head_norm": 128}.items():
        layer.append(array_tensor(f"blk.2.nextn.{part}.weight", np.ones(shape, np.float32)))
    keys = {"block_count": u32(3), "nextn_predict_layers": u32(1)}
    keys = {f"{model.architecture}.{key}": value for key, value in keys.items()}
    theirs = altered(file, keys, {tensor.name: tensor for tensor in layer}, tmp_path / "m.gguf")
    model = read_model(theirs)
    assert not known_family(model).tensor_problems(model)
    assert_runs_as(reference_logits(folder, IDS), theirs, llama)
    log = llama.log("llama-fit-params", "-m", theirs, "-c", 65536, "-fitp", "on", "-v", until="graph splits")
    cache = ggufkit.inspect_file(theirs, context=65536).summary["fit"]["kv_cache"]
    sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)
    assert cache / 2**20 == pytest.approx(sum(map(float, sizes)), abs=0.011)


@pytest.mark.slow
def test_chatglm_with_fused_attention_from_llama_cpps_converter_runs(llama, tmp_path):
    file = convert(folder := save(tmp_path, "glm"))[0]
    stored, changes = read_model(file).tensors, {}
    for name in [name for name in stored if ".attn_q." in name]:
        parts = [stored[name.replace("attn_q", f"attn_{part}")] for part in "qkv"]
        values = [part.values(0, part.row_count).reshape(part.shape[::-1]) for part in parts]
        fused = array_tensor(name.replace("attn_q", "attn_qkv"), np.concatenate(values))
        changes |= {fused.name: fused} | dict.fromkeys(part.name for part in parts)
    model = read_model(theirs := altered(file, tensors=changes, name=tmp_path / "m.gguf"))
    assert not known_family(model).tensor_problems(model)
    assert_runs_as(reference_logits(folder, IDS), theirs, llama)


@pytest.mark.slow
def test_an_adapter_on_which_llama_cpp_aborts_is_refused(gguf, tmp_path):
    save_adapter("adapter", save(tmp_path, "glm4"), target_modules=["q_proj", "o_proj"])
    assert gguf("convert", "adapter", "--adapter", status=1).failed_with("o_proj", "aborts")


def test_layouts_that_we_do_not_run_are_of_no_family():
    vision = shaped_model(
        CONFIGS["glm4"], {"rope.dimension_sections": numbers(ValueType.INT32, [8, 12, 12, 0])}
    )
    unsplit = shaped_model(CONFIGS["qwen3_next"])
    assert known_family(unsplit)
    unsplit.tensors["blk.0.ssm_in.weight"] = unsplit.tensors.pop("blk.0.attn_qkv.weight")
    assert not known_family(vision) and not known_family(unsplit)


GLM_TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.mark.slow
@pytest.mark.parametrize("adds_prefix", [False, True])
def test_glm_stops_where_the_next_turn_begins(adds_prefix, gguf, llama, tmp_path):
    """Some of its tokenizers put two tokens before a text, where GGUF has one BOS."""
    texts = "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"
    ids = {}

    def tokenizer(folder):
        size = save_byte_level_bpe(folder, 512, split_by(LLAMA3), ignore_merges=True)
        ids.update(zip(texts, add_tokens(folder, *texts), strict=True))
        if adds_prefix:
            template = processors.TemplateProcessing("[gMASK] <sop> $A", special_tokens=list(ids.items())[:2])
            edit_tokenizer(folder, post_processor=template)
        settings = {"bos_token": None, "eos_token": "<|endoftext|>", "chat_template": GLM_TEMPLATE}
        update_json(folder / "tokenizer_config.json", **settings)
        return size + len(texts)

    folder = save(tmp_path, "glm4", tokenizer=tokenizer)
    update_json(folder / "generation_config.json", eos_token_id=[0, ids["<|user|>"], ids["<|observation|>"]])
    file, said = convert(folder)
    source, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "It's 12345 dogs"}]
    prompt = source.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    with llama.load(file, vocab_only=True) as model:
        assert [text for text in texts if model.stops_at(ids[text])] == ["<|user|>", "<|observation|>"]
        assert model.tokenize(prompt) == source.encode(prompt, add_special_tokens=False)
    assert ("<sop>" in said) == adds_prefix
    report = gguf("verify", file, "--source", folder)
    assert ("Start a plain prompt" in " ".join(report.out.split())) == adds_prefix


EXAONE_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
_TO_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
MINIMAX_SPLITTER = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(O200K), "removed", True), _TO_BYTES])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "splitter", "name"),
    [("minimax_m2", MINIMAX_SPLITTER, "gpt-4o"), ("exaone_moe", split_by(EXAONE_PATTERN), "exaone-moe")],
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(model_type, splitter, name, llama, tmp_path):
    write_json(tmp_path / "model/config.json", DECODER | PUBLISHED[model_type] | {"model_type": model_type})
    edit_config(folder := tmp_path / "model", vocab_size=save_byte_level_bpe(folder, 512, splitter))
    edit_tokenizer(folder, normalizer=normalizers.NFC())
    file, text = convert(folder, vocab_only=True)[0], "It'S 1234567 lazy dogs \n\n  they've\r\n한 글,  (x)/y"
    assert metadata_of(file)["tokenizer.ggml.pre"] == name
    with llama.load(file, vocab_only=True) as model:
        assert model.tokenize(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "layers without experts"),
        ("qwen3_next", {"attention_bias": True}, "biases"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2_moe", {"decoder_sparse_step": 2}, "layers without experts"),
        ("glm", {"head_dim": 32}, "do not add up"),
        ("glm4_moe", {"n_shared_experts": 0}, "no shared expert"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("exaone_moe", {"swiglu_limits": [0, 7.0]}, "swiglu_limits"),
        ("exaone_moe", {"sliding_windows": [64, 0]}, "sliding_windows"),
        ("exaone_moe", {"sliding_window": None}, "layers of one type"),
        ("exaone_moe", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("exaone_moe", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers"),
    ],
)
def test_config_that_llama_cpp_would_run_differently_is_refused(model_type, fields, cause, gguf, tmp_path):
    config = DECODER | PUBLISHED[model_type] | {"model_type": model_type} | fields
    write_json(tmp_path / "model" / "config.json", config)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)
