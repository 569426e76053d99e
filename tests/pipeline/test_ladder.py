"""Several sizes in one run, and presets as sizes."""

from collections import Counter
from pathlib import Path

import pytest

import ggufkit
from fixtures.altered import narrow_model
from fixtures.readers import metadata_of, types_of
from ggufkit.quantize import sensitivity
from ggufkit.runtime.lists import bpw_list, size_list

SHORT = ("-c", 64, "--chunks", 2)
TEXT = ggufkit.Calibration(chunks=8, chunk_size=128)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return narrow_model(tmp_path_factory.mktemp("narrow"))


@pytest.fixture(scope="module")
def imatrix(narrow):
    text = ggufkit.Calibration(chunks=1, chunk_size=64)
    return ggufkit.compute_imatrix(narrow, narrow.with_name("i"), calibration=text).path


def size_of(model, preset):
    return ggufkit.quantize_model(model, preset, dry_run=True, on_event=lambda event: None).size


def passes(events):
    return Counter(e.task for e in events if isinstance(e, ggufkit.Progress) and e.done == e.total)


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_the_sizes_share_each_pass_and_have_the_bytes_of_single_runs(narrow, tmp_path, monkeypatch, effort):
    monkeypatch.setattr(sensitivity, "_TOKENS", 512)  # which leaves text for the imatrix pass
    sizes, events = ["Q4_K_M", "F16", size_of(narrow, "Q4_K_M") + 500], []
    options = {"calibrate": TEXT, "effort": effort, "on_event": events.append}
    batch = ggufkit.quantize_many(narrow, [], tmp_path / "out", target_size=sizes, **options)
    done = passes(events)
    once = "Measuring sensitivities", "Choosing types", "Running the reference", "Running plain Q4_K_M"
    assert [done[task] for task in once] == [1] * 4 and done["Running the new file"] == 2
    assert (done["Calibrating"], done["Running GPTQ"]) == ((1, 0) if effort == "fast" else (0, 2))
    assert [file.file_type for file in batch.files] == ["Q4_K_M", "F16", "Q4_K_M"]
    for size, made in zip(sizes, batch.files, strict=True):
        single = ggufkit.quantize_model(narrow, output=tmp_path, target_size=size, **options)
        assert (made.path.name, made.check) == (single.path.name, single.check)
        assert made.path.read_bytes() == single.path.read_bytes()
    assert len(list((tmp_path / "out").iterdir())) == len(sizes) + 1  # with the manifest


@pytest.mark.slow
def test_a_preset_as_a_size_has_its_name_and_no_more_bytes_than_llama_quantizes(gguf, llama, narrow, imatrix):
    presets = ["IQ3_M", "Q4_K_M", "Q5_1", "Q8_0", "F16"]
    files = gguf("quantize", narrow, "--target-size", ",".join(presets).lower(), *SHORT, "--json").json[
        "files"
    ]
    Path("i").write_bytes(imatrix.read_bytes())  # llama-quantize records the path, and none is shorter
    for preset, file in zip(presets, files, strict=True):
        llama.run("llama-quantize", "--imatrix", "i", narrow, "theirs.gguf", preset)
        ours, theirs = metadata_of(file["path"]), metadata_of("theirs.gguf")
        assert file["path"].endswith(f"K-{preset}.gguf")
        assert ours["general.file_type"] == theirs["general.file_type"]
        assert 0.98 <= Path(file["path"]).stat().st_size / Path("theirs.gguf").stat().st_size <= 1
        is_measured = types_of(file["path"]) != types_of("theirs.gguf")
        assert file["measured_types"] == ("ggufkit.measured_types" in ours) == is_measured
        assert is_measured == (preset not in ("Q8_0", "F16"))
        assert not is_measured or file["check"]["preset"] == preset


@pytest.mark.slow
def test_overrides_find_room_within_the_presets_size(gguf, narrow):
    options = "--target-size", "Q6_K", "--tensor-type", "attn_k=f16", *SHORT, "--json"
    made = gguf("quantize", narrow, *options).json
    assert made["size"] <= size_of(narrow, "Q6_K") and made["file_type"] == "Q6_K"
    assert types_of(made["path"])["blk.0.attn_k.weight"] == "F16" and made["check"]["preset"] != "Q6_K"


@pytest.mark.slow
def test_names_never_collide_and_a_dry_run_knows_them(gguf, narrow):
    size = round(size_of(narrow, "Q5_K_M"), -3)
    sizes = "--target-size", f"{size},", f"{size + 1},{size},", "1G,2G,", "-o", "out/m-{FTYPE}.gguf"
    planned = gguf("quantize", narrow, *sizes, *SHORT, "--dry-run", "--json").json["files"]
    assert not Path("out").exists()
    made = gguf("quantize", narrow, *sizes, *SHORT, "--json").json["files"]
    tag = made[0]["file_type"]
    names = [f"m-{size // 1000}KB-{tag}.gguf", f"m-{size // 1000}.001KB-{tag}.gguf", "m-F32.gguf"]
    assert [Path(file["path"]).name for file in made] == names
    assert [(f["path"], f["tensors"]) for f in planned] == [(f["path"], f["tensors"]) for f in made]


@pytest.mark.slow
def test_an_interrupted_ladder_keeps_its_files_and_its_calibration(narrow, tmp_path):
    def stop(event):
        if isinstance(event, ggufkit.Note) and event.text.startswith("File 2 of"):
            raise KeyboardInterrupt

    options, events = {"target_bpw": [6, 7, 40], "calibrate": TEXT}, []
    with pytest.raises(KeyboardInterrupt):
        ggufkit.quantize_many(narrow, [], tmp_path, on_event=stop, **options)
    batch = ggufkit.quantize_many(narrow, [], tmp_path, on_event=events.append, **options)
    first, second, unquantized = batch.files
    assert batch.skipped == (first.path, unquantized.path) and first.measured_types
    assert not any(getattr(e, "task", "") == "Measuring sensitivities" for e in events)
    single = ggufkit.quantize_model(narrow, output=tmp_path / "single.gguf", target_bpw=7, calibrate=TEXT)
    assert second.path.read_bytes() == single.path.read_bytes()
    assert not list(tmp_path.glob(".ggufkit-*"))
    again = ggufkit.quantize_many(narrow, [], tmp_path, target_bpw=[40], on_event=events.append)
    assert again.skipped == (unquantized.path,)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("1G,1.5G", ["1G", "1.5G"]),
        (" 1g , 1.5 GB,, 2 GiB, ", ["1g", "1.5 GB", "2 GiB"]),
        ("1 G 2G BF16;q4_0", ["1 G", "2G", "BF16", "q4_0"]),
        ("Q4_0,1G,Q5_1,900M", ["Q4_0", "1G", "Q5_1", "900M"]),
        ("1000000,2000000", ["1000000", "2000000"]),
    ],
)
def test_lists_of_sizes(text, items):
    assert size_list(text, "--target-size") == items


def test_lists_of_bits_per_weight():
    assert bpw_list("3,4.25, 5 8,16,") == [3, 4.25, 5, 8, 16]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--target-size 1,5G", "'1,5G' in --target-size is ambiguous"),
        ("--target-size 2G,1,000M", "'1,000M' in --target-size is ambiguous"),
        ("--target-size 1.5,2G", "1.5 in --target-size has no unit"),
        ("--target-bpw 4,25", "ambiguous"),
        ("--target-bpw 4,many", "not a number of bits"),
        ("--target-size ,", "is empty"),
        ("--target-size 1G 2G", "2G looks like a target"),
        ("--target-size Q4_K_M Q6_K", "--target-size Q4_K_M,Q6_K"),
        ("--target-size 1G,Q9_K", "Unknown type 'Q9_K'"),
        ("--target-size Q4_K_L", "is no preset"),
        ("--target-size COPY", "no size of its own"),
        ("Q4_0 --target-size 1G,2G", "cannot all be named"),
        ("--target-size 1G,2G -o one.gguf", "cannot all be written"),
        ("--target-size 1G,2G --save-plan plan.txt", "--save-plan cannot"),
        ("--target-size 1G,Q6_K --imatrix i", "--target-size 1000000000,Q6_K`"),
    ],
)
def test_wrong_usage(gguf, line, cause):
    assert gguf("quantize", "m.gguf", *line.split(), status=2).failed_with(cause)


def test_a_size_that_is_too_small_stops_the_ladder_before_any_work(gguf, narrow):
    done = gguf("quantize", narrow, "--target-size", "Q8_0,Q6_K,10K", *SHORT, "-o", "out/", status=1)
    assert done.failed_with("does not fit in 9.8 KiB") and not Path("out").exists()


def test_a_list_of_sizes_is_sent_to_the_function_that_takes_one(narrow):
    with pytest.raises(ggufkit.GgufkitError, match="quantize_many"):
        ggufkit.quantize_model(narrow, target_size="1G,2G")
