"""The decorators that compile kernels and their helpers."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import cfunc, njit

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_BARE = _OPTIONS | {"_nrt": False}  # helpers allocate nothing, so their arrays need no reference counts


@cache
def _digest(folder: Path) -> str:
    sources = [path for each in (Path(__file__).parent, folder) for path in sorted(each.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    # Numba's cache notices edits to the kernel's own file only, not to helpers in other files.
    # It names its entries after the function, so the name carries a digest of its folder and this one.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return compiler()(function)


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled on first use and cached on disk."""
    return cast(Function, _cached(partial(njit, **_OPTIONS), function))


def callback(function: Callable[..., None], signature: Any, variant: str) -> Any:
    """A function that kernels call by its `address`, so that they need no compiling for each variant."""
    function.__qualname__ += f"_{hashlib.sha256(variant.encode()).hexdigest()[:12]}"
    return _cached(partial(cfunc, signature), function)


def helper(function: Function) -> Function:
    """A function that only kernels call. It is inlined, so its vectors stay in registers."""
    return cast(
        Function, njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_BARE)(function)
    )
