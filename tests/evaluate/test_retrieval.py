"""`gguf eval` on embedding models and rerankers, against transformers and llama.cpp."""

import json

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import cosines, edit_weights
from fixtures.comparison import convert
from fixtures.families.bert import save_bert
from fixtures.retrieval import save_bert_reranker, served_scores, source_logits
from fixtures.tokenizers import ENGLISH
from ggufkit.corpus.pairs import cut_pairs
from ggufkit.corpus.texts import Text
from ggufkit.format.reader import read_model
from ggufkit.runtime.progress import Reporter

pytestmark = pytest.mark.slow

DOCUMENTS = ENGLISH.splitlines()[:5]
QUERY = "what jumps over the dog"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_bert_reranker(tmp_path_factory.mktemp("reranker") / "model")
    edit_weights(folder, lambda tensors: tensors["bert.embeddings.token_type_embeddings.weight"][1].mul_(8))
    return folder, convert(folder)[0]


def test_a_reranker_is_scored_against_its_source_with_segment_types(reranker, gguf, llama, tmp_path):
    folder, exact = reranker
    small = ggufkit.quantize_model(exact, "Q4_0", tmp_path / "small.gguf").path
    records = (json.dumps({"query": QUERY, "document": document}) for document in DOCUMENTS)
    (tmp_path / "pairs.jsonl").write_text("\n".join(records))
    command = "eval", exact, small, "--reference", folder, "-f", "pairs.jsonl"
    result = gguf(*command, "--json").json

    true, plain = (source_logits(folder, QUERY, DOCUMENTS, segments=on)[:, 0] for on in (True, False))
    agreement = ((true[:, None] > true) & (plain[:, None] > plain)).sum() / 10
    assert agreement < 1
    first, second = result["files"]
    assert result["agreement_without_segments"] == first["rank_agreement"] == pytest.approx(agreement)
    assert first["score_error"] < 1e-5
    assert second["chunk_errors"] == pytest.approx([second["score_error"]])  # there is one query
    served = served_scores(llama, small, QUERY, DOCUMENTS)
    assert second["score_error"] == pytest.approx(np.abs(served - plain).mean(), rel=0.25)
    assert (result["metric"], result["chunks"], first["divergence"]) == ("rank agreement", 5, None)
    assert f"{agreement:.1%}" in gguf(*command, "--plot", "plot.svg").out
    assert (
        gguf("eval", exact, "--reference", exact, "--chunks", 1, "--json").json["files"][0]["rank_agreement"]
        == 1
    )


def test_pairs_fit_the_model_and_are_joined_as_in_the_server(reranker, llama):
    model, text = read_model(reranker[1]), Text("text", [3 * ENGLISH, "word", "x" * 3000])
    pairs = [pair for [pair] in cut_pairs([text], model, Reporter(), size=160)]
    assert 120 < max(len(pair.ids) for pair in pairs) <= 160
    assert pairs[0].query == pairs[1].query and pairs[0].query in " ".join(pairs[0].document.split())
    with llama.load(reranker[1], vocab_only=True) as loaded:
        for pair in pairs[:6]:
            assert list(pair.ids) == loaded.tokenize(pair.query) + loaded.tokenize(pair.document)[1:]


def test_an_embedding_model_is_scored_by_cosine(gguf, llama, tmp_path):
    folder = save_bert(tmp_path / "model", "mean_tokens")
    exact, small = convert(folder)[0], ggufkit.quantize_model(folder, "Q4_0", tmp_path / "small.gguf").path
    (tmp_path / "text.txt").write_text(text := " ".join(DOCUMENTS[:3]))
    command = "eval", exact, small, "--reference", folder, "-f", "text.txt"
    first, second = gguf(*command, "--json").json["files"]
    embeddings = []
    for file in (exact, small):
        with llama.load(file) as model:
            embeddings.append(model.embeddings(model.tokenize(text), pooled=True))
    assert first["cosine"] == pytest.approx(1)
    assert 1 - second["cosine"] == pytest.approx(1 - cosines(*embeddings)[0], rel=0.1)
    assert f"{second['cosine']:.6f}" in gguf(*command).out
