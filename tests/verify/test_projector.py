"""`gguf verify` on projectors: clean ones, ones with each fault, and those beside a text model."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import edit_weights
from fixtures.projectors import all_cases, gemma
from fixtures.rewriting import altered
from ggufkit.format.metadata import ValueType, numbers, string, u32
from ggufkit.format.model import array_tensor
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow

IMAGES, TENSORS, KEYS = "image embeddings", "tensors against the source", "keys against the source"
TABLE, FITS, RUNS = "towers' keys and tensors", "fits its model", "llama.cpp loads and runs"
FC = "mm.model.fc.weight"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checks(file, source=None):
    return {check.name: check for check in ggufkit.verify_file(file, source=source, threads=1).checks}


def failed(file, source=None):
    return {name: check.detail for name, check in checks(file, source).items() if check.status == "failed"}


# One for each way in which transformers takes pixels or gives embeddings.
@pytest.mark.filterwarnings("ignore::ggufkit.GgufkitWarning")
@pytest.mark.parametrize("label", ["gemma3", "lfm2_vl", "pixtral", "mistral3", "qwen3_vl", "qwen2_5_vl"])
def test_each_kind_of_tower_is_compared_with_transformers(label):
    checkpoint = all_cases()[label].save(Path("checkpoint"))
    found = checks(ggufkit.convert_model(checkpoint, mmproj=True).path, checkpoint)
    assert {name for name, check in found.items() if check.status != "passed"} == {RUNS}


@pytest.mark.filterwarnings("ignore::ggufkit.GgufkitWarning")
def test_a_sound_is_compared_and_served_too(llama):
    checkpoint = gemma.save_gemma4(Path("checkpoint"), audio=gemma.AUDIO)
    found = checks(ggufkit.convert_model(checkpoint).other_files[0].path, checkpoint)
    assert {check.status for check in found.values()} == {"passed"}
    assert "audio embeddings" in found and "with a sound" in found[RUNS].detail


@pytest.mark.filterwarnings("ignore::ggufkit.GgufkitWarning")
def test_a_trainers_checkpoint_without_a_processor_is_compared_too():
    def move_tower(tensors):
        for name in list(tensors):
            tensors[name.replace("model.visual.", "model.language_model.visual.")] = tensors.pop(name)

    edit_weights(checkpoint := all_cases()["qwen3_5"].save(Path("checkpoint")), move_tower)
    (checkpoint / "preprocessor_config.json").unlink()
    assert checks(ggufkit.convert_model(checkpoint, mmproj=True).path, checkpoint)[IMAGES].status == "passed"


def test_a_text_model_is_verified_with_the_projector_beside_it(tiny_smolvlm, llama):
    checkpoint, text, _ = tiny_smolvlm
    found = checks(text, checkpoint)
    assert all(check.status != "failed" for check in found.values())
    for name in ("logits", *(f"projector: {name}" for name in (TABLE, TENSORS, IMAGES, FITS, RUNS))):
        assert found[name].status == "passed", found[name]


def test_quantizing_is_no_fault(tiny_smolvlm):
    checkpoint = tiny_smolvlm[0]
    found = checks(ggufkit.convert_model(checkpoint, outtype="q8_0", mmproj=True).path, checkpoint)
    assert found[IMAGES].status == "passed" and "rounding the source" in found[IMAGES].detail


def test_an_adapter_that_changes_the_tower_is_applied_to_the_source(tiny_smolvlm):
    checkpoint, _, projector = tiny_smolvlm
    save_adapter(Path("adapter"), checkpoint, target_modules=["v_proj", "fc1"], lora_alpha=48)
    merged = ggufkit.convert_model("adapter", outtype="f32", mmproj=True).path
    assert checks(merged, "adapter")[IMAGES].status == "passed"
    assert checks(projector, "adapter")[IMAGES].status == "failed"


def test_a_wrong_mean_fails(tiny_smolvlm):
    checkpoint, _, projector = tiny_smolvlm
    wrong = altered(projector, {"clip.vision.image_mean": numbers(ValueType.FLOAT32, [0.6, 0.5, 0.4])})
    found = failed(wrong, checkpoint)
    assert set(found) == {KEYS, IMAGES} and "0.6, 0.5, 0.4, and the source's 0.4, 0.5, 0.6" in found[KEYS]


def swapped(projector, first, second):
    def other(name):
        return name.replace(first, second) if first in name else name.replace(second, first)

    return {other(name): replace(t, name=other(name)) for name, t in read_model(projector).tensors.items()}


def test_swapped_tensors_fail(tiny_smolvlm):
    checkpoint, _, projector = tiny_smolvlm
    wrong = altered(projector, tensors=swapped(projector, "attn_q", "attn_v"))
    assert set(failed(wrong, checkpoint)) == {TENSORS, IMAGES}


def test_what_older_converters_wrote_passes_as_it_runs(tiny_smolvlm, llama):
    checkpoint, text, projector = tiny_smolvlm
    shutil.copy(text, ".")
    keys = {"clip.vision.feed_forward_length": u32(0), "general.name": None, "general.type": None}
    old = altered(projector, keys, swapped(projector, "ffn_up", "ffn_down"), "mmproj-model-f32.gguf")
    assert {check.status for check in checks(old, checkpoint).values()} == {"passed"}


def test_a_missing_tensor_or_key_fails_without_a_source(tiny_smolvlm):
    projector = tiny_smolvlm[2]
    assert "v.blk.1.ln2.bias" in failed(altered(projector, tensors={"v.blk.1.ln2.bias": None}))[TABLE]
    assert "image_std is missing" in failed(altered(projector, {"clip.vision.image_std": None}))[TABLE]
    unknown = checks(altered(projector, {"clip.projector_type": string("internvl")}))
    assert unknown[TABLE].status == "not run" and unknown["finite values"].status == "passed"


def test_a_projector_that_does_not_fit_is_noticed(tiny_smolvlm, tiny_llama, tiny_gguf):
    _, text, projector = tiny_smolvlm
    shutil.copy(text, ".")
    wide = {"clip.vision.projection_dim": u32(512)}, {FC: array_tensor(FC, np.ones((512, 1024)))}
    found = failed(altered(projector, *wide, projector.name))
    assert set(found) == {FITS} and f"with {text.name}, its vision embeddings have 512 values" in found[FITS]
    assert "lacks the markers" in failed(projector, tiny_gguf)[FITS]
    assert failed(projector, tiny_llama) == {IMAGES: "the source has no vision tower"}


def test_a_projector_under_another_models_name_is_a_warning(tiny_smolvlm, llama):
    _, text, projector = tiny_smolvlm
    shutil.copy(text, ".")
    found = checks(altered(projector, {"general.name": string("Other")}, name=projector.name))[FITS]
    assert found.status == "warning" and "it was made for Other" in found.detail
