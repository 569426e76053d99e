"""A projector beside its text model: when it is written, kept, left out and calibrated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from PIL import Image, ImageOps

import ggufkit
from fixtures import mtmd
from fixtures.checkpoints import cosines, edit_config, edit_weights
from fixtures.projectors import picture
from fixtures.projectors.idefics3 import PROCESSOR, save_smolvlm
from fixtures.tokenizers import read_json, write_json
from ggufkit.imatrix.formats import read_imatrix
from ggufkit.pipeline import outputs

TEXT, PROJECTOR = "Tiny-2M-Q8_0.gguf", "mmproj-Tiny-2M-BF16.gguf"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("checkpoint") / "Tiny-2M", dtype="bfloat16")


@pytest.fixture
def own(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "own" / tiny.name)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    for seed in range(6):
        picture(150, 100 + 20 * seed, seed).save(folder / f"{seed}.png")
    return folder


def files_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def change_tower(checkpoint):
    edit_weights(checkpoint, lambda t: t["model.connector.modality_projection.proj.weight"].mul_(2))


@pytest.mark.slow
def test_one_projector_serves_every_type_and_every_later_run(gguf, tiny, tmp_path):
    first = gguf("quantize", tiny, "Q8_0,Q4_0", "-o", ".", "--json").json
    assert [[other["path"] for other in file["other_files"]] for file in first["files"]] == [[PROJECTOR]] * 2
    before = (tmp_path / PROJECTOR).stat()
    for command in (["quantize", tiny, "Q5_0"], ["convert", tiny, "-o", "named.gguf"]):
        result = gguf(*command, "--json").json
        assert result["purpose"] == "decoder" and result["written"]
        assert [(other["purpose"], other["written"]) for other in result["other_files"]] == [
            ("projector", False)
        ]
    assert (tmp_path / PROJECTOR).stat().st_ino == before.st_ino
    assert [name for name in files_in(tmp_path) if "mmproj" in name] == [PROJECTOR]


@pytest.mark.slow
def test_another_projector_of_that_name_stops_the_whole_set(gguf, own, tmp_path):
    gguf("convert", own, "--mmproj")
    before = (tmp_path / PROJECTOR).read_bytes()
    change_tower(own)
    assert gguf("quantize", own, "Q8_0", status=1).failed_with(PROJECTOR, "differs", "--force")
    assert files_in(tmp_path) == [PROJECTOR] and (tmp_path / PROJECTOR).read_bytes() == before
    gguf("quantize", own, "Q8_0", "--force")
    assert (tmp_path / PROJECTOR).read_bytes() != before


@pytest.mark.parametrize("command", [["convert"], ["quantize", "Q8_0"]])
@pytest.mark.parametrize(
    "broken", ["vision_model.encoder.layers.1.mlp.fc1", "text_model.layers.1.mlp.up_proj"]
)
def test_a_set_appears_whole_or_not_at_all(gguf, own, tmp_path, command, broken):
    edit_weights(own, lambda tensors: tensors[f"model.{broken}.weight"].fill_(float("nan")))
    gguf(command[0], own, *command[1:], status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_file_that_appears_during_the_work_keeps_the_others_from_their_names(
    gguf, tiny, tmp_path, monkeypatch
):
    write = outputs.write_plans

    def write_then_intrude(plans, *rest):
        write(plans, *rest)
        if plans[0][1].path.name == TEXT:
            (tmp_path / PROJECTOR).write_text("somebody's")

    monkeypatch.setattr(outputs, "write_plans", write_then_intrude)
    assert gguf("quantize", tiny, "Q8_0", status=1).failed_with(PROJECTOR)
    assert files_in(tmp_path) == [PROJECTOR] and (tmp_path / PROJECTOR).read_text() == "somebody's"


@pytest.mark.slow
def test_the_options_choose_the_parts(gguf, tiny, tiny_llama, tmp_path):
    assert "Left out: the projector" in gguf("quantize", tiny, "Q8_0", "--no-mmproj").err
    assert files_in(tmp_path) == [TEXT]
    planned = gguf("quantize", tiny, "Q4_0", "--mmproj-type", "q8_0", "--dry-run", "--json").json
    gguf("convert", tiny, "--mmproj", "--outtype", "q8_0", "-o", "alone.gguf")
    assert files_in(tmp_path) == [TEXT, "alone.gguf"]
    assert planned["other_files"][0]["size"] == (tmp_path / "alone.gguf").stat().st_size
    assert gguf("convert", tiny_llama, "--mmproj", status=1).failed_with("no vision or audio tower")
    assert gguf("quantize", tiny, "Q4_0", "--mmproj-type", "IQ2_XS", status=2).failed_with("--images")
    assert gguf("quantize", tiny, "Q4_0", "--mmproj-type", "Q8_0", "--no-mmproj", status=2).failed_with(
        "leaves"
    )


def drop(part):
    return lambda own: edit_weights(own, lambda t: [t.pop(name) for name in list(t) if part in name])


def unknown_tower(own):
    text = read_json(own / "config.json")["text_config"] | {"architectures": ["LlamaForCausalLM"]}
    edit_config(own, model_type="llava", architectures=None, text_config=text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (drop("vision_model."), "missing tensors"),
        (drop("connector"), "connector"),
        (unknown_tower, "not supported"),
    ],
)
def test_a_tower_that_cannot_be_converted_is_a_warning_and_no_file(gguf, own, tmp_path, change, cause):
    change(own)
    said = " ".join(gguf("quantize", own, "Q8_0").err.split())
    assert "Images will not work" in said and cause in said
    assert files_in(tmp_path) == [TEXT]
    assert gguf("convert", own, "--mmproj", status=1).failed_with(cause)


@pytest.mark.slow
def test_trainers_prefixes_and_either_spelling_of_the_processor_give_the_same_file(gguf, tiny, own, tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if "vision_model" in name]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    edit_weights(own, nest)
    write_json(own / "processor_config.json", {"image_processor": PROCESSOR, "image_seq_len": 16})
    write_json(own / "preprocessor_config.json", PROCESSOR | {"image_mean": [0, 0, 0]})  # a stale one
    for checkpoint, name in ((tiny, "a.gguf"), (own, "b.gguf")):
        gguf("convert", checkpoint, "--mmproj", "-o", name)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({"do_normalize": False}, [0] * 3, [1] * 3),
        ({"rescale_factor": 2 / 255, "image_mean": 1, "image_std": 1}, [0.5] * 3, [0.5] * 3),
        (None, [0.5] * 3, [0.5] * 3),
    ],
)
def test_the_pixels_follow_the_processor(gguf, own, tmp_path, settings, mean, std):
    (own / "preprocessor_config.json").unlink()
    if settings:
        write_json(own / "preprocessor_config.json", PROCESSOR | settings)
    assert ("published models" in " ".join(gguf("convert", own, "--mmproj").err.split())) == (
        settings is None
    )
    fields = GGUFReader(tmp_path / PROJECTOR).fields
    assert [fields[f"clip.vision.image_{key}"].contents() for key in ("mean", "std")] == [mean, std]


@pytest.mark.slow
def test_images_calibrate_the_projector(tiny, images, llama, tmp_path):
    calibration = ggufkit.Calibration(images=images, chunks=6, chunk_size=32)
    runs = {"source": ("F32", False), "plain": ("Q4_0", False), "calibrated": ("Q4_0", calibration)}
    found = {}
    for name, (kind, calibrate) in runs.items():
        file = ggufkit.quantize_model(
            tiny, "Q8_0", f"{tmp_path / name}/", mmproj_type=kind, calibrate=calibrate
        )
        with mtmd.load(llama, file.path, file.other_files[0].path) as model:
            found[name] = model.embeddings(picture(180, 120, seed=99))
    plain, calibrated = (1 - cosines(found["source"], found[name]).mean() for name in ("plain", "calibrated"))
    assert calibrated < 0.6 * plain


@pytest.mark.slow
def test_the_text_model_is_calibrated_on_image_tokens_too(gguf, tiny, images, tmp_path):
    text = ["--chunks", 2, "-c", 32]
    gguf("convert", tiny, "-o", "model.gguf")
    gguf("imatrix", tiny, *text, "-o", "text.gguf")
    gguf("imatrix", tiny, *text, "--images", images, "-o", "both.gguf")
    gguf("imatrix", "model.gguf", *text, "--images", images, "-o", "from-files.gguf")
    alone, both, from_files = (
        read_imatrix(tmp_path / f"{name}.gguf").entries["blk.0.attn_q.weight"]
        for name in ("text", "both", "from-files")
    )
    assert both.counts[0] > alone.counts[0] + 2 * 7 * 16
    np.testing.assert_allclose(from_files.sums, both.sums, rtol=1e-4)

    other = tmp_path / "other"
    other.mkdir()
    for path in images.iterdir():
        ImageOps.invert(Image.open(path)).save(other / path.name)
    gguf("imatrix", tiny, *text, "--images", other, "-o", "other.gguf")
    inverted = read_imatrix(tmp_path / "other.gguf").entries["blk.0.attn_q.weight"]
    assert inverted.counts == both.counts and not np.allclose(inverted.sums, both.sums, rtol=0.05)


@pytest.mark.slow
def test_best_effort_with_a_target_takes_images_and_does_not_count_the_projector(
    gguf, tiny, images, small_samples
):
    options = ["--effort", "best", "--target-size", "1M", "--chunks", 2, "-c", 32, "--images", images]
    outcome = gguf("quantize", tiny, *options, "--json")
    assert outcome.json["size"] <= 10**6 < outcome.json["other_files"][0]["size"]
    assert f"does not count {PROJECTOR}" in " ".join(outcome.err.split())


@pytest.mark.slow
def test_records_of_images_alone_get_the_shipped_text_only_where_it_is_mixed_in(gguf, tiny, images):
    records = [
        json.dumps({"text": "A picture.", "image": str(path)}) for path in sorted(images.glob("*.png"))
    ]
    Path("shown.jsonl").write_text("\n".join(records[:2]))
    text = "-f", "shown.jsonl", "-c", 32, "--chunks", 2
    assert gguf("imatrix", tiny, *text, "--json").json["datasets"] == ["shown.jsonl"]
    command = "quantize", tiny, "Q4_0", "--effort", "best", *text, "--dry-run"
    assert "from the shipped text, and on 2 images" in " ".join(gguf(*command).err.split())
    assert "Best effort on 2 images" in gguf(*command, "--only-my-text").err


def test_images_need_a_tower_and_must_be_whole(gguf, tiny, tiny_llama, images, tmp_path):
    assert gguf("quantize", tiny_llama, "Q8_0", "--images", images, status=1).failed_with("no vision")
    (tmp_path / "cut.png").write_bytes((images / "0.png").read_bytes()[:300])
    assert gguf("quantize", tiny, "Q8_0", "--images", tmp_path, status=1).failed_with("cut.png")


def test_a_huge_image_counts_against_the_memory_limit(gguf, tiny, tmp_path, monkeypatch):
    picture(300, 200).save(tmp_path / "wide.png")
    monkeypatch.setattr("ggufkit.pipeline.images._BYTES_PER_PIXEL", 10**7)
    outcome = gguf("imatrix", tiny, "--images", "wide.png", "--max-memory", "100G", status=1)
    assert outcome.failed_with("--max-memory", "wide.png (300 × 200)")


def test_no_file_of_a_run_replaces_another_or_an_input(gguf, tiny, tmp_path):
    assert gguf("convert", tiny, "-o", PROJECTOR, status=2).failed_with("both", PROJECTOR)
    assert gguf("quantize", tiny, "Q8_0", "--save-plan", PROJECTOR, status=2).failed_with("both")
    gguf("convert", tiny, "-o", "model.gguf")
    outcome = gguf("quantize", "model.gguf", "Q8_0", "--mmproj-type", "BF16", "--force", status=1)
    assert outcome.failed_with(PROJECTOR, "also an input")


@pytest.mark.slow
def test_an_identical_calibrated_projector_is_kept_and_follows_a_new_name(gguf, tiny, images):
    options = ["--images", images / "0.png", "--chunks", 1, "-c", 32, "--mmproj-type", "Q8_0", "--json"]
    options += ["--override-kv", "general.name=str:Renamed"]
    files = [gguf("quantize", tiny, kind, *options).json["other_files"][0] for kind in ("Q8_0", "Q4_0")]
    assert [file["written"] for file in files] == [True, False]
    assert GGUFReader(files[0]["path"]).fields["general.name"].contents() == "Renamed"
