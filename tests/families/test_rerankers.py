"""Rerankers in llama-server against transformers: their heads, their pairs, and how they are recognised."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

import ggufkit
from fixtures.checkpoints import edit_config, edit_weights
from fixtures.comparison import convert
from fixtures.families.bert import save_modules
from fixtures.readers import metadata_of, types_of
from fixtures.retrieval import (
    CLASSIFIER,
    DOCUMENTS,
    QUERY,
    RERANKERS,
    qwen3_prompt,
    save_bert_reranker,
    save_qwen3,
    served_scores,
    source_logits,
    yes_probability,
)
from fixtures.tokenizers import edit_tokenizer, read_json, write_json
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.families.bert import with_segments
from ggufkit.format.reader import read_model
from ggufkit.vocab.llama_cpp.pairs import encode_pair
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer as FileTokenizer

pytestmark = pytest.mark.slow

assert_close = partial(np.testing.assert_allclose, atol=5e-3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name) / "model") for name, save in RERANKERS.items()}


@pytest.fixture
def own(saved, tmp_path):
    return lambda name, folder="model": shutil.copytree(saved[name], tmp_path / folder)


def our_logits(model):
    tokenizer = FileTokenizer(model.metadata)
    chunks = [encode_pair(tokenizer, QUERY, document) for document in DOCUMENTS]
    return np.concatenate(Runner(network_of(model), Machine(1)).outputs(chunks))


def expected_scores(name, folder):
    return yes_probability(folder) if name == "qwen3" else source_logits(folder)[:, 0]


@pytest.mark.parametrize("name", RERANKERS)
def test_the_server_and_our_engine_score_as_transformers(name, saved, llama):
    file, said = convert(saved[name])
    expected, model = expected_scores(name, saved[name]), read_model(file)
    assert np.ptp(expected) > 0.02
    assert_close(served_scores(llama, file), expected)
    ours = our_logits(model)[:, 0]
    assert_close(torch.tensor(ours).sigmoid() if name == "qwen3" else ours, expected)
    assert (model.purpose, "segment type" in said) == ("reranker", name == "bert")


def test_our_engine_can_run_bert_with_its_segment_types(saved):
    expected = source_logits(saved["bert"], segments=True)
    assert np.abs(expected - source_logits(saved["bert"])).max() > 0.05
    assert_close(our_logits(with_segments(read_model(convert(saved["bert"])[0]))), expected)


@pytest.mark.parametrize(
    ("name", "effort"), [("bert", "best"), ("xlm-roberta", "fast"), ("modernbert", "best"), ("qwen3", "best")]
)
def test_it_calibrates_and_quantizes(name, effort, saved, llama, tmp_path):
    calibration = ggufkit.Calibration(chunk_size=64, chunks=12)
    made = ggufkit.quantize_model(saved[name], "Q4_K_M", tmp_path, calibrate=calibration, effort=effort)
    types = types_of(made.path)
    assert "Q4_K" in types.values() and types["cls.output.weight"] == "F32"
    assert effort == "fast" or made.check.metric == "score error"
    np.testing.assert_allclose(served_scores(llama, made.path), expected_scores(name, saved[name]), atol=0.3)


@pytest.mark.parametrize(("labels", "sign"), [(None, 1), (["relevant", "irrelevant"], -1)])
def test_two_labels_give_the_log_odds_of_relevance(labels, sign, llama, tmp_path):
    folder = save_bert_reranker(
        tmp_path / "model", 2, **{"id2label": dict(enumerate(labels))} if labels else {}
    )
    logits = source_logits(folder)
    assert_close(served_scores(llama, convert(folder)[0]), sign * (logits[:, 1] - logits[:, 0]))


def test_more_labels_are_all_kept(llama, tmp_path):
    labels = ["contradiction", "entailment", "neutral"]
    folder = save_bert_reranker(tmp_path / "model", 3, id2label=dict(enumerate(labels)))
    (file, said), logits = convert(folder), source_logits(folder)
    assert metadata_of(file)["bert.classifier.output_labels"] == labels
    assert "that of the first, 'contradiction'" in said
    assert_close(served_scores(llama, file), logits[:, 0])
    assert_close(our_logits(read_model(file)), logits)


def test_bert_with_only_vocab_txt_and_a_stray_eos_id(own, saved, llama):
    folder = own("bert")
    (folder / "vocab.txt").write_text(
        "\n".join(read_json(folder / "tokenizer.json")["model"]["vocab"]), "utf-8"
    )
    (folder / "tokenizer.json").unlink()
    edit_config(folder, eos_token_id=9)
    file, said = convert(folder)
    assert "segment type" in said
    assert_close(served_scores(llama, file), source_logits(saved["bert"])[:, 0])


def test_a_pair_that_no_keys_state_gets_a_template(own, llama):
    folder = own("bert")
    pair = "[CLS] $A [SEP] [MASK] [CLS] $B [SEP]"
    special = [("[CLS]", 2), ("[SEP]", 3), ("[MASK]", 4)]
    edit_tokenizer(folder, post_processor=processors.TemplateProcessing("[CLS] $A [SEP]", pair, special))
    settings = {"prompts": {"query": "question: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings)
    file, said = convert(folder)
    assert "segment type" not in said
    assert_close(served_scores(llama, file), source_logits(folder, f"question: {QUERY}")[:, 0])


@pytest.mark.parametrize("labels", [1, 2])
def test_qwen3_as_a_classifier_gives_a_probability(labels, llama, tmp_path):
    folder = save_qwen3(tmp_path / "model", auto_class=CLASSIFIER, num_labels=labels)
    (file, said), logits = convert(folder), torch.tensor(source_logits(folder, prompt=qwen3_prompt))
    assert "gets Qwen3-Reranker's prompt" in said
    assert_close(
        served_scores(llama, file), logits.softmax(-1)[:, 1] if labels == 2 else logits.sigmoid()[:, 0]
    )


def save_logit_score(folder, true, false):
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.modules.LogitScore"}
    modules = [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": true, "false_token_id": false})


def test_qwen3_as_sentence_transformers_saves_it(llama, tmp_path):
    """With an untied head, other tokens than yes and no, and a prompt of its own."""
    folder = save_qwen3(tmp_path / "model")
    save_logit_score(folder, *map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, "10"))
    settings = {"prompts": {"web": "Find answers"}, "default_prompt_name": "web"}
    write_json(folder / "config_sentence_transformers.json", settings)
    content = '{{{{ messages | selectattr("role", "eq", "{}") | map(attribute="content") | first }}}}'.format
    template = qwen3_prompt(content("query"), content("document"), content("system"))
    (folder / "chat_template.jinja").write_text(template.replace("Document>", "Text>") + "\n")
    file, _ = convert(folder)

    def prompt(query, document):
        return qwen3_prompt(query, document, "Find answers").replace("Document>", "Text>")

    assert "output.weight" not in types_of(file)
    assert_close(served_scores(llama, file), yes_probability(folder, prompt, "10"))


@pytest.mark.parametrize(
    ("folder", "card", "purpose"),
    [
        ("Qwen3-Reranker-0.6B", "", "reranker"),
        ("model", "# Qwen3-Reranker-4B\n", "reranker"),
        (
            "model",
            "---\npipeline_tag: text-ranking\nbase_model:\n- Qwen/Qwen3-Reranker-4B\n---\n```",
            "reranker",
        ),
        ("reranker-tests", "---\npipeline_tag: text-generation\n---\n# Chat\n## Qwen3-Reranker\n", "decoder"),
        (
            "model",
            "---\npipeline_tag: text-ranking\n---\n```\nprompt = 'Sort these passages'\n```",
            "decoder",
        ),
    ],
)
def test_only_its_own_evidence_makes_qwen3_a_reranker(folder, card, purpose, own):
    model = own("qwen3", folder)
    (model / "README.md").write_text(card)
    assert read_model(convert(model)[0]).purpose == purpose


def test_a_pooling_makes_an_embedding_model_of_a_classifier(own):
    save_modules(folder := own("bert"), "mean_tokens")
    file, said = convert(folder)
    assert (read_model(file).purpose, "Left out: the classifier" in said) == ("embedding", True)


def test_a_new_vocabulary_keeps_the_separators(saved, gguf, llama):
    gguf("edit", convert(saved["bert"])[0], "--vocab-from", saved["bert"], "-o", "edited.gguf")
    assert_close(served_scores(llama, "edited.gguf"), source_logits(saved["bert"])[:, 0])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("modernbert", partial(edit_config, classifier_pooling="cls"), "classifier_pooling 'cls'"),
        ("modernbert", partial(edit_config, classifier_bias=True), "classifier_bias"),
        ("modernbert", partial(edit_config, classifier_activation="silu"), "'silu'"),
        ("bert", partial(edit_config, id2label={0: "a", 1: "b", 2: "c"}), "gives 3 labels"),
        (
            "bert",
            partial(edit_weights, change=lambda t: t.pop("bert.pooler.dense.weight")),
            "pooler.dense.weight",
        ),
        ("bert", partial(edit_config, architectures=["BertForTokenClassification"]), "not supported"),
        ("qwen3", partial(save_logit_score, true=10**6, false=3), "token 1000000"),
    ],
)
def test_what_llama_cpp_would_score_differently_is_refused(name, change, cause, own, gguf):
    change(folder := own(name))
    assert gguf("convert", folder, status=1).failed_with(cause)


def test_ms_marco_scores_as_its_source_without_segment_types(download, llama, tmp_path):
    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2", "*.json", "model.safetensors")
    scores = served_scores(llama, ggufkit.convert_model(folder, tmp_path, outtype="f32").path)
    np.testing.assert_allclose(scores, source_logits(folder)[:, 0], atol=0.05)
