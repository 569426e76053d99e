"""EmbeddingGemma, ModernBERT and nomic-bert as embedding models: saved forms, windows and refusals."""

import shutil
from functools import partial

import numpy as np
import pytest

import ggufkit
from fixtures.checkpoints import cosines, edit_config, load_reference, run_reference
from fixtures.comparison import FULL, IDS, SLIDING, convert
from fixtures.families.modernbert import save_modernbert
from fixtures.families.nomic_bert import save_nomic_bert
from fixtures.readers import bytes_of, metadata_of, types_of
from fixtures.retrieval import dense_embedding, save_embedding_gemma
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.format.reader import read_model

pytestmark = pytest.mark.slow

SAVERS = {"gemma": save_embedding_gemma, "modernbert": save_modernbert, "nomic": save_nomic_bert}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name) / "model") for name, save in SAVERS.items()}


@pytest.fixture
def own(saved, tmp_path):
    return lambda name: shutil.copytree(saved[name], tmp_path / "model")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"sizes": (256, 256), "sliding_window": 9},
        {"layer_types": [SLIDING] * 2, "sliding_window": 2 * len(IDS) - 2},
        {"layer_types": [FULL] * 2},
    ],
)
def test_embedding_gemma_embeds_as_its_source(fields, llama, tmp_path):
    folder = save_embedding_gemma(tmp_path / "model", **fields)
    file, expected = convert(folder)[0], dense_embedding(folder, IDS)
    [ours], _ = Runner(network_of(read_model(file)), Machine(1)).outputs([IDS, IDS[:20]])
    np.testing.assert_allclose(ours, expected, atol=1e-3 * expected.std())
    with llama.load(file) as model:
        assert cosines(expected, model.embeddings(IDS, pooled=True)) > 0.99999


def test_embedding_gemma_quantizes_and_keeps_its_dense_modules(saved, llama, tmp_path):
    calibration = ggufkit.Calibration(chunk_size=64, chunks=8)
    file = ggufkit.quantize_model(
        saved["gemma"], "Q4_K_M", tmp_path, calibrate=calibration, effort="best"
    ).path
    assert types_of(file)["dense_3.weight"] == "F32"
    with llama.load(file) as model:
        assert cosines(dense_embedding(saved["gemma"], IDS), model.embeddings(IDS, pooled=True)) > 0.97


@pytest.mark.parametrize("period", [1, 2])
def test_modernbert_with_another_period(period, llama, tmp_path):
    folder = save_modernbert(tmp_path / "model", num_hidden_layers=3, global_attn_every_n_layers=period)
    expected = run_reference(load_reference(folder, "embedding"), IDS)
    with llama.load(convert(folder)[0]) as model:
        assert cosines(expected, model.embeddings(IDS)).min() > 0.9999


def test_modernbert_in_the_newer_spelling_gives_the_same_file(own):
    edit_config(folder := own("modernbert"), global_rope_theta=500.0, local_rope_theta=50.0)
    before = convert(folder)[0].read_bytes()
    rope = {FULL: {"rope_theta": 500.0}, SLIDING: {"rope_theta": 50.0, "rope_type": "default"}}
    old = ["global_rope_theta", "local_rope_theta", "global_attn_every_n_layers"]
    edit_config(folder, remove=old, rope_parameters=rope, layer_types=[FULL, SLIDING])
    assert convert(folder)[0].read_bytes() == before


def test_nomic_bert_with_only_its_own_fields_gives_the_same_file(own):
    before = convert(folder := own("nomic"))[0].read_bytes()
    stock = "hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings"
    edit_config(folder, remove=f"{stock} head_dim hidden_act layer_norm_eps rope_parameters".split())
    assert convert(folder)[0].read_bytes() == before
    edit_config(folder, rotary_emb_base=5000, rotary_scaling_factor=2)
    file, said = convert(folder)
    assert (metadata_of(file)["nomic-bert.rope.freq_base"], "dynamic NTK" in said) == (5000, True)


def test_nomic_bert_under_transformers_names_gives_the_same_tensors(saved, tmp_path):
    folder = save_nomic_bert(tmp_path / "model", save_options={"save_original_format": False})
    assert b"q_proj" in (folder / "model.safetensors").read_bytes()
    assert bytes_of(convert(folder)[0]) == bytes_of(convert(saved["nomic"])[0])


@pytest.mark.parametrize("name", ["gemma", "nomic"])
def test_ollama_embeds_as_llama_cpp_does(name, saved, llama, ollama, tmp_path):
    usual = {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}
    file, said = convert(
        save_embedding_gemma(tmp_path / "model", **usual) if name == "gemma" else saved[name]
    )
    texts = ["the river", "The river"]
    theirs = ollama.api("embed", {"model": ollama.create_plain(file), "input": texts})["embeddings"]
    with llama.load(file) as model:
        lower, capital = cosines(
            np.vstack([model.embeddings(model.tokenize(x), True) for x in texts]), theirs
        )
    assert lower > 0.9999
    assert (capital < 0.9999) == ("Ollama" in said)


def edit_dense(**fields):
    return partial(edit_config, file="3_Dense/config.json", **fields)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma", edit_dense(activation_function="torch.nn.modules.activation.Tanh"), "'Tanh'"),
        ("gemma", edit_dense(bias=True), "a bias"),
        ("gemma", edit_dense(out_features=128), "768 to 128"),
        ("gemma", lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "2_Dense has no"),
        ("gemma", partial(edit_config, use_bidirectional_attention=False), "has a Dense module"),
        ("modernbert", partial(edit_config, hidden_activation="silu"), "'silu'"),
        ("modernbert", partial(edit_config, norm_bias=True), "norm_bias"),
        ("modernbert", partial(edit_config, layer_types=[SLIDING, FULL]), "layer_types"),
        ("modernbert", partial(edit_config, rope_scaling={"rope_type": "linear", "factor": 2}), "'linear'"),
        ("nomic", partial(edit_config, moe_every_n_layers=2), "moe_every_n_layers"),
        ("nomic", partial(edit_config, rotary_emb_interleaved=True), "rotary_emb_interleaved"),
        ("nomic", partial(edit_config, n_head=8), "n_head as 8"),
    ],
)
def test_what_llama_cpp_would_embed_differently_is_refused(name, change, cause, own, gguf):
    change(folder := own(name))
    assert gguf("convert", folder, status=1).failed_with(cause)
