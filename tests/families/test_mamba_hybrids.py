"""Nemotron-H's and Granite's published spellings and variants, and the settings that llama.cpp cannot run."""

import math

import pytest
import torch
from safetensors.torch import save_file

import ggufkit
from fixtures.adapters import every_matrix, load_model, save_adapter
from fixtures.checkpoints import (
    DECODER,
    edit_config,
    edit_weights,
    mean_divergence,
    reference_logits,
    run_reference,
    save_checkpoint,
)
from fixtures.comparison import IDS, TIED, assert_runs_as, convert
from fixtures.families import granite, nemotron_h
from fixtures.readers import metadata_of
from fixtures.tokenizers import write_json

AS_IN_MEMORY = {"save_options": {"save_original_format": False}}
ATTENDING = {"layer_types": ["attention"] * 2}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}}
PUBLISHED = OWN_CODE | {
    "expand": 2,
    "mamba_hidden_act": "silu",
    "mamba_proj_bias": False,
    "mlp_hidden_act": "relu2",
    "num_hidden_layers": 3,
    "num_logits_to_keep": 1,
    "rescale_prenorm_residual": True,
    "residual_in_fp32": False,
    "sliding_window": None,
    "time_step_floor": 0.0001,
    "time_step_limit": [0.0, math.inf],
    "use_mamba_kernels": True,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "fields", "architecture"),
    [
        (granite.save_hybrid, ATTENDING | NO_EXPERTS | TIED | {"position_embedding_type": "rope"}, "granite"),
        (granite.save_hybrid, ATTENDING | AS_IN_MEMORY, "granitemoe"),
        (
            granite.save_hybrid,
            NO_EXPERTS | {"position_embedding_type": "rope", "mamba_conv_bias": False, "mamba_n_groups": 2},
            "granitehybrid",
        ),
        (
            save_checkpoint,
            granite.SCALES
            | granite.EXPERTS
            | {"model_type": "granitemoeshared", "shared_intermediate_size": 64},
            "granitemoe",
        ),
        (
            save_checkpoint,
            granite.SCALES | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
            "granite",
        ),
        (
            nemotron_h.save,
            {"mlp_bias": True, "hybrid_override_pattern": "*M-", "conv_kernel": 1},
            "nemotron_h",
        ),
        (
            nemotron_h.save,
            nemotron_h.NANO | AS_IN_MEMORY | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2},
            "nemotron_h_moe",
        ),
    ],
)
def test_variants_run_as_in_transformers(save, fields, architecture, llama, tmp_path):
    file, _ = convert(folder := save(tmp_path / "model", **fields))
    assert metadata_of(file)["general.architecture"] == architecture
    assert_runs_as(reference_logits(folder, IDS), file, llama)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "spellings"),
    [
        (
            nemotron_h.DENSE,
            [
                {"hybrid_override_pattern": "M*-", "attention_head_dim": 128, "head_dim": None},  # Nemotron-H
                {"mamba_num_groups": 3, "mamba_state_dim": 32, "rms_norm_eps": 1e-5, "time_step_rank": 256},
            ],
        ),
        (
            nemotron_h.NANO,
            [
                {"hybrid_override_pattern": "M*E", "norm_eps": 1e-5, "partial_rotary_factor": 1.0},
                {"hybrid_override_pattern": None, "layers_block_type": ["mamba", "attention", "moe"]},
                {"num_hidden_layers": None, "rope_theta": 10000, "time_step_limit": [0.0, 1e30]},
            ],
        ),
    ],
)
def test_nemotrons_published_configs_give_one_file(sizes, spellings, tmp_path):
    folder = nemotron_h.save(tmp_path / "model", **sizes)
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, ["layers_block_type", "layer_types"], **PUBLISHED)
    for fields in spellings:
        edit_config(folder, **fields)
        assert convert(folder)[0].read_bytes() == expected


@pytest.mark.slow
def test_nemotron_3_super_loses_its_prediction_layers_and_is_not_for_ollama(tmp_path):
    folder = nemotron_h.save(tmp_path / "model", **nemotron_h.NANO, moe_latent_size=128)
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, **OWN_CODE, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    edit_weights(
        folder, lambda tensors: tensors.update({"mtp.layers.0.eh_proj.weight": torch.ones(256, 512)})
    )
    file, said = convert(folder)
    assert file.read_bytes() == expected and "Left out: the multi-token prediction layers" in said
    assert "cannot load a model with latent experts" in said


@pytest.mark.slow
def test_granite_as_transformers_4_and_mlx_save_it_gives_the_same_file(tmp_path):
    def channels_last(tensors):
        name = "model.layers.0.mamba.conv1d.weight"
        tensors[name] = tensors[name].transpose(1, 2).contiguous()

    folder = granite.save_hybrid(tmp_path / "model")
    expected = convert(folder)[0].read_bytes()
    edit_config(folder, ["rope_parameters", "time_step_limit"], **granite.HYBRID, rope_scaling=None)
    edit_weights(folder, channels_last)
    assert convert(folder)[0].read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize("save", [granite.save_hybrid, nemotron_h.CASES["nemotron_h"]["latent"]])
def test_an_adapter_merges_though_its_names_are_not_those_of_the_checkpoint(save, llama, tmp_path):
    model = load_model(save(tmp_path / "model"))
    trained = save_adapter(tmp_path / "adapter", model, **every_matrix(model)).get_base_model()
    assert_runs_as(run_reference(trained, IDS), convert(tmp_path / "adapter")[0], llama)


@pytest.mark.slow
def test_an_adapter_for_single_experts_of_nemotrons_own_code_runs_as_it_merges(llama, tmp_path):
    base = nemotron_h.save(tmp_path / "model", **nemotron_h.NANO)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(base)}
    write_json(
        tmp_path / "adapter/adapter_config.json", config | {"target_modules": ["up_proj", "down_proj"]}
    )
    torch.manual_seed(0)
    factors = {
        f"base_model.model.backbone.layers.2.mixer.experts.{expert}.{name}_proj.lora_{factor}.weight": (
            0.2 * torch.randn(shape)
        )
        for expert in range(4)
        for name in ("up", "down")
        for factor, shape in (("A", (4, 256)), ("B", (256, 4)))
    }
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    with llama.load(convert(tmp_path / "adapter")[0]) as model:
        merged = model.logits(IDS)
    adapter = ggufkit.convert_model(tmp_path / "adapter", tmp_path, adapter=True, outtype="f32").path
    with llama.load(convert(base)[0]) as model:
        model.use_adapter(adapter)
        assert mean_divergence(merged, model.logits(IDS)) < 1e-4
    assert mean_divergence(merged, reference_logits(base, IDS)) > 0.01


NEMOTRON = nemotron_h.NANO | {"model_type": "nemotron_h"}
GRANITE = granite.HYBRID | {"model_type": "granitemoehybrid"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (NEMOTRON | {"hybrid_override_pattern": "M*E-"}, "beside plain MLP"),
        (NEMOTRON | {"hybrid_override_pattern": "M*G"}, "'G'"),
        (NEMOTRON | {"hybrid_override_pattern": "*E"}, "both Mamba and attention"),
        (NEMOTRON | {"mlp_bias": True}, "mlp_bias"),
        (NEMOTRON | {"mlp_hidden_act": "gelu"}, "'gelu'"),
        (NEMOTRON | {"use_bias": True}, "biases"),
        (NEMOTRON | {"sliding_window": 64}, "sliding_window"),
        (NEMOTRON | {"n_groups": 5}, "5 groups"),
        (NEMOTRON | {"ssm_state_size": 80}, "state size of 80"),
        (NEMOTRON | {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        (NEMOTRON | {"time_step_limit": 1}, "a pair"),
        (GRANITE | {"layer_types": None}, "both Mamba and attention"),
        (GRANITE | {"layer_types": ["mamba"]}, "1 layer_types for 2 layers"),
        (GRANITE | {"layer_types": ["mamba", "sliding_attention"]}, "'sliding_attention'"),
        (GRANITE | {"mamba_expand": 3}, "mamba_expand"),
        (GRANITE | {"residual_multiplier": 0}, "residual_multiplier"),
    ],
)
def test_config_that_llama_cpp_would_run_differently_is_refused(fields, cause, gguf, tmp_path):
    write_json(tmp_path / "model" / "config.json", DECODER | fields)
    assert gguf("convert", "model", status=1).failed_with("config.json", cause)
