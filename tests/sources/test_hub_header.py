import struct
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter

from fixtures.checkpoints import save_checkpoint

ID = "someone/Tiny-GGUF"
MIB = 1 << 20


@pytest.fixture(scope="module")
def long_header(tmp_path_factory):
    """Written by the gguf package: a header of 3 MiB, and 16 MiB of data."""
    path = tmp_path_factory.mktemp("published") / "T-F32.gguf"
    writer = GGUFWriter(path, "llama")
    writer.add_token_list([f"{n:0100}" for n in range(30_000)])
    writer.add_tensor("token_embd.weight", np.zeros((4096, 1024), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def described(gguf, file, *options):
    document = gguf("inspect", file, "--json", "--json-array", *options).json
    return document.pop("filename"), document


def test_only_the_header_is_fetched(gguf, hub, long_header):
    hub.publish(ID, long_header.parent)
    assert described(gguf, f"{ID}:F32") == (f"{ID}/T-F32.gguf", described(gguf, long_header)[1])
    assert [stop for _, _, stop in hub.ranges] == [MIB, 2 * MIB, 4 * MIB]
    assert sum(stop - start for _, start, stop in hub.ranges) < 4 * MIB + 100
    assert hub.sent == []


def test_a_mirror_that_ignores_ranges(gguf, hub, long_header):
    hub.publish(ID, long_header.parent)
    hub.serves_ranges = False
    assert described(gguf, f"{ID}:F32")[1] == described(gguf, long_header)[1]


def test_a_split_set(gguf, hub, llama, tiny_gguf):
    Path("repo/F32").mkdir(parents=True)
    llama.run("llama-gguf-split", "--split-max-tensors", 8, tiny_gguf, "repo/F32/T-F32")
    first, second, _ = sorted(Path("repo/F32").iterdir())
    hub.publish(ID, "repo")
    here = described(gguf, first, "--ctx", 512)[1]
    assert here["summary"]["shards"] == 3 and here["summary"]["fit"]["kv_cache"]
    assert described(gguf, f"{ID}:F32", "--ctx", 512)[1] == here
    assert hub.sent == []
    second.unlink()
    hub.publish(ID, "repo")
    assert gguf("inspect", f"{ID}:F32", status=1).failed_with("Missing", second.name)


def test_a_gated_file_needs_the_token(gguf, hub, tiny_gguf, monkeypatch):
    hub.publish(ID, extra={"T-F32.gguf": tiny_gguf.read_bytes()}, access="gated")
    assert gguf("inspect", f"{ID}:F32", status=1).failed_with("gated", "not logged in")
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    gguf("inspect", f"{ID}:F32")


def test_damaged_files(gguf, hub, tiny_gguf, monkeypatch):
    whole = tiny_gguf.read_bytes()
    long_key = whole[:24] + struct.pack("<Q", 3 * MIB) + whole[32:]
    files = {"empty": b"", "cut short": whole[:-100], "not a GGUF": b"<html>", "too long": long_key}
    hub.publish(ID, extra={f"T-{n}.gguf": data for n, data in enumerate(files.values())})
    monkeypatch.setattr("ggufkit.sources.hub.header._MOST_BYTES", 2 * MIB)
    for n, cause in enumerate(files):
        assert gguf("inspect", f"{ID}:{n}", status=1).failed_with(f"{ID}/T-{n}.gguf", cause)
    assert max(stop for _, _, stop in hub.ranges) == MIB


def test_an_imatrix_is_downloaded(gguf, hub, llama, tiny_gguf, text_file):
    llama.run("llama-imatrix", "-m", tiny_gguf, "-f", text_file, "-o", "m.gguf", "-c", 64, "--chunks", 2)
    hub.publish(ID, extra={"T-imatrix.gguf": Path("m.gguf").read_bytes()})
    assert described(gguf, f"{ID}:imatrix")[1] == described(gguf, "m.gguf")[1]
    assert hub.downloads(ID) == ["T-imatrix.gguf"]


def test_an_address_with_a_context_in_thousands(gguf, hub, tiny_gguf):
    hub.publish("someone/tiny", extra={"T-F32.gguf": tiny_gguf.read_bytes()})
    address = "https://huggingface.co/someone/tiny/blob/main/T-F32.gguf"
    short, whole, other = (
        gguf("inspect", address, "--ctx", size, "--json").json["summary"]["fit"]
        for size in ("16k", 16384, 16000)
    )
    assert short == whole != other and not hub.sent


def test_a_repository_of_files_is_compared_by_their_headers(gguf, hub, tiny_gguf):
    gguf("quantize", tiny_gguf, "Q4_0,Q8_0", "-o", "repo/")
    hub.publish(ID, "repo", extra={"config.json": b"{}"})
    here, there = (gguf("inspect", place, "--vram", "1GiB", "--json").json for place in ("repo", ID))
    assert [file["fit"] for file in there["files"]] == [file["fit"] for file in here["files"]]
    assert there["best"] == f"{ID}/Tiny-1M-Q8_0.gguf" and hub.downloads(ID) == ["config.json"]


def test_a_checkpoints_presets_need_none_of_its_weights(gguf, hub, tmp_path):
    folder = save_checkpoint(tmp_path / "Tiny", shard_size="2MB")
    hub.publish("someone/Tiny", folder)
    here, there = (gguf("inspect", x, "--vram", "1GiB", "--json").json for x in (folder, "someone/Tiny"))
    assert [file["fit"] for file in there["files"]] == [file["fit"] for file in here["files"]]
    assert not [name for name in hub.downloads("someone/Tiny") if name.endswith(".safetensors")]
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1 and sum(stop - start for _, start, stop in hub.ranges) < 10_000

    shards[0].write_bytes(struct.pack("<Q", 2) + b"[]")
    hub.publish("someone/Tiny", folder)
    assert gguf("inspect", "someone/Tiny", "--vram", "1GiB", status=1).failed_with(shards[0].name, "damaged")
    config = {"config.json": (folder / "config.json").read_bytes()}
    hub.publish("someone/Old", extra=config | {"pytorch_model.bin": b"PK"})
    assert gguf("inspect", "someone/Old", "--vram", "1GiB", status=1).failed_with("hf download someone/Old")
