"""`gguf inspect --vram` on several files, and on a checkpoint."""

import shutil
from pathlib import Path

import pytest

import ggufkit
from fixtures.real_shapes import CONFIGS, save_sparse, shaped_model
from fixtures.released import IMATRIX, SHARDS
from ggufkit.format.metadata import MEASURED_TYPES_KEY

TYPES = ("Q3_K_M", "Q4_K_M", "Q4_1", "Q6_K", "Q8_0")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of Llama 3 8B's size."""
    folder, model = tmp_path_factory.mktemp("published"), shaped_model(CONFIGS["llama"])
    for name in TYPES:
        save_sparse(folder / f"L-{name}.gguf", model, name)
    shutil.copy(IMATRIX, folder / "imatrix.gguf")
    return folder


def test_each_row_is_the_files_own_estimate(gguf, folder):
    options = "--vram", "8GiB", "--ctx", "8k", "--cache-type", "q8_0", "--json"
    table = gguf("inspect", *folder.iterdir(), *options).json
    assert table == gguf("inspect", folder, *options).json
    assert [file["file_type"] for file in table["files"]] == list(reversed(TYPES))
    for file in table["files"]:
        summary = gguf("inspect", file["name"], *options).json["summary"]
        assert (file["fit"], file["size"]) == (summary["fit"], summary["size"])
    assert (table["best"], table["skipped"]) == (str(folder / "L-Q6_K.gguf"), [str(folder / "imatrix.gguf")])


def test_the_table_says_which_to_take(gguf, folder):
    lines = gguf("inspect", folder, "--vram", "6GiB").out.splitlines()
    assert (
        "4,096 tokens" in lines[0] and [line.split()[-1] for line in lines[2:7]] == ["no"] * 2 + ["yes"] * 3
    )
    assert lines[-1] == f"Take {folder / 'L-Q4_K_M.gguf'}."  # and not Q4_1, which is larger
    assert (
        "shorter --ctx" in gguf("inspect", folder, "--vram", "5GiB", "--ctx", "8k", "--cache-type", "f32").out
    )
    assert gguf("inspect", folder, "--vram", "2GiB").out.endswith("None of them fits.\n")
    assert "fits" not in gguf("inspect", folder, "--ctx", "8k").out


def test_measured_types_beat_a_preset_that_is_a_little_larger(tiny_gguf, tmp_path):
    measured, larger = (
        ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path / name, override_kv=[key]).path
        for name, key in (("a.gguf", f"{MEASURED_TYPES_KEY}=bool:true"), ("b.gguf", f"note=str:{'x' * 200}"))
    )
    table = ggufkit.compare_fit([larger, measured], vram="1GiB")
    assert (table.files[0].name, table.best) == (str(larger), str(measured))


def test_a_set_of_shards_is_one_row():
    [file] = ggufkit.compare_fit(SHARDS, vram="1GiB").files
    assert file.size == sum(Path(shard).stat().st_size for shard in SHARDS)


def test_a_checkpoints_rows_are_the_files_that_it_gives(gguf, tiny_smolvlm):
    checkpoint = tiny_smolvlm[0]
    made = ggufkit.quantize_model(checkpoint, "Q6_K", "out/")
    fit = ggufkit.inspect_file(made.path, context=512).summary["fit"]
    question = {"context": 512, "vram": (fit["total"] + 100) * 16 // 15}
    table = ggufkit.compare_fit(checkpoint, **question)
    [row] = (file for file in table.files if file.name == "Q6_K")
    assert (row.fit["total"], row.size) == (fit["total"], pytest.approx(made.size, abs=64))
    assert row.fit["fits"] and not table.files[0].fit["fits"] and table.best in ("Q6_K", "Q8_0")
    text = gguf("inspect", checkpoint, "--vram", question["vram"], "--ctx", 512).out
    assert text.endswith(f"gguf quantize {checkpoint} --vram {question['vram']} --ctx 512\n")


def test_wrong_questions(gguf, folder, tiny_llama):
    first, second = (folder / f"L-{name}.gguf" for name in TYPES[:2])
    assert gguf("inspect", first, second, status=2).failed_with("needs --vram or --ctx")
    assert gguf("inspect", first, second, "--vram", "8G", "--tensors", status=2).failed_with("one GGUF file")
    assert gguf("inspect", first, tiny_llama, "--vram", "8G", status=2).failed_with("Give it alone")
    assert gguf("inspect", IMATRIX, IMATRIX, "--vram", "8G", status=1).failed_with("no text model")
    assert gguf("inspect", tiny_llama, status=1).failed_with("gguf inspect --vram")
