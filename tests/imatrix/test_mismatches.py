"""Importance matrices of odd models, and those given to the wrong model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_config, edit_weights, save_checkpoint
from fixtures.families.qwen3_5 import save_dense
from fixtures.readers import imatrix_of, metadata_of
from fixtures.shapes import write_gguf
from ggufkit.format.metadata import u32
from ggufkit.format.model import array_tensor
from ggufkit.format.reader import read_model
from ggufkit.format.writer import write_unchanged
from ggufkit.storage.output import Output

QUERY = "blk.0.attn_q.weight"


@pytest.fixture
def short(text_file):
    return "-f", text_file, "-c", 32, "--chunks", 2


def write_imatrix(path, name, sums):
    entry = {f"{name}.in_sum2": np.float32(sums), f"{name}.counts": np.float32([9])}
    return write_gguf(path, "imatrix", {"chunk_count": 1}, entry)


@pytest.mark.slow
def test_a_layer_that_calibration_never_runs_is_named(gguf, short):
    """A file with two prediction layers, from which llama.cpp does not draft either."""
    folder = save_dense("model", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    model = read_model(ggufkit.convert_model(folder, "plain.gguf", outtype="f32").path)
    assert "never runs" not in gguf("imatrix", "plain.gguf", *short, "-o", "plain-imatrix.gguf").err
    last = {name: tensor for name, tensor in model.tensors.items() if name.startswith("blk.1.")}
    for layer in ("blk.2.", "blk.3."):
        for name, tensor in last.items():
            copy = name.replace("blk.1.", layer)
            model.tensors[copy] = replace(tensor, name=copy)
        for part, shape in {"eh_proj": (256, 512), "enorm": 256, "hnorm": 256}.items():
            name = f"{layer}nextn.{part}.weight"
            model.tensors[name] = array_tensor(name, np.ones(shape, np.float32))
    model.metadata.update({"qwen35.block_count": u32(4), "qwen35.nextn_predict_layers": u32(2)})
    write_unchanged(model, Output(Path("m.gguf")))

    assert "never runs blk.2, blk.3," in gguf("imatrix", "m.gguf", *short, "-o", "imatrix.gguf").err
    assert imatrix_of("imatrix.gguf").keys() == imatrix_of("plain-imatrix.gguf").keys()
    outcome = gguf("quantize", "m.gguf", "Q4_0", "--imatrix", "imatrix.gguf")
    assert "no entry for 16 tensors" in outcome.err and "blk.2.attn_q.weight" in outcome.err


def scale_first_norm(folder, factor):
    edit_weights(folder, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].mul_(factor))


@pytest.mark.slow
def test_activations_past_the_f16_range_are_summed_exactly(gguf, own_llama, short):
    gguf("imatrix", own_llama, *short, "-o", "plain.gguf")
    scale_first_norm(own_llama, 2.0**20)
    gguf("imatrix", own_llama, *short, "-o", "large.gguf")
    plain, large = imatrix_of("plain.gguf"), imatrix_of("large.gguf")
    np.testing.assert_array_equal(large[QUERY][0], plain[QUERY][0] * 2.0**40)
    assert all(np.isfinite(sums).all() for sums, _ in large.values())


@pytest.mark.parametrize("command", [("imatrix",), ("quantize", "Q4_0", "--calibrate")], ids=" ".join)
def test_sums_that_float32_cannot_hold_are_refused(gguf, own_llama, text_file, command):
    """Each batch's sum is finite, and only their total is not. The matrices undo the scale."""

    def inflate(tensors):
        tensors["model.embed_tokens.weight"].fill_(1)
        tensors["model.layers.0.input_layernorm.weight"].fill_(2.0**59)
        for part in "qkv":
            tensors[f"model.layers.0.self_attn.{part}_proj.weight"].mul_(2.0**-59)

    edit_weights(own_llama, inflate)
    outcome = gguf(command[0], own_llama, *command[1:], "-f", text_file, "-c", 512, "--chunks", 3, status=1)
    assert outcome.failed_with("blk.0.attn_", "too large")
    assert [path.name for path in Path().iterdir()] == ["own"]


def test_merged_sums_that_float32_cannot_hold_are_refused(gguf):
    for name in ("a.gguf", "b.gguf"):
        write_imatrix(name, QUERY, np.full(256, 3e38))
    assert gguf("imatrix", "--in-file", "a.gguf,b.gguf", "-o", "sum.gguf", status=1).failed_with(
        QUERY, "too large"
    )
    assert not Path("sum.gguf").exists()


@pytest.mark.slow
def test_a_checkpoint_and_its_files_share_their_imatrices(gguf, tiny_llama, short):
    gguf("convert", tiny_llama, "--outtype", "f16", "-o", "f16.gguf")
    gguf("quantize", tiny_llama, "Q4_0", "-o", "q4.gguf")
    fingerprints = set()
    for model in (tiny_llama, "f16.gguf", "q4.gguf"):
        gguf("imatrix", model, *short, "-o", "imatrix.gguf", "--force")
        fingerprints.add(metadata_of("imatrix.gguf")["ggufkit.imatrix.model_fingerprint"])
    assert len(fingerprints) == 1
    gguf("quantize", tiny_llama, "Q4_0", "--imatrix", "imatrix.gguf")


@pytest.mark.parametrize(
    ("fault", "cause"), [("other", "another model"), ("no tensor", "matches no tensor"), ("cut", "cut short")]
)
def test_a_wrong_imatrix_is_refused_before_any_work(gguf, tiny_gguf, short, fault, cause):
    path, events = Path("imatrix.gguf"), []
    if fault == "other":
        gguf("imatrix", save_checkpoint("other", seed=1), *short, "-o", path)
    else:
        write_imatrix(path, "enc.blk.0.attn_q.weight" if fault == "no tensor" else QUERY, np.ones(256))
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ggufkit.GgufkitError, match=cause):
        ggufkit.quantize_model(tiny_gguf, "Q4_0", "out.gguf", imatrix=path, on_event=events.append)
    more = {"in_files": [path], "calibration": ggufkit.Calibration(chunks=1), "on_event": events.append}
    with pytest.raises(ggufkit.GgufkitError, match=cause):
        ggufkit.compute_imatrix(tiny_gguf, "out.gguf", **more)
    assert events == [] and not Path("out.gguf").exists()


@pytest.mark.parametrize("name", ["private/text.txt", r"C:\Users\private\text.txt"])
def test_the_folders_in_llama_imatrixs_record_are_not_published(gguf, llama, tiny_gguf, text_file, name):
    Path("private").mkdir()
    Path(name).write_bytes(text_file.read_bytes())
    options = ["-f", name, "-c", 32, "--chunks", 1, "-t", 1, "--no-ppl", "--no-escape"]
    llama.run("llama-imatrix", "-m", tiny_gguf, *options, "-o", "private/imatrix.gguf")
    assert metadata_of("private/imatrix.gguf")["imatrix.datasets"] == [name]
    gguf("quantize", tiny_gguf, "q.gguf", "Q4_0", "--imatrix", "private/imatrix.gguf")
    assert metadata_of("q.gguf")["quantize.imatrix.dataset"] == "text.txt"
    assert b"private" not in Path("q.gguf").read_bytes()


@pytest.mark.slow
def test_a_bases_imatrix_serves_a_fine_tune_that_left_the_norms_frozen(gguf, tiny_llama, short):
    gguf("imatrix", tiny_llama, *short, "-o", "base.gguf")
    save_adapter("lora", tiny_llama)
    save_adapter("norms", tiny_llama, modules_to_save=["norm"])
    options = ("Q4_0", "--imatrix", "base.gguf", "--dry-run")
    gguf("quantize", "lora", *options)
    assert gguf("quantize", "norms", *options, status=1).failed_with(
        "norm weights differ", "--allow-other-imatrix"
    )
    gguf("quantize", "norms", *options, "--allow-other-imatrix")


@pytest.mark.slow
def test_an_imatrix_from_before_a_scale_was_folded_into_the_norms_fits_its_checkpoint(gguf, tmp_path):
    folder = save_checkpoint(
        tmp_path / "gemma", "gemma3_text", head_dim=64, query_pre_attn_scalar=64, tie_word_embeddings=True
    )
    gguf("imatrix", folder, "--chunks", 1, "-c", 32, "-o", "unfolded.gguf")
    edit_config(folder, query_pre_attn_scalar=96)
    gguf("quantize", folder, "Q4_0", "--imatrix", "unfolded.gguf")
    gguf("convert", folder, "-o", "folded.gguf")
    assert gguf("quantize", "folded.gguf", "Q5_0", "--imatrix", "unfolded.gguf", status=1).failed_with(
        "another model"
    )
