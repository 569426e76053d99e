"""The store of working data, and the cache that is a copy of one."""

import json
import re
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from ggufkit import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.storage import cache
from ggufkit.storage.cache import cache_key, read_cache, write_cache
from ggufkit.storage.store import INDEX, SUFFIX, ArrayFolder, Store
from ggufkit.storage.work_folder import resumable_store, temporary_store

ARRAYS = {
    "scalar": np.array(7),
    "empty": np.zeros((0, 3), np.float32),
    "blk.0/transposed": np.arange(6.0).reshape(2, 3).T,
    "blk.0/strided": np.arange(10, dtype=np.float16)[::2],
    "mask": np.array([True, False]),
    "bytes": np.arange(5, dtype=np.uint8),
}
KILLED_WRITE = """
import pathlib, resource, signal, sys, numpy
from ggufkit.storage.work_folder import temporary_store
with temporary_store(pathlib.Path(sys.argv[1])) as store:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    store["large"] = numpy.ones(1000)
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs modes and resource limits")


def contents(arrays):
    return {key: (values.dtype, values.shape, values.tolist()) for key, values in arrays.items()}


def saved_store(folder):
    store = Store(arrays := ArrayFolder(folder), arrays.save)
    store.update(ARRAYS)
    store.save()
    return store


def test_each_array_is_a_safetensors_file(tmp_path):
    store = saved_store(tmp_path)
    assert contents(store) == contents(ARRAYS) and list(store.part("blk.0")) == ["transposed", "strided"]
    files = [safetensors.torch.load_file(path) for path in tmp_path.glob(f"*{SUFFIX}")]
    assert contents({key: file[key].numpy() for file in files for key in file}) == contents(ARRAYS)


def test_a_kill_leaves_the_saved_state(tmp_path):
    store = saved_store(tmp_path)
    store["scalar"] = store["new"] = np.array(8)
    del store["mask"]
    restored = ArrayFolder(tmp_path)
    assert restored.load() and contents(restored) == contents(ARRAYS)
    restored.remove_unsaved()
    assert len(list(tmp_path.iterdir())) == len(ARRAYS) + 1


def test_saving_removes_what_was_replaced(tmp_path):
    store = saved_store(tmp_path)
    store["scalar"] = np.array(8)
    store.part("blk.0").clear()
    store.save()
    assert len(list(tmp_path.glob(f"*{SUFFIX}"))) == len(store) == len(ARRAYS) - 2


@pytest.mark.parametrize("in_index", [False, True], ids=["array", "index"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1] + b"!", lambda data: data[:-1], lambda data: bytes(len(data)), None],
    ids=["changed", "cut", "zeros", "lost"],
)
def test_damage_is_found(tmp_path, in_index, damage):
    saved_store(tmp_path)
    file = tmp_path / (INDEX if in_index else json.loads((tmp_path / INDEX).read_text())["bytes"])
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    restored = ArrayFolder(tmp_path)
    assert not restored.load() and not restored


def test_threads_write_different_keys(tmp_path):
    def count(part):
        for _ in range(20):
            part["sum"] = part.get("sum", 0) + 1

    with temporary_store(tmp_path) as store, ThreadPoolExecutor(8) as pool:
        list(pool.map(count, map(store.part, range(8))))
        assert dict(store) == {f"{index}/sum": 20 for index in range(8)}
    assert not list(tmp_path.iterdir())


def test_a_large_array_is_not_copied(tmp_path):
    store, values = Store(ArrayFolder(tmp_path)), np.ones(1 << 22, np.uint8)
    tracemalloc.start()
    try:
        store["large"] = values
        writing = tracemalloc.get_traced_memory()[1]
        store["large"][0] = 2  # what is read is the caller's to change
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing < 0.1 * values.nbytes and reading < 1.1 * values.nbytes and store["large"][0] == 1


@posix
def test_a_refused_write_names_its_cause(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with temporary_store(tmp_path) as store, pytest.raises(GgufkitError, match=r"Cannot keep .* too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            store["large"] = np.ones(1 << 20)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix
def test_working_data_is_private_and_a_cache_follows_the_umask(tmp_path):
    with resumable_store(tmp_path, tmp_path / "out.gguf", "key", Reporter()):
        assert [folder.stat().st_mode & 0o777 for folder in tmp_path.iterdir()] == [0o700]
    (usual := tmp_path / "usual").touch()
    write_cache({"a": np.ones(2)}, tmp_path / "cache")
    assert {file.stat().st_mode for file in (tmp_path / "cache").iterdir()} == {usual.stat().st_mode}


@posix
def test_a_kill_in_the_first_write_leaves_nothing_after_the_next_run(tmp_path):
    """Passing the limit on file sizes kills the process in the middle of the write."""
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITE, tmp_path], check=False)
    assert killed.returncode == -signal.SIGXFSZ and list(tmp_path.iterdir())
    with temporary_store(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_the_first_of_two_runs_writes_the_cache(tmp_path):
    folder = tmp_path / "cache"
    assert read_cache(folder) is None
    write_cache(ARRAYS, folder)
    write_cache({"late": np.ones(2)}, folder)
    assert contents(read_cache(folder)) == contents(ARRAYS) and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("name", "other"), [("VERSION", "99.0"), ("FORMAT", 0)])
def test_another_version_or_format_has_other_keys(monkeypatch, name, other):
    before = cache_key([b"inputs"])
    assert before == cache_key([b"inputs"]) != cache_key([b"others"])
    monkeypatch.setattr(cache, name, other)
    assert cache_key([b"inputs"]) != before


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_the_format_number_changes_with_the_layout_of_the_cache(gguf, tiny_gguf):
    """If this fails, raise FORMAT before you update the layout: users' caches hold the old one."""
    gguf("quantize", tiny_gguf, "--target-bpw", 4, "--dry-run", "--cache-dir", "c", "-c", 32, "--chunks", 1)
    (folder,) = Path("c").iterdir()
    layout = {
        re.sub(r"[\w.]+\.weight.*", "", key): f"{values.ndim}-d {values.dtype}"
        for key, values in read_cache(folder).items()
    }
    assert cache.FORMAT == 7
    assert layout == {
        "sensitivity/columns/": "2-d float64",
        "sensitivity/rows/": "2-d float64",
        "sensitivity/squares/": "2-d float64",
        "sensitivity/counts/": "1-d int64",
        "sensitivity/first_token/": "0-d float64",
        "components/": "2-d float16",
        "left/": "0-d float64",
        "rows/": "2-d int16",
        "tokens/": "0-d int64",
        "embedding/": "2-d float32",
        "predictions": "0-d int64",
    }
