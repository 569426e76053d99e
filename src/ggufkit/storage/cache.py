"""Results that are kept between runs, under a key that only the same inputs and version can give."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.version import VERSION
from ggufkit.storage.staging import Staging
from ggufkit.storage.store import INDEX, ArrayFolder, Store

# The version keeps releases apart. The commits between two releases share a version, so raise this number
# in any that changes what a store holds, or the bytes that the same inputs give.
FORMAT = 7


def cache_key(inputs: Iterable[bytes | memoryview]) -> str:
    """For resume state, cached sensitivities and the records of finished files."""
    digest = hashlib.sha256(f"ggufkit {VERSION}, format {FORMAT}\n".encode())
    for data in inputs:
        digest.update(data)
    return digest.hexdigest()[:24]


def file_stamps(paths: Iterable[Path]) -> bytes:
    """What changes whenever one of the files does, without reading them."""
    found = [(path.resolve(), path.stat()) for path in paths]
    return repr([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found]).encode()


def write_cache(arrays: Mapping[str, np.ndarray], folder: Path) -> None:
    """The folder appears whole or not at all, and never changes, so any number of runs may share it."""
    with file_errors("write", folder), Staging(folder.parent) as staging:
        copy = ArrayFolder(staging.path / "cache")
        copy.path.mkdir()
        Store(copy).update(arrays)
        copy.save()
        for file in copy.path.iterdir():  # safetensors makes its files private, whatever the umask
            shutil.copymode(copy.path / INDEX, file)
        try:
            copy.path.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another run was faster
                raise


def read_cache(folder: Path) -> Store | None:
    if not folder.exists():
        return None
    if not (arrays := ArrayFolder(folder)).load():
        raise GgufkitError(
            f"The cache {folder} is damaged or unreadable.", "Delete it, and run the command again."
        )
    return Store(arrays)
