"""`gguf verify` on a draft, given by itself or found beside its model."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import ggufkit
from fixtures.checkpoints import edit_weights
from fixtures.comparison import NARROW
from fixtures.drafts import save_with_layer, save_with_layer_inside
from ggufkit.format.reader import read_model
from ggufkit.format.writer import write_unchanged
from ggufkit.storage.output import Output

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_layer(tmp_path_factory.mktemp("draft") / "Tiny", **NARROW).folder


def findings(*arguments, **options):
    return {
        check.name: (check.status, check.detail)
        for check in ggufkit.verify_file(*arguments, **options).checks
    }


def test_a_draft_is_verified_with_its_model(gguf, llama, folder):
    gguf("quantize", folder, "Q8_0", "-o", "m.gguf")
    found = {
        name: finding for name, finding in findings("m.gguf", source=folder).items() if "draft: " in name
    }
    assert len(found) == 7 and {status for status, _ in found.values()} == {"passed"}, found
    assert "rounding the source" in found["draft: drafts"][1]
    assert "greedy text is unchanged" in found["draft: llama-server drafts"][1]


@pytest.mark.parametrize("fused", [False, True])
def test_a_draft_with_experts_by_itself(gguf, tmp_path, fused):
    folder = save_with_layer(tmp_path / "model", True, fused, **NARROW, moe_intermediate_size=32).folder
    gguf("convert", folder, "--mtp", "--outtype", "f32", "-o", "draft.gguf")
    found = findings("draft.gguf", source=folder)
    assert found.pop("llama-server drafts")[0] == "not run"
    assert {status for status, _ in found.values()} == {"passed"}, found
    assert "100.0%" in found["drafts"][1]


def test_two_swapped_norms_change_the_drafts(gguf, folder):
    gguf("convert", folder, "--mtp", "--outtype", "f32", "-o", "right.gguf")
    draft, names = read_model(Path("right.gguf")), [f"blk.2.nextn.{kind}norm.weight" for kind in "eh"]
    draft.tensors.update({a: replace(draft.tensors[b], name=a) for a, b in (names, names[::-1])})
    write_unchanged(draft, Output(Path("wrong.gguf")))
    found = findings("wrong.gguf", source=folder)
    assert found["drafts"][0] == found["tensors against the source"][0] == "failed"
    assert findings("wrong.gguf", source="right.gguf")["tensors against the source"][0] == "failed"


@pytest.mark.parametrize(
    ("fields", "cause"), [({"seed": 5}, "another model's"), ({"hidden_size": 128}, "hidden size is 128")]
)
def test_another_models_draft_does_not_fit(gguf, folder, tmp_path, fields, cause):
    other = save_with_layer(tmp_path / "other" / "Tiny", **NARROW | fields).folder
    gguf("convert", folder, "--no-mtp", "-o", "m.gguf")
    gguf("convert", other, "--mtp", "-o", "mtp-m.gguf")
    found = findings("mtp-m.gguf", source=folder)
    assert (
        found["fits its model"][0] == found["drafts"][0] == "failed" and cause in found["fits its model"][1]
    )
    assert found["llama-server drafts"][0] == "not run"


def test_a_fine_tunes_draft_is_a_warning(gguf, folder, tmp_path):
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    edit_weights(tuned, lambda tensors: tensors["model.norm.weight"].add_(0.01))
    gguf("convert", tuned, "--mtp", "-o", "draft.gguf")
    assert findings("draft.gguf", source=folder)["fits its model"][0] == "warning"


def test_a_model_that_holds_the_layer_is_compared_whole(gguf, folder):
    gguf("convert", folder, "--outtype", "f32", "-o", "m.gguf")
    Path("own").mkdir()
    whole = save_with_layer_inside(Path("m.gguf"), Path("mtp-m.gguf"), Path("own/whole.gguf"))
    result = ggufkit.verify_file(whole, source=folder)
    assert result.tensor_errors["blk.2.nextn.eh_proj.weight"] == 0
    assert [check.status for check in result.checks if "against the source" in check.name] == ["passed"]
