"""coremltools, which is optional, and which only this module imports."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from typing import Any

from ggufkit.runtime.errors import GgufkitError

_LOCK = threading.RLock()  # its builder keeps the current block in a global


def require_coremltools() -> None:
    if not find_spec("coremltools"):
        raise GgufkitError(
            "Core ML packages need coremltools, which is not installed.",
            'Install the extra: `pip install ".[coreml]"` in the clone of ggufkit.',
        )


@contextmanager
def coremltools() -> Iterator[Any]:
    """The module, without its progress bars and its warnings of what only a Mac has."""
    require_coremltools()
    logger = logging.getLogger("coremltools")
    with _LOCK, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            import coremltools
            import coremltools.converters.mil.frontend.milproto.load

            yield coremltools
        finally:
            logger.setLevel(level)
