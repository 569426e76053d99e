"""Decoders that sentence-transformers has made embedding models."""

import shutil
from functools import partial

import numpy as np
import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import ggufkit
from fixtures.checkpoints import cosines, edit_config, load_reference, run_reference, save_checkpoint
from fixtures.comparison import convert
from fixtures.families import all_cases
from fixtures.families.bert import save_modules
from fixtures.readers import metadata_of, types_of
from fixtures.retrieval import serving
from fixtures.tokenizers import add_tokens, save_byte_level_bpe, write_json
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import family_of_model
from ggufkit.format.reader import read_model

TEXTS = ["The house is big.", "Quantizing a model makes it smaller, and a little less exact."]
LONG_TEXT = " ".join(2 * TEXTS)  # more tokens than any sliding window
ROWS = {"lasttoken": slice(-1, None), "mean_tokens": slice(None)}
# A plain head, a recurrent model, capped logits, a head that llama.cpp needs, and other tensor names.
CASES = {
    "mistral-wide-heads": "lasttoken",
    "qwen3_5_text-hybrid": "lasttoken",
    "gemma3_text-plain": "mean_tokens",
    "gpt_oss-floats": "lasttoken",
    "gpt2-plain": "mean_tokens",
}


def save_closing_tokenizer(folder):
    """As Qwen3-Embedding's, it ends each text with a token that is not its eos_token."""
    size = save_byte_level_bpe(folder)
    add_tokens(folder, "<|embed|>")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|embed|>", special_tokens=[("<|embed|>", size)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return size + 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A bare Qwen3Model, with no head to tie."""
    folder = tmp_path_factory.mktemp("embedding") / "qwen"
    save_checkpoint(folder, "qwen3", tokenizer=save_closing_tokenizer, auto_class="AutoModel", head_dim=64)
    save_modules(folder, "lasttoken")
    return folder


@pytest.fixture
def qwen(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "qwen")


@pytest.fixture(scope="module")
def expected(saved):
    source, tokenizer = load_reference(saved, "embedding"), AutoTokenizer.from_pretrained(saved)
    return np.array([run_reference(source, tokenizer.encode(text))[-1] for text in TEXTS])


def test_the_server_embeds_as_transformers_does(qwen, expected, llama):
    result = ggufkit.convert_model(qwen, qwen.parent, outtype="f32")
    assert result.purpose == "embedding"
    with serving(llama, result.path, "--embeddings") as post:
        answer = post("/v1/embeddings", {"input": TEXTS})
    assert cosines(expected, [row["embedding"] for row in answer["data"]]).min() > 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_it_calibrates_quantizes_and_verifies(effort, qwen, expected, llama, gguf):
    calibration = ggufkit.Calibration(chunk_size=64, chunks=8)
    file = ggufkit.quantize_model(qwen, "Q4_K_M", qwen.parent, calibrate=calibration, effort=effort).path
    assert metadata_of(file)["quantize.imatrix.entries_count"] >= 14
    assert cosines(expected, llama.embed(file, *TEXTS)).min() > 0.95
    if effort == "fast":
        checks = {
            check["name"]: check["status"]
            for check in gguf("verify", file, "--source", qwen, "--json").json["checks"]
        }
        assert checks["embeddings"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(("case", "pooling"), CASES.items())
def test_a_decoder_pools_as_its_checkpoint_asks(case, pooling, llama, tmp_path):
    folder = all_cases()[case](tmp_path / "model")
    save_modules(folder, pooling)
    ids = AutoTokenizer.from_pretrained(folder).encode(LONG_TEXT)
    expected = run_reference(load_reference(folder, "embedding"), ids)[ROWS[pooling]].mean(0, keepdims=True)
    model = read_model(file := convert(folder)[0])
    assert ("output.weight" in model.tensors) == (model.architecture == "gpt-oss")
    family = family_of_model(model)
    [ours] = Runner(family.network(model), Machine(1)).outputs([ids])
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert cosines(expected, llama.embed(file, LONG_TEXT)) > 0.9999


def test_the_newer_spelling_gives_the_same_file(qwen):
    before = convert(qwen)[0].read_bytes()
    kinds = {
        "": "base.modules.transformer.Transformer",
        "1_Pooling": "sentence_transformer.modules.pooling.Pooling",
    }
    write_json(
        qwen / "modules.json",
        [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()],
    )
    write_json(qwen / "1_Pooling/config.json", {"embedding_dimension": 256, "pooling_mode": "lasttoken"})
    assert convert(qwen)[0].read_bytes() == before


def test_a_bare_model_without_modules_can_only_embed(qwen):
    (qwen / "modules.json").unlink()
    file, said = convert(qwen)
    assert (metadata_of(file)["qwen3.pooling_type"], "no output head" in said) == (1, True)
    edit_config(qwen, tie_word_embeddings=True)
    assert read_model(convert(qwen)[0]).purpose == "decoder"


def test_a_reranker_that_llama_cpp_cannot_rank_with_stays_a_decoder(own_llama):
    kinds = ("base.modules.transformer.Transformer", "cross_encoder.modules.logit_score.LogitScore")
    write_json(own_llama / "modules.json", [{"type": f"sentence_transformers.{kind}"} for kind in kinds])
    assert "output.weight" in types_of(convert(own_llama)[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: save_modules(folder, "lasttoken", after=["Dense"]), "has a Dense module"),
        (lambda folder: save_modules(folder, "weightedmean_tokens", "max_tokens"), "pooling"),
        (partial(edit_config, is_causal=False), "bidirectional attention"),
        (
            partial(edit_config, architectures=["Gemma3Model"], use_bidirectional_attention=True),
            "convert_hf_to_gguf.py",
        ),
    ],
)
def test_what_llama_cpp_would_embed_differently_is_refused(change, cause, qwen, gguf):
    change(qwen)
    assert gguf("convert", qwen, status=1).failed_with(cause)
