"""A checkpoint of an unknown class that is one of the families under another name."""

import pytest
import torch

import ggufkit
from fixtures.checkpoints import edit_config, edit_weights, save_checkpoint
from fixtures.readers import metadata_of

RENAMED = {
    "architectures": ["HanulForCausalLM"],
    "model_type": "hanul",
    "auto_map": {"AutoConfig": "hanul.HanulConfig", "AutoModelForCausalLM": "hanul.HanulForCausalLM"},
}


def rename(folder, **fields):
    edit_config(folder, **RENAMED | fields)
    (folder / "hanul.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return folder


def logits_check(outcome):
    return next(check for check in outcome.json["checks"] if check["name"] == "logits")


def test_the_option_in_the_error_gives_the_stock_models_file(gguf, own_llama, tmp_path):
    gguf("convert", own_llama, "-o", "stock.gguf")
    refused = gguf("convert", rename(own_llama), status=1)
    assert refused.failed_with("HanulForCausalLM", "tensors and settings", "--family llama.", "gguf verify")
    assert "gguf verify" in gguf("convert", own_llama, "--family", "LlamaForCausalLM", "-o", "m.gguf").err
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "stock.gguf").read_bytes()
    with pytest.raises(ggufkit.GgufkitError, match=r'ConfigOptions\(family="llama"\)'):
        ggufkit.convert_model(own_llama)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["quantize {} Q8_0", "imatrix {} --chunks 1 -c 64", "eval m.gguf --reference {} --chunks 1 -c 64"],
)
def test_the_other_commands_take_it(command, gguf, own_llama):
    gguf("convert", own_llama, "-o", "m.gguf")
    words = [rename(own_llama) if word == "{}" else word for word in command.split()]
    assert gguf(*words, status=1).failed_with("--family llama")
    gguf(*words, "--family", "llama")


def test_settings_that_the_family_does_not_read_are_named(gguf, own_llama):
    rename(own_llama, scale_emb=12)
    advice = "does not read 'scale_emb'", "--family llama --ignore-custom-code"
    assert gguf("convert", own_llama, status=1).failed_with(*advice)
    edit_config(own_llama, remove=["auto_map"])
    assert gguf("convert", own_llama, "--family", "llama", status=1).failed_with("'scale_emb'")
    assert "'scale_emb'" in gguf("convert", own_llama, "--family", "llama", "--ignore-custom-code").err


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({"sliding_window": 64}, "mistral"),
        ({"architectures": ["HanulMistralForCausalLM"]}, "mistral"),
        ({"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 8}, "granite"),
    ],
)
def test_the_config_chooses_among_families_with_the_same_tensors(fields, family, gguf, own_llama):
    assert gguf("convert", rename(own_llama, **fields), status=1).failed_with(f"--family {family}.")
    gguf("convert", own_llama, "--family", family, "-o", "m.gguf")
    assert metadata_of("m.gguf")["general.architecture"] == family.replace("mistral", "llama")


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({"model.layers.0.mixer.weight": torch.ones(4)}),
        lambda tensors: tensors.pop("model.layers.1.mlp.gate_proj.weight"),
        lambda tensors: tensors.update({"model.norm.weight": torch.ones(4)}),
    ],
)
def test_no_family_is_named_unless_every_tensor_fits(change, gguf, own_llama):
    edit_weights(rename(own_llama), change)
    refused = gguf("convert", own_llama, status=1)
    assert refused.failed_with("not supported") and "--family" not in refused.err
    assert gguf("convert", own_llama, "--family", "llama", status=1).failed_with("do not fit")


def test_a_wrong_family_is_a_usage_error(gguf, own_llama):
    assert gguf("convert", own_llama, "--family", "alpaca", status=2).failed_with("'alpaca'", "qwen3")
    assert gguf("convert", own_llama, "--family", "gemma2", status=2).failed_with("of the family llama")
    assert "another class" not in gguf("convert", own_llama, "--family", "llama").err


@pytest.mark.slow
def test_verify_says_that_the_stock_class_stood_in(gguf, own_llama):
    gguf("convert", rename(own_llama), "--family", "llama", "-o", "m.gguf")
    check = logits_check(gguf("verify", "m.gguf", "--source", own_llama, "--json"))
    assert check["status"] == "warning" and "LlamaForCausalLM stood in" in check["detail"]
    assert not (own_llama / "ran").exists()


@pytest.mark.slow
def test_verify_fails_a_class_of_transformers_that_only_looks_like_the_family(gguf, tmp_path):
    """Helium has Llama's tensors and settings, and pairs the values of a head differently for RoPE."""
    folder = save_checkpoint(tmp_path / "model", "helium", head_dim=64)
    gguf("convert", folder, "--family", "llama", "-o", "m.gguf")
    check = logits_check(
        gguf("verify", "m.gguf", "--source", folder, "--family", "llama", "--json", status=1)
    )
    assert check["status"] == "failed" and "stood in" not in check["detail"]
