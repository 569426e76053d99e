"""What MLX, Tinker and Unsloth save, against the same weights as transformers saves them."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_config, edit_weights, save_checkpoint
from fixtures.comparison import NARROW
from fixtures.families import gemma4, gpt_oss, qwen3_5
from fixtures.mlx import mlx_layout, save_mlx_adapter
from fixtures.opened import open_weights, refusal, saved_weights
from fixtures.readers import metadata_of, values_of
from fixtures.tokenizers import write_json
from ggufkit.pipeline.source import open_model
from ggufkit.pipeline.specs import Source
from ggufkit.runtime.progress import Reporter

SMALL = NARROW | {"moe_intermediate_size": 32}
MODELS = {
    "llama": lambda folder: save_checkpoint(folder, tie_word_embeddings=True, **NARROW),
    "gpt2": lambda folder: save_checkpoint(folder, "gpt2", sizes={"n_embd": 32, "n_layer": 1, "n_head": 4}),
    "mixtral": lambda folder: save_checkpoint(folder, "mixtral", num_local_experts=3, **NARROW),
    "gpt_oss": lambda folder: gpt_oss.save_gpt_oss(folder, **NARROW),  # whose down_proj is square
    "gemma4_text": lambda folder: gemma4.save_gemma4(folder, **gemma4.EXPERTS | SMALL),
    "qwen3_5_moe_text": lambda folder: qwen3_5.save_mixture(
        folder, save_options={"save_original_format": False}, **SMALL
    ),
}
RANK, SCALE = 2, 3.0
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda kind: MODELS[kind](tmp_path_factory.mktemp("base")))


def with_weights(base, folder, tensors):
    shutil.copytree(base, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_same_model(ours, expected, rtol=1e-6):
    got, wanted = (open_model(Source(folder), Reporter()).tensors for folder in (ours, expected))
    assert got.keys() == wanted.keys()
    for name, tensor in got.items():
        assert tensor.shape == wanted[name].shape, name
        pieces = [
            tensor.values(start, min(start + 37, tensor.row_count))
            for start in range(0, tensor.row_count, 37)
        ]
        np.testing.assert_allclose(np.concatenate(pieces), wanted[name].values(), rtol, 1e-6, err_msg=name)


def assert_factors_give_the_merge(adapter, base):
    """The file for --lora, as the gguf package reads it, adds to each matrix what merging does."""
    file = ggufkit.convert_model(adapter, adapter.parent / "lora.gguf", adapter=True, outtype="f32").path
    factors, alpha = values_of(file), metadata_of(file)["adapter.lora.alpha"]
    merged, plain = (open_model(Source(folder), Reporter()).tensors for folder in (adapter, base))
    for name, tensor in merged.items():
        update = 0
        if f"{name}.lora_a" in factors:
            a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
            update = (alpha / b.shape[-1] * b @ a).reshape(-1, tensor.row_length)
        np.testing.assert_allclose(plain[name].values() + update, tensor.values(), 0, 1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_saved_by_mlx(base_of, tmp_path, kind):
    base = base_of(kind)
    assert_same_model(with_weights(base, tmp_path / "mlx", mlx_layout(saved_weights(base), kind)), base)


@pytest.mark.slow
def test_verify_passes_what_transformers_cannot_load(gguf, base_of, tmp_path):
    base = base_of("qwen3_5_moe_text")
    with_weights(base, tmp_path / "mlx", mlx_layout(saved_weights(base), "qwen3_5_moe_text"))
    gguf("convert", "mlx", "--outtype", "f32", "-o", "out.gguf")
    for source in ("mlx", base):
        checks = gguf("verify", "out.gguf", "--source", source, "--json").json["checks"]
        assert {check["name"]: check["status"] for check in checks}["tensors against the source"] == "passed"


def test_mlx_quantized_weights_are_known_by_the_tensors_too(base_of, tmp_path):
    folder = Path(shutil.copytree(base_of("llama"), tmp_path / "mlx"))
    edit_config(folder, quantization_config={"group_size": 64, "bits": 4})  # left by an older --dequantize
    assert_same_model(folder, base_of("llama"))
    packed = {"weight": torch.zeros(64, 8, dtype=torch.uint32), "scales": torch.ones(64, 1)}
    module = "model.layers.0.mlp.up_proj"
    edit_weights(folder, lambda tensors: tensors.update({f"{module}.{k}": v for k, v in packed.items()}))
    assert "with MLX" in refusal(folder) and "mlx_lm.convert --dequantize" in refusal(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "modules"),
    [
        ("llama", "lora", "proj|embed_tokens"),
        ("llama", "dora", "proj|embed_tokens"),
        ("gpt2", "dora", r"(c_\w+|wte)\.weight"),
        ("gpt2", "full", r"\.h\."),
        ("mixtral", "lora", r"proj|gate\.|lm_head"),
        ("mixtral", "full", r"layers\.1"),
        ("gpt_oss", "lora", r"proj\.weight"),
        ("gpt_oss", "full", r"layers\.1"),
        ("gemma4_text", "lora", "proj"),
        ("qwen3_5_moe_text", "lora", "proj"),
        ("qwen3_5_moe_text", "full", r"layers\.0"),
        ("qwen3_5_moe_text", "full", r"layers\.1"),  # norms, but no convolution to tell that they are shifted
    ],
)
def test_an_mlx_adapter(base_of, tmp_path, kind, method, modules):
    base = base_of(kind)
    fused = save_mlx_adapter(
        tmp_path / "adapters", base, mlx_layout(saved_weights(base), kind), method, modules
    )
    assert_same_model(tmp_path / "adapters", with_weights(base, tmp_path / "fused", fused))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_an_mlx_adapter_as_a_file_of_its_own(base_of, tmp_path, kind):
    modules = r"c_\w+\.weight" if kind == "gpt2" else r"proj\w*\.weight"
    held = mlx_layout(saved_weights(base_of(kind)), kind)
    save_mlx_adapter(tmp_path / "adapters", base_of(kind), held, "lora", modules)
    assert_factors_give_the_merge(tmp_path / "adapters", base_of(kind))


def test_an_mlx_adapter_on_the_command_line(gguf, base_of, tmp_path):
    base = shutil.copytree(base_of("llama"), tmp_path / "run" / "mlx_model")
    adapter = tmp_path / "run" / "adapters"
    save_mlx_adapter(adapter, "mlx_model", saved_weights(base), "lora", "proj")
    done = gguf("convert", adapter, "-o", "out.gguf")
    assert "is an MLX adapter" in done.err and "also holds" not in done.err
    settings = json.loads((adapter / "adapter_config.json").read_text())
    for fields, cause in (
        ({"fine_tune_type": "other"}, "'other'"),
        ({"lora_parameters": None}, "scale of the update is unknown"),
        ({"lora_parameters": {"rank": 8, "scale": 20}}, "gives the rank 8"),
    ):
        write_json(adapter / "adapter_config.json", settings | fields)
        assert gguf("convert", adapter, status=1).failed_with(cause)


def save_factors(folder, base, shapes, **options):
    """An adapter in PEFT's files, from each module's shapes of A and B. Gives each one's update."""
    generator, tensors, updates = torch.Generator().manual_seed(0), {}, {}
    for module, sizes in shapes.items():
        a, b = (0.1 * torch.randn(size, generator=generator) for size in sizes)
        tensors |= {f"base_model.model.{module}.lora_{end}.weight": t for end, t in (("A", a), ("B", b))}
        updates[module] = SCALE * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE, "target_modules": "all-linear"}
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": str(base)} | options)
    return updates


def linear(inputs, outputs):
    return (RANK, inputs), (outputs, RANK)


def test_tinkers_head_is_untied_from_the_embedding(gguf, base_of, tmp_path):
    base = base_of("llama")
    weights = saved_weights(base)
    shapes = {"model.unembed_tokens": linear(64, len(weights["model.embed_tokens.weight"]))}
    [update] = save_factors(tmp_path / "adapter", base, shapes, alpha_pattern={"unembed_tokens": 12}).values()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + 2 * update
    assert_same_model(tmp_path / "adapter", with_weights(base, tmp_path / "merged", weights))
    gguf("convert", "adapter", "--outtype", "f32", "-o", "out.gguf")
    verified = gguf("verify", "out.gguf", "--source", "adapter")
    assert "PEFT does not read" in verified.out


def test_tinkers_qwen3_5(base_of, tmp_path):
    base, block = base_of("qwen3_5_moe_text"), "model.layers.0.linear_attn"
    shapes = {
        f"{block}.in_proj_{part}": linear(64, rows) for part, rows in (("q", 256), ("k", 256), ("v", 768))
    }
    # The experts share the factor on the side of the hidden state.
    shapes |= {f"{EXPERTS}.{name}": ((1, RANK, 64), (4, 32, RANK)) for name in ("w1", "w3")}
    shapes[f"{EXPERTS}.w2"] = (4, RANK, 32), (1, 64, RANK)
    *qkv, gate, up, down = save_factors(tmp_path / "adapter", base, shapes).values()
    weights = saved_weights(base)
    weights[f"{block}.in_proj_qkv.weight"] += torch.cat(qkv)
    weights[f"{EXPERTS}.gate_up_proj"] += torch.cat([gate, up], 1)
    weights[f"{EXPERTS}.down_proj"] += down
    assert_same_model(tmp_path / "adapter", with_weights(base, tmp_path / "merged", weights))
    assert_factors_give_the_merge(tmp_path / "adapter", base)
    save_factors(tmp_path / "fewer", base, {f"{EXPERTS}.w2": ((3, RANK, 32), (3, 64, RANK))})
    assert "its base has 4 experts" in refusal(tmp_path / "fewer")


def test_tinkers_gpt_oss(base_of, tmp_path):
    base = base_of("gpt_oss")
    shapes = {"model.layers.0.attn.q_proj": linear(64, 256), f"{EXPERTS}.w3": ((1, RANK, 64), (4, 64, RANK))}
    query, up = save_factors(tmp_path / "adapter", base, shapes).values()
    weights = saved_weights(base)
    weights["model.layers.0.self_attn.q_proj.weight"] += query
    weights[f"{EXPERTS}.gate_up_proj"][..., 1::2] += up.mT
    assert_same_model(tmp_path / "adapter", with_weights(base, tmp_path / "merged", weights))
    assert_factors_give_the_merge(tmp_path / "adapter", base)


def as_published(base, folder):
    """A base whose second layer's experts are MXFP4, and its weights as transformers unpacks them."""
    weights, generator = saved_weights(base), torch.Generator().manual_seed(0)
    stored = dict(weights)
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        experts, inputs, outputs = stored.pop(name).shape
        packed = gpt_oss.random_mxfp4(experts, outputs, inputs, generator)
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = packed
        weights[name] = convert_moe_packed_tensors(*packed).float()
    return with_weights(base, folder, stored), weights


@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_unsloths_gpt_oss_experts(base_of, tmp_path, is_mxfp4):
    plain = base_of("gpt_oss")
    base, weights = as_published(plain, tmp_path / "base") if is_mxfp4 else (plain, saved_weights(plain))
    shapes = {f"{EXPERTS}.gate_up_projs.{expert}": linear(64, 128) for expert in (0, 3)}
    shapes |= {f"{EXPERTS}.down_projs.1": linear(64, 64), "model.layers.1.mlp.router.linear": linear(64, 4)}
    first, last, down, router = save_factors(
        tmp_path / "adapter", base, shapes, unsloth_training_method="lora", unsloth_fixed=True
    ).values()
    weights[f"{EXPERTS}.gate_up_proj"][[0, 3]] += torch.stack([first, last]).mT
    weights[f"{EXPERTS}.down_proj"][1] += down.T
    weights["model.layers.1.mlp.router.weight"] += router
    merged = with_weights(plain, tmp_path / "merged", weights)
    assert_same_model(tmp_path / "adapter", merged, rtol=2**-8 if is_mxfp4 else 1e-6)
    if not is_mxfp4:
        assert_factors_give_the_merge(tmp_path / "adapter", base)


def test_pefts_update_to_mxfp4_experts(base_of, tmp_path):
    base, weights = as_published(base_of("gpt_oss"), tmp_path / "base")
    unpacked = with_weights(base_of("gpt_oss"), tmp_path / "unpacked", weights)
    parameters = [f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"]
    trained = save_adapter(tmp_path / "adapter", unpacked, target_modules=[], target_parameters=parameters)
    opened, merged = open_weights(tmp_path / "adapter", base=base), trained.merge_and_unload().state_dict()
    assert "become BF16" in opened.notes and opened.tensors.keys() == weights.keys()
    for name in parameters:
        torch.testing.assert_close(opened.values(name), merged[name], rtol=2**-7, atol=2**-10)


def test_a_whole_gpt_oss_under_unsloths_names(base_of, tmp_path):
    weights = {}
    for name, tensor in saved_weights(base_of("gpt_oss")).items():
        module, kind = (name.removesuffix("_bias"), "bias") if name.endswith("_bias") else (name, "weight")
        if ".experts." in name:
            weights |= {f"{module}s.{expert}.{kind}": part.t().clone() for expert, part in enumerate(tensor)}
        else:
            weights[name.replace("router.", "router.linear.")] = tensor
    assert_same_model(with_weights(base_of("gpt_oss"), tmp_path / "listed", weights), base_of("gpt_oss"))
    del weights[f"{EXPERTS}.down_projs.1.weight"]
    assert "experts.1.down_proj" in refusal(with_weights(base_of("gpt_oss"), tmp_path / "gap", weights))


def test_keys_that_peft_does_not_know_change_nothing(base_of, tmp_path):
    save_adapter(tmp_path, base_of("llama"))
    expected = open_weights(tmp_path)
    keys = {"unsloth_training_method": "lora", "use_gradient_checkpointing": True, "notes": {"a": 1}}
    edit_config(tmp_path, file="adapter_config.json", **keys)
    assert open_weights(tmp_path).equals({name: expected.values(name) for name in expected.tensors})


def test_unsloths_bitsandbytes_base_stands_for_its_16_bit_model(hub, base_of, tmp_path):
    hub.publish("unsloth/Tiny", base_of("llama"))
    save_adapter(tmp_path / "adapter", base_of("llama"))
    expected = open_weights(tmp_path / "adapter")
    named = "unsloth/Tiny-unsloth-bnb-4bit"
    edit_config(tmp_path / "adapter", file="adapter_config.json", base_model_name_or_path=named)
    opened = open_weights(tmp_path / "adapter")
    assert "merged into unsloth/Tiny." in opened.notes
    assert opened.equals({name: expected.values(name) for name in expected.tensors})
