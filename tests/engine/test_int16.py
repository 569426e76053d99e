"""The int16 matmul, against torch's in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ggufkit.engine import cpu, device, int16
from ggufkit.engine.cpu import all_threads
from ggufkit.engine.int16 import Int16Matrix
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


def product(x, weight):
    return int16.matmul(x, Int16Matrix.of(weight))


def row_errors(found, x, weight):
    expected = x.double() @ weight.double().T
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("rows, columns, outputs", [(1, 1, 1), (3, 7, 50), (16, 512, 32), (37, 1101, 333)])
def test_any_shape_has_less_error_than_bfloat16(rows, columns, outputs):
    x, weight = random(rows, columns), random(outputs, columns)
    found = product(x, weight)
    assert found.shape == (rows, outputs) and found.is_contiguous()
    in_bfloat16 = x.bfloat16().float() @ weight.bfloat16().float().T
    assert row_errors(found, x, weight).max() < row_errors(in_bfloat16, x, weight).mean() / 4


def test_the_layout_of_the_input_changes_nothing():
    x, weight = random(45, 600), random(20, 600)
    views = x.T.contiguous().T, x.repeat(2, 2)[45:, 600:], x.repeat_interleave(2, dim=1)[:, ::2]
    assert all(torch.equal(product(view, weight), product(x, weight)) for view in views)


def test_a_row_depends_neither_on_the_others_nor_on_the_threads(monkeypatch):
    monkeypatch.setattr(int16, "_LEAST_SHARE", 1)
    x, weight = random(40, 700), random(70, 700)
    with all_threads(1):
        alone = product(x[21:22], weight)
    with all_threads(3):
        assert torch.equal(product(x, weight)[21:22], alone)


@pytest.mark.parametrize("count", [1, 2, 3, 100, 255, 256, 2048])
def test_rows_that_point_the_same_way_do_not_overflow(count):
    x = torch.zeros(2, 2048)
    x[0, :count], x[1, :count] = 1, -1
    assert row_errors(product(x, x), x, x).max() < 1e-3


@pytest.mark.parametrize("size", [1e-25, 1e-12, 1e12, 1e30])
def test_each_row_has_its_own_scale(size):
    x, weight = random(4, 64), random(32, 64)
    x[1] *= size
    x[3] = 0
    found = product(x, weight)
    assert row_errors(found, x, weight)[:3].max() < 2e-4 and not found[3].any()


def test_a_massive_activation_does_not_drown_the_other_channels():
    x, weight = random(4, 2048), random(64, 2048)
    x[:, 5], weight[:, 5] = 1000, 0
    assert row_errors(product(x, weight), x, weight).max() < 0.01


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_own_row_and_column(broken):
    x, weight = random(20, 600), random(20, 600)
    x[3, 599] = weight[17, 0] = broken
    expected = (x @ weight.T).isfinite()
    assert torch.equal(product(x, weight).isfinite(), expected)


def test_an_expert_may_get_no_tokens():
    assert product(random(0, 64), random(24, 64)).shape == (0, 24)


def test_rows_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="64 and 48"):
        product(random(2, 64), random(2, 48))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_that_is_read_in_pieces_is_the_same(monkeypatch, transposed):
    monkeypatch.setattr(int16, "_PIECE_WEIGHTS", 1)
    weight = random(601, 300)
    whole = weight.T if transposed else weight
    pieces = Int16Matrix.read(weight.shape, lambda start, stop: weight[start:stop], transposed)
    x = random(5, whole.shape[1])
    assert torch.equal(int16.matmul(x, pieces), product(x, whole))


@pytest.fixture
def use_int16(monkeypatch):
    """Float32 until it is called, and then int16 for matrices of more than so many values."""
    for kind in ("bfloat16", "int8", "int16"):
        monkeypatch.setattr(cpu, f"has_fast_{kind}", lambda: False)

    def use(values):
        monkeypatch.setattr(cpu, "has_fast_int16", lambda: True)
        monkeypatch.setattr(device, "_SMALL_MATRIX", values)

    return use


def test_only_a_pass_of_low_precision_is_in_int16(tiny_gguf, use_int16):
    network, chunks = network_of(read_model(tiny_gguf)), [list(range(40))]
    [expected] = Runner(network, Machine(1)).outputs(chunks)
    use_int16(0)
    assert np.array_equal(Runner(network, Machine(1)).outputs(chunks)[0], expected)
    [found] = Runner(network, Machine(1), low_precision=True).outputs(chunks)
    assert 0 < np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_the_backward_pass_gives_the_sensitivities_of_float32(tiny_gguf, use_int16):
    def measure():
        arguments = network_of(read_model(tiny_gguf)), [list(range(40))], Machine(1), Store(), Reporter()
        found = measure_sensitivities(*arguments, hessians=False, for_allocation=False)
        return Measurements(found).sensitivities

    expected = measure()
    use_int16(0)
    for name, found in measure().items():
        assert 0 < np.abs(found.columns - expected[name].columns).sum() < 0.01 * found.columns.sum(), name


def test_a_hessian_may_have_strips_on_both_sides_of_the_threshold(use_int16):
    use_int16(100 * 100)
    x = random(100, 520)
    with ThreadPoolExecutor(1) as pool:
        (sums := OuterProducts(pool)).add(x)
        assert 1e-5 < row_errors(torch.from_numpy(sums.total()), x.T, x.T).max() < 5e-4
