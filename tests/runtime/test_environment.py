"""What a run finds around it: a container's CPU quota, the caller's precision, and folders in memory."""

import builtins
import io
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

import ggufkit
from fixtures.checkpoints import load_reference
from ggufkit.engine import cpu
from ggufkit.pipeline import scheduler
from ggufkit.runtime.threads import thread_count
from ggufkit.storage.store import ArrayFolder

SHORT = ("-c", 64, "--chunks", 2)
TEXT = ggufkit.Calibration(chunk_size=64, chunks=2)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_the_default_threads_keep_to_a_containers_quota(monkeypatch, files, threads):
    files, exists, real_open = {f"/sys/fs/cgroup/{name}": files[name] for name in files}, os.path.exists, open
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    monkeypatch.setattr(
        os.path, "exists", lambda path: path in files if "cgroup" in str(path) else exists(path)
    )
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *a, **k: io.StringIO(files[path]) if path in files else real_open(path, *a, **k),
    )
    assert (thread_count(None), thread_count(8)) == (threads, 8)


HAS_NEWER_SETTINGS = hasattr(torch.backends, "fp32_precision")
NEWER = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul) if HAS_NEWER_SETTINGS else ()


def precision():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch's answer once the newer settings are in use
        older = None
    return older, *(backend.fp32_precision for backend in NEWER)


@pytest.fixture
def own_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *NEWER) if HAS_NEWER_SETTINGS else ():
        backend.fp32_precision = "none"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["high", "medium", "allow_tf32", "newer for all", "newer for one"])
def test_the_callers_tf32_is_set_aside_and_restored(tiny_gguf, tmp_path, monkeypatch, own_precision, way):
    if way == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    elif not way.startswith("newer"):
        torch.set_float32_matmul_precision(way)
    elif HAS_NEWER_SETTINGS:
        (torch.backends if way == "newer for all" else NEWER[0]).fp32_precision = "tf32"
    else:
        pytest.skip("this torch has only the older setting")
    before, seen, matmul = precision(), set(), cpu.matmul
    monkeypatch.setattr(cpu, "matmul", lambda *tensors: seen.add(precision()) or matmul(*tensors))
    ggufkit.compute_imatrix(tiny_gguf, tmp_path, calibration=TEXT, device="cpu")
    assert seen == {("highest", *["ieee"] * len(NEWER))} and precision() == before
    if way == "newer for all":
        torch.backends.fp32_precision = "ieee"
        assert precision()[1:] == ("ieee", "ieee")


@pytest.fixture
def memory_folder(tmp_path, monkeypatch):
    """The temporary folder, listed as a tmpfs. The only disk is the user's cache folder."""
    for name in ("memory", "cache"):
        (tmp_path / name).mkdir()
    mounts = {"/": "tmpfs", tmp_path.resolve(): "ext4", tmp_path.resolve() / "memory": "tmpfs"}
    listed = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "memory"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "memory"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [("eval", "{}", "--reference", "{}"), ("imatrix", "{}", "-o", "memory/imatrix.gguf")],
    ids=" ".join,
)
def test_working_data_goes_to_a_disk_by_default(gguf, tiny_gguf, memory_folder, monkeypatch, command):
    used, start = [], ArrayFolder.__init__
    monkeypatch.setattr(
        ArrayFolder, "__init__", lambda self, path: used.append(path.parent) or start(self, path)
    )
    gguf(*(word.format(tiny_gguf) for word in command), *SHORT)
    assert used == [memory_folder.with_name("cache")] and not list(used[0].iterdir())


def test_an_offloaded_model_is_saved_on_a_disk_or_counted(tiny_llama, memory_folder, monkeypatch):
    monkeypatch.setattr(scheduler, "resident_bytes", lambda: 0)
    model, tokenizer = load_reference(tiny_llama), transformers.AutoTokenizer.from_pretrained(tiny_llama)
    monkeypatch.setattr("ggufkit.pipeline.live_weights._obstacle", lambda *_: "it is offloaded")
    saved, save = [], model.save_pretrained
    model.save_pretrained = lambda folder, **options: saved.append(Path(folder)) or save(folder, **options)
    options = {"output": memory_folder.parent, "tokenizer": tokenizer, "dry_run": True, "max_memory": "100G"}
    on_disk, in_memory = (
        ggufkit.quantize_model(model, "Q8_0", work_dir=folder, **options).estimate.memory
        for folder in (None, memory_folder)
    )
    assert [memory_folder in folder.parents for folder in saved] == [False, True]
    assert in_memory - on_disk > 4 * model.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("command", [("imatrix",), ("quantize", "Q4_0", "--effort", "best")], ids=" ".join)
def test_a_named_folder_in_memory_counts(gguf, tiny_gguf, memory_folder, monkeypatch, command):
    monkeypatch.setattr(scheduler, "resident_bytes", lambda: 0)
    monkeypatch.setattr(scheduler, "peak_bytes", lambda: 0)
    (link := Path("link")).symlink_to(memory_folder)
    words = (command[0], tiny_gguf, *command[1:], "--dry-run", "--json", "-t", 1, "--chunks", 128)
    on_disk, in_memory = (gguf(*words, "--work-dir", folder).json["estimate"] for folder in ("cache", link))
    assert in_memory["memory"] == on_disk["memory"] + on_disk["disk"]
    limit = ("--max-memory", in_memory["memory"])
    gguf(*words, *limit, "--work-dir", "cache")
    assert gguf(*words, *limit, "--work-dir", link, status=1).failed_with("memory file system", "--work-dir")
