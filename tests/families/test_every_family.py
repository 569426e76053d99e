"""Every declared family, against both transformers and llama.cpp.

One of them is not enough: a mistake in a family's table can cancel one in its steps.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import mean_divergence, reference_logits
from fixtures.families import all_cases
from fixtures.readers import imatrix_difference, types_of
from ggufkit.families import family_of_model
from ggufkit.format.reader import read_model
from ggufkit.forward.runner import Runner

CASES = all_cases()
TOKENS = 96  # more than any case's sliding window


@dataclass
class Converted:
    checkpoint: Path
    file: Path
    ids: list
    expected: np.ndarray


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = CASES[request.param](folder / "checkpoint")
    file = ggufkit.convert_model(checkpoint, folder / "f32.gguf", outtype="f32").path
    ids = np.random.default_rng(0).integers(4, 250, TOKENS).tolist()
    return Converted(checkpoint, file, ids, reference_logits(checkpoint, ids))


def test_our_forward_pass_matches_transformers(converted):
    model = read_model(converted.file)
    family = family_of_model(model)
    [logits] = Runner(family.settings(model), family.graph, threads=1).outputs([converted.ids])
    np.testing.assert_allclose(logits, converted.expected, atol=1e-3 * converted.expected.std())


def test_llama_cpp_matches_transformers(converted, llama):
    with llama.load(converted.file) as model:
        assert mean_divergence(converted.expected, model.logits(converted.ids)) < 1e-4


def test_imatrix_matches_llama_imatrix(converted, llama, text_file, tmp_path):
    options = ["-c", 128, "--chunks", 3, "--no-ppl", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama.run(
        "llama-imatrix", "-m", converted.file, "-f", text_file, "-o", tmp_path / "theirs.gguf", *options
    )
    calibration = ggufkit.Calibration(files=[text_file], chunk_size=128, chunks=3)
    ours = ggufkit.compute_imatrix(converted.checkpoint, tmp_path / "ours.gguf", calibration=calibration)
    assert imatrix_difference(ours.path, tmp_path / "theirs.gguf") < 0.01


def test_calibrated_q4_k_m_runs(converted, llama, tmp_path):
    calibration = ggufkit.Calibration(chunk_size=128, chunks=4)
    file = ggufkit.quantize_model(
        converted.checkpoint, "Q4_K_M", tmp_path / "q.gguf", calibrate=calibration
    ).path
    assert {"Q4_K", "Q6_K"} <= set(types_of(file).values())
    with llama.load(file) as model:
        logits = model.logits(converted.ids)
    unrelated = mean_divergence(converted.expected, np.roll(logits, 1, axis=0))
    assert mean_divergence(converted.expected, logits) < 0.25 * unrelated
