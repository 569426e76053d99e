"""Interrupted runs go on from their last layer, and give the bytes of an uninterrupted one."""

import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ggufkit
from fixtures.families import all_cases
from ggufkit.format.model import TensorType
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.work_folder import resumable_store

TEXT = {"chunks": 3, "chunk_size": 64}
BEST = {"effort": "best", "target_bpw": 5}

KILLED_RUN = """
import json, os, signal, sys, ggufkit
model, text, options, task, share = json.loads(sys.argv[1])
def watch(event):
    if getattr(event, "task", "").startswith(task) and event.done >= share * event.total:
        os.kill(os.getpid(), signal.SIGKILL)
calibration = ggufkit.Calibration(**text)
ggufkit.quantize_model(model, "Q4_0", "out.gguf", calibrate=calibration, on_event=watch, **options)
"""


def quantize(model, output="out.gguf", stop=None, text=TEXT, **options):
    """Gives the events. `stop` is a task and a share of it, after which comes Ctrl-C."""
    events = []

    def watch(event):
        events.append(event)
        is_due = (
            stop and getattr(event, "task", "").startswith(stop[0]) and event.done >= stop[1] * event.total
        )
        if is_due:
            raise KeyboardInterrupt

    calibration = ggufkit.Calibration(**text)
    ggufkit.quantize_model(model, "Q4_0", output, calibrate=calibration, on_event=watch, **options)
    return events


def interrupt(model, task, share, **options):
    with pytest.raises(KeyboardInterrupt):
        quantize(model, stop=(task, share), **options)


def notes(events):
    return " ".join(event.text for event in events if isinstance(event, ggufkit.Note))


def share_skipped(events, task):
    """The first report of a task is 0, and the second is one batch on, or where a resumed run begins."""
    second = [event for event in events if getattr(event, "task", "") == task][1]
    return second.done / second.total


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
@pytest.mark.parametrize(
    ("options", "kills", "last_task", "saved"),
    [
        ({}, [("Calibrating", 0.4), ("Calibrating", 0.9)], "Calibrating", 0.5),  # one of two layers
        (
            BEST,
            [("Measuring", 0.15), ("Measuring", 0.7), ("Running GPTQ", 0.4), ("Running GPTQ", 0.8)],
            "Running GPTQ",
            0.7,
        ),
    ],
    ids=["imatrix", "best effort"],
)
def test_killed_runs(tiny_gguf, options, kills, last_task, saved):
    quantize(tiny_gguf, "whole.gguf", **options)
    for kill in kills:
        arguments = json.dumps([str(tiny_gguf), TEXT, options, *kill])
        assert (
            subprocess.run([sys.executable, "-c", KILLED_RUN, arguments], check=False).returncode
            == -signal.SIGKILL
        )
        assert not Path("out.gguf").exists()
    events = quantize(tiny_gguf, **options)
    assert "Resuming" in notes(events) and share_skipped(events, last_task) >= saved
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert not list(Path().glob(".ggufkit-*"))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["t5-deep-decoder", "gemma4_text-small", "mixtral-plain"])
def test_families_that_carry_values_or_tie_weights(case, tmp_path, small_samples, monkeypatch):
    # Each run that gets so far chooses the types again, and trying all of them would be most of its time.
    monkeypatch.setattr("ggufkit.quantize.plan.target.BLOCK_CODECS", (TensorType.Q4_0, TensorType.Q8_0))
    model, options = all_cases()[case](tmp_path / "checkpoint"), BEST | {"target_bpw": 7.5}
    quantize(model, "whole.gguf", **options)
    for stop in (
        ("Measuring", 0.2),
        ("Measuring", 0.5),
        ("Measuring", 0.9),
        ("Running GPTQ", 0.7),
        ("Writing", 0),
    ):
        interrupt(model, *stop, **options)
    assert share_skipped(quantize(model, **options), "Running GPTQ") == 1
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()


def test_the_imatrix_command_resumes_under_another_memory_limit(tiny_gguf):
    def stop(event):
        if isinstance(event, ggufkit.Progress) and event.done > event.total / 2:
            raise KeyboardInterrupt

    options, events = {"calibration": ggufkit.Calibration(**TEXT), "process_output": True}, []
    ggufkit.compute_imatrix(tiny_gguf, "whole.gguf", **options)
    with pytest.raises(KeyboardInterrupt):
        ggufkit.compute_imatrix(tiny_gguf, "out.gguf", on_event=stop, max_memory="900G", **options)
    ggufkit.compute_imatrix(tiny_gguf, "out.gguf", on_event=events.append, **options)
    assert share_skipped(events, "Calibrating") == 0.5
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["out.gguf", "whole.gguf"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["text", "weights", "threads", "damage"])
def test_other_or_damaged_state_is_not_used(own_llama, change):
    options = {"threads": 2}
    interrupt(own_llama, "Calibrating", 0.6, **options)
    if change == "text":
        options["text"] = TEXT | {"from_chunk": 1}
    elif change == "threads":
        options["threads"] = 1
    else:
        states = sorted(Path().glob(".ggufkit-*/*.safetensors"), key=lambda path: path.stat().st_size)
        for file in [own_llama / "model.safetensors"] if change == "weights" else states[-6:]:
            data = bytearray(file.read_bytes())
            data[-1000] ^= 1
            file.write_bytes(data)
    events = quantize(own_llama, **options)
    assert "Starting again" in notes(events)
    assert share_skipped(events, "Calibrating") == 0.25  # the first of four steps, where half were saved
    quantize(own_llama, "whole.gguf", **options)
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert not list(Path().glob(".ggufkit-*"))


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_state_outlives_a_full_disk_and_a_dry_run(tiny_gguf, monkeypatch):
    def no_room(arrays, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(tiny_gguf, "Running GPTQ", 0.6, **BEST)
    with monkeypatch.context() as full, pytest.raises(ggufkit.GgufkitError, match="No space"):
        full.setattr("ggufkit.storage.store.save_file", no_room)
        quantize(tiny_gguf, **BEST)
    quantize(tiny_gguf, dry_run=True, **BEST)
    events = quantize(tiny_gguf, **BEST)
    assert "Resuming" in notes(events) and share_skipped(events, "Running GPTQ") > 0.4


def test_two_runs_do_not_share_a_folder():
    arguments = (Path(), Path("out.gguf"), "digest", Reporter())
    with resumable_store(*arguments), pytest.raises(ggufkit.GgufkitError, match="Another run"):
        resumable_store(*arguments).__enter__()


def test_what_a_killed_evaluation_left_goes_with_the_next_run(tiny_gguf):
    (left := Path(".ggufkit-0123456789abcdef")).mkdir()
    (left / "1.array.safetensors").write_bytes(b"state")
    (kept := Path(".ggufkit-notes")).mkdir()
    (kept / "mine.txt").write_text("not working data")
    quantize(tiny_gguf)
    assert list(Path().glob(".ggufkit-*")) == [kept]
