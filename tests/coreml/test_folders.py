"""`gguf inspect`, `verify` and `eval` on folders that are sound, damaged, compiled or somebody else's."""

import shutil
from pathlib import Path

import pytest

from fixtures.checkpoints import save_checkpoint
from fixtures.coreml import edit_meta, edited_spec, imitate_compiling, operations_of, save_traced_chunk
from ggufkit.coreml import mac
from ggufkit.coreml.tools import coremltools

pytestmark = pytest.mark.slow
FIRST, SECOND = (f"llama_FFN_PF_lut6_chunk_0{n}of02.mlpackage" for n in (1, 2))
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"


def failures(gguf, folder, *options):
    checks = gguf("verify", folder, *options, "--json", status=1).json["checks"]
    return {check["name"]: check["detail"] for check in checks if check["status"] == "failed"}


def compiled_only(folder):
    for package in folder.glob("*.mlpackage"):
        imitate_compiling(package, package.with_suffix(".mlmodelc"))
        shutil.rmtree(package)


def without_prefill(folder):
    with edited_spec(folder / SECOND) as spec:
        del spec.mlProgram.functions["prefill"]


def swapped(folder):
    (folder / FIRST).rename(folder / "moved")
    (folder / SECOND).rename(folder / FIRST)
    (folder / "moved").rename(folder / SECOND)


def zipped(package):
    shutil.make_archive(package.with_suffix(".mlmodelc"), "zip", package)
    shutil.rmtree(package)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1000])


DAMAGE = {
    "chunk 2 of 2": lambda folder: shutil.rmtree(folder / SECOND),
    f"{SECOND} has no function prefill": without_prefill,
    "was made as chunk 2": swapped,
    "mlmodelc.zip must be unzipped": lambda folder: zipped(folder / SECOND),
    "has context_length 64, but": lambda folder: edit_meta(folder, context_length=64),
    "has batch_size 16, but": lambda folder: edit_meta(folder, batch_size=16),
    "has split_lm_head 16, but": lambda folder: edit_meta(folder, split_lm_head=16),
    "has lut_lmhead 4, but": lambda folder: edit_meta(
        folder, lut_lmhead=4, lm_head="llama_lm_head_lut6.mlmodelc"
    ),
    "lut6_chunk_01of02, llama_FFN_PF_lut6_chunk_02of02, which": lambda folder: edit_meta(folder, lut_ffn=4),
    "lacks num_chunks": lambda folder: edit_meta(folder, num_chunks=None),
    "without quotes": lambda folder: edit_meta(folder, batch_size="8"),
    "There is no meta.yaml": lambda folder: (folder / "meta.yaml").unlink(),
    "not valid YAML": lambda folder: (folder / "meta.yaml").write_text("a: [\n"),
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "would be counted among": lambda folder: shutil.copytree(
        folder / FIRST, folder / FIRST.replace("of02", "of03")
    ),
    "are mixed with compiled": lambda folder: imitate_compiling(
        folder / FIRST, (folder / FIRST).with_suffix(".mlmodelc")
    ),
    "is cut short": lambda folder: cut(folder / FIRST / WEIGHTS),
    "is damaged": lambda folder: cut(folder / FIRST / "Data/com.apple.CoreML/model.mlmodel"),
    "Git LFS pointer": lambda folder: (folder / FIRST / WEIGHTS).write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_what_is_wrong_is_named(gguf, folder, cause):
    DAMAGE[cause](folder)
    assert cause in "\n".join(failures(gguf, folder).values())
    assert cause in gguf("inspect", folder).out.partition("Problems")[2]


def test_a_sound_folder_has_no_problems_and_is_not_changed(gguf, exported):
    before = {path: path.stat().st_mtime_ns for path in exported.rglob("*")}
    out = gguf("inspect", exported).out
    assert "iOS 18 or macOS 15" in out and "infer, prefill" in out and "Problems" not in out
    assert "has run on Apple hardware" in gguf("verify", exported).out
    assert before == {path: path.stat().st_mtime_ns for path in exported.rglob("*")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_meta_yaml_as_windows_saves_it(gguf, folder, encoding):
    (folder / "meta.yaml").write_text((folder / "meta.yaml").read_text(), encoding, newline="\r\n")
    gguf("verify", folder)


@pytest.mark.parametrize("function", ["infer", "prefill"])
def test_a_lost_cache_write_is_caught(gguf, tiny_llama, folder, function):
    """As when two reads of the state are merged: writing the values undoes the writing of the keys."""
    with edited_spec(folder / SECOND) as spec:
        keys, values = operations_of(spec, function, "slice_update")
        values.inputs["x"].CopyFrom(keys.inputs["x"])
    assert list(failures(gguf, folder, "--source", tiny_llama)) == ["logits"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seed": 1}, "not the source's matrix"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"intermediate_size": 384}, "it has"),
    ],
)
def test_another_source_fails(gguf, exported, tmp_path, fields, cause):
    other = save_checkpoint(tmp_path / "other", **fields)
    assert cause in failures(gguf, exported, "--source", other)["tensor errors"]


def test_a_compiled_folder_gets_the_checks_that_its_files_allow(gguf, tiny_llama, folder, monkeypatch):
    compiled_only(folder)
    with monkeypatch.context() as patch:
        patch.setattr("ggufkit.coreml.tools.find_spec", lambda name: None)
        checks = gguf("verify", folder, "--source", tiny_llama, "--json").json["checks"]
        assert {check["name"] for check in checks if check["status"] != "passed"} == {
            "tensor errors",
            "logits",
            "loading in Core ML",
        }
        assert gguf("eval", folder, "--reference", tiny_llama, status=1).failed_with("Only Core ML can run")
    edit_meta(folder, context_length=64)
    cut(folder / FIRST.replace("package", "modelc") / "weights/weight.bin")
    program = folder / SECOND.replace("package", "modelc") / "model.mil"
    program.write_text(program.read_text().replace("func prefill", "func main"))
    assert list(failures(gguf, folder)) == ["files", "functions", "meta.yaml against the models"]


def test_a_chunk_that_was_traced_from_torch_is_executed_and_scored(gguf, tiny_llama, folder, text_file):
    for name in (FIRST, SECOND):
        shutil.rmtree(folder / name)
    save_traced_chunk(tiny_llama, folder / "llama_FFN_PF_chunk_01of01.mlpackage", context=32, batch=8)
    edit_meta(folder, num_chunks=1, lut_ffn="none")
    result = gguf("verify", folder, "--source", tiny_llama, "--json").json
    assert [check["name"] for check in result["checks"] if check["status"] != "passed"] == [
        "loading in Core ML"
    ]
    assert result["tensor_errors"]["blk.1.attn_q.weight"] < 1e-3
    [score] = gguf("eval", folder, "--reference", tiny_llama, "-f", text_file, "--json").json["files"]
    assert 0 < score["divergence"] < 0.002


def test_a_mac_compiles_and_loads_each_function_by_name(gguf, tiny_llama, monkeypatch):
    """With stand-ins for the two calls into Core ML."""
    loaded = []

    def load(path, units, function_name):
        loaded.append((Path(path).name, function_name))
        if function_name == "prefill":
            raise RuntimeError("functionName must be nil")

    with coremltools() as ct:
        monkeypatch.setattr(ct.utils, "compile_model", lambda *paths: imitate_compiling(*map(Path, paths)))
        monkeypatch.setattr(ct.models, "CompiledMLModel", load)
    monkeypatch.setattr(mac, "is_mac", lambda: True)
    assert (
        "gguf verify out/compiled" in gguf("coreml", tiny_llama, "-o", "out", "--ctx", 32, "--batch", 8).out
    )
    chunk = "llama_FFN_PF_lut6_chunk_01of01.mlmodelc"
    assert failures(gguf, "out/compiled") == {
        "loading in Core ML": f"prefill of {chunk} did not load: functionName must be nil"
    }
    assert loaded == [
        ("llama_embeddings.mlmodelc", None),
        (chunk, "infer"),
        (chunk, "prefill"),
        ("llama_lm_head_lut6.mlmodelc", None),
    ]
    assert list(failures(gguf, "out")) == ["loading in Core ML"]
