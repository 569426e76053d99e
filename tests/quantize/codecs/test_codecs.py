"""Each codec against ggml's encoder, and on weights and importances that no real model should have."""

import numpy as np
import pytest
import torch
from gguf import quants
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import ggml
from fixtures.rows import rows_of_every_shape
from ggufkit import GgufkitError
from ggufkit.format.model import TensorInfo, TensorType
from ggufkit.quantize.codecs.blocks import by_column, by_row
from ggufkit.quantize.codecs.encoding import encode_rows
from ggufkit.quantize.codecs.kernels.fields import float16_bits
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.codecs.scalar import ScalarCodec
from ggufkit.quantize.codecs.wide_search import non_gaussian_rows
from ggufkit.quantize.gptq.columns import Gptq
from ggufkit.quantize.gptq.factors import Grouping, factorise_columns

SCALAR_TYPES = [kind for kind, codec in BLOCK_CODECS.items() if isinstance(codec, ScalarCodec)]
every_type = pytest.mark.parametrize("kind", BLOCK_CODECS, ids=lambda kind: kind.name)


def encode(rows, kind, importance=None):
    source = TensorInfo("test.weight", rows.shape[::-1], TensorType.F32)
    return encode_rows(source, rows.view(np.uint8), kind, importance, sample_rows=len(rows))


def round_trip(rows, kind, importance=None):
    return quants.dequantize(encode(rows, kind, importance).data, kind)


def error(rows, decoded, importance=None):
    return (np.square(rows - decoded, dtype=np.float64) * (1 if importance is None else importance)).sum()


def weights(shape=(67, 1024), tails=None, seed=0):
    chance = np.random.default_rng(seed)
    return (0.03 * (chance.standard_t(tails, shape) if tails else chance.normal(size=shape))).astype(
        np.float32
    )


def importances(spread, columns=1024):
    return np.exp(spread * np.random.default_rng(1).normal(size=columns)).astype(np.float32)


@pytest.mark.parametrize("kind", [TensorType.Q2_K, TensorType.IQ2_XS], ids=lambda kind: kind.name)
def test_two_bit_types_restore_most_of_the_norm_for_little_error(kind):
    rows, importance = weights(), importances(1)
    blocks = BLOCK_CODECS[kind].fit(rows, importance)
    blocks.round()
    least_squares, restored = blocks.values(len(rows)), round_trip(rows, kind, importance)
    before, after = (
        1 - error(x, 0, importance) / error(rows, 0, importance) for x in (least_squares, restored)
    )
    assert 0.2 * before < after < 0.4 * before
    assert error(rows, restored, importance) < 1.02 * error(rows, least_squares, importance)


@pytest.mark.slow
@every_type
def test_ggml_decodes_what_the_encoder_meant(llama, kind):
    encoded = encode(weights(tails=4), kind, importances(1))
    np.testing.assert_allclose(ggml.decode(llama, encoded.data, kind), encoded.intended, rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("tails", [None, 4])
@pytest.mark.parametrize("spread", [None, 0.3, 1, 3])
def test_error_is_no_higher_than_ggmls(llama, kind, tails, spread):
    rows, importance = weights(tails=tails), spread and importances(spread)
    ours = error(rows, round_trip(rows, kind, importance), importance)
    assert ours <= ggmls_error(llama, rows, kind, importance)


def ggmls_error(llama, rows, kind, importance):
    needs_one = importance is None and BLOCK_CODECS[kind].needs_imatrix
    given = importances(0, rows.shape[1]) if needs_one else importance
    return error(rows, quants.dequantize(ggml.encode(llama, rows, kind, given), kind), importance)


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("spread", [None, 1])
def test_rows_of_any_shape_have_no_more_error_than_ggmls(llama, kind, spread):
    shape = (16, 512) if kind in SCALAR_TYPES else (4, 256)  # ggml's codebook search is slow
    importance = spread and importances(spread, shape[1])
    # Where both find the best scales that there are, chance decides the last digits, or the restored norm.
    tolerance = 1.03 if BLOCK_CODECS[kind].restores_norms else 1.005
    worse = [
        name
        for name, rows in rows_of_every_shape(shape).items()
        if error(rows, round_trip(rows, kind, importance), importance)
        > tolerance * ggmls_error(llama, rows, kind, importance)
    ]
    assert not worse


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XS", "IQ2_S"])
@pytest.mark.parametrize("shape", ["positive", "negative", "raised", "offsets by group"])
def test_gptq_beats_ggml_on_offset_rows(llama, kind, shape):
    kind, rows = TensorType[kind], rows_of_every_shape((16, 256))[shape]
    x = weights((4096, 256)) @ (np.eye(256, dtype=np.float32) + weights((256, 256), seed=1))
    ours = (
        Gptq(BLOCK_CODECS[kind], factorise_columns(x.T @ x, len(x), Grouping.of(BLOCK_CODECS[kind])))
        .round(rows)
        .pack()
    )
    theirs = ggml.encode(llama, rows, kind, np.square(x).mean(axis=0))
    losses = [error((rows - quants.dequantize(data, kind)) @ x.T, 0) for data in (ours, theirs)]
    assert losses[0] < losses[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["IQ1_S", "IQ2_S", "IQ3_S"])
@pytest.mark.parametrize("spread", [0, 1, 3])
def test_no_codebook_entry_is_nearer_than_the_one_that_is_chosen(kind, spread):
    codec, rows, importance = BLOCK_CODECS[TensorType[kind]], weights((3, 256), 4), importances(spread, 256)
    blocks, length = codec.fit(rows, importance), codec.entries.shape[1]
    d = blocks.d  # rounding refits it
    blocks.round()
    steps = (d * blocks.scales).repeat(codec.sub_block_length, axis=0).T[:3].astype(np.float64)
    targets, levels = (x.reshape(3, -1, 1, length) for x in (rows / steps, blocks.levels.T[:3]))
    entries = (
        codec.entries + (levels - np.rint(levels)) if kind == "IQ1_S" else codec.entries * np.sign(targets)
    )
    chosen, every = ((np.square(targets - x) * importance.reshape(-1, 1, length)) for x in (levels, entries))
    least = every.sum(axis=3).min(axis=2)
    np.testing.assert_allclose(chosen.sum(axis=(2, 3)), least, rtol=0.01)
    assert chosen.sum() <= 1.0001 * least.sum()


@pytest.mark.parametrize("shape", [(1, 1), (16, 8), (17, 13), (40, 530)])
def test_rows_of_any_shape_are_transposed(shape):
    rows = weights(shape)
    np.testing.assert_array_equal(by_column(rows)[:, : len(rows)], rows.T)
    np.testing.assert_array_equal(by_row(by_column(rows), len(rows)), rows)


def test_every_float16_scale_is_stored_as_numpy_casts_it():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.resize(every[np.isfinite(every)], (251, 255))  # the last tile is not full
    float16_bits(by_column(halves.astype(np.float32)), bits := np.empty(halves.shape, np.uint16))
    np.testing.assert_array_equal(bits, halves.view(np.uint16))


def test_only_rows_far_from_gaussian_take_the_wide_search():
    rows = weights((1000, 256))
    rows[[3, 500]] += 1
    assert non_gaussian_rows(rows).tolist() == [3, 500]
    assert len(non_gaussian_rows(weights((1000, 1024), tails=4))) < 20


@every_type
def test_importance_lowers_the_weighted_error(kind):
    rows, importance = weights(), importances(2)
    gain = 0.97 if kind is TensorType.MXFP4 else 0.9  # it can only choose between two exponents
    weighted, plain = round_trip(rows, kind, importance), round_trip(rows, kind)
    assert error(rows, weighted, importance) < gain * error(rows, plain, importance)


@every_type
def test_a_row_is_encoded_the_same_whatever_its_neighbours(kind):
    rows = weights()
    rows[[3, 22, 40]] += 1
    together = encode(rows, kind).data
    for row in (21, 22):
        np.testing.assert_array_equal(encode(rows[row : row + 1], kind).data[0], together[row])


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("level", [0, 1e-42, 3e38])
def test_equal_importances_of_any_size_are_as_good_as_none(kind, level):
    rows = weights()
    assert error(rows, round_trip(rows, kind, np.full(1024, level, np.float32))) <= 1.001 * error(
        rows, round_trip(rows, kind)
    )


@every_type
def test_one_overwhelming_column_does_not_ruin_the_rest(kind):
    rows, importance = weights(), np.where(np.arange(1024) % 32 == 5, 1e30, 0).astype(np.float32)
    weighted, plain = round_trip(rows, kind, importance), round_trip(rows, kind)
    assert error(rows, weighted, importance) <= error(rows, plain, importance)
    bound = 5 if kind is TensorType.IQ3_S else 4  # IQ3_S reaches 4.3
    assert error(rows, weighted) < bound * error(rows, plain) + 1e-3 * error(rows, 0)


@pytest.mark.slow
@every_type
@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([0, 1e-42, 1e-20, 1e-7, 1e-4, 1, 2e3]),
    shift=st.sampled_from([0, 1, -1, 1e-3]),
    outlier=st.sampled_from([None, 0, 6e4, -6e4]),
    spread=st.sampled_from([None, 20]),
)
def test_any_finite_input_gives_finite_values_with_bounded_error(kind, seed, size, shift, outlier, spread):
    rows = weights((3, 512), seed=seed) * np.float32(size) + np.float32(shift)
    if outlier is not None:
        rows[:, seed % 512] = outlier
    encoded = encode(rows, kind, spread and importances(spread, 512))
    decoded = quants.dequantize(encoded.data, kind)
    np.testing.assert_allclose(decoded, encoded.intended, rtol=0, atol=1e-6 * np.abs(decoded).max())
    assert np.abs(decoded - rows).max() <= 1.5 * np.abs(rows).max() + 1e-6


@every_type
def test_zeros_are_kept(kind):
    assert not round_trip(np.zeros((2, 256), np.float32), kind).any()


@pytest.mark.parametrize(
    "kind", [kind for kind in SCALAR_TYPES if kind is not TensorType.MXFP4], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("value", [0.37, -2.5])
def test_constants_are_kept(kind, value):
    rows = np.full((2, 256), value, np.float32)
    np.testing.assert_allclose(round_trip(rows, kind), rows, rtol=0.01)


FLOATS = {TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16, TensorType.F32: torch.float32}


def encode_floats(values, kind, target):
    source = TensorInfo("test.weight", tuple(values.shape[::-1]), kind)
    return encode_rows(source, values.to(FLOATS[kind]).view(torch.uint8).numpy(), target)


@pytest.mark.parametrize("kind", [TensorType.F16, TensorType.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("target", FLOATS, ids=lambda kind: kind.name)
def test_every_16_bit_value_is_cast_as_torch_casts_it(kind, target):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(FLOATS[kind])
    values = values[values.float().abs() <= 65504].repeat(2, 1)  # too many to be left to the package
    expected = values.to(FLOATS[target]).view(torch.uint8).numpy()
    np.testing.assert_array_equal(encode_floats(values, kind, target).data, expected)


@pytest.mark.parametrize("kind", FLOATS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("target", [*FLOATS, TensorType.Q4_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize("place", [(0, 0), (140, 1023)])
def test_values_that_cannot_be_stored_are_refused(kind, target, place):
    causes = {np.nan: "NaN", -np.inf: "infinite"}
    if kind is not TensorType.F16 and target in (TensorType.F16, TensorType.Q4_K):
        causes[-1e12] = "reaches only"
    for value, cause in causes.items():
        rows = torch.zeros(141, 1024)
        rows[place] = value
        with pytest.raises(GgufkitError, match=f"test.weight .*{cause}"):
            encode_floats(rows, kind, target)
