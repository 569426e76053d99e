"""A projector's memory against llama.cpp's own log, and its place in the answer of `gguf inspect --vram`."""

import re
import shutil

import numpy as np
import pytest

import ggufkit
from fixtures import mtmd
from fixtures.rewriting import altered
from ggufkit.format.metadata import u32
from ggufkit.format.model import array_tensor
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("flash_attention", [True, False])
def test_it_is_what_llama_cpp_allocates(tiny_smolvlm, llama, tmp_path, flash_attention):
    _, text, projector = tiny_smolvlm
    text, name = shutil.copy(text, tmp_path), "v.position_embd.weight"
    # As in published towers, a tile has 1,024 patches, and the MLP is four times as wide as the rest.
    keys = {"clip.vision.image_size": u32(256), "clip.vision.feed_forward_length": u32(1024)}
    shapes = {name: (1024, 256)} | {
        name: tuple(1024 if size == 512 else size for size in tensor.shape[::-1])
        for name, tensor in read_model(projector).tensors.items()
        if ".ffn_" in name
    }
    tensors = {name: array_tensor(name, np.zeros(shape)) for name, shape in shapes.items()}
    log = mtmd.startup_log(
        llama, text, altered(projector, keys, tensors, tmp_path / projector.name), flash_attention
    )
    weights, buffer = (float(re.findall(rf"{x} size:? +=? *([\d.]+)", log)[-1]) for x in ("model", "buffer"))
    ours = ggufkit.inspect_file(text, context=256, flash_attention=flash_attention).summary["fit"][
        "projector"
    ]
    assert ours["weights"] / 2**20 == pytest.approx(weights, abs=0.01)
    assert ours["compute_buffer"] / 2**20 == pytest.approx(buffer, rel=0.15)


def test_it_takes_room_from_the_model(gguf, tiny_smolvlm):
    _, text, projector = tiny_smolvlm
    alone = shutil.copy(text, ".")
    without, with_it = (
        ggufkit.inspect_file(x, context=512, vram="64M").summary["fit"] for x in (alone, text)
    )
    added = with_it["projector"]["weights"] + with_it["projector"]["compute_buffer"]
    assert with_it["total"] - without["total"] == added
    assert without["target_size"] - with_it["target_size"] == pytest.approx(added, abs=1000)
    assert "No projector or draft is counted" in gguf("inspect", alone, "--vram", "1G").out
    assert re.search(rf"Projector +[\d.]+ MiB +{projector.name}", gguf("inspect", text, "--vram", "1G").out)
    assert "Give its text model" in gguf("inspect", projector, "--vram", "1G").out
