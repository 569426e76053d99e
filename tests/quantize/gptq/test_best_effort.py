"""`--effort best` on whole models, judged by llama.cpp."""

from pathlib import Path

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import mean_divergence
from fixtures.families import all_cases
from fixtures.readers import types_of, values_of
from ggufkit.corpus.shipped import calibration_text, evaluation_text

POOR = ("-f", "poor.txt", "--only-my-text")
SHORT = ("-c", 128, "--chunks", 4)


def divergence(llama, file, reference):
    with llama.load(reference) as exact, llama.load(file) as quantized:
        ids = exact.tokenize(evaluation_text()[:2000])[:256]
        return mean_divergence(exact.logits(ids), quantized.logits(ids))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["Q3_K_M", "Q4_0", "IQ3_XXS"])
def test_best_effort_beats_fast_effort_with_the_same_types(gguf, llama, tiny_gguf, preset):
    for effort in ("fast", "best"):
        options = ("--calibrate", "--effort", effort, "-c", 256, "--chunks", 32)
        gguf("quantize", tiny_gguf, f"{effort}.gguf", preset, *options)
    assert types_of("best.gguf") == types_of("fast.gguf")
    assert divergence(llama, "best.gguf", tiny_gguf) < 0.8 * divergence(llama, "fast.gguf", tiny_gguf)
    assert ggufkit.verify_file("best.gguf", llama_cpp=llama.folder).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ["a", "The cat sat.", "a" * 2000, "to be " * 400],
    ids=["one token", "thin", "constant", "singular"],
)
def test_poor_text_gives_a_finite_file_that_runs(gguf, llama, tiny_gguf, text):
    Path("poor.txt").write_text(text)
    done = gguf("quantize", tiny_gguf, "best.gguf", "Q4_K_M", "--effort", "best", *POOR, *SHORT)
    assert "More text would help" in done.err
    assert all(np.isfinite(values).all() for values in values_of("best.gguf").values())
    gguf("quantize", tiny_gguf, "fast.gguf", "Q4_K_M", "-f", "poor.txt", *SHORT)
    assert divergence(llama, "best.gguf", tiny_gguf) < 1.2 * divergence(llama, "fast.gguf", tiny_gguf)


@pytest.mark.slow
def test_experts_that_no_token_reaches_are_reported_and_stored(gguf, llama, tmp_path):
    checkpoint = all_cases()["mixtral-plain"](tmp_path / "mixtral")
    source = ggufkit.convert_model(checkpoint, "f32.gguf", outtype="f32").path
    Path("poor.txt").write_text("a")
    done = gguf("quantize", source, "best.gguf", "Q5_K_M", "--effort", "best", *POOR)
    assert "saw no token" in done.err
    exact, stored = values_of(source), values_of("best.gguf")
    assert all(
        np.linalg.norm(stored[name] - exact[name]) < 0.1 * np.linalg.norm(exact[name]) for name in exact
    )


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_the_same_command_gives_the_same_bytes_and_records_its_calibration(gguf, tiny_llama):
    Path("work").mkdir()
    Path("notes.txt").write_text(calibration_text()[:3000], encoding="utf-8")
    for name in ("a.gguf", "b.gguf"):
        options = ("--effort", "BEST", "--target-bpw", 4.5, "--work-dir", "work", *SHORT)
        options += ("-f", "notes.txt", "--only-my-text")
        gguf("quantize", tiny_llama, name, *options, "-t", 2)
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    assert sorted(path.name for path in Path().rglob("*")) == ["a.gguf", "b.gguf", "notes.txt", "work"]
    keys = {
        key: entry["value"]
        for key, entry in gguf("inspect", "a.gguf", "--json").json["metadata"].items()
        if "value" in entry
    }
    assert keys["ggufkit.effort"] == "best"
    assert (keys["quantize.imatrix.dataset"], keys["quantize.imatrix.chunks_count"]) == ("notes.txt", 4)


@pytest.mark.slow
@pytest.mark.parametrize("aim", [("Q4_0", "--effort", "best"), ("--target-bpw", 5)])
@pytest.mark.usefixtures("small_samples")
def test_cached_sensitivities_give_the_same_bytes(gguf, tiny_gguf, aim):
    gguf("quantize", tiny_gguf, "plain.gguf", *aim, *SHORT)
    first = gguf("quantize", tiny_gguf, "--target-bpw", 4, "--dry-run", "--cache-dir", "cache", *SHORT)
    again = gguf("quantize", tiny_gguf, "cached.gguf", *aim, "--cache-dir", "cache", *SHORT)
    assert "are read from" not in first.err and "are read from" in again.err
    assert Path("plain.gguf").read_bytes() == Path("cached.gguf").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_the_cache_serves_no_other_text_and_names_a_damaged_file(gguf, tiny_gguf):
    command = ("quantize", tiny_gguf, "--target-bpw", 4, "--dry-run", "--cache-dir", "cache", "-c", 128)
    gguf(*command, "--chunks", 2)
    (kept,) = Path("cache").iterdir()
    largest = max(kept.iterdir(), key=lambda file: file.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 0xFF
    largest.write_bytes(data)
    gguf(*command, "--chunks", 3)
    assert gguf(*command, "--chunks", 2, status=1).failed_with(f"{kept.name} is damaged")


def test_best_effort_takes_256_chunks_of_the_shipped_text(gguf, tiny_gguf):
    done = gguf("quantize", tiny_gguf, "Q4_K_M", "--effort", "best", "--dry-run")
    assert int(done.err.split("Best effort on ")[1].split()[0]) == 256
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("Q4_K_M", "--effort", "best", "--imatrix", "m.gguf"), "cannot work from an importance matrix"),
        (("Q4_K_M", "--effort", "high"), "Choose fast or best"),
        (("F16", "--effort", "best"), "nothing to improve"),
        (("--effort", "best"), "type to quantize to is missing"),
        (("Q4_0", "--effort", "best", "--exclude-weights", "ffn"), "do not apply"),
    ],
)
def test_wrong_usage(gguf, tiny_gguf, options, phrase):
    assert gguf("quantize", tiny_gguf, *options, status=2).failed_with(phrase)
