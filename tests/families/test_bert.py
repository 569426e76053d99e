"""Embedding models beyond the test of every family: pooling, saved forms, refusals, and the real MiniLM."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ggufkit
from fixtures.checkpoints import cosines, edit_config, edit_weights, load_reference, run_reference
from fixtures.families.bert import save_bert, save_modules
from fixtures.readers import bytes_of, imatrix_difference, metadata_of
from fixtures.tokenizers import write_json

IDS = list(range(5, 40))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert") / "bert", auto_class="AutoModelForPreTraining")


@pytest.fixture
def bert(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "bert")


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}, slice(None)),
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, slice(-1, None)),
        ({"pooling_mode": "cls"}, slice(1)),
    ],
)
def test_llama_cpp_pools_as_the_checkpoint_asks(bert, llama, tmp_path, config, rows):
    write_json(bert / "1_Pooling/config.json", config)
    expected = run_reference(load_reference(bert, "embedding"), IDS)[rows].mean(0)
    with llama.load(ggufkit.convert_model(bert, tmp_path).path) as model:
        assert cosines(expected, model.embeddings(IDS, pooled=True)) > 0.9999


def test_notes_say_what_is_left_out_and_assumed(bert, gguf):
    (bert / "modules.json").unlink()
    done = gguf("convert", bert, "-o", "out.gguf")
    assert metadata_of("out.gguf")["bert.pooling_type"] == 1
    for phrase in ("masked-language-model head", "next-sentence head", "pooler", "mean of the tokens"):
        assert phrase in done.err


def test_old_names_and_buffers_give_the_same_tensors(bert, tmp_path):
    before = bytes_of(ggufkit.convert_model(bert, tmp_path / "new.gguf").path)

    def make_old(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(160)[None]

    edit_weights(bert, make_old)
    edit_config(bert, remove=["architectures", "layer_norm_eps", "type_vocab_size", "hidden_act"])
    assert bytes_of(ggufkit.convert_model(bert, tmp_path / "old.gguf").path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: save_modules(folder, "mean_tokens", after=["Dense"]), "has a Dense module"),
        (lambda folder: save_modules(folder, "max_tokens"), "asks for max pooling"),
        (lambda folder: save_modules(folder, "cls_token", "mean_tokens"), "cls and mean pooling"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "1_Pooling"),
        (lambda folder: write_json(folder / "modules.json", {}), "not a list of modules"),
        (lambda folder: edit_config(folder, hidden_act="relu"), "'relu'"),
        (lambda folder: edit_config(folder, position_embedding_type="relative_key"), "relative_key"),
        (lambda folder: edit_config(folder, is_decoder=True), "is_decoder"),
        (lambda folder: edit_config(folder, max_position_embeddings=128), "position_embeddings.weight"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(bert, gguf, change, cause):
    change(bert)
    assert gguf("convert", bert, status=1).failed_with(cause)


def test_a_mean_without_the_prompt_is_warned_of(bert, gguf):
    write_json(bert / "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False})
    done = gguf("convert", bert)
    assert "texts with a prompt will differ" in done.err


def test_plain_calibration_keeps_within_the_positions(bert, gguf):
    result = gguf("imatrix", bert, "--chunks", 2, "--json").json
    assert (result["chunks"], result["chunk_size"]) == (2, 160)


def test_imatrix_is_near_that_of_llama_imatrix(bert, llama, text_file, tmp_path):
    """It runs on WordPiece models, but leaves [SEP] out of its chunks."""
    file, theirs = ggufkit.convert_model(bert, tmp_path, outtype="f32").path, tmp_path / "theirs.gguf"
    llama.run(
        "llama-imatrix", "-m", file, "-f", text_file, "-o", theirs, "-c", 128, "--chunks", 3, "--no-ppl"
    )
    calibration = ggufkit.Calibration(files=[text_file], chunk_size=128, chunks=3)
    ours = ggufkit.compute_imatrix(file, tmp_path / "ours.gguf", calibration=calibration)
    assert imatrix_difference(ours.path, theirs) < 0.02


def test_chunks_need_room_for_text(bert, gguf):
    assert gguf("imatrix", bert, "-c", 2, status=2).failed_with("no room for text")


@pytest.mark.slow
def test_minilm_embeds_as_its_source(download, llama, tmp_path):
    folder = download("sentence-transformers/all-MiniLM-L6-v2", "*.json", "model.safetensors")
    texts = ["The house is big.", "Quantizing a model makes it smaller, and a little less exact."]
    source, tokenizer = load_reference(folder, "embedding"), AutoTokenizer.from_pretrained(folder)
    expected = np.array([run_reference(source, tokenizer.encode(text)).mean(0) for text in texts])
    half = ggufkit.convert_model(folder, tmp_path).path
    assert cosines(expected, llama.embed(half, *texts)).min() > 0.9999
    small = ggufkit.quantize_model(folder, "Q4_K_M", tmp_path, calibrate=ggufkit.Calibration(chunks=2)).path
    assert cosines(expected, llama.embed(small, *texts)).min() > 0.98


@pytest.mark.slow
def test_an_adapters_own_pooling_wins(gguf, bert, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    adapter = tmp_path / "adapter"
    get_peft_model(AutoModel.from_pretrained(bert), LoraConfig(target_modules=["query"])).save_pretrained(
        adapter
    )
    save_modules(bert, "cls_token")
    save_modules(adapter, "lasttoken")
    gguf("convert", adapter, "-o", "out.gguf")
    assert metadata_of("out.gguf")["bert.pooling_type"] == 3


@pytest.mark.slow
def test_granite_embedding_is_a_roberta_that_embeds_as_its_source(download, llama, tmp_path):
    folder = download("ibm-granite/granite-embedding-30m-english", "*.json", "model.safetensors")
    text = "A river carries sand to the sea, and it's 1,200 km long."
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    expected = run_reference(load_reference(folder, "embedding"), ids)[0]
    assert cosines(expected, llama.embed(ggufkit.convert_model(folder, tmp_path).path, text)[0]) > 0.9999
