"""A prediction layer as a draft file, against transformers' modules and in llama.cpp."""

import shutil
from pathlib import Path

import pytest
import torch

import ggufkit
from fixtures.checkpoints import edit_config, edit_weights, mean_divergence
from fixtures.comparison import IDS, NARROW, TIED
from fixtures.drafts import llama_cpp_logits, save_with_layer, save_with_layer_inside, serve
from fixtures.readers import bytes_of, metadata_of, values_of

pytestmark = pytest.mark.slow

FEW_EXPERTS = {"experts": True, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
LEFT_OUT = "Left out: the multi-token prediction layers"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return save_with_layer(tmp_path_factory.mktemp("mtp") / "Tiny", **NARROW)


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared.folder, tmp_path / "own" / "Tiny")


def converted(folder):
    result = ggufkit.convert_model(folder, folder.parent, outtype="f32", force=True)
    return result.path, result.other_files[0].path


def without_layer(tensors):
    for name in [name for name in tensors if name.startswith("mtp.")]:
        del tensors[name]


@pytest.mark.parametrize(
    "fields",
    [{}, TIED | {"prefix": "model.mtp."}, FEW_EXPERTS, FEW_EXPERTS | {"fused": True}],
    ids=["dense", "tied", "experts", "fused experts"],
)
def test_llama_cpp_runs_the_layer_as_transformers_modules_do(llama, tmp_path, fields):
    reference = save_with_layer(tmp_path / "model", **NARROW | fields)
    logits = llama_cpp_logits(llama, *converted(reference.folder), IDS)
    assert mean_divergence(reference.logits(IDS), logits) < 1e-8


def test_the_server_drafts_as_the_reference_does_and_keeps_its_text(llama, tmp_path):
    reference, prompt = save_with_layer(tmp_path / "model", **NARROW), IDS[:8]
    plain, _ = serve(llama, converted(reference.folder)[0], None, prompt, 48)
    reference.teach(prompt + plain["tokens"], steps=30).save()

    answer, rounds = serve(llama, *converted(reference.folder), prompt, 48)
    assert answer["tokens"] == plain["tokens"]
    assert 10 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"]
    assert len(rounds) > 10
    assert [drafts for _, drafts in rounds] == [reference.drafts(ids, len(drafts)) for ids, drafts in rounds]


def test_the_text_model_is_the_same_with_and_without_the_layer(gguf, folder):
    outcome = gguf("convert", folder, "--outtype", "f16", "--json")
    [draft] = outcome.json["other_files"]
    assert (Path(draft["path"]).name, draft["purpose"]) == ("mtp-Tiny-216K-F16.gguf", "draft")
    assert "Left out" not in outcome.err

    assert LEFT_OUT in gguf("convert", folder, "--outtype", "f16", "--no-mtp", "-o", "declined.gguf").err
    gguf("convert", folder, "--outtype", "f16", "--mtp", "-o", "alone.gguf")
    edit_weights(folder, without_layer)
    assert "that the weights lack" in gguf("convert", folder, "--outtype", "f16", "-o", "bare.gguf").err
    assert gguf("convert", folder, "--mtp", status=1).failed_with("has no prediction layer")
    files = {path.name: path.read_bytes() for path in Path().glob("*.gguf")}
    assert files.pop("alone.gguf") == files.pop("mtp-Tiny-216K-F16.gguf")
    assert len(files) == 3 and len(set(files.values())) == 1


def in_mlx_layout(tensors):
    name = "model.layers.0.linear_attn.conv1d.weight"
    tensors[name] = tensors[name].transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("mtp.layers.0.mlp.up_proj.weight"), "mtp.layers.0.mlp.up_proj.weight"),
        (lambda tensors: tensors.pop("mtp.norm.weight"), "mtp.norm.weight"),
        (
            lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 64)}),
            "mtp.fc.weight has the shape",
        ),
        (lambda tensors: tensors.update({"mtp.fc.bias": torch.ones(64)}), "does not have: mtp.fc.bias"),
        (in_mlx_layout, "MLX"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_a_warning(gguf, folder, change, cause):
    edit_weights(folder, change)
    outcome = gguf("convert", folder, "--json")
    assert "Drafting will not work" in outcome.err and cause in outcome.err
    assert not outcome.json["other_files"] and not list(Path().glob("mtp-*"))
    assert gguf("convert", folder, "--mtp", status=1).failed_with(cause)


def test_only_the_first_of_several_layers_is_written(gguf, shared, folder):
    def add_layer(tensors):
        first = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.layers.0.")}
        tensors |= {name.replace(".0.", ".1."): -tensor for name, tensor in first.items()}

    edit_weights(folder, add_layer)
    edit_config(folder, mtp_num_hidden_layers=2)
    assert "llama.cpp runs only one" in gguf("convert", folder, "--outtype", "f32", "-o", "m.gguf").err
    assert metadata_of("mtp-m.gguf")["qwen35.nextn_predict_layers"] == 1
    assert bytes_of("mtp-m.gguf") == bytes_of(converted(shared.folder)[1])


def test_fp8_matrices_take_their_scales(folder):
    name, expected = "mtp.layers.0.self_attn.q_proj.weight", []

    def to_fp8(tensors):
        scales = 2.0 ** torch.randint(-9, -5, (len(tensors[name]) // 32, 2))
        each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        tensors |= {name: (tensors[name] / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        expected.append(tensors[name].float() * each)

    edit_weights(folder, to_fp8)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert (values_of(converted(folder)[1])["blk.2.attn_q.weight"] == expected[0].numpy()).all()


def test_a_merged_adapter_gives_the_draft_its_head_and_leaves_the_layer(gguf, folder):
    import peft

    model = save_with_layer(folder, **NARROW).model
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained("adapter", save_embedding_layers=False)
    outcome = gguf("convert", "adapter", "--base", folder, "--outtype", "f32", "-o", "m.gguf")
    assert "fewer drafts may be accepted" in outcome.err
    merged, base = bytes_of("mtp-m.gguf"), bytes_of(converted(folder)[1])
    assert [name for name in base if merged[name] != base[name]] == ["output.weight"]
    assert merged["output.weight"] == bytes_of("m.gguf")["output.weight"]


def test_ollama_loads_the_model_only_without_the_layer(ollama, folder):
    model, draft = converted(folder)
    assert ollama.generate(ollama.create_plain(model), "Hello", tokens=1)["eval_count"] == 1
    whole = save_with_layer_inside(model, draft, model.with_name("whole.gguf"))
    with pytest.raises(RuntimeError, match="layer 2 missing"):
        ollama.generate(ollama.create_plain(whole), "Hello", tokens=1)
