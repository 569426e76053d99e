"""Memory figures against llama.cpp's own log, on sparse files of the size of published models."""

import re

import pytest

import ggufkit
from fixtures.families import decoder_families
from fixtures.real_shapes import CONFIGS, renamed, save_sparse, shaped_model
from ggufkit.fit.buffers import CACHE_TYPES, PLAIN_ARCHITECTURES
from ggufkit.format.metadata import f32, u32

MIB = 1 << 20


def logged(log, pattern):
    return [float(size) for size in re.findall(rf"{pattern} = +([\d.]+) MiB", log)]


def assert_caches_match(fit, log):
    for ours, theirs in (("kv_cache", "llama_kv_cache"), ("recurrent_state", "llama_memory_recurrent")):
        assert fit[ours] / MIB == pytest.approx(sum(logged(log, f"{theirs}: size")), abs=0.011)
    assert fit["kv_cache"]


def compared(llama, file, context, cache_type="f16", flash_attention=True):
    """Our estimate, once its caches are found equal to llama.cpp's, and llama.cpp's log."""
    options = ["-ctk", cache_type, "-ctv", cache_type, "-fa", "on" if flash_attention else "off"]
    options += ["-c", context, "-fitp", "on", "-v"]
    log = llama.log("llama-fit-params", "-m", file, *options, until="graph splits")
    info = ggufkit.inspect_file(file, context=context, cache_type=cache_type, flash_attention=flash_attention)
    assert_caches_match(info.summary["fit"], log)
    return info.summary["fit"], log


def test_every_decoder_family_has_a_shape():
    covered = {config["model_type"] for config in CONFIGS.values()}
    assert {family.model_type for family in decoder_families()} <= covered


@pytest.mark.slow
@pytest.mark.parametrize("shape", CONFIGS)
def test_each_family(llama, tmp_path, shape):
    file = save_sparse(tmp_path / "m.gguf", shaped_model(CONFIGS[shape]))
    for options in ((700, "f16", True), (8192, "q8_0", True), (32768, "f16", False)):
        fit, log = compared(llama, file, *options)
        theirs = logged(log, "compute buffer size")[0]
        assert fit["compute_buffer"] / MIB == pytest.approx(theirs, rel=0.1, abs=16)


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_each_cache_type(llama, tmp_path, cache_type):
    file = save_sparse(tmp_path / "m.gguf", shaped_model(CONFIGS["gemma3"]))
    assert compared(llama, file, 5000, cache_type)[0]["cache_type"] == cache_type


@pytest.mark.slow
@pytest.mark.parametrize("architecture", PLAIN_ARCHITECTURES)
def test_architectures_beyond_the_families(llama, tmp_path, architecture):
    """With a window among the keys, which none of them may apply."""
    config = CONFIGS[{"hunyuan-dense": "qwen3"}.get(architecture, "llama")]
    keys = {"attention.sliding_window": u32(128), "logit_scale": f32(8)}
    model = shaped_model(config | {"tie_word_embeddings": architecture == "gemma"})
    file = save_sparse(tmp_path / "m.gguf", renamed(model, architecture, keys))
    assert f"= {architecture}\n" in compared(llama, file, 4096)[1]


def test_a_prediction_layer_has_no_cache(llama, tmp_path):
    keys = {"block_count": u32(65), "nextn_predict_layers": u32(1)}
    file = save_sparse(tmp_path / "m.gguf", shaped_model(CONFIGS["qwen3_5"], keys))
    assert "16 layers" in compared(llama, file, 4096)[1]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gemma3", "qwen3_5"])
def test_slots_that_share_the_context(gguf, llama, shape):
    small = {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
    file = save_sparse("m.gguf", shaped_model(CONFIGS[shape] | small | {"layer_types": None}))
    options = ["-c", 8192, "-kvu", "-npl", 4, "-npp", 1, "-ntg", 1, "-fa", "on", "-t", 1, "-fit", "off", "-v"]
    log = llama.log("llama-batched-bench", "-m", file, *options, until="graph splits")
    assert_caches_match(
        gguf("inspect", file, "--ctx", 8192, "--slots", 4, "--json").json["summary"]["fit"], log
    )


def test_llama_3_8b_as_in_a_users_log(gguf):
    file = save_sparse("m.gguf", shaped_model(CONFIGS["llama"]))
    text = " ".join(gguf("inspect", file, "--ctx", 8192, "--no-flash-attn").out.split())
    for figure in ("8.03 B", "4.58 GiB", "4.89 bits per weight", "KV cache 1,024 MiB"):
        assert figure in text
    assert "Weights 4,403 MiB and 282 MiB on the CPU" in text
    assert "Compute buffer 560 MiB estimate" in text
