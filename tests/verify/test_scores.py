"""`gguf verify` on rerankers, and on the embedding models whose checkpoints need more than AutoModel."""

import shutil

import pytest

import ggufkit
from fixtures.checkpoints import edit_config, edit_weights
from fixtures.comparison import convert
from fixtures.families.nomic_bert import save_nomic_bert
from fixtures.retrieval import RERANKERS, save_embedding_gemma

pytestmark = pytest.mark.slow


def checks_of(file, source):
    return {check.name: check for check in ggufkit.verify_file(file, source=source).checks}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = RERANKERS["bert"](tmp_path_factory.mktemp("bert") / "model")
    return folder, convert(folder)[0]


def test_a_quantized_qwen3_reranker_passes(llama, tmp_path):
    folder = RERANKERS["qwen3"](tmp_path / "model")
    checks = checks_of(ggufkit.quantize_model(folder, "Q8_0", tmp_path).path, folder)
    assert "failed" not in {check.status for check in checks.values()}
    assert checks["scores"].status == checks["llama.cpp loads and runs"].status == "passed"
    assert "--reranking" in checks["llama.cpp loads and runs"].detail


def test_lost_segment_types_are_a_warning(bert, llama):
    folder, file = bert
    checks = checks_of(file, folder)
    assert (checks["scores"].status, checks["llama.cpp loads and runs"].status) == ("warning", "passed")
    assert "second segment type" in checks["scores"].detail


def test_other_separators_and_another_head_fail(bert, gguf, tmp_path):
    folder, file = bert
    gguf("edit", file, "--set", "tokenizer.ggml.add_sep_token=true", "-o", "doubled.gguf")
    doubled = checks_of("doubled.gguf", folder)["scores"]
    assert (doubled.status, "would not join" in doubled.detail) == ("failed", True)
    other = shutil.copytree(folder, tmp_path / "other")
    edit_weights(other, lambda tensors: tensors["classifier.weight"].mul_(1.2))
    assert checks_of(file, other)["scores"].status == "failed"


def test_a_file_without_the_dense_modules_fails(tmp_path):
    folder = save_embedding_gemma(tmp_path / "model")
    assert checks_of(convert(folder)[0], folder)["embeddings"].status == "passed"
    bare = shutil.copytree(folder, tmp_path / "bare")
    (bare / "modules.json").unlink()
    file, said = convert(bare)
    assert "wrong without them" in said
    assert "Dense modules are not the source's" in checks_of(file, folder)["embeddings"].detail


def test_nomic_bert_with_only_its_own_fields(tmp_path):
    folder = save_nomic_bert(tmp_path / "model")
    stock = "hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim rope_parameters"
    edit_config(folder, remove=stock.split(), rotary_emb_base=300)
    assert checks_of(convert(folder)[0], folder)["embeddings"].status == "passed"
