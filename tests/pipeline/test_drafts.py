"""Calibrating and quantizing a draft with its text model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import edit_weights, mean_divergence
from fixtures.drafts import Reference, llama_cpp_logits, save_with_layer, save_with_layer_inside
from fixtures.projectors import picture
from fixtures.projectors.qwen import save_qwen3_5
from fixtures.readers import bytes_of, imatrix_of, metadata_of, types_of
from ggufkit.engine.spans import Span, SpannedChunk, draft_chunk

pytestmark = pytest.mark.slow

SIZES = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
FINGERPRINT = "ggufkit.imatrix.model_fingerprint"
PROJECTION = "blk.2.nextn.eh_proj.weight"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return save_with_layer(tmp_path_factory.mktemp("drafts") / "Tiny-1M", **SIZES)


@pytest.fixture(scope="module")
def files(reference):
    result = ggufkit.convert_model(reference.folder, reference.folder.parent, outtype="f32")
    return result.path, result.other_files[0].path


@pytest.fixture
def text(text_file):
    return "-f", text_file, "-c", 64, "--chunks", 2


def imatrix_keys(path):
    return {key: value for key, value in metadata_of(path).items() if key.startswith("quantize.imatrix.")}


@pytest.mark.parametrize(
    "fields", [{}, {"experts": True, "moe_intermediate_size": 32}], ids=["dense", "experts"]
)
def test_the_layers_entries_are_the_squares_of_its_inputs(gguf, llama, text_file, text, tmp_path, fields):
    reference = save_with_layer(tmp_path / "model", **SIZES | fields)
    gguf("convert", reference.folder, "--outtype", "f32", "-o", "m.gguf")
    with llama.load("m.gguf", vocab_only=True) as loaded:
        ids = loaded.tokenize(text_file.read_text())
    layer, sums = reference.layer.layers[0], {}
    modules = {PROJECTION: reference.layer.fc, "blk.2.attn_output.weight": layer.self_attn.o_proj}
    modules[f"blk.2.ffn_down{'_shexp' * bool(fields)}.weight"] = getattr(
        layer.mlp, "shared_expert", layer.mlp
    ).down_proj
    for name, module in modules.items():
        module.register_forward_pre_hook(
            lambda _, x, name=name: sums.setdefault(name, []).append(x[0].flatten(0, -2))
        )
    reference.logits(ids[:64])
    reference.logits(ids[64:128])

    outcome = gguf("imatrix", reference.folder, *text, "--process-output", "-o", "both.gguf")
    assert "never runs" not in outcome.err
    both = imatrix_of("both.gguf")
    for name, inputs in sums.items():
        np.testing.assert_allclose(both[name][0][0], sum(x.square().sum(0) for x in inputs), rtol=1e-3)
    if fields:
        assert both["blk.2.ffn_down_exps.weight"][1].sum() == 2 * 128

    gguf("imatrix", "m.gguf", *text, "--process-output", "-o", "text.gguf")
    alone = imatrix_of("text.gguf")
    assert alone.keys() == {name for name in both if not name.startswith("blk.2.")}
    assert all((both[name][0] == sums).all() for name, (sums, _) in alone.items())
    assert metadata_of("both.gguf")[FINGERPRINT] == metadata_of("text.gguf")[FINGERPRINT]
    llama.run("llama-quantize", "--imatrix", "both.gguf", "m.gguf", "theirs.gguf", "Q4_0", 1)


def test_a_draft_skips_an_images_tokens():
    chunk = SpannedChunk([5, 6, 0, 0, 7], [Span(2, (1, 2), "image", None)])
    found = draft_chunk(chunk, lambda: np.arange(1.0, 6.0)[:, None])
    assert found == [5, 6, 7] and found.spans[0].read().ravel().tolist() == [0, 1, 2]


def test_calibrating_runs_the_text_model_once_and_equals_a_saved_imatrix(gguf, reference, text, monkeypatch):
    from ggufkit.engine.runner import Runner

    passes, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, *rest: (passes.append(self._network.model.purpose), run(self, *rest))
    )
    quantize = "quantize", reference.folder, "Q4_K_S"
    planned = gguf(*quantize, "--calibrate", *text, "-o", "m.gguf", "--dry-run", "--json").json
    gguf(*quantize, "--calibrate", *text, "-o", "m.gguf")
    assert passes == ["decoder", "draft"]
    assert planned["other_files"][0]["size"] == Path("mtp-m.gguf").stat().st_size
    assert imatrix_keys("mtp-m.gguf")["quantize.imatrix.entries_count"] == 8

    gguf(*quantize, "--calibrate", *text, "--no-mtp", "-o", "alone.gguf")
    assert Path("alone.gguf").read_bytes() == Path("m.gguf").read_bytes()
    gguf("imatrix", reference.folder, *text, "-o", "imatrix.gguf")
    gguf(*quantize, "--imatrix", "imatrix.gguf", "-o", "saved.gguf")
    gguf(*quantize, "-o", "plain.gguf")
    calibrated, plain = bytes_of("mtp-m.gguf"), bytes_of("mtp-plain.gguf")
    assert bytes_of("mtp-saved.gguf") == calibrated and calibrated[PROJECTION] != plain[PROJECTION]

    Path("saved.gguf").unlink()  # the same draft is not in the way
    assert not gguf(*quantize, "--imatrix", "imatrix.gguf", "-o", "saved.gguf", "--json").json["other_files"][
        0
    ]["written"]


def test_an_imatrix_without_the_layer_gives_the_draft_a_safe_type(gguf, llama, reference, files, text):
    llama.run("llama-imatrix", "-m", files[0], *text, "-t", 1, "-o", "theirs.gguf", "--no-ppl")
    options = "--imatrix", "theirs.gguf", "--tensor-type", "ffn_up=iq2_xs"
    outcome = gguf("quantize", reference.folder, "IQ2_XS", *options, "-o", "m.gguf")
    assert "lacks the prediction layer" in outcome.err and "The draft for IQ2_XS is Q4_K_M" in outcome.err
    assert "IQ2_XS" in types_of("m.gguf").values() and not imatrix_keys("mtp-m.gguf")
    assert set(types_of("mtp-m.gguf").values()) == {"F32", "Q4_K", "Q6_K"}
    assert gguf("quantize", files[1], "Q4_0", *options[:2], status=1).failed_with(
        "lacks the prediction layer"
    )


def test_best_effort_gives_the_layer_gptq(gguf, llama, reference, files, text_file):
    options = reference.folder, "Q3_K_S", "-f", text_file, "-c", 128, "--only-my-text"
    gguf("quantize", *options, "--calibrate", "-o", "fast.gguf")
    outcome = gguf("quantize", *options, "--effort", "best", "-o", "best.gguf", "--json")
    assert outcome.json["other_files"][0]["check"]["delivered"] == "measured"
    assert metadata_of("mtp-best.gguf")["ggufkit.effort"] == "best"
    with llama.load(files[0], vocab_only=True) as loaded:
        ids = loaded.tokenize(text_file.read_text())[:256]
    fast, best = (
        mean_divergence(reference.logits(ids), llama_cpp_logits(llama, files[0], f"mtp-{name}.gguf", ids))
        for name in ("fast", "best")
    )
    assert best < 0.7 * fast


def test_a_target_size_and_its_plan_are_the_text_models(gguf, reference, text, small_samples):
    options = "--target-size", "900kB", *text, "--only-my-text", "--save-plan", "plan.txt"
    outcome = gguf("quantize", reference.folder, *options, "-o", "m.gguf")
    assert "does not count mtp-m.gguf" in outcome.err
    assert 880_000 < Path("m.gguf").stat().st_size <= 900_000
    assert imatrix_keys("mtp-m.gguf")["quantize.imatrix.entries_count"] == 8
    assert metadata_of("mtp-m.gguf")["general.file_type"] == metadata_of("m.gguf")["general.file_type"]

    options = "--tensor-type-file", "plan.txt", "--calibrate", *text
    assert "match no" not in gguf("quantize", reference.folder, "Q4_K_M", *options, "-o", "again.gguf").err
    assert types_of("again.gguf") == types_of("m.gguf") and Path("mtp-again.gguf").exists()


def test_each_size_gets_the_draft_of_a_run_of_its_own(gguf, reference, text, small_samples):
    command = "quantize", reference.folder, *text, "--only-my-text", "--json", "--target-size"
    measured, plain = gguf(*command, "Q4_0,Q8_0", "-o", "out/").json["files"]
    drafts = [Path(file["other_files"][0]["path"]) for file in (measured, plain)]
    assert [types_of(path)[PROJECTION] for path in drafts] == ["Q4_0", "Q8_0"] and imatrix_keys(drafts[0])
    assert Path(gguf(*command, "Q8_0").json["other_files"][0]["path"]).read_bytes() == drafts[1].read_bytes()


def test_rules_and_keys_apply_to_the_files_that_they_match(gguf, reference):
    quantize = "quantize", reference.folder, "Q4_0", "--force", "-o", "m.gguf"
    gguf(*quantize, "--tensor-type", "nextn=q8_0", "--override-kv", "general.name=str:Other")
    assert types_of("mtp-m.gguf")[PROJECTION] == "Q8_0" and "Q8_0" not in types_of("m.gguf").values()
    assert metadata_of("mtp-m.gguf")["general.name"] == "Other"
    gguf(*quantize, "--tensor-type", "ssm_out=q8_0")
    assert "Q8_0" in types_of("m.gguf").values() and "Q8_0" not in types_of("mtp-m.gguf").values()
    assert gguf(*quantize, "--tensor-type", "nowhere=q8_0", status=1).failed_with("No --tensor-type pattern")


def test_each_type_gets_a_draft_and_a_lost_one_is_made_again(gguf, reference, text, tmp_path):
    folder = shutil.copytree(reference.folder, tmp_path / "own" / "Tiny-1M")
    command = "quantize", folder, "Q4_0,Q5_0", "--calibrate", *text, "-o", "out"
    gguf(*command)
    drafts = {path: path.read_bytes() for path in sorted(Path("out").glob("mtp-*"))}
    assert [types_of(path)[PROJECTION] for path in drafts] == ["Q4_0", "Q5_0"]
    max(drafts).unlink()
    assert "Calibration is finished already" in gguf(*command).err
    assert {path: path.read_bytes() for path in drafts} == drafts

    edit_weights(folder, lambda tensors: tensors["mtp.pre_fc_norm_hidden.weight"].mul_(2))
    assert gguf(*command, status=1).failed_with("imatrix.gguf was made from other inputs")


def test_a_file_that_holds_the_layer_or_only_the_layer(gguf, reference, files, text):
    gguf("imatrix", reference.folder, *text, "-o", "imatrix.gguf")
    gguf("quantize", reference.folder, "Q4_K_S", "--imatrix", "imatrix.gguf", "-o", "m.gguf")
    expected = bytes_of("mtp-m.gguf")

    whole = save_with_layer_inside(*files, Path("whole.gguf"))
    for options in (("--calibrate", *text), ("--imatrix", "imatrix.gguf")):
        outcome = gguf("quantize", whole, "Q4_K_S", *options, "--force", "-o", "inside.gguf")
        assert "no entry" not in outcome.err and bytes_of("inside.gguf")[PROJECTION] == expected[PROJECTION]

    gguf("quantize", files[1], "Q4_K_S", "--imatrix", "imatrix.gguf")
    assert bytes_of("mtp-Tiny-1M-Q4_K_S.gguf") == expected
    gguf("convert", files[1], "--outtype", "f16")
    assert Path("mtp-Tiny-1M-F16.gguf").exists()
    for command in (["imatrix"], ["quantize", "Q4_0", "--calibrate"], ["eval", "--reference", files[0]]):
        assert gguf(command[0], files[1], *command[1:], status=1).failed_with("is a draft")


def test_a_checkpoint_with_a_tower_calibrates_its_draft_on_the_text_around_images(gguf, text, tmp_path):
    folder = Reference(save_qwen3_5(tmp_path / "model")).save().folder
    picture(96, 64).save("picture.png")
    gguf("imatrix", folder, *text, "--images", "picture.png", "-o", "imatrix.gguf")
    counts = {name: int(counts[0]) for name, (_, counts) in imatrix_of("imatrix.gguf").items()}
    assert 2 * 64 < counts[PROJECTION] < counts["blk.1.attn_q.weight"]
