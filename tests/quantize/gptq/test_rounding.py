"""Rounding one matrix against its Hessians. The gguf package decodes every result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gguf import quants

from ggufkit.coreml.palette import PaletteCodec
from ggufkit.format.model import TensorInfo, TensorType
from ggufkit.quantize.codecs.encoding import encode_rows
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.gptq.columns import Gptq
from ggufkit.quantize.gptq.factors import Grouping, factorise_columns, factorise_rows
from ggufkit.quantize.gptq.outer_products import OuterProducts
from ggufkit.quantize.gptq.rounding import round_matrix

ROWS, COLUMNS = 200, 512  # the rows do not fill their last tile
WEIGHTS = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)


def related(tokens, width, seed):
    """Values with a few strong directions, which are the same whatever the seed."""
    directions = np.random.default_rng(width).standard_normal((width // 8, width), np.float32)
    random = np.random.default_rng(seed)
    strong = random.standard_normal((tokens, len(directions)), np.float32) @ directions
    return strong / 4 + random.standard_normal((tokens, width), np.float32)


def rounded(kind, inputs, gradients=None, hessian=None):
    hessian = inputs.T @ inputs if hessian is None else hessian
    columns = factorise_columns(hessian, len(inputs), Grouping.of(BLOCK_CODECS[kind]))
    rows = None if gradients is None else factorise_rows(gradients.T @ gradients, len(gradients))
    with ThreadPoolExecutor(2) as pool:
        encoded = round_matrix(WEIGHTS, BLOCK_CODECS[kind], columns, rows, pool, 2)
    values = quants.dequantize(encoded.data, kind)
    np.testing.assert_allclose(values[:2], encoded.intended[:2], atol=1e-5)
    return values


def nearest(kind, inputs):
    info = TensorInfo("w", (COLUMNS, ROWS), TensorType.F32)
    data = encode_rows(info, WEIGHTS.view(np.uint8), kind, np.square(inputs).mean(0)).data
    return quants.dequantize(data, kind)


def loss(values, gradients=None):
    """On inputs that calibration never saw."""
    errors = related(2000, COLUMNS, seed=9) @ (values - WEIGHTS).T
    return np.square(errors if gradients is None else errors @ gradients.T).mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", BLOCK_CODECS, ids=lambda kind: kind.name)
def test_gptq_lowers_the_error_of_every_type_and_yaqa_lowers_it_more(kind):
    inputs, gradients, unseen = related(8000, COLUMNS, 1), related(8000, ROWS, 2), related(500, ROWS, 3)
    by_gptq = rounded(kind, inputs)
    assert loss(by_gptq) < 0.8 * loss(nearest(kind, inputs))
    assert loss(rounded(kind, inputs, gradients), unseen) < 0.95 * loss(by_gptq, unseen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [TensorType.Q4_K, TensorType.IQ2_S], ids=lambda kind: kind.name)
def test_coordinate_descent_lowers_the_error_further(kind, monkeypatch):
    inputs = related(8000, COLUMNS, 1)
    refined = loss(rounded(kind, inputs))
    monkeypatch.setattr("ggufkit.quantize.gptq.rounding._SWEEPS", 0)
    assert refined < 0.98 * loss(rounded(kind, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "width"),
    [(BLOCK_CODECS[TensorType.Q2_K], 512), (PaletteCodec.of(2), 259)],
    ids=["Q2_K", "a last panel of three columns"],
)
def test_a_sweep_raises_the_loss_of_no_row(codec, width):
    inputs, weights = related(8000, width, 1), WEIGHTS[:, :width].copy()
    columns = factorise_columns(inputs.T @ inputs, len(inputs), Grouping.of(codec))
    gptq = Gptq(codec.for_matrix(weights, None), columns)
    blocks, losses = gptq.round(weights), []
    for _ in range(3):
        errors = (weights - blocks.values(ROWS))[:, columns.order].astype(np.float64)
        losses.append((errors @ columns.hessian * errors).sum(axis=1))
        gptq.refine(blocks, weights)
    assert (np.diff(losses, axis=0) <= 1e-4 * losses[0]).all() and losses[-1].sum() < 0.99 * losses[0].sum()


@pytest.mark.slow
def test_the_predicted_gain_leaves_out_large_columns_which_an_imatrix_handles_too():
    sizes = np.where(np.arange(COLUMNS) % 128, np.float32(1), 100)
    inputs, unseen = (related(8000, COLUMNS, seed) * sizes for seed in (1, 2))
    inputs[:, ::128], unseen[:, ::128] = inputs[:, :1], unseen[:, :1]
    kind = TensorType.Q4_K
    ours, plain = (
        np.square(unseen @ (v - WEIGHTS).T).sum() for v in (rounded(kind, inputs), nearest(kind, inputs))
    )
    predicted = factorise_columns(inputs.T @ inputs, len(inputs), Grouping.of(BLOCK_CODECS[kind])).share_left
    assert ours / plain < predicted < 0.7  # damping makes it cautious


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [TensorType.Q4_K, TensorType.IQ4_NL, TensorType.IQ2_S], ids=lambda kind: kind.name
)
@pytest.mark.parametrize(
    "inputs",
    [
        related(1, COLUMNS, 1),
        related(20, COLUMNS, 1),
        related(200, COLUMNS, 1),
        np.zeros((64, COLUMNS), np.float32),
        related(64, COLUMNS, 1) * (np.arange(COLUMNS) < 100),
    ],
    ids=["one token", "20 tokens", "200 tokens", "zeros", "dead columns"],
)
def test_thin_data_ends_no_worse_than_rounding_to_nearest(kind, inputs):
    assert loss(rounded(kind, inputs, related(len(inputs), ROWS, 2))) <= 1.02 * loss(nearest(kind, inputs))


@pytest.mark.parametrize("fault", [np.nan, np.inf, 1e9])
def test_a_hessian_that_cannot_be_factorised_gives_rounding_to_nearest(fault):
    inputs = related(4000, COLUMNS, 1)
    hessian = inputs.T @ inputs
    hessian[3, 7] = hessian[7, 3] = fault
    values = rounded(TensorType.Q4_K, inputs, hessian=hessian)
    assert loss(values) == pytest.approx(loss(nearest(TensorType.Q4_K, inputs)), rel=0.05)


def test_moments_equal_one_product():
    a, b = related(3000, 1100, 1), related(3000, 40, 2)
    with ThreadPoolExecutor(2) as pool:
        square, cross = OuterProducts(pool), OuterProducts(pool)
        for start in range(0, len(a), 500):
            left, right = (torch.from_numpy(side[start : start + 500]) for side in (a, b))
            square.add(left)
            cross.add(left, right)
        for moments, expected in ((square, a.T @ a), (cross, a.T @ b)):
            np.testing.assert_allclose(moments.total(), expected, atol=0.01 * np.abs(expected).max())
