"""Which projector and draft of a folder belong to a text model."""

import shutil

import numpy as np
import pytest

from fixtures.rewriting import altered
from ggufkit.format.metadata import string, strings, u32
from ggufkit.format.model import array_tensor
from ggufkit.format.reader import read_model
from ggufkit.pipeline.siblings import draft_beside, model_beside, projector_beside, projector_problems

NAME, FC = "general.name", "mm.model.fc.weight"


@pytest.fixture
def text(tiny_smolvlm, tmp_path):
    return shutil.copy(tiny_smolvlm[1], tmp_path / "Seer-2M-Q4_K_M.gguf")


@pytest.fixture
def projector(tiny_smolvlm, tmp_path):
    return lambda name, keys=(), tensors=(): altered(tiny_smolvlm[2], keys, tensors, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mmproj-Seer-2M-F16.gguf", {}),
        ("mmproj-F16.gguf", {NAME: string("Seer 2m")}),
        ("Seer-2M.mmproj-Q8_0.GGUF", {NAME: None}),
        ("mmproj-model-f16.gguf", {NAME: None}),
    ],
)
def test_projectors_are_found_under_the_names_that_publishers_give(text, projector, name, keys):
    path = projector(name, keys)
    assert projector_beside(text, read_model(text)) == path
    assert model_beside(path, read_model(path)) == text


def test_a_projector_of_another_model_is_not_taken_though_it_fits(text, projector, tmp_path):
    tuned = {NAME: string("Seer-2M-tuned")}
    projector("mmproj-Seer-2M-tuned-F16.gguf", tuned)
    projector("mmproj-Seer-2M-F16.gguf", tuned)
    projector("mmproj-model-f16.gguf", {NAME: None})
    other = altered(text, tuned, name=tmp_path / "Seer-2M-tuned-Q8_0.gguf")
    (tmp_path / "mmproj-Seer-2M-BF16.gguf").write_bytes(b"GGUF")
    assert projector_beside(text, read_model(text)) is None
    assert projector_beside(other, read_model(other)) is not None


def test_the_largest_that_fits_is_taken(text, projector):
    projector("mmproj-Seer-2M-A.gguf")
    larger = projector("mmproj-Seer-2M-B.gguf", {"general.description": string("x" * 99)})
    projector("mmproj-Seer-2M-F32.gguf", tensors={FC: array_tensor(FC, np.ones((512, 1024)))})
    assert projector_beside(text, read_model(text)) == larger


def test_a_file_takes_the_draft_that_was_written_with_it(text, tmp_path):
    keys = {"llama.nextn_predict_layers": u32(1)}
    larger = altered(text, keys | {"general.url": string("x" * 99)}, name=tmp_path / "mtp-Seer-2M-F16.gguf")
    assert draft_beside(text, read_model(text)) == larger
    own = altered(text, keys, name=tmp_path / f"mtp-{text.name}")
    assert draft_beside(text, read_model(text)) == own


def test_each_misfit_is_named(tiny_smolvlm):
    text, projector = map(read_model, tiny_smolvlm[1:])
    assert projector_problems(text, projector) == []
    text.metadata["llama.embedding_length"] = u32(512)
    text.metadata["tokenizer.ggml.tokens"] = strings(["a"])
    size, markers = projector_problems(text, projector)
    assert "256 values, and the model takes 512" in size and "<fake_token_around_image>" in markers
    projector.metadata["clip.projector_type"] = string("qwen3vl_merger")
    text.metadata["llama.n_deepstack_layers"] = u32(3)
    _, kind, deepstack, _ = projector_problems(text, projector)
    assert "the model is llama" in kind and "number 0, and the model's 3" in deepstack
