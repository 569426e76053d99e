"""The codec, against the exact k-means that coremltools ships."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggufkit.coreml.palette import PaletteCodec, Palettized
from ggufkit.coreml.tools import coremltools
from ggufkit.quantize.gptq.factors import factorise_columns, factorise_rows
from ggufkit.quantize.gptq.rounding import round_matrix

RANDOM = np.random.default_rng(0)
ROWS = {
    "Gaussian": RANDOM.standard_normal((16, 960)),
    "heavy tails": RANDOM.standard_t(2, (16, 960)),
    "far from zero": 5 + RANDOM.standard_normal((16, 960)),
    "faint": 1e-2 * RANDOM.laplace(size=(16, 960)),
}


def rounded(rows, bits, importance=None):
    data = PaletteCodec.of(bits).encode(rows.astype(np.float32), importance, 0).data
    return Palettized.unpack(data, bits).values().astype(np.float64)


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_tables_are_as_good_as_exact_k_means(kind, bits, is_weighted):
    rows = ROWS[kind]
    importance = np.random.default_rng(1).lognormal(0, 1.5 * is_weighted, 960).astype(np.float32)
    with coremltools() as ct:
        fits = [
            ct._deps._kmeans1d.cluster(g, 1 << bits, weights=np.tile(importance, 8))
            for g in rows.reshape(2, -1)
        ]
    exact = np.array([np.float16(centres)[clusters] for clusters, centres in fits]).reshape(rows.shape)
    ours, theirs = (
        (np.square(each - rows) @ importance).sum() for each in (rounded(rows, bits, importance), exact)
    )
    assert ours < (1.1 if bits == 8 else 1.04) * theirs


@pytest.mark.parametrize("values", [[0.0], [-1.0, 0.0, 2.0], np.arange(16.0), [65504.0, -65504.0, 0.25]])
def test_few_distinct_values_are_kept_exactly(values):
    rows = np.random.default_rng(0).choice(values, (11, 64))
    assert np.array_equal(rounded(rows, 4), rows)


@pytest.mark.parametrize("has_rows", [False, True], ids=["GPTQ", "YAQA"])
def test_gptq_keeps_a_table_for_eight_rows_and_lowers_the_loss(has_rows):
    random = np.random.default_rng(2)
    weights = (random.standard_normal((200, 300)) * random.lognormal(size=(200, 1))).astype(np.float32)
    x, g = (random.standard_normal((4000, 20)) @ random.standard_normal((20, n)) for n in (300, 200))
    x, g = ((each + random.standard_normal(each.shape)).astype(np.float32) for each in (x, g))
    rows = factorise_rows(g.T @ g, len(g)) if has_rows else None
    with ThreadPoolExecutor(2) as pool:
        data = round_matrix(
            weights, PaletteCodec.of(4), factorise_columns(x.T @ x, len(x)), rows, pool, 2
        ).data
    assert np.array_equal(data[:, :32], data[::8, :32].repeat(8, axis=0))

    def loss(values):
        errors = (values - weights) @ x[:500].T
        return np.square(g[:500] @ errors if has_rows else errors).sum()

    assert loss(Palettized.unpack(data, 4).values()) < 0.4 * loss(rounded(weights, 4))
