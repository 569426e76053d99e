"""Gemma 3n and Llama 4, beyond the cases that every family has."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_weights, mean_divergence, reference_logits, run_reference
from fixtures.comparison import FULL, IDS, NARROW, SLIDING, assert_runs_as, convert
from fixtures.families import gemma3n, llama4
from fixtures.families.gemma3n import save_gemma3n
from fixtures.families.llama4 import save_llama4
from fixtures.readers import metadata_of
from fixtures.real_shapes import CONFIGS, shaped_model
from fixtures.split_patterns import O200K
from fixtures.tokenizers import (
    add_tokens,
    edit_tokenizer,
    read_json,
    save_byte_level_bpe,
    split_by,
    update_json,
    write_json,
)
from ggufkit.engine.generation import generate, greedy
from ggufkit.engine.machine import Machine
from ggufkit.families import network_of
from ggufkit.format.reader import read_model

SMALL = NARROW | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def as_published(folder, name, towers, prefix, text_fields, removed=(), **outer):
    """Inside the multimodal class, with the config as transformers 4 saved it."""
    text = read_json(folder / "config.json") | text_fields
    text = {key: text[key] for key in text.keys() - {"architectures", "rope_parameters", *removed}}
    outer |= {"architectures": [f"{name}ForConditionalGeneration"], "model_type": name.lower()}
    write_json(folder / "config.json", outer | {"text_config": text})

    def nest(tensors):
        for key in list(tensors):
            tensors[prefix(key)] = tensors.pop(key)
        tensors |= {key: torch.ones(4, 4) for key in towers}

    edit_weights(folder, nest)


def generated_logits(file, prompt, count):
    """With our engine's cache. Gives the tokens that were read, and the logits after the last `count`."""
    logits, network = [], network_of(read_model(file))
    [new] = generate(network, [prompt], Machine(1), count, sample=lambda x: greedy(logits.append(x) or x))
    return prompt + new[:-1], torch.cat(logits).numpy()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """It has dense activations after 10 layers, and shares keys after 20."""
    folder = save_gemma3n(
        tmp_path_factory.mktemp("gemma3n") / "model", 25, **SMALL | {"intermediate_size": 512}
    )
    return folder, reference_logits(folder, IDS)


@pytest.mark.slow
def test_gemma3n_runs_without_the_keys_that_transformers_5_drops(deep, llama):
    folder, expected = deep
    file = convert(folder)[0]
    assert_runs_as(expected, file, llama)
    ids, logits = generated_logits(file, IDS, 3)
    np.testing.assert_allclose(logits, reference_logits(folder, ids)[-3:], atol=1e-3 * expected.std())


@pytest.mark.slow
def test_gemma3n_as_published(deep, llama, tmp_path):
    folder = Path(shutil.copytree(deep[0], tmp_path / "model"))

    def add_unused_keys(tensors):
        for name in [name for name in tensors if re.search(r"\.1[5-9]\.self_attn\.[kv]_", name)]:
            tensors[re.sub(r"\d+", lambda layer: str(int(layer[0]) + 5), name)] = tensors[name].clone()

    edit_weights(folder, add_unused_keys)
    text = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "altup_lr_multiplier": 1.0}
    towers = ["vision_tower.timm_model.conv_stem.conv", "audio_tower.conformer.0.norm"]
    towers += ["embed_vision.embedding", "embed_audio.embedding"]
    as_published(
        folder,
        "Gemma3n",
        [f"model.{name}.weight" for name in towers],
        lambda name: name.replace("model.", "model.language_model.", 1),
        text | {"query_pre_attn_scalar": 256},
        ["tie_word_embeddings"],
        vision_config={"model_type": "gemma3n_vision"},
        audio_config={"model_type": "gemma3n_audio"},
    )
    file, said = convert(folder)
    assert "Images will not work" in said and "Audio will not work" in said
    assert_runs_as(deep[1], file, llama)
    calibration = ggufkit.Calibration(chunk_size=64, chunks=1)
    small = ggufkit.quantize_model(file, "Q2_K_S", tmp_path / "small.gguf", calibrate=calibration)
    with llama.load(small.path) as model:
        assert np.isfinite(model.logits(IDS)).all()


@pytest.mark.slow
def test_gemma3n_with_other_rope_settings_and_a_head(llama, tmp_path):
    fields = gemma3n.LINEAR | {
        "rope_theta": 5000.0,
        "rope_local_base_freq": 50.0,
        "tie_word_embeddings": False,
    }
    folder = save_gemma3n(tmp_path / "model", **SMALL | fields | {"intermediate_size": 512})
    assert_runs_as(reference_logits(folder, IDS), convert(folder)[0], llama)


def save_llama4_tokenizer(folder):
    save_byte_level_bpe(folder, splitter=split_by(O200K), ignore_merges=True)
    bos, *_, last = add_tokens(folder, "<|begin_of_text|>", "<|end_of_text|>", "<|eom|>", "<|eot|>")
    template = {"single": "<|begin_of_text|> $A", "special_tokens": [("<|begin_of_text|>", bos)]}
    edit_tokenizer(folder, post_processor=processors.TemplateProcessing(**template))
    update_json(folder / "tokenizer_config.json", bos_token="<|begin_of_text|>", eos_token="<|eot|>")
    return last + 1


def separate_fp8_experts(tensors):
    """Gives what to store. `tensors` is left with the values that those stand for."""
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - stored.keys():
        block, _, fused = name.rpartition(".")
        scales = tensors[name].abs().amax(1, keepdim=True) / 448
        codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
        tensors[name] = codes.float() * scales
        parts = ["down_proj"] if fused == "down_proj" else ["gate_proj", "up_proj"]
        for suffix, stack in (("weight", codes), ("weight_scale", scales)):
            for expert, matrix in enumerate(stack):
                for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                    stored[f"{block}.{expert}.{part}.{suffix}"] = rows.clone().contiguous()
    return stored


@pytest.mark.slow
def test_maverick_as_published_in_fp8(llama, tmp_path):
    fields = SMALL | llama4.MAVERICK | {"intermediate_size": 32}
    folder, stored = save_llama4(tmp_path / "model", tokenizer=save_llama4_tokenizer, **fields), {}
    edit_weights(folder, lambda tensors: stored.update(separate_fp8_experts(tensors)))
    expected = reference_logits(folder, IDS)
    edit_weights(folder, lambda tensors: tensors.clear() or tensors.update(stored))
    stops = list(range(len(expected[0])))[-3:]
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    as_published(
        folder,
        "Llama4",
        ["vision_model.patch_embedding.linear.weight", "multi_modal_projector.linear_1.weight"],
        lambda name: f"language_model.{name}",
        {"rope_theta": 5e5, "no_rope_layers": [], "attn_temperature_tuning": 4, "eos_token_id": stops},
        ["layer_types", "moe_layers", "floor_scale", "attn_scale", "no_rope_layer_interval"],
        vision_config={"model_type": "llama4_vision_model"},
        quantization_config=quantization | {"config_groups": {"group_0": {"weights": weights}}},
    )
    file, said = convert(folder)
    assert "Images will not work" in said
    assert_runs_as(expected, file, llama)
    keys = metadata_of(file)
    assert {keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")} >= set(stops[1:])
    with llama.load(file, vocab_only=True) as model:
        text = "It's 12345 camelCase words.\n"
        assert model.tokenize(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.slow
def test_llama4_beyond_its_first_chunk(llama, tmp_path):
    """Its temperature starts to rise there too."""
    fields = {"num_attention_heads": 1, "max_position_embeddings": 16384, "num_experts_per_tok": 4}
    folder = save_llama4(tmp_path / "model", **SMALL | fields | {"intermediate_size_mlp": 64})
    ids = np.random.default_rng(0).integers(20, 250, 8195).tolist()
    expected = run_reference(transformers.AutoModelForCausalLM.from_pretrained(folder), ids)[-4:]
    with llama.load(convert(folder)[0]) as model:
        assert mean_divergence(expected, model.logits(ids)[-4:]) < 1e-5


@pytest.mark.slow
def test_our_engine_generates_across_llama4s_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("ggufkit.families.llama4._CHUNK", 22)
    fields = {"attention_chunk_size": 22, "floor_scale": 22, "num_experts_per_tok": 2}
    folder = save_llama4(tmp_path / "model", **SMALL | fields)
    ids, ours = generated_logits(convert(folder)[0], IDS, 5)
    expected = reference_logits(folder, ids)[-5:]
    np.testing.assert_allclose(ours, expected, atol=1e-3 * expected.std())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "length"),
    [({"attention_chunk_size": 64}, 64), ({"floor_scale": 65}, 64)],
    ids=["chunk", "floor"],
)
def test_llama4_claims_the_context_in_which_llama_cpp_matches(fields, length, llama, tmp_path):
    folder = save_llama4(tmp_path / "model", **SMALL | fields)
    file, said = convert(folder)
    assert f"ignores this config's {min(fields)}" in said
    assert metadata_of(file)["llama4.context_length"] == length == len(IDS)
    assert_runs_as(reference_logits(folder, IDS), file, llama)


@pytest.mark.slow
@pytest.mark.parametrize("is_separate", [False, True], ids=["fused", "separate"])
def test_an_adapter_merges_into_llama4s_transposed_experts(is_separate, llama, tmp_path):
    """The down projections are square, so their shape does not tell the layout."""
    folder, stored = save_llama4(tmp_path / "model", **SMALL), {}
    edit_weights(folder, lambda tensors: stored.update(separate_fp8_experts(tensors)))
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected = run_reference(save_adapter(tmp_path / "adapter", folder, **targets), IDS)
    if is_separate:
        edit_weights(folder, lambda tensors: tensors.clear() or tensors.update(stored))
    assert_runs_as(expected, convert(tmp_path / "adapter")[0], llama)


@pytest.mark.parametrize(
    ("shape", "fields", "cause"),
    [
        ("gemma3n", {"laurel_rank": 32}, "laurel_rank 32 in place of 64"),
        ("gemma3n", {"final_logit_softcapping": None}, "final_logit_softcapping None"),
        ("gemma3n", {"intermediate_size": [8192] * 20 + [16384] * 15}, "differs between layers"),
        ("gemma3n", {"num_kv_shared_layers": 10}, "num_kv_shared_layers 10 of 35"),
        ("gemma3n", {"activation_sparsity_pattern": [0.0] * 35}, "activation_sparsity_pattern"),
        ("gemma3n", {"num_hidden_layers": 10, "num_kv_shared_layers": 0}, "activation_sparsity_pattern"),
        ("gemma3n", {"layer_types": [SLIDING] * 34 + [FULL]}, "one layer of 5"),
        ("llama4", {"use_qk_norm": True}, "use_qk_norm true with 128 experts"),
        ("llama4", {"num_local_experts": 64}, "use_qk_norm false with 64 experts"),
        ("llama4", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("llama4", {"layer_types": [FULL] * 48}, "layer_types"),
        ("llama4", {"moe_layers": [0, 2]}, "moe_layers"),
        ("llama4", {"interleave_moe_layer_step": 0}, "moe_layers"),
    ],
)
def test_what_llama_cpp_fixes_in_its_code_must_match(shape, fields, cause):
    with pytest.raises(ggufkit.GgufkitError, match=cause):
        shaped_model(CONFIGS[shape] | fields)
