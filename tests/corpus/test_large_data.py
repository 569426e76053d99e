"""What is read and held follows the chunks that are used."""

import gzip
import json
import tracemalloc
from itertools import count

import pytest

import ggufkit
from ggufkit import Calibration
from ggufkit.corpus import texts
from ggufkit.format.reader import read_model
from ggufkit.pipeline.calibration import open_corpus, tokenize_corpus
from ggufkit.runtime.progress import Reporter

RECORD = json.dumps({"prompt": "Is it raining? " * 30, "completion": "Not yet. " * 30})
# A start, and what is repeated after it.
KINDS = {
    "chinese.txt": ("", "今天天气很好所以我们去公园散步"),
    "digits.txt": ("", "0123456789"),
    "a.jsonl": ("", RECORD + "\n"),
    "a.jsonl.gz": ("", RECORD + "\n"),
    "array.json": ("[", RECORD + ","),
    "a.csv": ("text\n", "It is not raining yet. " * 20 + "\n"),
}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return read_model(tiny_gguf)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_large_file_costs_what_a_small_one_does(model, tmp_path, name):
    (start, unit), path, results = KINDS[name], tmp_path / name, []
    for size in (500_000, 12_000_000):
        # Whoever reads to the end meets a byte that no encoding has.
        data = (start + unit * (size // len(unit.encode()))).encode() + b"\xff\xff"
        path.write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        tracemalloc.start()
        corpus = open_corpus(Calibration(files=[path], chunks=4), Reporter())
        chunks = tokenize_corpus(corpus, model, Reporter()).chunks
        results.append((chunks, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    (few, least), (many, peak) = results
    assert len(few) == 4 and many == few and peak < least + 1_000_000


def test_a_generator_need_not_end_and_serves_twice(model):
    options = Calibration(strings=(f"Line {number}. " * 20 for number in count()), chunks=3)
    first, second = (
        tokenize_corpus(open_corpus(options, Reporter()), model, Reporter()).chunks for _ in range(2)
    )
    assert len(first) == 3 and first == second


def test_a_text_that_is_used_whole_is_checked_before_the_model_is_opened(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text((RECORD + "\n") * 1000 + "{broken")
    with pytest.raises(ggufkit.GgufkitError, match="line 1001"):
        ggufkit.compute_imatrix(tmp_path / "no model", calibration=Calibration(files=[path]))
    monkeypatch.setattr(texts, "MAX_READ_AHEAD", 1000)
    events = []
    open_corpus(Calibration(files=[path]), Reporter(events.append))
    assert events[0].warning and "all of it will be used" in events[0].text
