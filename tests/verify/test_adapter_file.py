"""`gguf verify` on a LoRA adapter's file."""

from dataclasses import replace

import pytest

import ggufkit
from fixtures.adapters import save_adapter
from fixtures.checkpoints import save_checkpoint
from fixtures.comparison import NARROW
from ggufkit.format.metadata import Metadata, f32
from ggufkit.format.reader import read_model
from ggufkit.format.views import computed
from ggufkit.format.writer import write_unchanged
from ggufkit.storage.output import Output

FACTORS, FITS, UPDATES = "adapter's factors", "fits its base", "tensors against the source"
RUNS = "llama.cpp loads and runs"
QUERIES = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(
        folder / "lora", save_checkpoint(folder / "base", **NARROW), target_modules=["q_proj", "lm_head"]
    )
    return folder / "lora"


@pytest.fixture(scope="module")
def file(source):
    return ggufkit.convert_model(source, source.parent / "a, b.gguf", adapter=True).path


def statuses(file, **options):
    return {check.name: check.status for check in ggufkit.verify_file(file, **options).checks}


def altered(file, path, change=dict, keys=None):
    model = read_model(file)
    tensors = {name: replace(tensor, name=name) for name, tensor in change(model.tensors).items()}
    write_unchanged(
        replace(model, tensors=tensors, metadata=Metadata(model.metadata | (keys or {}))), Output(path, ())
    )
    return path


@pytest.mark.slow
def test_a_sound_adapter_passes_every_check(gguf, llama, source, file):
    base = ggufkit.convert_model(source.parent / "base", "base.gguf", outtype="q8_0").path
    result = gguf("verify", file, "--source", source, "--base", base, "--json").json
    assert {check["status"] for check in result["checks"]} == {"passed"}
    assert {FACTORS, FITS, UPDATES, "logits", RUNS} <= {check["name"] for check in result["checks"]}
    assert statuses(file)[FITS] == "not run"


@pytest.mark.slow
def test_a_wrong_scale_fails_and_one_that_is_shared_out_otherwise_passes(source, file, tmp_path):
    halved = statuses(altered(file, tmp_path / "a.gguf", keys={"adapter.lora.alpha": f32(6)}), source=source)
    assert (halved[FITS], halved[UPDATES], halved["logits"]) == ("passed", "failed", "failed")

    def doubled(tensors):
        return {n: computed(t, lambda x: 2 * x) if n.endswith("_a") else t for n, t in tensors.items()}

    same = altered(file, tmp_path / "b.gguf", doubled, {"adapter.lora.alpha": f32(6)})
    assert ggufkit.verify_file(same, source=source).passed


@pytest.mark.slow
def test_peft_finds_a_fault_that_our_conversion_shares(source, tmp_path, monkeypatch):
    monkeypatch.setattr("ggufkit.sources.lora.config.LoraConfig.scaling", lambda *_: 2.0)
    found = statuses(ggufkit.convert_model(source, tmp_path, adapter=True).path, source=source)
    assert (found[UPDATES], found["logits"]) == ("passed", "failed")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "qwen2"}, "architecture"),
        ({"num_hidden_layers": 3}, "2 layers"),
        ({"hidden_size": 32}, "has the shape"),
        ({"tie_word_embeddings": True}, "one matrix"),
    ],
)
def test_a_base_that_it_does_not_fit(gguf, file, tmp_path, fields, cause):
    other = save_checkpoint(tmp_path / "other", **NARROW | fields)
    checks = gguf("verify", file, "--source", other, "--json", status=1).json["checks"]
    assert [cause in check["detail"] for check in checks if check["status"] == "failed"] == [True]


def test_a_base_of_another_name_is_a_warning(source, file, tmp_path):
    other = ggufkit.convert_model(source.parent / "base", tmp_path, model_name="Other").path
    assert statuses(file, base=other)[FITS] == "warning"


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {n: t for n, t in tensors.items() if n != f"{QUERIES}.lora_b"},
        lambda tensors: tensors | {f"{QUERIES}.lora_a": tensors[f"{QUERIES}.lora_a"].rows(0, 2)},
    ],
)
def test_factors_that_llama_cpp_refuses(llama, source, file, tmp_path, change):
    broken = altered(file, tmp_path / "a.gguf", change)
    assert statuses(broken)[FACTORS] == "failed"
    base = ggufkit.convert_model(source.parent / "base", tmp_path).path
    with llama.load(base) as model, pytest.raises(RuntimeError, match="failed to apply lora"):
        model.use_adapter(broken)
