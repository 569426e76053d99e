"""A training script's torch modes, set aside for the length of a call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def default_torch_modes() -> Iterator[None]:
    with ExitStack() as modes:
        if torch := sys.modules.get("torch"):  # otherwise none is set, and importing it takes seconds
            modes.enter_context(torch.inference_mode(False))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                modes.enter_context(torch.autocast(device, enabled=False))
            if torch.get_default_device().type != "cpu":
                modes.enter_context(torch.device("cpu"))
            modes.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            modes.enter_context(full_precision())
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Products of float32 matrices in float32, not in TF32 or bfloat16.

    From 2.9, torch has a setting for each backend beside the older one for all. Setting the older one changes
    the others, and reading it is an error while they ask for less precision than it does.
    """
    import torch

    backends: Any = torch.backends
    with ExitStack() as settings:
        if hasattr(backends, "fp32_precision"):
            for parent, matmul in (
                (backends.cudnn, backends.cuda.matmul),
                (backends.mkldnn, backends.mkldnn.matmul),
            ):
                # One that follows its parent reads as the parent's value, and must go on following it.
                before = "none" if matmul.fp32_precision == parent.fp32_precision else matmul.fp32_precision
                settings.callback(setattr, matmul, "fp32_precision", before)
                matmul.fp32_precision = "ieee"
        settings.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def tf32() -> Iterator[None]:
    """For CUDA's products alone, within `full_precision`."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
