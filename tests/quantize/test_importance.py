"""Principal components, from calibration to the file. The gguf package decodes every result."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import quants

from fixtures.checkpoints import edit_weights
from fixtures.readers import bytes_of, imatrix_of, values_of
from ggufkit.engine import processor
from ggufkit.engine.batch import Tokens
from ggufkit.engine.components import ComponentSums, stored_components
from ggufkit.engine.device import CPU
from ggufkit.families import network_of
from ggufkit.format.model import TensorType, array_tensor
from ggufkit.format.reader import read_model
from ggufkit.imatrix.formats import read_imatrix
from ggufkit.imatrix.priors import regularised
from ggufkit.quantize.importance import Importance, encoder_of
from ggufkit.runtime.errors import GgufkitError
from ggufkit.storage.store import Store

COLUMNS, CHUNK = 1536, 256
WEIGHTS = np.random.default_rng(0).standard_normal((48, COLUMNS), np.float32)
SHORT = ["-c", 128, "--chunks", 4]


def related(chunks, seed, sink=0):
    """Inputs with a few strong directions and a large column, which are the same whatever the seed."""
    directions = np.random.default_rng(COLUMNS).standard_normal((16, COLUMNS), np.float32)
    random = np.random.default_rng(seed)
    x = random.standard_normal((chunks * CHUNK, 16), np.float32) @ directions / 4
    x += random.standard_normal(x.shape, np.float32)
    x[:, 100] *= 30
    x[::CHUNK] += sink
    return x


@pytest.fixture(scope="module")
def calibrated(tiny_gguf):
    def importance(x):
        name, store = "blk.0.attn_q.weight", Store()
        sums = ComponentSums(network_of(read_model(tiny_gguf)), CPU)
        for chunk in torch.from_numpy(x).split(CHUNK):
            sums.measure(name, chunk, Tokens.of([range(CHUNK)], CPU))()
        sums.move_to(store)
        shared = stored_components(store, "blk.0.attn_v.weight")
        return Importance(regularised(np.square(x).mean(0))[None], shared)

    return importance


def errors(kind, importance):
    tensor = array_tensor("w", WEIGHTS)
    encoded = encoder_of(tensor, importance)(0, tensor.read(0, len(WEIGHTS)), kind, 2)
    values = quants.dequantize(encoded.data, kind)
    np.testing.assert_allclose(values[:2], encoded.intended, atol=1e-5)
    return values - WEIGHTS


def share_left(kind, importance, x):
    new, plain = (
        np.square(x @ errors(kind, i).T).sum() for i in (importance, Importance(importance.columns))
    )
    return new / plain


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_NL", "IQ2_S"])
def test_components_lower_the_error_on_unseen_inputs(calibrated, kind):
    importance = calibrated(related(16, seed=1))
    left = share_left(TensorType[kind], importance, related(4, seed=2))
    assert left < importance.share_left() < 0.8  # damping makes the prediction cautious


@pytest.mark.slow
def test_the_attention_sink_gets_a_small_error(calibrated):
    sink = 3 * np.random.default_rng(3).standard_normal(COLUMNS, np.float32)
    assert share_left(TensorType.Q4_K, calibrated(related(16, 1, sink)), sink[None]) < 0.4


@pytest.mark.slow
def test_a_massive_activation_costs_the_other_tokens_nothing(calibrated):
    sink = np.zeros(COLUMNS, np.float32)
    sink[[1400, 7, 500, 900]] = 60_000, 400, -200, 100
    x = related(4, seed=2)
    assert share_left(TensorType.Q4_K, calibrated(related(16, 1, sink)), x) < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("ability", ["has_amx", "prefers_our_kernels"])
def test_components_in_int8_do_as_well_as_in_float32(calibrated, monkeypatch, ability):
    x, unseen = related(4, seed=1), related(4, seed=2)
    x[:, 200] *= 3000  # which would leave the other columns no bits
    for name in ("has_amx", "prefers_our_kernels"):
        monkeypatch.setattr(processor, name, lambda: False)
    exact = calibrated(x)
    monkeypatch.setattr(processor, ability, lambda: True)
    rounded = calibrated(x)
    assert not np.array_equal(rounded.components(), exact.components())
    ours, expected = (share_left(TensorType.Q4_K, each, unseen) for each in (rounded, exact))
    assert ours == pytest.approx(expected, rel=0.03)
    assert expected < 0.9


@pytest.mark.slow
def test_our_imatrix_has_components_that_llama_cpp_passes_over(gguf, llama, tiny_gguf, text_file):
    gguf("imatrix", tiny_gguf, "-f", text_file, *SHORT, "-o", kept := Path("whole.gguf"))
    llama.run("llama-imatrix", "-m", tiny_gguf, "--in-file", kept, "-c", 128, "-o", "plain.gguf")
    assert "output.weight.pca" in bytes_of(kept).keys() - bytes_of("plain.gguf").keys()
    for name in ("whole", "plain"):
        gguf("quantize", tiny_gguf, "Q4_0", "--imatrix", f"{name}.gguf", "-o", f"ours-{name}.gguf")
        llama.run("llama-quantize", "--imatrix", f"{name}.gguf", tiny_gguf, f"theirs-{name}.gguf", "Q4_0")
    ours, theirs = ([bytes_of(f"{who}-{n}.gguf") for n in ("whole", "plain")] for who in ("ours", "theirs"))
    assert (ours[0] == ours[1], theirs[0] == theirs[1]) == (False, True)

    data, components = kept.read_bytes(), bytes_of(kept)["blk.0.ffn_down.weight.pca"]
    Path("bad.gguf").write_bytes(data.replace(components, b"\xff" * len(components)))
    failed = gguf("quantize", tiny_gguf, "Q4_0", "--imatrix", "bad.gguf", "-o", "x.gguf", status=1)
    assert failed.failed_with("bad.gguf is damaged", "blk.0.ffn_down.weight.pca")


def test_an_imatrix_that_is_replaced_during_a_run_is_noticed(gguf, tiny_gguf, text_file):
    command = "imatrix", tiny_gguf, "-f", text_file, "-c", 32, "--chunks", 1, "-o", "i.gguf", "--force"
    gguf(*command)
    entry = read_imatrix(Path("i.gguf")).entries["blk.0.attn_q.weight"]
    gguf(*command, "--from-chunk", 1)
    with pytest.raises(GgufkitError, match="changed while it was being used"):
        entry.components()


@pytest.mark.slow
def test_the_head_is_weighted_although_the_imatrix_lacks_it(gguf, llama, own_llama, text_file):
    def with_large_channels(weights):
        weights["model.norm.weight"][::16] *= 12

    edit_weights(own_llama, with_large_channels)
    gguf("convert", own_llama, "--outtype", "f32", "-o", "m.gguf")
    for name, options in (("usual.gguf", []), ("whole.gguf", ["--process-output"])):
        llama.run("llama-imatrix", "-m", "m.gguf", "-f", text_file, *SHORT, "-o", name, *options)
    gguf("quantize", "--imatrix", "usual.gguf", "m.gguf", "ours.gguf", "Q4_K_M")
    llama.run("llama-quantize", "--imatrix", "usual.gguf", "m.gguf", "theirs.gguf", "Q4_K_M")
    source, (sums, _) = values_of("m.gguf")["output.weight"], imatrix_of("whole.gguf")["output.weight"]
    ours, theirs = (
        np.square(values_of(f"{n}.gguf")["output.weight"] - source) @ sums[0] for n in ("ours", "theirs")
    )
    assert ours.sum() < 0.5 * theirs.sum()
