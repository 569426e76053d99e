"""Datasets on a stand-in for the Hub."""

import base64
import io
import json
import random
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from huggingface_hub import constants
from PIL import Image
from pyarrow import parquet

from fixtures.data_hub import DataHub
from ggufkit.corpus.image_samples import read_image_samples
from ggufkit.corpus.texts import read_texts
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter

CARD = b"""---
configs:
- config_name: en
  data_files: [{split: train_sft, path: en/a.jsonl}, {split: test_sft, path: en/b.jsonl}]
- config_name: ko
  data_files: [{split: train, path: ko/a.jsonl}]
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def columns(*texts):
    parquet.write_table(pa.table({"text": texts}), file := io.BytesIO(), compression="none")
    return file.getvalue()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = DataHub()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    for module, name, value in (
        (constants, "ENDPOINT", server.endpoint),
        (
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        ),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (datasets.config, "HF_ENDPOINT", server.endpoint),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
    ):
        monkeypatch.setattr(module, name, value)
    yield server
    server.close()


def test_shards_and_splits(hub, samples, capfd):
    hub.repositories["acme/talk"] = {
        "data/train-00000-of-00002.parquet": columns("one"),
        "data/train-00001-of-00002.parquet": columns("two"),
        "data/test-00000-of-00001.parquet": columns("held back"),
    }
    assert samples("https://huggingface.co/datasets/acme/talk") == ["one", "two"]
    assert samples.name == "acme/talk"
    assert samples("acme/talk:test") == ["held back"] and samples.name == "acme/talk:test"
    assert capfd.readouterr() == ("", "")


def test_configs(hub, samples):
    files = {f"{name}.jsonl": lines(name) for name in ("en/a", "en/b", "ko/a")}
    hub.repositories["acme/many"] = files | {"README.md": CARD}
    assert samples("acme/many:en") == ["en/a"]
    assert samples("acme/many:en:test_sft") == ["en/b"]
    for source, cause in (
        ("acme/many", "has the configs en, ko"),
        ("acme/many:fr:train", "none named fr"),
        ("acme/many:ko:test", "no split named test"),
        ("acme/none", "acme/none is not found"),
    ):
        with pytest.raises(GgufkitError, match=cause):
            samples(source)


def test_other_formats_are_left_to_datasets(hub, samples):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", lines("packed"))
    hub.repositories["acme/packed"] = {"train.zip": file.getvalue()}
    assert samples("acme/packed") == ["packed"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "write"), [("train.parquet", columns), ("train.jsonl", lines)])
def test_only_the_start_is_downloaded(hub, name, write):
    generator = random.Random(0)
    hub.repositories["acme/large"] = {name: write(*(generator.randbytes(500).hex() for _ in range(24_000)))}
    [text] = read_texts(["acme/large"], (), Reporter(), None, tokens=32 * 512)
    assert next(iter(text.samples)) == random.Random(0).randbytes(500).hex()
    assert hub.sent < 6e6


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, samples):
    Path("data").mkdir()
    for given in ("data/trian", "dat/train.jsonl.gz", "./a/b", "a/b/c", "a/b/", "notes", Path("acme/talk")):
        with pytest.raises(GgufkitError, match="No such file"):
            samples(given)
    assert hub.requests == []


@pytest.mark.parametrize("streamed", [False, True])
def test_records_may_hold_images_but_not_name_local_files(hub, tmp_path, streamed):
    Image.new("RGB", (3, 2)).save(private := tmp_path / "private.png")
    Image.new("RGB", (2, 3)).save(held := io.BytesIO(), "PNG")
    images = [str(private), "data:image/png;base64," + base64.b64encode(held.getvalue()).decode()]
    rows = "".join(json.dumps({"text": "a", "image": image}) + "\n" for image in images).encode()
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:  # which only `datasets` reads
        zipped.writestr("train.jsonl", rows)
    features = b"[{name: text, dtype: string}, {name: image, dtype: image}]"
    card = {"README.md": b"---\ndataset_info:\n  features: " + features + b"\n---\n"}
    hub.repositories["acme/seen"] = card | (
        {"train.zip": archive.getvalue()} if streamed else {"train.jsonl": rows}
    )
    reporter = Reporter((events := []).append)
    [sample] = read_image_samples([], read_texts(["acme/seen"], (), reporter, None), reporter)
    assert (sample.pictures[0].size, sample.pictures[0].path) == ((2, 3), None)
    assert "1 record of acme/seen are left out, because data from the Hub may not name" in events[-1].text
