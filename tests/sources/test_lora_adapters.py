"""An adapter as MODEL: its base, its tokenizer, and what is refused."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures.adapters import save_adapter, save_merged
from fixtures.checkpoints import edit_config, mean_divergence, save_checkpoint
from fixtures.opened import open_weights, refusal
from fixtures.tokenizers import CHATML, save_sentencepiece, save_sentencepiece_json, update_json, write_json
from ggufkit.format.reader import read_model
from ggufkit.vocab.chat.template import render_chat

OPTIONS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
MARKED = "{% for message in messages %}> {{ message.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def saved(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_merged(folder / "merged", save_adapter(folder / "adapter", tiny_llama))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return Path(shutil.copytree(saved / "adapter", tmp_path / "work" / "adapter"))


def edit_tensors(adapter, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    save_file({name: t for name, t in change(tensors).items() if t is not None}, adapter / WEIGHTS)


def same_weights(opened, other):
    return opened.equals({name: other.values(name) for name in other.tensors})


def metadata_of(gguf, model, *options):
    gguf("convert", model, "--vocab-only", "-o", "vocab.gguf", "--force", *options)
    return read_model(Path("vocab.gguf")).metadata


@pytest.mark.slow
def test_korean_tokens_and_chatml_reach_llama_cpp_in_one_command(gguf, llama, tmp_path):
    base = save_checkpoint(tmp_path / "base", tokenizer=save_sentencepiece_json)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    old_size = len(tokenizer)
    tokenizer.add_tokens(
        [transformers.AddedToken(word, normalized=False) for word in ("안녕하세요", "한국어")]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    tokenizer.chat_template = CHATML
    adapter = tmp_path / "Korean"
    trained = save_adapter(adapter, base, rows=len(tokenizer), modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(adapter)
    chat = [{"role": "user", "content": "안녕하세요한국어 the dog"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert set(range(old_size, old_size + 4)) <= set(expected)

    gguf("quantize", adapter, "Q4_K_M", "-o", "q.gguf")
    prompt = render_chat(read_model(Path("q.gguf")).metadata, chat, add_generation_prompt=True)
    with torch.no_grad():
        reference = trained(torch.tensor([expected])).logits[0]
    with llama.load("q.gguf") as model:
        assert model.tokenize(prompt, add_special=False) == expected
        assert model.stops_at(tokenizer.eos_token_id)
        quantized = model.logits(expected)
    tokenizer.save_pretrained(save_merged(tmp_path / "merged", trained))
    gguf("quantize", tmp_path / "merged", "Q4_K_M", "-o", "merged.gguf")
    with llama.load("merged.gguf") as model:
        assert mean_divergence(model.logits(expected), quantized) < 0.01
    gguf("convert", adapter, "--outtype", "f32", "-o", "exact.gguf")
    with llama.load("exact.gguf") as model:
        assert mean_divergence(reference, model.logits(expected)) < 1e-6
    assert len(metadata_of(gguf, adapter)["tokenizer.ggml.tokens"].data) == old_size + 4


def test_a_saved_head_unties_the_file(gguf, llama, tmp_path):
    base = save_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    trained = save_adapter(tmp_path / "adapter", base, modules_to_save=["lm_head"], use_dora=True)
    gguf("convert", tmp_path / "adapter", "--outtype", "f32", "-o", "out.gguf")
    ids = list(range(30))
    with llama.load("out.gguf") as model, torch.no_grad():
        assert mean_divergence(trained(torch.tensor([ids])).logits[0], model.logits(ids)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("base_file", [False, True])
@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_template_alone_wins_over_the_bases(gguf, adapter, own_llama, file, base_file):
    if base_file:
        (own_llama / "chat_template.jinja").write_text(CHATML)
    if file.endswith(".json"):
        write_json(adapter / file, {"chat_template": MARKED})
    else:
        (adapter / file).write_text(MARKED)
    metadata, base = metadata_of(gguf, adapter, "--base", own_llama), metadata_of(gguf, own_llama)
    assert metadata["tokenizer.chat_template"].data == MARKED
    assert metadata["tokenizer.ggml.eos_token_id"].data == base["tokenizer.ggml.eos_token_id"].data


def test_the_adapters_vocabulary_is_not_mixed_with_the_bases(gguf, adapter):
    save_sentencepiece(adapter)
    metadata = metadata_of(gguf, adapter, "--allow-tokenizer-mismatch")  # it lacks the template's markers
    assert metadata["tokenizer.ggml.model"].data == "llama"
    assert metadata["tokenizer.chat_template"].data == CHATML


def test_an_error_names_the_adapters_own_file(gguf, adapter):
    (adapter / "tokenizer.json").write_text("{")
    assert gguf("convert", adapter, status=1).failed_with(str(adapter / "tokenizer.json"))


def test_the_card_takes_the_bases_license_and_no_local_path(gguf, adapter, own_llama, tmp_path):
    (own_llama / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    write_json(adapter / "generation_config.json", {"temperature": 0.5})
    metadata = metadata_of(gguf, adapter, "--base", own_llama)
    assert metadata["general.license"].data == "apache-2.0"
    assert metadata["general.base_model.0.name"].data == own_llama.name
    assert metadata["general.sampling.temp"].data == 0.5
    assert str(tmp_path.parent).encode() not in Path("vocab.gguf").read_bytes()


@pytest.mark.parametrize("named", ["../../own/Tiny-1M", "own/Tiny-1M"])
def test_a_base_relative_to_the_adapter_or_the_current_folder(gguf, adapter, own_llama, saved, named):
    edit_config(adapter, file=OPTIONS, base_model_name_or_path=named)
    assert same_weights(open_weights(adapter), open_weights(saved / "adapter"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ("unsloth/Llama-3.2-1B-unsloth-bnb-4bit", "probably unsloth/Llama-3.2-1B."),
        ("/content/drive/model", "no checkpoint there"),
        ("someone/gone", "cannot be opened"),
        (None, "names no base model"),
    ],
)
def test_a_base_that_cannot_be_used_asks_for_another(gguf, hub, adapter, tiny_llama, named, cause):
    edit_config(adapter, file=OPTIONS, base_model_name_or_path=named)
    assert gguf("convert", adapter, status=1).failed_with(OPTIONS, cause, "--base")
    gguf("convert", adapter, "--base", tiny_llama)


def test_bases_of_the_wrong_kind(adapter, own_llama, saved, tiny_gguf):
    edit_config(own_llama, quantization_config={"quant_method": "gptq"})
    assert "--base" in refusal(adapter, base=own_llama)
    assert "itself an adapter" in refusal(adapter, base=saved / "adapter")
    assert "takes a checkpoint" in refusal(adapter, base=tiny_gguf)


def test_an_adapter_left_beside_its_merged_model_is_not_applied_twice(adapter, saved, tiny_llama):
    shutil.copytree(saved / "merged", adapter, dirs_exist_ok=True)
    opened = open_weights(adapter)
    assert "adapter is left out" in opened.notes
    assert same_weights(opened, open_weights(saved / "merged"))
    assert same_weights(open_weights(adapter, base=tiny_llama), open_weights(saved / "adapter"))


def test_a_config_beside_an_adapter_is_not_the_models(adapter, tiny_llama):
    shutil.copy(tiny_llama / "config.json", adapter)
    update_json(
        adapter / "config.json", quantization_config={"load_in_4bit": True}, max_position_embeddings=9
    )
    assert "differs from its base's in max_position_embeddings" in open_weights(adapter).notes


def test_weights_that_a_trainer_saved_beside_the_adapter_are_named(adapter):
    for name in ("training_args.bin", "non_lora_trainables.bin"):
        (adapter / name).touch()
    assert "also holds non_lora_trainables.bin." in open_weights(adapter).notes


def test_names_that_still_hold_wrappers_and_the_adapters_name(adapter, saved):
    edit_tensors(
        adapter,
        lambda tensors: {f"_orig_mod.{name[:-7]}.default.weight": tensor for name, tensor in tensors.items()},
    )
    assert same_weights(open_weights(adapter), open_weights(saved / "adapter"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": None}, "without a peft_type"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"use_qalora": True}, "sets use_qalora"),
        ({"kasa_config": {"beta": 1}}, "sets kasa_config"),
        ({"use_something_new": True, "peft_version": "9.0.0"}, "sets use_something_new"),
        ({"alora_invocation_tokens": [5]}, "only after certain tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed copy of its base"),
        ({"r": 8}, "gives the rank 8"),
        ({"lora_alpha": "12"}, "where a number is needed"),
        ({"rank_pattern": {"(": 2}}, "invalid"),
        ({"use_dora": True}, "lacks a DoRA magnitude"),
    ],
)
def test_an_option_that_is_not_applied_is_an_error(gguf, adapter, fields, cause):
    edit_config(adapter, file=OPTIONS, **fields)
    assert gguf("convert", adapter, status=1).failed_with(OPTIONS, cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "only part of the LoRA tensors"),
        ({f"{QUERY}.lora_E": torch.ones(4, 1)}, "no place for: model.layers.0.self_attn.q_proj.lora_E"),
        ({"base_model.model.score.weight": torch.ones(2, 256)}, "no place for: score.weight"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 128)}, "against the base's"),
        ({f"{QUERY}.lora_A.weight": torch.ones(0)}, "DeepSpeed"),
        ({f"{QUERY}.lora_B.bias": torch.ones(256)}, "q_proj.bias, which its base does not have"),
        ({"base_model.model.model.norm.weight": torch.ones(9)}, "against the base's"),
        ({"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 256)}, "list their ids"),
    ],
)
def test_a_tensor_that_is_not_applied_is_an_error(gguf, adapter, tensors, cause):
    edit_tensors(adapter, lambda stored: stored | tensors)
    assert gguf("convert", adapter, status=1).failed_with(cause)


def test_new_rows_that_were_not_saved(tiny_llama, tmp_path):
    unsaved = {"rows": 520, "save_options": {"save_embedding_layers": False}}
    save_adapter(tmp_path / "lora", tiny_llama, target_modules=["embed_tokens"], **unsaved)
    save_adapter(tmp_path / "rows", tiny_llama, trainable_token_indices=[519], **unsaved)
    assert "save_embedding_layers=True" in refusal(tmp_path / "lora")
    assert "save_embedding_layers=True" in refusal(tmp_path / "rows")


def test_an_adapter_without_one_of_its_files(gguf, adapter):
    (adapter / WEIGHTS).rename(adapter.parent / WEIGHTS)
    assert gguf("convert", adapter, status=1).failed_with(f"neither {WEIGHTS}")
    assert gguf("convert", adapter.parent, status=1).failed_with(f"not the {OPTIONS}")


def test_a_file_for_lora_downloads_no_weights_of_the_base(gguf, hub, tiny_llama, tmp_path):
    """So a base that is quantized with bitsandbytes serves too."""
    hub.publish("owner/Tiny-bnb-4bit", tiny_llama)
    save_adapter(tmp_path / "lora", tiny_llama)
    edit_config(tmp_path / "lora", file="adapter_config.json", base_model_name_or_path="owner/Tiny-bnb-4bit")
    gguf("convert", "lora", "--adapter")
    assert set(hub.downloads("owner/Tiny-bnb-4bit")) == {"config.json", "generation_config.json"}
