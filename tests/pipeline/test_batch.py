"""Several types in one run: the bytes of single runs, for less work, and never a wrong file kept."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import edit_weights, save_checkpoint
from fixtures.readers import folder_contents, imatrix_of
from ggufkit.storage.staging import Staging

SHORT = ("-c", 64, "--chunks", 2)


def finished_tasks(events):
    return [e.task for e in events if isinstance(e, ggufkit.Progress) and e.done == e.total]


def skipped_types(outcome):
    batch = outcome.json
    return [file["file_type"] for file in batch["files"] if file["path"] in batch["skipped"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("types", "effort"), [(["Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"], "fast"), (["Q4_0", "Q8_0"], "best")]
)
def test_one_run_measures_once_and_gives_the_bytes_of_single_runs(tiny_llama, tmp_path, types, effort):
    options = {"calibrate": ggufkit.Calibration(chunks=2, chunk_size=64), "effort": effort}
    events, single_events = [], []
    batch = ggufkit.quantize_many(
        tiny_llama, types, tmp_path / "new" / "out", on_event=events.append, **options
    )
    for name, made in zip(types, batch.files, strict=True):
        single = ggufkit.quantize_model(tiny_llama, name, tmp_path, on_event=single_events.append, **options)
        assert (made.path.name, made.tensors) == (single.path.name, single.tensors)
        assert made.path.read_bytes() == single.path.read_bytes()
    measuring = finished_tasks(single_events)[0]
    assert finished_tasks(single_events).count(measuring) == len(types)
    assert finished_tasks(events).count(measuring) == 1
    expected = {file.path.name for file in batch.files} | {".ggufkit"}
    assert {path.name for path in (tmp_path / "new" / "out").iterdir() if path != batch.imatrix} == expected
    assert bool(batch.imatrix) == (effort == "fast")


def test_each_tensor_is_read_once(gguf, tiny_gguf, monkeypatch):
    reads, fromfile = Counter(), np.fromfile

    def counted(path, dtype, count, offset):
        reads[path] += count
        return fromfile(path, dtype, count, offset=offset)

    monkeypatch.setattr(np, "fromfile", counted)
    batch = gguf("quantize", tiny_gguf, "15,q8_0,F16,Q4_K", 2, "--json").json
    assert [file["file_type"] for file in batch["files"]] == ["Q4_K_M", "Q8_0", "F16"]
    assert reads[tiny_gguf] == 4 * batch["files"][0]["parameters"]


@pytest.mark.slow
def test_a_later_run_adds_a_type_from_the_kept_imatrix(gguf, llama, own_llama):
    first = gguf("quantize", own_llama, "Q4_0,Q8_0", "--calibrate", *SHORT, "-o", "out/", "--json").json
    assert "blk.0.attn_q.weight" in imatrix_of(first["imatrix"])
    llama.run("llama-quantize", "--imatrix", first["imatrix"], "--allow-requantize", "--dry-run",
              first["files"][1]["path"], "Q4_0")  # fmt: skip
    inodes = {path: path.stat().st_ino for path in Path("out").glob("*.gguf")}
    moved = shutil.copytree(own_llama, Path("elsewhere") / own_llama.name)
    again = gguf("quantize", moved, "Q4_0,Q4_K_M,Q8_0", "--calibrate", *SHORT, "-o", "out", "--json")
    assert skipped_types(again) == ["Q4_0", "Q8_0"] and "estimated" not in again.err
    assert inodes == {path: path.stat().st_ino for path in inodes}
    assert again.json["files"][0] == first["files"][0] | {"written": False}
    single = gguf("quantize", own_llama, "Q4_K_M", "--calibrate", *SHORT, "--json").json["path"]
    assert Path(single).read_bytes() == Path("out", single).read_bytes()


@pytest.mark.slow
def test_other_inputs_and_options_are_never_taken_for_finished(gguf, own_llama, text_file):
    text, imatrix = Path(shutil.copy(text_file, "text.txt")), "m.imatrix"
    command = ("quantize", own_llama, "Q4_0,Q8_0", "-o", "out/", "--json")

    def notices(*options):
        before = folder_contents("out")
        assert gguf(*command, *options, status=1).failed_with(
            "Q4_0.gguf was made from other inputs or options"
        )
        assert folder_contents("out") == before
        assert skipped_types(gguf(*command, *options, "--force")) == []
        return skipped_types(gguf(*command, *options)) == ["Q4_0", "Q8_0"]

    gguf(*command)
    edit_weights(own_llama, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-1, -1].add_(1))
    assert notices()
    assert notices("--override-kv", "general.author=str:me")
    assert notices("-f", text, *SHORT)
    text.write_bytes(b"Another start. " + text.read_bytes())
    assert notices("-f", text, *SHORT)
    for start in (0, 2):
        gguf("imatrix", own_llama, "-f", text, *SHORT, "--from-chunk", start, "-o", imatrix, "--force")
        assert notices("--imatrix", imatrix)
    assert notices("--imatrix", imatrix, "--exclude-weights", "ffn")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "pattern", "cause"),
    [
        (flip_a_byte, "*Q4_0-00002-*", "has changed"),
        (Path.unlink, "*Q4_0-00002-*", "has changed"),
        (lambda record: record.write_text("[1,"), ".ggufkit/*Q4_0*", "not made by an earlier run"),
    ],
    ids=["damaged shard", "missing shard", "damaged record"],
)
def test_force_remakes_only_what_is_damaged(gguf, tiny_gguf, mishap, pattern, cause):
    command = ("quantize", tiny_gguf, "Q4_0,Q8_0", "--split-max-size", "400K", "-o", "out/", "--json")
    gguf(*command)
    whole = folder_contents("out")
    mishap(next(Path("out").glob(pattern)))
    assert gguf(*command, status=1).failed_with(cause, "--force")
    assert skipped_types(gguf(*command, "--dry-run")) == ["Q8_0"]
    assert skipped_types(gguf(*command, "--force")) == ["Q8_0"]
    assert folder_contents("out") == whole
    records = [json.loads(whole[name]) for name in whole if name.endswith(".json")]
    assert len(records) == 2 and "/" not in json.dumps(records)


@pytest.mark.slow
def test_a_finished_target_is_described_as_it_was_written(gguf, tiny_gguf):
    options = {"target_bpw": 5, "calibrate": ggufkit.Calibration(chunks=2, chunk_size=64)}
    first, again = (ggufkit.quantize_many(tiny_gguf, [], "out", **options) for _ in range(2))
    assert again.skipped == (first.files[0].path,)
    (made,), (found,) = first.files, again.files
    assert (found.file_type, found.shards) == (made.file_type, made.shards)
    assert [tensor.type for tensor in found.tensors] == [tensor.type for tensor in made.tensors]


def test_a_dry_run_names_every_file_and_creates_nothing(gguf, tiny_gguf):
    command = ("quantize", tiny_gguf, "Q4_0,Q8_0", "--calibrate", *SHORT, "-o", "out/m-{FTYPE}.gguf")
    foretold = gguf(*command, "--dry-run").out
    assert not list(Path().iterdir())
    files = re.sub(r"estimated: .*", "", foretold)
    assert files != foretold
    assert gguf(*command).out.partition("\n\n")[0].split() == files.replace("Would write", "Wrote").split()
    assert f"({Path('out/m-Q8_0.gguf').stat().st_size:,} bytes)" in foretold


def test_the_disk_must_hold_all_the_files_together(gguf, tiny_gguf, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=tiny_gguf.stat().st_size * 3 // 4)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert gguf("quantize", tiny_gguf, "F16,BF16", "-o", "out/", status=1).failed_with("out needs")
    gguf("quantize", tiny_gguf, "F16,", "-o", "out/")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("m.gguf Q4_0,Q9_K -o out/", 2, "Unknown type 'Q9_K'"),
        ("m.gguf q.gguf Q4_0,Q8_0", 2, "cannot all be written"),
        ("m.gguf q{x}.gguf Q4_0,Q8_0", 2, "{FTYPE}"),
        ("m.gguf Q4_0,Q8_0 --target-size 1M", 2, "at most one type"),
        ("m.gguf Q4_0,Q8_0 --save-plan plan.txt", 2, "--save-plan cannot"),
        ("m.gguf Q4_0 --eval-chunks 2", 2, "Add --card"),
        ("m.gguf Q4_0 --repo me/m", 2, "Add --card"),
        ("m.gguf Q4_0 --card --repo me/m;ls -o out/", 2, "OWNER/NAME"),
        ("m.gguf Q4_0 --card --eval-file absent.txt -o out/", 1, "absent.txt"),
        ("m.gguf Q4_0,Q8_0 -o m.gguf/", 1, "Cannot write in m.gguf"),
        ("absent.gguf Q4_0,Q8_0 -o new/out/", 1, "does not exist"),
        ("Tiny-1M-F32.gguf Q8_0,F32 --force", 1, "also an input"),
        ("m.gguf Q8_0,F32", 1, "not made by an earlier run"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(gguf, tiny_gguf, line, status, cause):
    for name in ("m.gguf", "Tiny-1M-F32.gguf"):
        shutil.copy(tiny_gguf, name)
    before = folder_contents(".")
    assert gguf("quantize", *line.split(), status=status).failed_with(cause)
    assert folder_contents(".") == before and len(list(Path().iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("appeared", [1, 3])  # the imatrix, and then both models together
def test_the_same_command_goes_on_after_ctrl_c_just_as_a_file_appears(gguf, tiny_gguf, monkeypatch, appeared):
    command = ("quantize", tiny_gguf, "Q8_0,Q4_0", "--calibrate", "--chunks", 1, "-c", 32, "-o", "out/")
    publish = Staging.publish

    def publish_then_interrupt(*arguments):
        publish(*arguments)
        if len(list(Path("out").glob("*.gguf"))) == appeared:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "publish", publish_then_interrupt)
        gguf(*command, status=130)
    assert len(gguf(*command, "--json").json["skipped"]) == appeared - 1  # the first is the imatrix


def test_a_run_of_several_types_tells_of_fallback_types_once(gguf, tmp_path):
    narrow = save_checkpoint(
        tmp_path / "narrow", hidden_size=96, num_attention_heads=2, num_key_value_heads=1
    )
    done = gguf("quantize", narrow, "Q3_K_M,Q4_K_M,Q6_K,Q8_0", "--dry-run")
    (note,) = (line for line in done.err.splitlines() if "fallback" in line)
    assert all(name in note for name in ("Q3_K_M", "Q4_K_M", "Q6_K"))
