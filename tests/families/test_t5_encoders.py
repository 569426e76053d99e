"""T5's relatives beyond the test of every family, and its encoder as pipelines and sentence-T5 ship it."""

import shutil

import pytest
import transformers

import ggufkit
from fixtures.checkpoints import cosines, load_reference, run_reference
from fixtures.comparison import IDS, assert_runs_as, convert
from fixtures.families.bert import save_modules
from fixtures.families.t5 import MT5_BASE, UMT5_XXL_ENCODER, save_encoder, save_flan_t5
from fixtures.readers import bytes_of, metadata_of
from fixtures.tokenizers import read_json, write_json
from ggufkit.format.reader import read_model

TEXT = "The quick brown fox jumps over the river."


def assert_embeds_as_transformers(folder, file, llama):
    with llama.load(file) as model:
        expected = run_reference(load_reference(folder, "embedding"), model.tokenize(TEXT)).mean(0)
    assert cosines(expected, llama.embed(file, TEXT)[0]) > 0.9999


@pytest.mark.slow
def test_a_whole_umt5_with_a_deeper_decoder(llama, tmp_path):
    folder = save_flan_t5(tmp_path / "model", UMT5_XXL_ENCODER, num_decoder_layers=3)
    assert_runs_as(run_reference(load_reference(folder, "encoder-decoder"), IDS), convert(folder)[0], llama)


def test_mt5_saved_again_as_tied_is_not_scaled(tmp_path):
    before = bytes_of(convert(folder := save_flan_t5(tmp_path / "model", MT5_BASE))[0])
    load_reference(folder, "encoder-decoder").save_pretrained(tmp_path / "again")
    shutil.copytree(tmp_path / "again", folder, dirs_exist_ok=True)
    assert read_json(folder / "config.json")["tie_word_embeddings"]
    assert bytes_of(convert(folder)[0]) == before


@pytest.mark.slow
def test_a_pipelines_text_encoder_takes_the_tokenizer_beside_it(gguf, llama, tmp_path):
    folder, beside = save_encoder(tmp_path / "text_encoder_2"), tmp_path / "tokenizer_2"
    beside.mkdir()
    for path in folder.glob("tokenizer*"):
        path.rename(beside / path.name)
    assert_embeds_as_transformers(folder, file := convert(folder)[0], llama)
    assert "cosine 1.0000" in gguf("verify", file, "--source", folder).out


def test_a_pooling_module_takes_the_encoder_of_a_whole_model(llama, tmp_path):
    save_modules(folder := save_flan_t5(tmp_path / "model", MT5_BASE), "mean_tokens")
    file, said = convert(folder)
    assert metadata_of(file)["general.architecture"] == "t5encoder" and "Left out: the decoder" in said
    assert_embeds_as_transformers(folder, file, llama)


def test_the_dense_module_of_sentence_t5_is_refused(gguf, tmp_path):
    save_modules(folder := save_encoder(tmp_path / "model"), "mean_tokens", after=("Dense", "Normalize"))
    write_json(folder / "2_Dense/config.json", {"in_features": 256, "out_features": 256, "bias": False})
    assert gguf("convert", folder, status=1).failed_with("Dense module", "remove it from modules.json")


def test_another_converters_file_is_an_embedding_model(gguf, tmp_path):
    """It has no key that says so."""
    file = convert(save_encoder(tmp_path / "model"))[0]
    gguf(
        "edit",
        file,
        "--remove",
        "t5encoder.pooling_type",
        "--remove",
        "t5encoder.attention.causal",
        "--allow-unchecked",
        "-o",
        "o.gguf",
    )
    assert read_model(tmp_path / "o.gguf").purpose == "embedding"
    calibration = ggufkit.Calibration(chunk_size=64, chunks=2)
    assert ggufkit.quantize_model("o.gguf", "Q4_K_M", "q.gguf", calibrate=calibration).purpose == "embedding"


@pytest.mark.slow
def test_the_encoder_of_flan_t5_small(download, llama, tmp_path):
    whole, folder = download("google/flan-t5-small", "*.json", "model.safetensors"), tmp_path / "encoder"
    transformers.T5EncoderModel.from_pretrained(whole).save_pretrained(folder)
    shutil.copy(f"{whole}/tokenizer.json", folder)
    assert_embeds_as_transformers(folder, ggufkit.convert_model(folder, tmp_path).path, llama)
