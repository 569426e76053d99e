"""`gguf coreml`: the saved packages against transformers, and the folder around them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml

import ggufkit
from fixtures.checkpoints import (
    edit_weights,
    mean_divergence,
    reference_logits,
    run_reference,
    save_checkpoint,
)
from fixtures.coreml import stored_weights, with_stored_weights
from fixtures.families import all_cases
from fixtures.tokenizers import save_sentencepiece
from ggufkit.coreml import export, programs, tools
from ggufkit.coreml.description import describe
from ggufkit.coreml.layout import Meta
from ggufkit.coreml.runner import run_folder

pytestmark = pytest.mark.slow
SMALL = "--ctx", 32, "--batch", 8
IDS, PROMPT = np.random.default_rng(0).integers(5, 250, 15).tolist(), 11


def assert_matches_transformers(checkpoint, folder, ids=IDS, prompt=PROMPT):
    """After a prefill of two batches, the second padded, and five decode steps."""
    found = run_folder(Path(folder), Meta.read(Path(folder)), ids, prompt)
    expected = np.asarray(run_reference(with_stored_weights(checkpoint, Path(folder)), ids))[prompt - 1 :]
    assert (found[:, expected.shape[1] :] < -20000).all()
    assert mean_divergence(expected, found[:, : expected.shape[1]]) < 2e-4
    return found[:, : expected.shape[1]]


@pytest.mark.parametrize(
    ("case", "lut"),
    [
        ("llama-llama3", 4),
        ("llama-linear-biases", 6),
        ("mistral-wide-heads", 6),
        ("qwen2-yarn", 8),
        ("qwen3-plain", 6),
    ],
)
def test_each_family_matches_transformers(gguf, converted_case, monkeypatch, case, lut):
    checkpoint, _ = converted_case(case)
    if "biases" in case:  # an MLP that is too wide for one tensor
        monkeypatch.setattr(programs, "LONGEST_AXIS", 200)
    gguf("coreml", checkpoint, "-o", "out", "--lut", lut, *SMALL)
    found = assert_matches_transformers(checkpoint, "out")
    assert (
        mean_divergence(reference_logits(checkpoint, IDS)[PROMPT - 1 :], found)
        < {4: 0.3, 6: 0.03, 8: 0.002}[lut]
    )
    checks = gguf("verify", "out", "--source", checkpoint, "--json").json["checks"]
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["loading in Core ML"]


def test_smollm2_whole_matches_transformers(gguf, download):
    checkpoint = download("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "*.txt", "model.safetensors")
    gguf("coreml", checkpoint, "-o", "out", "--max-chunk-size", "50M", *SMALL)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = tokenizer.encode("Berlin is the capital of Germany, and the capital of France is")
    found = assert_matches_transformers(checkpoint, "out", ids, len(ids) - 2)
    assert tokenizer.decode(found[-1].argmax()) == " Paris"


def test_two_chunks_share_a_cache_and_carry_their_metadata(tiny_llama, exported):
    assert_matches_transformers(tiny_llama, exported)
    assert yaml.safe_load((exported / "meta.yaml").read_bytes())["model_info"]["parameters"] == {
        "context_length": 32,
        "batch_size": 8,
        "num_chunks": 2,
        "model_prefix": "llama",
        "split_lm_head": 8,
        "lut_embeddings": "none",
        "lut_ffn": 6,
        "lut_lmhead": 6,
    }
    chunk = describe(exported / "llama_FFN_PF_lut6_chunk_02of02.mlpackage")
    keys = "context_length", "batch_size", "lut_bits", "chunk_no", "num_chunks"
    assert [chunk.metadata[f"com.anemll.{key}"] for key in keys] == ["32", "8", "6", "2", "2"]
    assert chunk.functions["prefill"].inputs["causal_mask"] == (1, 1, 8, 32)
    assert describe(exported / "llama_embeddings.mlpackage").token_counts == (1, 8)


def test_calibration_and_best_effort_lower_the_divergence(gguf, own_llama, text_file):
    def uneven(weights):
        for name in (name for name in weights if name.endswith("norm.weight")):
            weights[name][::9] *= 4

    edit_weights(own_llama, uneven)
    text = "-f", text_file, "--only-my-text"
    for name, options in {"plain": (), "weighted": text, "best": (*text, "--effort", "best")}.items():
        gguf("coreml", own_llama, "-o", name, "--lut", 4, *SMALL, *options)
    gguf("convert", own_llama, "-o", "f16.gguf")
    files = gguf(
        "eval", "plain", "f16.gguf", "weighted", "best", "--reference", own_llama, "-f", text_file, "--json"
    ).json["files"]
    plain, unquantized, weighted, best = (file["divergence"] for file in files)
    assert unquantized < best < 0.8 * weighted < 0.72 * plain
    assert_matches_transformers(own_llama, "best")


def test_activations_beyond_float16_are_scaled_down(gguf, own_llama, monkeypatch):
    def enlarge(weights):
        for name in weights:
            if any(part in name for part in ("embed_tokens", "o_proj", "up_proj")):
                weights[name] *= 32768

    edit_weights(own_llama, enlarge)
    notes = gguf("coreml", own_llama, "-o", "out", *SMALL).err
    assert "It is divided by" in notes and "In 2 layers, the MLP's" in notes
    assert_matches_transformers(own_llama, "out")
    gguf("verify", "out", "--source", own_llama)
    monkeypatch.setattr("ggufkit.coreml.overflow._factor", lambda peak: 1.0)
    gguf("coreml", own_llama, "-o", "unscaled", *SMALL)
    assert "beyond float16's range" in gguf("verify", "unscaled", "--source", own_llama, status=1).out


@pytest.mark.parametrize(
    ("name", "factor", "cause"),
    [("1.self_attn.v_proj", 1e5, "blk.1.attn_v reaches"), ("1.mlp.down_proj", 1e8, "No scale fits both")],
)
def test_what_cannot_be_scaled_is_refused(gguf, own_llama, name, factor, cause):
    edit_weights(own_llama, lambda weights: weights[f"model.layers.{name}.weight"].mul_(factor))
    assert gguf("coreml", own_llama, "-o", "out", *SMALL, status=1).failed_with(cause)
    assert not Path("out").exists()


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_a_gguf_file_gives_the_checkpoints_tokens_and_weights(
    gguf, tiny_llama, exported, tmp_path, text_file, is_sentencepiece
):
    checkpoint = (
        save_checkpoint(tmp_path / "spm", tokenizer=save_sentencepiece) if is_sentencepiece else tiny_llama
    )
    gguf("convert", checkpoint, "-o", "model.gguf", "--outtype", "f32")
    gguf("coreml", "model.gguf", "-o", "out", *SMALL)
    ours, text = transformers.AutoTokenizer.from_pretrained("out"), text_file.read_text(encoding="utf-8")
    ids = ours.encode(text)
    assert ids == [token.id for token in ggufkit.tokenize_text("model.gguf", text)]
    assert ours.decode(ids, skip_special_tokens=True) == text
    if not is_sentencepiece:
        theirs, chat = (
            transformers.AutoTokenizer.from_pretrained(checkpoint),
            [{"role": "user", "content": "Hi"}],
        )
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
        assert "chat_template" in json.loads((exported / "tokenizer_config.json").read_bytes())
        expected = stored_weights(exported)
        assert all(weight.equal(expected[name]) for name, weight in stored_weights(Path("out")).items())


def test_a_quantized_source_gets_a_warning(gguf, tiny_gguf):
    gguf("quantize", tiny_gguf, "Q4_K_M", "-o", "rounded.gguf")
    assert "already quantized to Q4_K, Q6_K" in gguf("coreml", "rounded.gguf", "-o", "out", "--dry-run").err
    assert "already quantized" not in gguf("coreml", tiny_gguf, "-o", "out", "--dry-run").err


def test_force_replaces_only_the_earlier_export(gguf, tiny_llama, folder):
    (folder / "README.md").write_text("mine")
    assert gguf("coreml", tiny_llama, "-o", folder, status=1).failed_with("already has", "--force")
    gguf("coreml", tiny_llama, "-o", folder, "--lut", 4, "--force", *SMALL)
    assert sorted(path.name for path in folder.iterdir()) == [
        *(
            "README.md",
            "config.json",
            "llama_FFN_PF_lut4_chunk_01of01.mlpackage",
            "llama_embeddings.mlpackage",
        ),
        *("llama_lm_head_lut6.mlpackage", "meta.yaml", "tokenizer.json", "tokenizer_config.json"),
    ]


def test_a_checkpoints_folder_is_never_written_to(gguf, own_llama):
    assert gguf("coreml", own_llama, "-o", own_llama, "--force", status=1).failed_with(
        "not a Core ML model's"
    )


def test_an_interrupted_run_leaves_the_old_folder_and_goes_on(
    gguf, tiny_llama, folder, text_file, monkeypatch
):
    command = "coreml", tiny_llama, "-f", text_file, "--only-my-text", "--effort", "best", *SMALL, "-o"
    with monkeypatch.context() as patch:
        patch.setattr(export, "save_packages", lambda *arguments: sys.exit(130))
        gguf(*command, folder, "--force", status=130)
    gguf("verify", folder)
    assert "Resuming" in gguf(*command, folder, "--force").err
    gguf(*command, "whole")
    expected = stored_weights(Path("whole"))
    assert all(weight.equal(expected[name]) for name, weight in stored_weights(folder).items())


def test_a_dry_run_predicts_the_sizes(gguf, tiny_llama, exported):
    result = gguf(
        "coreml", tiny_llama, "-o", "out", "--max-chunk-size", "700k", *SMALL, "--dry-run", "--json"
    ).json
    assert not Path("out").exists()
    for planned, made in zip(
        result["packages"], ggufkit.inspect_file(exported).summary["models"], strict=True
    ):
        assert Path(planned["path"]).name == made["name"]
        assert made["size"] <= planned["size"] + 20_000 * (not planned["layers"]) < 1.3 * made["size"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--lut", 5), "4, 6 or 8"),
        (("--ctx", 100), "divide --ctx"),
        (("--ctx", "32k"), "longest axis"),
        (("--ctx", "16k"), "is right for"),
        (("--effort", "more"), "fast or best"),
    ],
)
def test_wrong_options_are_named(gguf, tiny_llama, options, cause):
    assert gguf("coreml", tiny_llama, "-o", "out", *options, status=2).failed_with(cause)


@pytest.mark.parametrize(("case", "cause"), [("mixtral-plain", "mixture of experts"), ("gpt2", "is gpt2")])
def test_other_models_are_refused(gguf, converted_case, case, cause):
    checkpoint, _ = converted_case(next(name for name in all_cases() if name.startswith(case)))
    assert gguf("coreml", checkpoint, "-o", "out", status=1).failed_with(cause)


def test_without_the_extra_it_says_what_to_install(gguf, tiny_llama, exported, monkeypatch):
    monkeypatch.setattr(tools, "find_spec", lambda name: None)
    for command in (("coreml", tiny_llama, "-o", "out"), ("verify", exported), ("inspect", exported)):
        assert gguf(*command, status=1).failed_with('".[coreml]"')


def test_no_other_command_imports_it(tiny_gguf):
    code = "import sys, ggufkit.cli as c; c.run(sys.argv[1:]); sys.exit('coremltools' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, "verify", tiny_gguf], check=True, capture_output=True, env={"PATH": ""}
    )


def test_the_lines_for_a_mac_make_a_sound_folder(gguf, tiny_llama, tmp_path):
    """With a stand-in for Xcode's compiler."""
    out = gguf("coreml", tiny_llama, "-o", "my model", *SMALL).out
    assert "has run on Apple hardware" in out
    lines = [line for line in out.splitlines() if line.split()[:1] in (["mkdir"], ["cp"], ["for"])]
    script = "\n".join(['xcrun() { echo "$3" >> "$4/compiled.txt"; }', *lines])
    subprocess.run([shutil.which("sh"), "-ec", script], check=True)
    compiled = tmp_path / "my model" / "compiled"
    assert len((compiled / "compiled.txt").read_text().splitlines()) == 3
    assert (compiled / "meta.yaml").exists() and (compiled / "tokenizer.json").exists()
