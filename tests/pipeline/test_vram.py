"""`gguf quantize --vram`: the best file that `gguf inspect` says fits."""

import re
import shutil
from pathlib import Path

import pytest

import ggufkit
from fixtures.altered import narrow_model
from fixtures.readers import types_of
from fixtures.real_shapes import CONFIGS, save_sparse, shaped_model

SHORT = ("-c", 64, "--chunks", 1)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return narrow_model(tmp_path_factory.mktemp("narrow"))


def fit_of(file, **question):
    return ggufkit.inspect_file(file, **question).summary["fit"]


def vram_for(file, share, **question):
    """With room for that share of the F32 file's weights."""
    whole = fit_of(file, **question)
    return int(whole["total"] - whole["weights_on_card"] * (1 - share)) * 16 // 15


def spare_share(fit):
    return (fit["vram"] - fit["reserve"] - fit["total"]) / fit["weights_on_card"]


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_each_file_fills_its_gpu_and_fits(gguf, tmp_path, tied):
    model, question = narrow_model(tmp_path, tie_word_embeddings=tied), {"cache_type": "f32", "context": 1024}
    sizes = [vram_for(model, share, **question) for share in ((0.2, 1.01) if tied else (0.2, 0.25, 1.01))]
    options = "--vram", ",".join(map(str, sizes)), "--ctx", "1k", "--cache-type", "f32", *SHORT
    files = gguf("quantize", model, *options, "-o", "out/", "--json").json["files"]
    fits = [fit_of(file["path"], vram=vram, **question) for file, vram in zip(files, sizes, strict=True)]
    assert all(fit["fits"] for fit in fits) and files[-1]["file_type"] == "F32"
    for file, fit in zip(files[:-1], fits, strict=False):
        assert spare_share(fit) < 0.025 and re.search(rf"-[\d.]+MB-1k-{file['file_type']}.gguf", file["path"])
        [embedding] = (tensor for tensor in file["tensors"] if tensor["name"] == "token_embd.weight")
        assert (embedding["reason"] == "stays on the CPU") is not tied
        assert tied or types_of(file["path"])["token_embd.weight"] == "Q8_0"


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_the_projector_takes_its_room(gguf, tiny_smolvlm):
    checkpoint, text, _ = tiny_smolvlm
    ggufkit.convert_model(checkpoint, "sixteen/")
    vram = vram_for(next(Path("sixteen").glob("Seer*")), 0.4, context=256)
    made = gguf("quantize", checkpoint, "--vram", vram, "--ctx", 256, *SHORT, "-o", "out/", "--json").json
    fit = fit_of(made["path"], vram=vram, context=256)
    assert fit["fits"] and fit["projector"] and spare_share(fit) < 0.025

    def room(*arguments):
        done = gguf("quantize", *arguments, "--vram", "1MiB", "--ctx", 256, status=1)
        return "for the projector" in done.err

    alone = shutil.copy(text, ".")
    assert room(text) and room(alone, "-o", "out/")
    assert not room(alone) and not room(checkpoint, "--no-mmproj")


def test_if_nothing_fits_the_error_gives_a_context_that_does(gguf, narrow):
    options = "quantize", narrow, "--vram", vram_for(narrow, 0.2, context=512), *SHORT
    done = gguf(*options, "--ctx", 0, status=1)
    assert done.failed_with("No file of this model runs", "At 1,024 tokens", "KV cache", "up to 512 tokens")
    large = save_sparse("large.gguf", shaped_model(CONFIGS["llama"]), "F16")
    assert "at any context" in gguf("quantize", large, "--vram", "1GiB", "--ctx", "1k", status=1).err


def test_a_model_without_an_estimate_is_refused(gguf, tiny_smolvlm):
    done = gguf("quantize", tiny_smolvlm[2], "--vram", "1GiB", "--ctx", 512, status=1)
    assert done.failed_with("--vram needs an estimate", "--target-size")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--vram 8GiB", "--vram needs --ctx"),
        ("--vram 8GiB -c 16k", "-c is only the length"),
        ("--vram 8GiB --ctx-size 16k", "-c is only the length"),
        ("Q4_0 --calibrate --ctx 16k", "use -c"),
        ("Q4_0 --cache-type q8_0", "need --vram"),
        ("--vram 8 --ctx 16k", "Give a unit"),
        ("--vram 8,12GiB --ctx 16k", "ambiguous"),
        ("--vram 8GiB --ctx lots", "not a number of tokens"),
        ("--vram 8GiB --ctx 16k --target-size 4G", "cannot be used together"),
        ("--vram 1G --ctx 1k --imatrix i", "--vram 1000000000 --ctx 1024`"),
    ],
)
def test_wrong_usage(gguf, line, cause):
    assert gguf("quantize", "m.gguf", *line.split(), status=2).failed_with(cause)
