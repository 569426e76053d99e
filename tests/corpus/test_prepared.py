"""Which chunks a run gets."""

import json

import datasets
import pytest

import ggufkit
from ggufkit import Calibration
from ggufkit.corpus.shipped import EVALUATION_NAME, NAME, evaluation_text
from ggufkit.format.reader import read_model
from ggufkit.pipeline.calibration import open_corpus, tokenize_corpus
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return read_model(tiny_gguf)


@pytest.mark.slow
def test_best_effort_takes_more_of_the_shipped_text(model):
    corpus = open_corpus(Calibration(), Reporter())
    default = tokenize_corpus(corpus, model, Reporter())
    best = tokenize_corpus(corpus, model, Reporter(), best_effort=True)
    assert default.description == "20 chunks of 512 tokens from the shipped text"
    assert default.datasets == (NAME,)
    assert len(best.chunks) == 256 and best.chunks[:20] == default.chunks
    assert tokenize_corpus(corpus, model, Reporter(), measures=True).chunks == best.chunks[:32]
    five = open_corpus(Calibration(chunks=5), Reporter())
    limited = tokenize_corpus(five, model, Reporter(), best_effort=True)
    assert limited.chunks == default.chunks[:5]


def test_evaluation_takes_all_of_its_own_text(model):
    prepared = tokenize_corpus(open_corpus(Calibration(), Reporter(), for_evaluation=True), model, Reporter())
    ids = Tokenizer(model.metadata).encode(evaluation_text())
    assert prepared.chunks == [ids[at : at + 512] for at in range(0, len(ids) - 511, 512)]
    assert prepared.datasets == (EVALUATION_NAME,)


def test_a_short_conversation_is_rendered_and_warned_of_in_evaluations_words(model, tmp_path):
    (path := tmp_path / "chat.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    )
    events = []
    corpus = open_corpus(Calibration(files=[path]), Reporter(events.append), for_evaluation=True)
    [chunk] = tokenize_corpus(corpus, model, Reporter(events.append)).chunks
    assert "".join(map(Tokenizer(model.metadata).text, chunk)) == "<|im_start|>user\nHi<|im_end|>\n"
    assert ["dependable measurement" in event.text for event in events] == [True]


@pytest.mark.slow
def test_conversations_from_python_are_taken_wherever_text_is(model, tiny_gguf, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}] for text in "ab"]
    records = [{"messages": chat} for chat in chats]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = datasets.Dataset.from_list(records)

    def chunks(options):
        return tokenize_corpus(open_corpus(options, Reporter()), model, Reporter()).chunks

    expected = chunks(Calibration(files=[path]))
    for given in (chats, records, data, data.to_iterable_dataset(), data["messages"], data[:]):
        ways = Calibration(strings=given), Calibration(files=[given]), Calibration(files=given)
        assert [chunks(way) for way in (*ways, Calibration.of(given))] == [expected] * 4
    assert chunks(Calibration(strings=chats[0] + chats[1])) == expected
    scores = [
        ggufkit.evaluate_files([tiny_gguf], tiny_gguf, **text, on_event=print).reference_perplexity
        for text in ({"texts": [path]}, {"strings": data}, {"texts": [data]})
    ]
    assert len(set(scores)) == 1
