import math
from contextlib import ExitStack

import pytest
import torch

from fixtures.simulated_gpu import SimulatedGpu
from ggufkit.engine import selection
from ggufkit.engine.device import Gpu
from ggufkit.engine.machine import Machine


@pytest.fixture
def insert_gpu(monkeypatch):
    """Makes torch find a simulated CUDA device. `memory` is what it reports, and `capacity` what is free."""
    with ExitStack() as gpus:

        def insert(capacity=math.inf, memory=1 << 30, self_check=False, **options):
            gpu = gpus.enter_context(SimulatedGpu(capacity, **options))

            def open_gpu(name, reporter):
                opened = Gpu(gpu.device, "a simulated GPU", memory, reporter)
                opened.widest_float = torch.float64 if gpu.float64 else torch.float32
                return opened

            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
            monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
            monkeypatch.setattr(selection, "_open_gpu", open_gpu)
            if not self_check:
                monkeypatch.setattr(selection, "checked", lambda gpu: gpu)
            monkeypatch.setattr(Machine, "flops", lambda self, *kind: 1e9)
            return gpu

        yield insert
