"""The main job on a real model."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import mean_divergence, reference_logits
from fixtures.readers import imatrix_difference
from ggufkit.engine.machine import Machine
from ggufkit.engine.processor import has_amx
from ggufkit.engine.runner import Runner
from ggufkit.families import family_of_model
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def checkpoint(download):
    return Path(download(MODEL, "*config.json", "tokenizer.json", "model.safetensors"))


@pytest.fixture(scope="module")
def f32(checkpoint, tmp_path_factory):
    path = ggufkit.convert_model(checkpoint, tmp_path_factory.mktemp("smollm2"), outtype="f32").path
    yield path
    path.unlink()


def test_the_readmes_line_makes_a_file_that_knows_paris(gguf, llama, checkpoint):
    line = f"gguf quantize {MODEL} Q4_K_M --calibrate"
    assert line in (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    outcome = gguf(*line.split()[1:], "--chunks", 2)
    assert "6.17 bits per weight" in outcome.out
    file = "SmolLM2-135M-Instruct-Q4_K_M.gguf"
    assert "Paris" in llama.complete(file, "Berlin is the capital of Germany, and the capital of France is")
    checks = gguf("verify", file, "--source", MODEL, "--json").json["checks"]
    assert {
        check["name"]: check["status"] for check in checks if check["status"] != "passed"
    } == dict.fromkeys(["SentencePiece scores", "parsed markers", "llama-server keeps markers"], "not run")


def test_both_forward_passes_match_transformers(llama, checkpoint, f32, text_file):
    ids = [token.id for token in ggufkit.tokenize_text(f32, text_file.read_text(encoding="utf-8"))][:200]
    expected, model = reference_logits(checkpoint, ids), read_model(f32)
    family = family_of_model(model)
    np.testing.assert_allclose(
        Runner(family.network(model), Machine(2)).outputs([ids])[0], expected, atol=2e-3
    )
    with llama.load(f32) as loaded:
        assert mean_divergence(expected, loaded.logits(ids)) < 1e-6


def test_the_imatrix_is_llama_imatrixs(gguf, llama, f32, text_file):
    command = ["-m", f32, "-f", text_file, "-c", 256, "--chunks", 2, "--no-ppl"]
    llama.run("llama-imatrix", *command, "-o", "theirs.gguf")
    gguf("imatrix", *command, "-o", "ours.gguf")
    # In so few tokens, bfloat16's rounding hardly averages out.
    assert imatrix_difference("ours.gguf", "theirs.gguf") < (0.02 if has_amx() else 0.003)
