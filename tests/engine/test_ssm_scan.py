"""Mamba-2's scan against its definition, and the memory that its states take."""

import pytest
import torch

from fixtures.comparison import IDS, convert
from fixtures.families import nemotron_h
from ggufkit.engine import footprint
from ggufkit.engine.device import CPU
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.engine.selection import open_device
from ggufkit.engine.ssm_scan import ssm_scan
from ggufkit.families import network_of
from ggufkit.format.reader import read_model
from ggufkit.runtime.progress import Reporter


def test_the_scan_and_its_gradients_are_those_of_the_recurrence():
    torch.manual_seed(0)
    x, dt, b, c = (torch.randn(2, 150, *shape) for shape in ((6, 3), (6,), (2, 5), (2, 5)))
    leaves = x, dt, b, c = [t.requires_grad_() for t in (x, dt.exp(), b, c)]
    a = -torch.logspace(-3, 2, 6)
    state, expected = torch.zeros(2, 6, 5, 3), []
    for t in range(150):
        keys, queries = (each[:, t].repeat_interleave(3, 1)[..., None] for each in (b, c))
        step = dt[:, t, :, None, None]
        state = (step * a[:, None, None]).exp() * state + step * keys * x[:, t, :, None]
        expected.append((queries * state).sum(2))
    expected, outputs, past = torch.stack(expected, 1), [], None
    for part in (slice(140), slice(140, 150)):
        output, past = ssm_scan(x[:, part], dt[:, part], a, b[:, part], c[:, part], past, torch.float64)
        outputs.append(output)
    found, weights = torch.cat(outputs, 1), torch.randn_like(expected)
    ours, theirs = ((y, *torch.autograd.grad(y, leaves, weights)) for y in (found, expected))
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, other, rtol=0, atol=1e-5 * other.abs().max().item())


@pytest.mark.slow
def test_the_states_of_many_short_chunks_are_planned_for(insert_gpu, tmp_path):
    """A simulated GPU counts the bytes of all tensors."""
    network = network_of(read_model(convert(nemotron_h.save(tmp_path / "model", ssm_state_size=256))[0]))
    gpu, chunks = insert_gpu(), [IDS[:8]] * 64
    Runner(network, Machine(1, open_device("cuda", Reporter()))).outputs(chunks)
    assert gpu.peak < footprint.batch_bytes(network, chunks, CPU) < 2 * gpu.peak
