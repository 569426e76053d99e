"""A training script's torch modes, set aside for the length of a call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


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
        yield
