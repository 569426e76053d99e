"""`gguf convert --adapter`, and the other commands on its file. test_every_family.py has each family's."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ggufkit
from fixtures.adapters import load_model, save_adapter
from fixtures.checkpoints import edit_config, load_reference, mean_divergence, run_reference, save_checkpoint
from fixtures.comparison import IDS, NARROW
from fixtures.families import all_cases, bert, gemma4, gpt_oss, qwen3_5, t5
from fixtures.projectors.idefics3 import save_smolvlm
from fixtures.readers import metadata_of, types_of, values_of
from fixtures.tokenizers import save_wordpiece
from ggufkit.families.llama import LLAMA
from ggufkit.format.views import computed, reordered_columns, reordered_rows
from ggufkit.verify.server import serving

MERGE = "leave out --adapter"
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("base") / "Base", attention_bias=True, **NARROW)


@pytest.fixture(scope="module")
def base_file(base):
    return ggufkit.convert_model(base, base.parent, outtype="f32").path


@pytest.fixture(scope="module")
def adapter(base):
    """Its folder, and PEFT's logits."""
    trained = save_adapter(base.parent / "Tuned", base, r=32, lora_alpha=16)
    return base.parent / "Tuned", run_reference(trained, IDS)


def adapted_logits(llama, base_file, file):
    with llama.load(base_file) as model:
        model.use_adapter(file)
        return model.logits(IDS)


def save_reranker(folder):
    options = {"auto_class": "AutoModelForSequenceClassification", "num_labels": 1}
    return save_checkpoint(folder, "bert", tokenizer=save_wordpiece, sizes=bert.SIZES | NARROW, **options)


def edit_factors(folder, change):
    path = Path(folder) / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(("outtype", "bound"), [("auto", 1e-5), ("bf16", 1e-3), ("q8_0", 1e-2)])
def test_each_type_runs_and_has_a_name_of_its_own(gguf, llama, base_file, adapter, outtype, bound):
    result = gguf("convert", adapter[0], "--adapter", "--outtype", outtype, "--json").json
    kind = outtype.upper().replace("AUTO", "F16")
    assert (Path(result["path"]).name, result["purpose"]) == (f"Tuned-{kind}-LoRA.gguf", "adapter")
    assert set(types_of(result["path"]).values()) == {kind}
    assert metadata_of(result["path"])["general.base_model.0.name"] == "Base"
    assert mean_divergence(adapter[1], adapted_logits(llama, base_file, result["path"])) < bound


def test_a_pasted_line_needs_only_the_bases_config(gguf, base, adapter):
    Path("config").mkdir()
    shutil.copy(base / "config.json", "config")
    line = "--base-model-id config --base absent --outfile a-{ftype}.gguf --outtype f32 --no-lazy --verbose"
    gguf("convert", "--adapter", *line.split(), adapter[0])
    # A plain LoRA's factors and alpha stay as they are.
    stored = load_file(adapter[0] / "adapter_model.safetensors")
    wanted = stored["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    assert np.array_equal(values_of("a-f32.gguf")["blk.1.ffn_up.weight.lora_b"], wanted)
    assert metadata_of("a-f32.gguf")["adapter.lora.alpha"] == 16


@pytest.mark.slow
def test_llama_server_gives_pefts_probabilities(llama, base_file, adapter, tmp_path):
    file = ggufkit.convert_model(adapter[0], tmp_path, adapter=True).path
    expected = torch.tensor(adapter[1][-1]).log_softmax(0)
    with serving(llama.command("llama-server")[0], base_file, 1, "--lora", str(file)) as server:
        # The server refuses to send half a character, so the token that it then writes is fixed.
        request = {"prompt": IDS, "n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}
        answer = server.ask("/completion", request)
    top = answer["completion_probabilities"][0]["top_logprobs"]
    np.testing.assert_allclose([t["logprob"] for t in top], expected[[t["id"] for t in top]], atol=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["input_layernorm"]}, "saved modules"),
        ({"modules_to_save": ["lm_head"]}, "saved modules"),
        ({"bias": "all"}, "trained biases"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "trained biases"),
        ({"rows": 520}, "new tokens"),
        ({"rows": 520, "target_modules": ["embed_tokens"]}, "new tokens"),
        ({"trainable_token_indices": [3]}, "rows of some tokens"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(gguf, base, options, cause):
    save_adapter("lora", base, **options)
    assert gguf("convert", "lora", "--adapter", status=1).failed_with(cause, MERGE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"alora_invocation_tokens": [5]}, "one token earlier"), ({"init_lora_weights": "pissa"}, "plain LoRA")],
)
def test_what_merging_would_not_mend_is_refused_too(gguf, adapter, fields, cause):
    edit_config(shutil.copytree(adapter[0], "lora"), file="adapter_config.json", **fields)
    assert gguf("convert", "lora", "--adapter", status=1).failed_with(cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "module", "cause"),
    [
        (lambda to: save_checkpoint(to, tie_word_embeddings=True, **NARROW), "embed_tokens", "one matrix"),
        (lambda to: save_checkpoint(to, tie_word_embeddings=True, **NARROW), "lm_head", "one matrix"),
        (lambda to: save_checkpoint(to, "gpt2", **NARROW), "wpe", "never applies"),
        (lambda to: gemma4.save_gemma4(to, **gemma4.SMALL | NARROW), "per_layer_model_projection", "never"),
        (save_reranker, "pooler.dense", "never applies"),
        (t5.save_flan_t5, "encoder.embed_tokens", "share it"),
    ],
)
def test_what_llama_cpp_would_not_apply_is_refused(gguf, tmp_path, save, module, cause):
    save_adapter("lora", save(tmp_path / "base"), target_modules=[module])
    assert gguf("convert", "lora", "--adapter", status=1).failed_with(module, cause, MERGE)


@pytest.mark.slow
def test_factors_in_a_tower_are_refused_unless_untrained(gguf, tmp_path):
    save_adapter("lora", save_smolvlm(tmp_path / "base"), target_modules=["q_proj"])
    assert gguf("convert", "lora", "--adapter", status=1).failed_with("vision", MERGE)
    edit_factors("lora", lambda all: {n: t * ("vision" not in n or "lora_A" in n) for n, t in all.items()})
    assert "Left out" in gguf("convert", "lora", "--adapter", "-o", "a.gguf").err
    assert len(types_of("a.gguf")) == 4 and not list(tmp_path.glob("mmproj*"))


def test_the_adapters_tokenizer_is_compared_with_the_bases(gguf, base, adapter):
    shutil.copytree(adapter[0], "lora")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained("lora")
    assert "warning" not in gguf("convert", "lora", "--adapter", "--dry-run").err.lower()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained("lora")
    assert "--chat-template-file" in gguf("convert", "lora", "--adapter", "--dry-run").err
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained("lora")
    assert gguf("convert", "lora", "--adapter", status=1).failed_with("new tokens", "'<tool>'", MERGE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"intermediate_size": 96}, "the base's config gives"), ({"num_hidden_layers": 1}, "does not have")],
)
def test_another_base_is_noticed(gguf, base, adapter, fields, cause):
    edit_config(shutil.copytree(base, "other"), **fields)
    assert gguf("convert", adapter[0], "--adapter", "--base", "other", status=1).failed_with(cause, "--base")


@pytest.mark.slow
@pytest.mark.parametrize("save", [gpt_oss.save_gpt_oss, qwen3_5.save_mixture])
def test_experts_as_older_versions_of_peft_saved_them(gguf, tmp_path, save):
    """They gave A the rows of a fused parameter and B its columns. gpt-oss's are stored input first."""
    sizes = NARROW | ({} if save is gpt_oss.save_gpt_oss else {"moe_intermediate_size": 64})
    save_adapter("lora", save(tmp_path / "base", **sizes), **EXPERTS)
    gguf("convert", "lora", "--adapter", "-o", "new.gguf")

    def swapped(tensors):
        for a in [name for name in tensors if "lora_A" in name]:
            b = a.replace("lora_A", "lora_B")
            tensors[a], tensors[b] = (
                tensors[b].unflatten(1, (4, 4)).permute(2, 1, 0).flatten(0, 1).contiguous(),
                tensors[a].unflatten(0, (4, 4)).permute(2, 1, 0).flatten(1, 2).contiguous(),
            )
        return tensors

    edit_factors("lora", swapped)
    version = "0.19.0" if save is gpt_oss.save_gpt_oss else "0.18.1"
    edit_config("lora", file="adapter_config.json", peft_version=version)
    gguf("convert", "lora", "--adapter", "-o", "old.gguf")
    assert Path("old.gguf").read_bytes() == Path("new.gguf").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("modules", [["q_proj", "v_proj"], ["k_proj"]])
def test_some_parts_of_a_matrix_that_llama_cpp_fuses(gguf, llama, tmp_path, modules):
    base = all_cases()[next(name for name in all_cases() if name.startswith("nomic_bert"))](tmp_path / "base")
    trained = save_adapter("lora", load_reference(base, "embedding"), target_modules=modules)
    gguf("convert", "lora", "--adapter", "--outtype", "f32", "-o", "a.gguf")
    with llama.load(ggufkit.convert_model(base, "base.gguf", outtype="f32").path) as model:
        model.use_adapter("a.gguf")
        np.testing.assert_allclose(model.embeddings(IDS), run_reference(trained, IDS), atol=1e-3)


def test_sentence_transformers_modules_beside_the_adapter(gguf, tmp_path):
    save_adapter("lora", bert.save_bert(tmp_path / "base", **NARROW), target_modules=["query"])
    bert.save_modules(tmp_path / "lora", "mean_tokens")
    assert "--pooling mean" in gguf("convert", "lora", "--adapter").err
    bert.save_modules(tmp_path / "lora", "cls_token", after=["Dense"])
    assert gguf("convert", "lora", "--adapter", status=1).failed_with("Dense", MERGE)


def with_transform(monkeypatch, transform):
    name = "blk.{n}.ffn_up.weight"
    monkeypatch.setitem(LLAMA.weights, name, replace(LLAMA.weights[name], transform=transform))


def test_factors_follow_any_transform_that_rearranges_and_scales(gguf, adapter, monkeypatch):
    def shuffled(tensor, hparams):
        rows, columns = (np.random.default_rng([hparams.layer, n]).permutation(64) for n in (0, 1))
        return computed(
            reordered_rows(reordered_columns(tensor, columns), rows), lambda values: values * -0.3
        )

    gguf("convert", adapter[0], "--adapter", "--outtype", "f32", "-o", "plain.gguf")
    with_transform(monkeypatch, shuffled)
    gguf("convert", adapter[0], "--adapter", "--outtype", "f32", "-o", "shuffled.gguf")
    for layer in range(2):
        name = f"blk.{layer}.ffn_up.weight"
        plain, got = (
            factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
            for factors in map(values_of, ("plain.gguf", "shuffled.gguf"))
        )
        rows, columns = (np.random.default_rng([layer, n]).permutation(64) for n in (0, 1))
        np.testing.assert_allclose(got, -0.3 * plain[rows][:, columns], atol=1e-6)


@pytest.mark.parametrize(
    "change", [lambda x: x + 1, np.abs, lambda x: x * np.arange(1, 65), lambda x: x.cumsum(1)]
)
def test_any_other_transform_is_refused(gguf, adapter, monkeypatch, change):
    with_transform(monkeypatch, lambda tensor, hparams: computed(tensor, change))
    assert gguf("convert", adapter[0], "--adapter", status=1).failed_with("up_proj", MERGE)


def test_a_model_in_memory(llama, base, base_file, tmp_path):
    trained, tokenizer = (
        save_adapter(tmp_path, load_model(base)),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    file = ggufkit.convert_model(trained, tmp_path, tokenizer=tokenizer, adapter=True, outtype="f32").path
    assert mean_divergence(run_reference(trained, IDS), adapted_logits(llama, base_file, file)) < 1e-6


def test_other_commands_say_why_they_take_no_adapter(gguf, base, base_file, adapter):
    gguf("convert", adapter[0], "--adapter", "--outtype", "f32", "-o", "a.gguf")
    for line, cause in {
        "quantize a.gguf Q4_K_M": "merged into its base",
        "imatrix a.gguf": "runs only with its base",
        f"eval {base_file} --reference a.gguf": "runs only with its base",
        f"eval a.gguf --reference {base_file}": "adapter",
        "tokenize a.gguf hello": "no tokenizer",
        "split a.gguf out": "cannot be split",
        "edit a.gguf --set tokenizer.chat_template=x -o b.gguf": "the base's file",
    }.items():
        assert gguf(*line.split(), status=1).failed_with(cause)
    for line, cause in {
        f"{base} --adapter": "has no adapter_config.json",
        f"{base_file} --adapter": "is a model",
        f"{adapter[0]} --adapter --split-max-tensors 2": "cannot be split",
        f"{adapter[0]} --adapter --mmproj": "cannot be used together",
    }.items():
        assert gguf("convert", *line.split(), status=2).failed_with(cause)
    gguf("edit", "a.gguf", "--set", "adapter.lora.alpha=8", "-o", "half.gguf")
    gguf("convert", "half.gguf", "--outtype", "q8_0", "-o", "small.gguf")
    assert metadata_of("small.gguf")["adapter.lora.alpha"] == 8
    assert set(types_of("small.gguf").values()) == {"Q8_0"}
