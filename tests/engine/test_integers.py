"""The integer matmuls, against torch's in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ggufkit.engine import device, integers, processor
from ggufkit.engine.cpu import all_threads
from ggufkit.engine.integers import IntegerMatrix
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.format.reader import read_model
from ggufkit.quantize.gptq.outer_products import OuterProducts
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(params=[False, True], ids=["AVX2", "VNNI"], autouse=True)
def has_vnni(request, monkeypatch):
    """Either kernel compiles for any processor."""
    monkeypatch.setattr(processor, "has_vnni", lambda: request.param)
    return request.param


@pytest.fixture(params=[torch.int16, torch.int8], ids=["int16", "int8"])
def dtype(request):
    return request.param


@pytest.fixture
def most_error(dtype, has_vnni):
    """Of a product of Gaussian rows. bfloat16's is 2.3e-3."""
    return 3e-4 if dtype == torch.int16 else 0.025 if has_vnni else 0.07


@pytest.fixture
def product(dtype):
    return lambda x, weight: integers.matmul(x, IntegerMatrix.of(weight, dtype))


def row_errors(found, x, weight):
    expected = x.double() @ weight.double().T
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("rows, columns, outputs", [(1, 1, 1), (3, 7, 50), (16, 512, 32), (37, 1101, 333)])
def test_any_shape(product, most_error, rows, columns, outputs):
    x, weight = random(rows, columns), random(outputs, columns)
    found = product(x, weight)
    assert found.shape == (rows, outputs) and found.is_contiguous()
    assert row_errors(found, x, weight).max() < most_error


def test_the_layout_of_the_input_changes_nothing(product):
    x, weight = random(45, 600), random(20, 600)
    views = x.T.contiguous().T, x.repeat(2, 2)[45:, 600:], x.repeat_interleave(2, dim=1)[:, ::2]
    assert all(torch.equal(product(view, weight), product(x, weight)) for view in views)


def test_a_row_depends_neither_on_the_others_nor_on_the_threads(product, monkeypatch):
    monkeypatch.setattr(integers, "_LEAST_SHARE", 1)
    x, weight = random(40, 700), random(70, 700)
    with all_threads(1):
        alone = product(x[21:22], weight)
    with all_threads(3):
        assert torch.equal(product(x, weight)[21:22], alone)


@pytest.mark.parametrize("count", [1, 2, 3, 100, 255, 256, 2048])
def test_rows_that_point_the_same_way_do_not_overflow(product, most_error, count):
    x = torch.zeros(2, 2048)
    x[0, :count], x[1, :count] = 1, -1
    assert row_errors(product(x, x), x, x).max() < 3 * most_error


def test_sums_of_int8_do_not_overflow_for_any_row_with_itself():
    """Rows of ±1 and single spikes are what the rotation makes of each other, and sparse ones lie between."""
    x = random(3000, 256)
    x = torch.cat([x, x.sign(), x * (x.abs() > 2.3), torch.eye(256) + 1e-3, x.abs()]) + 1e-4
    packed = [IntegerMatrix.of(rows, torch.int8) for rows in x.split(256)]
    found = torch.cat([matrix.matmul(matrix).diagonal() for matrix in packed])
    assert torch.allclose(found, x.square().sum(1), rtol=0.1)


@pytest.mark.parametrize("size", [1e-25, 1e-12, 1e12, 1e30])
def test_each_row_has_its_own_scale(product, most_error, size):
    x, weight = random(4, 64), random(32, 64)
    x[1] *= size
    x[3] = 0
    found = product(x, weight)
    assert row_errors(found, x, weight)[:3].max() < most_error and not found[3].any()


def test_a_massive_activation_does_not_drown_the_other_channels(product, dtype):
    x, weight = random(4, 2048), random(64, 2048)
    x[:, 5], weight[:, 5] = 1000 if dtype == torch.int16 else 50, 0
    assert row_errors(product(x, weight), x, weight).max() < (0.01 if dtype == torch.int16 else 0.06)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_own_row_and_column(product, broken):
    x, weight = random(20, 600), random(20, 600)
    x[3, 599] = weight[17, 0] = broken
    expected = (x @ weight.T).isfinite()
    assert torch.equal(product(x, weight).isfinite(), expected)


def test_an_expert_may_get_no_tokens(product):
    assert product(random(0, 64), random(24, 64)).shape == (0, 24)


def test_rows_of_different_lengths_are_refused(product):
    with pytest.raises(ValueError, match="64 and 48"):
        product(random(2, 64), random(2, 48))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_that_is_read_in_pieces_is_the_same(product, dtype, monkeypatch, transposed):
    monkeypatch.setattr(integers, "_PIECE_WEIGHTS", 1)
    weight = random(601, 300)
    whole = weight.T if transposed else weight
    pieces = IntegerMatrix.read(weight.shape, lambda start, stop: weight[start:stop], dtype, transposed)
    x = random(5, whole.shape[1])
    assert torch.equal(integers.matmul(x, pieces), product(x, whole))


@pytest.fixture
def use_integers(monkeypatch):
    """Float32 until it is called, and then integers for matrices of more than so many values."""
    for ability in ("has_amx", "prefers_our_kernels"):
        monkeypatch.setattr(processor, ability, lambda: False)

    def use(values):
        monkeypatch.setattr(processor, "prefers_our_kernels", lambda: True)
        monkeypatch.setattr(device, "_SMALL_MATRIX", values)

    return use


def test_only_a_pass_of_low_precision_is_in_integers(tiny_gguf, use_integers):
    network, chunks = network_of(read_model(tiny_gguf)), [list(range(40))]
    [expected] = Runner(network, Machine(1)).outputs(chunks)
    use_integers(0)
    assert np.array_equal(Runner(network, Machine(1)).outputs(chunks)[0], expected)
    found = [Runner(network, Machine(1), bits).outputs(chunks)[0] for bits in (16, 8)]
    in_int16, in_int8 = (np.linalg.norm(each - expected) / np.linalg.norm(expected) for each in found)
    assert 0 < in_int16 < 2e-3 < in_int8 < 0.2


def test_the_backward_pass_gives_the_sensitivities_of_float32(tiny_gguf, use_integers):
    def measure():
        arguments = network_of(read_model(tiny_gguf)), [list(range(40))], Machine(1), Store(), Reporter()
        found = measure_sensitivities(*arguments, hessians=False, for_allocation=False)
        return Measurements(found).sensitivities

    expected = measure()
    use_integers(0)
    for name, found in measure().items():
        assert 0 < np.abs(found.columns - expected[name].columns).sum() < 0.05 * found.columns.sum(), name


def test_a_hessian_may_have_strips_on_both_sides_of_the_threshold(use_integers):
    use_integers(100 * 100)
    x = random(100, 520)
    with ThreadPoolExecutor(1) as pool:
        (sums := OuterProducts(pool)).add(x)
        assert 1e-3 < row_errors(torch.from_numpy(sums.total()), x.T, x.T).max() < 0.03
