import re
from pathlib import Path

import pytest

import ggufkit
from fixtures.real_shapes import CONFIGS, renamed, save_sparse, shaped_model
from ggufkit.format.metadata import boolean, u32

LLAMA = shaped_model(CONFIGS["llama"])


def fit_of(file, **question):
    return ggufkit.inspect_file(file, **question).summary["fit"]


@pytest.mark.parametrize(("shape", "vram"), [("llama", "8GiB"), ("gemma3", "4GiB"), ("qwen3_5", "20GiB")])
def test_the_longest_context_fits_and_the_next_does_not(tmp_path, shape, vram):
    config = CONFIGS[shape] | {"max_position_embeddings": 131072}
    file = save_sparse(tmp_path / "m.gguf", shaped_model(config))
    fit = fit_of(file, vram=vram)
    assert fit["fits"] and fit["context"] == fit["longest_context"] < 131072
    assert fit["total"] + fit["reserve"] <= fit["vram"]
    assert not fit_of(file, vram=vram, context=fit["context"] + 1)["fits"]
    assert fit_of(file, vram=vram, cache_type="Q8_0")["longest_context"] > fit["context"]
    assert fit_of(file, vram="80GiB")["longest_context"] == 131072


@pytest.mark.slow
def test_a_file_made_with_the_suggested_target_size_fits(gguf, tiny_gguf):
    """The GPU has room for the buffers and a sixth of the weights."""
    whole = fit_of(tiny_gguf, context=256)
    vram = (whole["total"] - whole["weights_on_card"] * 5 // 6) * 16 // 15
    assert not fit_of(tiny_gguf, context=256, vram=vram)["fits"]
    size = re.search(r"--target-size (\S+),", gguf("inspect", tiny_gguf, "--ctx", 256, "--vram", vram).out)[1]
    gguf("quantize", tiny_gguf, "--target-size", size, "--chunks", 1, "-c", 64, "-o", "q.gguf")
    assert fit_of("q.gguf", context=256, vram=vram)["fits"]


def test_a_gpu_that_nothing_fits(gguf):
    text = " ".join(gguf("inspect", save_sparse("m.gguf", LLAMA), "--vram", "2GiB").out.split())
    assert "Longest context none" in text and "--target-size" not in text


def test_a_tied_embedding_is_on_both_sides(tmp_path):
    info = ggufkit.inspect_file(save_sparse(tmp_path / "m.gguf", shaped_model(CONFIGS["gemma3"])), context=0)
    fit = info.summary["fit"]
    assert fit["weights_on_card"] == sum(tensor.size for tensor in info.tensors.values())
    assert (fit["weights_on_cpu"], fit["context"]) == (info.tensors["token_embd.weight"].size, 131072)


@pytest.mark.parametrize(
    ("architecture", "keys", "reason"),
    [
        ("deepseek2", {}, "caches deepseek2"),
        ("mamba", {}, "caches mamba"),
        ("gemma2", {"attention.sliding_window": u32(0)}, "window of 0"),
        ("unheard-of", {}, "not a language model"),
        ("llama", {"attention.causal": boolean(False)}, "embedding model"),
        ("llama", {"attention.head_count": u32(0)}, "missing or zero"),
    ],
)
def test_no_figure_is_guessed(gguf, architecture, keys, reason):
    file = save_sparse("m.gguf", renamed(LLAMA, architecture, keys))
    fit = fit_of(file, context=4096, vram="8GiB")
    assert [fit[key] for key in ("kv_cache", "total", "fits", "longest_context", "target_size")] == [None] * 5
    assert re.search(
        f"KV cache +unknown .*{reason}", gguf("inspect", file, "--ctx", 4096, "--vram", "8GiB").out
    )


def test_what_llama_cpp_would_refuse(gguf, llama, monkeypatch):
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")  # which takes a second
    file = save_sparse("m.gguf", shaped_model(CONFIGS["llama"] | {"head_dim": 80}))
    for cause, status, ours, theirs in (
        ("whole blocks", 1, [], ["-fa", "on"]),
        ("needs flash attention", 2, ["--no-flash-attn"], ["-fa", "off"]),
    ):
        assert gguf("inspect", file, "-c", 512, "--cache-type", "q8_0", *ours, status=status).failed_with(
            cause
        )
        options = ["-c", 512, "-ctk", "q8_0", "-ctv", "q8_0", "-fitp", "on", *theirs]
        assert llama.run("llama-fit-params", "-m", file, *options, check=False).returncode


def test_wrong_questions(gguf, llama, tiny_gguf):
    for line, cause in {
        "--ctx -1": "--ctx must be",
        "--vram 8": "Give a unit",
        "--vram lots": "not a size",
        "--ctx 1 --cache-type q4_k": "no cache type",
        "--ctx 1 --slots 0": "--slots must be",
        "--cache-type q8_0": "need --ctx",
    }.items():
        assert gguf("inspect", tiny_gguf, *line.split(), status=2).failed_with(cause)
    assert "trained for 1,024 tokens" in gguf("inspect", tiny_gguf, "--ctx", 2048).err
    llama.run("llama-gguf-split", "--split-max-tensors", 16, tiny_gguf, "m")
    assert gguf("inspect", Path("m-00002-of-00002.gguf"), "--ctx", 1, status=1).failed_with(
        "not the first shard"
    )
