"""What was released still works: commands, options, JSON fields, Python names, and the files it wrote."""

import numpy as np
import pytest

import ggufkit
from fixtures import released
from fixtures.readers import bytes_of, imatrix_of, metadata_of, types_of, values_of
from fixtures.released import IMATRIX, LEGACY_IMATRIX, MODEL, PLAN, SHARDS

RECORDED = released.recorded()


def test_every_option_keeps_its_names_and_its_value():
    def described(options):
        """One entry for each name, with the other names of its option. New ones may join them."""
        return {
            (name, other, option.removeprefix(names))
            for option in options
            for names in [option.partition("=")[0]]
            for name in names.split("|")
            for other in names.split("|")
        }

    today = released.options()
    for command, options in RECORDED["options"].items():
        assert described(options.split()) - described(today[command]) == set(), command


@pytest.mark.parametrize("command", RECORDED["llama.cpp's flags"])
def test_llama_cpps_flags_are_still_taken(gguf, command):
    assert "Usage:" in gguf(command, *RECORDED["llama.cpp's flags"][command].split(), "-h").out
    gguf(command, "--never-released", "-h", status=2)


@pytest.mark.parametrize("line", RECORDED["json"])
def test_every_json_field_is_printed(gguf, tiny_llama, line):
    document = gguf(*released.arguments(line, tiny_llama)).json
    assert set(RECORDED["json"][line].split()) - released.fields(document) == set()


@pytest.mark.parametrize("name", RECORDED["parameters"])
def test_every_public_name_keeps_its_parameters_and_defaults(name):
    positional, by_keyword = map(str.split, RECORDED["parameters"][name])
    today = released.parameters(name)
    assert name in ggufkit.__all__
    assert today[0][: len(positional)] == positional
    assert set(by_keyword) - {*today[0], *today[1]} == set()


def test_every_result_keeps_its_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = released.results()
    for name, fields in RECORDED["results"].items():
        assert set(fields.split()) - released.fields(results[name]) == set(), name


def test_the_error_keeps_its_fields():
    error = ggufkit.GgufkitError("Cause.", "Remedy.", usage=True)
    assert (error.message, error.hint, error.usage) == ("Cause.", "Remedy.", True)


def joined(read, files):
    return {name: item for file in files for name, item in read(file).items()}


@pytest.mark.parametrize("files", [[MODEL], SHARDS], ids=["model", "shards"])
def test_a_model_opens_whole(gguf, files):
    shown = gguf("inspect", files[0], "--json", "--json-array").json
    assert {key: entry["value"] for key, entry in shown["metadata"].items()} == metadata_of(files[0])
    assert {name: entry["type"] for name, entry in shown["tensors"].items()} == joined(types_of, files)
    assert gguf("verify", files[0], "--source", MODEL, "--json").json["passed"]
    gguf("quantize", files[0], "f32.gguf", "F32", "--allow-requantize")
    assert len(values_of("f32.gguf")) == 11
    np.testing.assert_equal(values_of("f32.gguf"), joined(values_of, files))


def test_shards_merge(gguf):
    gguf("merge", SHARDS[0], "whole.gguf")
    assert bytes_of("whole.gguf") == joined(bytes_of, SHARDS)
    keys = {
        key: value for key, value in metadata_of(SHARDS[0]).items() if not key.startswith(("split.", "GGUF."))
    }
    assert keys.items() <= metadata_of("whole.gguf").items()


@pytest.mark.parametrize("file", [IMATRIX, LEGACY_IMATRIX], ids=["gguf", "dat"])
def test_an_imatrix_opens_whole(gguf, file):
    made = gguf("imatrix", MODEL, "--in-file", file, "-c", 32, "-o", "copy.gguf", "--json").json
    assert (made["entries"], made["chunks"]) == (7, 3)
    assert made["datasets"] == metadata_of(IMATRIX)["imatrix.datasets"]
    copy, expected = imatrix_of("copy.gguf"), imatrix_of(IMATRIX)
    assert copy.keys() == expected.keys()
    for name, (sums, counts) in expected.items():
        np.testing.assert_allclose(copy[name][0], sums, rtol=1e-6)
        np.testing.assert_equal(copy[name][1], counts)
    gguf("quantize", MODEL, "weighted.gguf", "Q4_0", "--imatrix", file)
    gguf("quantize", MODEL, "plain.gguf", "Q4_0")
    weighted, plain = bytes_of("weighted.gguf"), bytes_of("plain.gguf")
    assert {name for name in plain if weighted[name] != plain[name]} == {*expected, "token_embd.weight"}


def test_a_saved_plan_gives_the_types_that_it_gave(gguf):
    gguf("quantize", MODEL, "q.gguf", "Q8_0", "--tensor-type-file", PLAN, "--imatrix", IMATRIX)
    assert types_of("q.gguf") == joined(types_of, SHARDS)
    assert len(set(types_of("q.gguf").values()) - {"F32", "Q8_0"}) > 1
