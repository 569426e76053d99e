"""Dead, huge and constant rows, tokens and layers must not mislead a measured run. llama.cpp judges."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggufkit
from fixtures.altered import (
    ALL,
    EMBEDDING,
    HALF,
    MARKERS,
    altered,
    chat_divergences,
    conversations,
    narrow_model,
)
from fixtures.readers import values_of
from ggufkit.format.model import TensorType, array_tensor
from ggufkit.quantize.plan.costs import try_types
from ggufkit.quantize.sensitivity import Sensitivity

FIRST_OUTPUT = "blk.0.attn_output.weight"
PARTS = ("attn_q", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
ROWS = np.random.default_rng(0).standard_normal((2000, 256), np.float32) / 16


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return narrow_model(tmp_path_factory.mktemp("narrow"))


def share_of_preset(llama, source, effort="fast", to_size=False, calibration=None):
    """The measured file's KL divergence over Q4_K_M's. The estimates must get there, not the fallback."""
    folder = source.parent
    options = {"calibrate": calibration or conversations(folder), "force": True, "threads": 1}
    preset = ggufkit.quantize_model(source, "Q4_K_M", folder / "preset.gguf", **options)
    size = preset.size if to_size else None
    made = ggufkit.quantize_model(
        source, "Q4_K_M", folder / "made.gguf", effort=effort, target_size=size, **options
    )
    assert made.check.delivered == "measured" and made.path.stat().st_size <= preset.size
    ours, theirs = chat_divergences(llama, source, made.path, preset.path)
    return ours / theirs


@pytest.mark.slow
def test_untrained_chat_markers_do_not_decide_the_embeddings_type(llama, tiny_gguf, tmp_path):
    source = altered(tiny_gguf, tmp_path / "source.gguf", (EMBEDDING, MARKERS, 1e-4))
    assert share_of_preset(llama, source, to_size=True) < 0.6


@pytest.mark.slow
def test_states_that_stay_zero_do_not_spoil_best_effort(llama, tiny_gguf, tmp_path):
    source = altered(tiny_gguf, tmp_path / "source.gguf", (EMBEDDING, HALF, 0), (FIRST_OUTPUT, ALL, 0))
    assert share_of_preset(llama, source, "best") < 0.8
    assert not values_of(tmp_path / "made.gguf")[FIRST_OUTPUT].any()


@pytest.mark.slow
def test_a_first_token_that_is_zero_does_not_overflow_a_deep_models_gradients(llama, tmp_path):
    deep = narrow_model(tmp_path, num_hidden_layers=8, rms_norm_eps=1e-12)
    source = altered(deep, tmp_path / "source.gguf", (EMBEDDING, MARKERS, 0))
    assert share_of_preset(llama, source, to_size=True, calibration=conversations(tmp_path, 2)) < 1.1


changes = st.sampled_from([0, 1e-7, 1e-3, 30, "constant"])
tokens = st.tuples(st.just(EMBEDDING), st.sampled_from([MARKERS, HALF]), changes)
matrices = st.tuples(
    st.sampled_from([f"blk.{layer}.{part}.weight" for layer in (0, 1) for part in PARTS]),
    st.sampled_from([slice(2), HALF, ALL]),
    changes,
)


@pytest.mark.slow
@settings(max_examples=6)
@given(tokens, matrices, st.sampled_from([("fast", True), ("best", False), ("best", True)]))
def test_no_odd_rows_make_a_measured_file_worse(llama, narrow, token_change, matrix_change, aim):
    source = altered(narrow, narrow.with_name("source.gguf"), token_change, matrix_change)
    assert share_of_preset(llama, source, *aim) < 1.15


@pytest.mark.slow
def test_a_tensor_that_the_text_never_wakes_keeps_an_ordinary_type(tiny_gguf, tmp_path):
    """One repeated token gives every position the same value, so queries and keys seem to do nothing."""
    text = ggufkit.Calibration(strings=["a" * 256], chunk_size=128, only_my_text=True)
    options = {"target_bpw": 5, "calibrate": text, "dry_run": True}  # so that no preset takes its place
    kinds = {each.type for each in ggufkit.quantize_model(tiny_gguf, output=tmp_path, **options).tensors}
    assert len(kinds) > 3 and not [kind for kind in kinds if kind.startswith(("IQ1", "IQ2", "Q2"))]


@pytest.mark.parametrize("seen", [0, 1e-4, 1], ids=["dead", "faint", "ordinary"])
def test_rows_that_the_text_never_uses_count(seen):
    tensor = array_tensor(EMBEDDING, np.concatenate([seen * ROWS[:2], ROWS[2:]]))
    sensitivity = Sensitivity.empty(tensor)
    sensitivity.columns[:], sensitivity.rows[0, :2] = 1, 1
    errors = try_types(tensor, sensitivity).errors
    assert errors[TensorType.IQ1_S] > 0.1 > errors[TensorType.Q4_K] > errors[TensorType.Q8_0] > 0
