"""What `gguf quantize` writes, and what its options change."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import mean_divergence, save_checkpoint
from fixtures.families import all_cases
from fixtures.readers import bytes_of, imatrix_of, metadata_of, types_of, values_of
from fixtures.shapes import settings, write_gguf
from ggufkit.format.model import TensorType
from ggufkit.quantize.codecs.registry import CODECS
from ggufkit.quantize.plan.presets import PRESETS


@pytest.fixture(scope="module")
def imatrix(tiny_gguf, text_file, tmp_path_factory):
    calibration = ggufkit.Calibration(files=[text_file], chunk_size=128, chunks=8)
    return ggufkit.compute_imatrix(
        tiny_gguf, tmp_path_factory.mktemp("imatrix") / "m.gguf", calibration=calibration
    ).path


@pytest.fixture(scope="module")
def one_layer(text_file, tmp_path_factory):
    """A model and its imatrix. It is small because llama-quantize's codebook search is slow."""
    folder = tmp_path_factory.mktemp("one-layer")
    checkpoint = save_checkpoint(folder / "checkpoint", num_hidden_layers=1, intermediate_size=256)
    file = ggufkit.convert_model(checkpoint, folder, outtype="f32").path
    calibration = ggufkit.Calibration(files=[text_file], chunk_size=128, chunks=8)
    return file, ggufkit.compute_imatrix(file, folder / "imatrix.gguf", calibration=calibration).path


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name, preset in PRESETS.items() if preset.is_quantized])
def test_each_preset_is_as_good_as_llama_quantizes_and_runs(gguf, llama, one_layer, preset):
    file, imatrix = one_layer
    llama.run("llama-quantize", "--imatrix", imatrix, file, "theirs.gguf", preset)
    gguf("quantize", "--imatrix", imatrix, file, "ours.gguf", preset, "-t", 2)
    assert types_of("ours.gguf") == types_of("theirs.gguf")
    source, importance = values_of(file), imatrix_of(imatrix)
    ids = list(range(40))
    with llama.load(file) as model:
        reference = model.logits(ids)
    errors, divergences = {}, {}
    for side in ("ours", "theirs"):
        stored = values_of(f"{side}.gguf")
        errors[side] = sum(
            ((stored[name] - source[name]) ** 2 * sums).sum() for name, (sums, _) in importance.items()
        )
        with llama.load(f"{side}.gguf") as model:
            divergences[side] = mean_divergence(reference, model.logits(ids))
    assert errors["ours"] <= errors["theirs"]
    assert divergences["ours"] < 1.5 * divergences["theirs"]


@pytest.mark.slow
def test_mxfp4_moe_is_as_good_as_llama_quantizes_and_runs(gguf, llama, tmp_path):
    source = ggufkit.convert_model(all_cases()["mixtral-plain"](tmp_path / "mixtral"), outtype="f32").path
    llama.run("llama-quantize", source, "theirs.gguf", "MXFP4_MOE")
    gguf("quantize", source, "ours.gguf", "mxfp4_moe")
    assert types_of("ours.gguf") == types_of("theirs.gguf")
    exact, ours, theirs = map(values_of, (source, "ours.gguf", "theirs.gguf"))
    experts = [name for name, kind in types_of("ours.gguf").items() if kind == "MXFP4"]
    assert experts and all("_exps" in name for name in experts)
    for name in experts:
        assert np.linalg.norm(ours[name] - exact[name]) <= np.linalg.norm(theirs[name] - exact[name])
    assert ggufkit.verify_file("ours.gguf", source=source, llama_cpp=llama.folder).passed


def test_copy_keeps_every_byte(gguf, llama, tiny_gguf, imatrix):
    gguf("quantize", tiny_gguf, "first.gguf", "IQ2_M", "--imatrix", imatrix)
    gguf("quantize", "first.gguf", "ours.gguf", "copy")
    llama.run("llama-quantize", "first.gguf", "theirs.gguf", "COPY")
    assert Path("ours.gguf").read_bytes() == Path("first.gguf").read_bytes()
    assert bytes_of("ours.gguf") == bytes_of("theirs.gguf")


@pytest.mark.slow
def test_one_step_from_a_checkpoint_equals_three(gguf, tiny_llama, text_file):
    text = ["-f", text_file, "-c", 128, "--chunks", 3]
    gguf("convert", tiny_llama, "-o", "bf16.gguf")
    gguf("imatrix", "bf16.gguf", *text, "-o", "m.gguf")
    gguf("quantize", "bf16.gguf", "three.gguf", "Q4_K_M", 1, "--imatrix", "m.gguf")
    gguf("quantize", tiny_llama, "Q4_K_M", "--calibrate", *text, "-o", "one.gguf")
    assert bytes_of("one.gguf") == bytes_of("three.gguf")


def test_the_imatrix_is_recorded_without_its_folder(gguf, tiny_gguf, imatrix):
    gguf("quantize", tiny_gguf, "out.gguf", "Q4_K_M", "--imatrix", imatrix)
    recorded = {key: value for key, value in metadata_of("out.gguf").items() if key.startswith("quantize.")}
    assert recorded == {
        "quantize.imatrix.file": "m.gguf",
        "quantize.imatrix.dataset": "text.txt",
        "quantize.imatrix.entries_count": 14,
        "quantize.imatrix.chunks_count": 8,
    }


@pytest.mark.parametrize("option", ["--include-weights", "--exclude-weights"])
def test_the_imatrix_can_be_kept_to_some_tensors(gguf, tiny_gguf, imatrix, option):
    gguf("quantize", tiny_gguf, "plain.gguf", "Q4_K_M")
    gguf("quantize", tiny_gguf, "some.gguf", "Q4_K_M", "--imatrix", imatrix, option, "attn", option, "ffn_up")
    plain, some = bytes_of("plain.gguf"), bytes_of("some.gguf")
    weighted = {name.split(".")[-2] for name in plain if plain[name] != some[name]}
    named = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_up"}
    assert weighted == (named if option == "--include-weights" else {"ffn_gate", "ffn_down", "output"})


def test_each_expert_is_weighted_by_its_own_entry(gguf, tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 256)).astype(np.float32)
    name, sums = "blk.0.ffn_up_exps.weight", np.zeros((2, 256), np.float32)
    sums[0] = np.where(np.arange(256) % 8, 1, 100)
    write_gguf(tmp_path / "in.gguf", "unheard-of", settings(), {name: np.stack([rows, rows])})
    entry = {f"{name}.in_sum2": sums, f"{name}.counts": np.array([[9], [0]], np.float32)}
    write_gguf(tmp_path / "m.gguf", "imatrix", {"chunk_count": 1}, entry)
    outcome = gguf("quantize", "in.gguf", "weighted.gguf", "Q4_K_M", "--imatrix", "m.gguf")
    assert "1 saw no token" in outcome.err
    errors = ((values_of("weighted.gguf")[name] - rows) ** 2).sum(axis=1)
    assert errors[0] @ sums[0] < 0.9 * errors[1] @ sums[0]
    assert errors[1].sum() < errors[0].sum()


def test_override_kv(gguf, llama, tiny_gguf):
    overrides = ["general.name=str:A=B:C", "llama.context_length=int:77", "x.y=float:0.5", "x.z=bool:true"]
    options = [word for override in overrides for word in ("--override-kv", override)]
    llama.run("llama-quantize", *options, tiny_gguf, "theirs.gguf", "Q8_0")
    gguf("quantize", *options, tiny_gguf, "ours.gguf", "Q8_0")
    ours = metadata_of("ours.gguf")
    del ours["ggufkit.effort"]
    ours["GGUF.kv_count"] -= 1
    assert ours == metadata_of("theirs.gguf")
    assert gguf("quantize", tiny_gguf, "Q8_0", "--override-kv", "a=int:x", status=2).failed_with("'x'")
    mistyped = gguf("quantize", tiny_gguf, "Q8_0", "--override-kv", "llama.rope.freq_base=int:1", status=1)
    assert mistyped.failed_with("llama.cpp needs FLOAT32")


@pytest.mark.slow
def test_requantizing_needs_its_flag(gguf, llama, tiny_gguf):
    llama.run("llama-quantize", tiny_gguf, "iq3.gguf", "IQ3_S")
    assert gguf("quantize", "iq3.gguf", "out.gguf", "Q8_0", status=1).failed_with("--allow-requantize")
    gguf("quantize", "iq3.gguf", "out.gguf", "Q8_0", "--allow-requantize")
    name = "blk.0.ffn_up.weight"
    np.testing.assert_allclose(values_of("out.gguf")[name], values_of("iq3.gguf")[name], atol=0.003)


def test_a_dry_run_gives_the_exact_size_and_writes_nothing(gguf, tiny_llama):
    command = ["quantize", tiny_llama, "Q5_K_M", "--calibrate", "--chunks", 1, "--json"]
    planned = gguf(*command, "--dry-run").json
    assert not list(Path().iterdir())
    assert Path(gguf(*command).json["path"]).stat().st_size == planned["size"]
    assert planned["path"] == "Tiny-1M-Q5_K_M.gguf"


def test_patterns_that_match_nothing(gguf, tiny_gguf):
    idle = ["--tensor-type", "ffn_gate_exps=q8_0"]
    assert gguf("quantize", tiny_gguf, "Q4_0", *idle, status=1).failed_with("ffn_gate_exps")
    outcome = gguf("quantize", tiny_gguf, "Q4_0", *idle, "--tensor-type", "attn_q=q8_0")
    assert "warning" in outcome.err and "ffn_gate_exps" in outcome.err


def test_another_models_imatrix_is_refused(gguf, imatrix, tmp_path):
    fine_tune, wider = (
        save_checkpoint(tmp_path / "a", seed=1),
        save_checkpoint(tmp_path / "b", intermediate_size=768),
    )
    assert gguf("quantize", fine_tune, "Q4_0", "--imatrix", imatrix, status=1).failed_with(
        "another model", "--allow-other-imatrix"
    )
    gguf("quantize", fine_tune, "Q4_0", "--imatrix", imatrix, "--allow-other-imatrix")
    assert gguf(
        "quantize", wider, "Q4_0", "--imatrix", imatrix, "--allow-other-imatrix", status=1
    ).failed_with("ffn_down", "768")


def test_a_packing_mistake_is_caught_before_the_rename(gguf, tiny_gguf, monkeypatch):
    codec = CODECS[TensorType.Q4_K]
    layout = codec.layout
    monkeypatch.setattr(codec, "layout", lambda f: layout(f._replace(codes=np.roll(f.codes, 1, axis=1))))
    Path("out.gguf").write_bytes(b"earlier")
    assert gguf("quantize", tiny_gguf, "out.gguf", "Q4_K_M", "--force", status=1).failed_with(
        "does not read back"
    )
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("out.gguf", b"earlier")]


def test_a_file_for_another_program_needs_none_of_llama_cpps_keys(gguf, tmp_path):
    tensors = {"img_in.weight": np.ones((4, 256), np.float16), "key_norm.weight": np.ones(256, np.float16)}
    write_gguf(tmp_path / "other.gguf", "flux", {}, tensors)
    write_gguf(tmp_path / "llama.gguf", "llama", settings(), tensors)
    for name, norm_type in (("other", "F16"), ("llama", "F32")):
        gguf("quantize", f"{name}.gguf", "out.gguf", "Q4_K_M", "--force")
        assert types_of("out.gguf") == {"img_in.weight": "Q4_K", "key_norm.weight": norm_type}
