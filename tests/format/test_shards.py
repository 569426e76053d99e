"""Split sets, against llama-gguf-split, llama.cpp's loader and the gguf package's reader."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fixtures.readers import bytes_of, folder_contents, metadata_of
from fixtures.shapes import settings, write_gguf
from ggufkit.cli.pasted import FLAGS
from ggufkit.format.writer import Writer

SHORT = ("-c", 64, "--chunks", 2)


def shards(prefix):
    return sorted(Path().glob(f"{prefix}-?????-of-?????.gguf"))


def tensors_of(paths):
    return {name: data for path in paths for name, data in bytes_of(path).items()}


def same_logits(llama, first, second):
    with llama.load(first) as one, llama.load(second) as other:
        return np.array_equal(one.logits([5, 6, 7]), other.logits([5, 6, 7]))


@pytest.fixture
def model(gguf, tiny_gguf):
    return Path(shutil.copy(tiny_gguf, "m.gguf"))


@pytest.mark.parametrize(
    "options", ["", "--split --split-max-tensors 8", "--split_max_tensors 5 --no-tensor-first-split"]
)
def test_a_pasted_line_gives_llama_gguf_splits_own_bytes(gguf, llama, model, options):
    for folder in ("ours", "theirs"):
        Path(folder).mkdir()
    llama.run("llama-gguf-split", *options.split(), model, "theirs/part")
    gguf("split", *options.split(), model, "ours/part")
    assert folder_contents("ours") == folder_contents("theirs")


def test_every_flag_of_llama_gguf_split_is_accounted_for(gguf, llama):
    theirs = set(re.findall(r"--[\w-]+", llama.run("llama-gguf-split", "--help").stdout))
    ours = {*re.findall(r"--[\w-]+", gguf("split", "--help").out), *(flag.names for flag in FLAGS["split"])}
    assert theirs - ours == {"--merge"}  # hidden, and tested below


@pytest.mark.parametrize("command", ["merge", "merge --merge", "split --merge"])
def test_merging_their_shards_returns_the_file(gguf, llama, model, command):
    llama.run("llama-gguf-split", "--split-max-size", "2M", model, "part")
    gguf(*command.split(), shards("part")[0], "whole.gguf")
    assert Path("whole.gguf").read_bytes() == model.read_bytes()


def test_shards_keep_within_a_size_and_both_programs_merge_them(gguf, llama, model):
    gguf("split", model, "part.gguf", "--split-max-size", "1500K")
    parts = shards("part")
    assert len(parts) > 3 and all(part.stat().st_size <= 1_500_000 for part in parts)
    assert same_logits(llama, parts[0], model)
    gguf("merge", parts[0])
    assert Path("part.gguf").read_bytes() == model.read_bytes()
    llama.run("llama-gguf-split", "--merge", parts[0], "theirs.gguf")
    assert bytes_of("theirs.gguf") == bytes_of(model)
    theirs = metadata_of("theirs.gguf")
    assert [key for key, value in metadata_of(model).items() if theirs[key] != value] == ["GGUF.kv_count"]


def test_the_limit_counts_the_header_to_the_byte(gguf, model):
    def first(limit):
        return gguf("split", model, "--split-max-size", limit, "--dry-run", "--json").json["shards"][0]

    full = first("2M")
    assert first(full["size"])["tensor_count"] == full["tensor_count"]
    assert first(full["size"] - 1)["tensor_count"] == full["tensor_count"] - 1


def test_a_tensor_above_the_limit_gets_its_own_shard_and_a_warning(gguf, llama, model):
    done = gguf("split", model, "--split-max-size", "300K")
    assert "never divided" in done.err and "blk.0.ffn_" in done.err
    assert {len(bytes_of(part)) for part in shards("m") if part.stat().st_size > 300_000} == {1}
    assert same_logits(llama, shards("m")[0], model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        ("convert", "--outtype", "q8_0"),
        ("quantize", "Q4_K_M"),
        ("quantize", "Q4_K_M", "--effort", "best", *SHORT),
    ],
    ids=["convert", "fast", "best"],
)
def test_shards_hold_what_the_single_file_holds_and_a_dry_run_foretells_them(gguf, llama, tiny_llama, line):
    command = (line[0], tiny_llama, *line[1:])
    gguf(*command, "-o", "whole.gguf")
    split = (*command, "-o", "part.gguf", "--split-max-size", "300K")
    foretold = gguf(*split, "--dry-run").out
    assert not shards("part")
    made = gguf(*split, "--json").json
    sizes = {str(part): part.stat().st_size for part in shards("part")}
    assert len(sizes) > 2 and max(sizes.values()) <= 300_000
    assert {shard["path"]: shard["size"] for shard in made["shards"]} == sizes
    assert made["size"] == sum(sizes.values())
    assert all(re.search(rf"{name} .*\({size:,} bytes\)", foretold) for name, size in sizes.items())
    assert tensors_of(sizes) == bytes_of("whole.gguf")
    assert same_logits(llama, made["path"], "whole.gguf")


@pytest.mark.parametrize("limit", ["48G", "0"])
def test_a_model_within_the_limit_is_an_ordinary_file(gguf, tiny_llama, limit):
    gguf("convert", tiny_llama, "-o", "plain.gguf")
    gguf("convert", tiny_llama, "-o", "limited.gguf", "--split-max-size", limit)
    assert Path("limited.gguf").read_bytes() == Path("plain.gguf").read_bytes()


def test_keep_split_cuts_where_llama_quantize_does(gguf, llama, model):
    llama.run("llama-gguf-split", "--split-max-tensors", 8, model, "part")
    llama.run("llama-quantize", "--keep-split", shards("part")[0], "theirs.gguf", "Q8_0", 1)
    gguf("quantize", "--keep-split", shards("part")[0], "ours.gguf", "Q8_0")
    assert len(shards("ours")) == 3
    assert [set(bytes_of(part)) for part in shards("ours")] == [set(bytes_of(p)) for p in shards("theirs")]
    assert "no effect" in gguf("quantize", "--keep-split", model, "one.gguf", "Q8_0").err
    assert same_logits(llama, shards("ours")[0], "one.gguf")


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_a_target_bounds_the_sum_of_the_shards(gguf, model):
    command = ("quantize", model, "q.gguf", "--split-max-size", "60K", *SHORT, "--force", "--target-size")
    smallest = int(re.findall(r"([\d,]+) bytes", gguf(*command, "10K", status=1).err)[1].replace(",", ""))
    for target in (smallest, 800_000):
        gguf(*command, target)
        assert len(shards("q")) > 5
        assert 0.98 * target <= sum(part.stat().st_size for part in shards("q")) <= target


def test_a_new_set_replaces_every_earlier_form_but_only_with_force(gguf, model):
    command = ("quantize", model, "q[1].gguf", "F16", "--split-max-size")
    Path("q1-00001-of-00009.gguf").write_text("another model's")
    for limit in ("48G", "600K", "1500K", "48G"):
        if len(before := folder_contents(".")) > 2:
            assert gguf(*command, limit, status=1).failed_with("already exists", "--force")
            assert folder_contents(".") == before
        made = {shard["path"] for shard in gguf(*command, limit, "--force", "--json").json["shards"]}
        assert set(folder_contents(".")) == made | {"m.gguf", "q1-00001-of-00009.gguf"}


def test_shards_that_an_unsplit_output_leaves_are_named(gguf, model):
    gguf("split", model, "q")
    assert "q-00001-of-00001.gguf" in gguf("quantize", model, "q.gguf", "F16").err
    assert shards("q")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("split m-00001-of-00003.gguf --split-max-tensors 8 --force", 1, "also an input"),
        ("split m-00001-of-00003.gguf --split-max-tensors 4 --force", 1, "also an input"),
        ("quantize m-00001-of-00003.gguf new/../m.gguf F16 --keep-split --force", 1, "also an input"),
        ("merge m-00001-of-00003.gguf m-00002-of-00003.gguf --force", 1, "also an input"),
        ("merge m-00001-of-00003.gguf", 1, "already exists"),
        ("merge m-00002-of-00003.gguf x.gguf", 1, "not the first shard"),
        ("merge m.gguf x.gguf", 1, "nothing to merge"),
        ("quantize m.gguf q F16 --split-max-size 2M --save-plan q-00001-of-00002.gguf", 2, "are both"),
        ("split m.gguf absent/x", 1, "no folder"),
        ("split m.gguf x -o y", 2, "Two outputs"),
        ("split m.gguf x --split-max-size 50", 1, "bare number is bytes"),
        ("split m.gguf x --split-max-size big", 2, "not a size"),
        ("split m.gguf x --split-max-tensors -3", 2, "cannot be -3"),
        ("quantize m.gguf Q8_0 --keep-split --split-max-size 1M", 2, "cannot be used together"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(gguf, model, line, status, cause):
    Path("new").mkdir()
    gguf("split", model, "--split-max-tensors", 8)
    before = folder_contents(".")
    assert gguf(*line.split(), status=status).failed_with(cause)
    assert folder_contents(".") == before


@pytest.mark.slow
@pytest.mark.parametrize("tensors", [8, 11], ids=["same names", "fewer shards"])
def test_a_failure_at_any_rename_leaves_the_earlier_set(gguf, model, monkeypatch, tensors):
    gguf("convert", model, "-o", "q.gguf", "--outtype", "bf16", "--split-max-tensors", 8)
    before, rename = folder_contents("."), Path.replace
    command = (
        "convert",
        model,
        "-o",
        "q.gguf",
        "--outtype",
        "f16",
        "--split-max-tensors",
        tensors,
        "--force",
    )
    # Each earlier shard leaves, and each new one joins its set before it takes its name.
    renames = 3 + 2 * len(gguf(*command, "--dry-run", "--json").json["shards"])
    for failing in range(renames):
        countdown = iter(range(failing, -100, -1))

        def interrupted(source, target, countdown=countdown):
            renamed = rename(source, target)
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return renamed

        monkeypatch.setattr(Path, "replace", interrupted)
        gguf(*command, status=130)
        assert folder_contents(".") == before


def test_no_moment_of_a_replacement_shows_a_mixed_set(gguf, model, monkeypatch):
    command = ("convert", model, "-o", "q.gguf", "--split-max-tensors", 8, "--force", "--outtype")
    gguf(*command, "bf16")
    seen, rename = [], Path.replace

    def watched(source, target):
        renamed = rename(source, target)
        if Path.cwd() in (source.resolve().parent, renamed.resolve().parent):
            seen.append(Path("q-00001-of-00003.gguf").exists())
        return renamed

    monkeypatch.setattr(Path, "replace", watched)
    gguf(*command, "f16")
    assert seen == [False] * 5 + [True]


def test_a_failure_in_the_last_shard_leaves_the_earlier_set(gguf, model, monkeypatch):
    gguf("split", model, "q", "--split-max-tensors", 4)
    before, put, last = folder_contents("."), Writer.put, list(bytes_of(model))[-1]

    def failing(self, name, *rest):
        if name == last:
            raise OSError(28, "No space left on device")
        put(self, name, *rest)

    monkeypatch.setattr(Writer, "put", failing)
    assert gguf("split", model, "q", "--split-max-tensors", 8, "--force", status=1).failed_with("No space")
    assert folder_contents(".") == before


def test_there_may_be_more_shards_than_open_files(gguf):
    resource = pytest.importorskip("resource")
    tensors = {f"t{n}": np.full((2, 8), n, np.float32) for n in range(150)}
    write_gguf(Path("m.gguf"), "llama", settings(), tensors)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 40, limits[1]))
    try:
        gguf("split", "m.gguf", "--split-max-tensors", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(shards("m")) == 150 and tensors_of(shards("m")) == bytes_of("m.gguf")
