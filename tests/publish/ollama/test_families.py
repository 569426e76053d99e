"""Every decoder family in Ollama, which runs some in an engine of its own that reads other keys."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ggufkit
from fixtures.checkpoints import cosines, edit_config, load_reference, reference_logits, run_reference
from fixtures.comparison import convert
from fixtures.families import all_cases, cases_of, declared, decoder_families
from fixtures.families.bert import save_modules
from fixtures.readers import metadata_of

# Each letter is one token, whichever pre-tokenizer Ollama's engine has for the family.
TEXT = "".join(np.random.default_rng(1).choice(list("QXZJKVW"), 90))
CLOSE = 0.02  # its KV cache is F16
ONE_TOKEN_WIDER, LACKING, OTHER = map(declared, ("OLLAMA_WIDENS", "OLLAMA_LACKS", "OLLAMA_DIFFERS"))

USUAL = all_cases()
FIRST = {family.architecture: next(iter(cases_of(family).values())) for family in decoder_families()[::-1]}
SAME = FIRST | declared("OLLAMA")


def difference(ollama, model, folder, text):
    """The largest between Ollama's and transformers' 20 highest log-probabilities of the next token."""
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    expected = torch.tensor(reference_logits(folder, ids)[-1]).log_softmax(0).topk(20).values.numpy()
    answer = ollama.generate(model, text, tokens=1)
    assert answer["prompt_eval_count"] == len(ids)
    return np.abs(expected - [top["logprob"] for top in answer["logprobs"][0]["top_logprobs"]]).max()


def widen_window(folder, file):
    """Ollama's own engine attends to one token more than the window."""
    keys = metadata_of(file)
    architecture = keys["general.architecture"]
    if architecture in ONE_TOKEN_WIDER and (window := keys.get(f"{architecture}.attention.sliding_window")):
        edit_config(folder, sliding_window=window + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME)
def test_log_probabilities_match_transformers(name, ollama, tmp_path):
    folder = SAME[name](tmp_path / "model")
    file, said = convert(folder)
    if name in LACKING:
        with pytest.raises(Exception, match=r"load|support"):
            ollama.generate(ollama.create_plain(file), TEXT, tokens=1)
        return
    assert ("Ollama" in said) == (name in declared("OLLAMA_ALWAYS_WARNED"))
    model = ollama.create_plain(file)
    if name in ONE_TOKEN_WIDER:
        window = metadata_of(file)[f"{name}.attention.sliding_window"]
        assert difference(ollama, model, folder, TEXT[:window]) < CLOSE
    widen_window(folder, file)
    assert difference(ollama, model, folder, TEXT) < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER)
def test_what_no_key_can_tell_it_is_warned_of(name, ollama, tmp_path):
    save, cause = OTHER[name]
    file, said = convert(folder := save(tmp_path / "model"))
    assert "Ollama 0.24" in said and cause in said
    widen_window(folder, file)
    assert difference(ollama, ollama.create_plain(file), folder, TEXT) > CLOSE


@pytest.mark.slow
def test_deepseek_v3_matches_with_the_pre_tokenizer_that_is_advised(ollama, tmp_path):
    folder = OTHER["deepseek2"][0](tmp_path / "model")
    file, said = convert(folder, vocabulary=ggufkit.VocabOptions(pre="hunyuan-dense"))
    assert "Ollama" not in said
    assert difference(ollama, ollama.create_plain(file), folder, TEXT) < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pooling", "same"),
    [
        ("qwen3-plain", "mean_tokens", True),
        ("llama-llama3", "lasttoken", True),
        ("llama-llama3", "mean_tokens", False),
    ],
)
def test_a_decoder_embeds_as_transformers_does_or_is_warned_of(name, pooling, same, ollama, tmp_path):
    save_modules(folder := USUAL[name](tmp_path / "model"), pooling)
    states = run_reference(
        load_reference(folder, "embedding"), AutoTokenizer.from_pretrained(folder).encode(TEXT)
    )
    file, said = convert(folder)
    [embedding] = ollama.api("embed", {"model": ollama.create_plain(file), "input": TEXT})["embeddings"]
    cosine = cosines(states[-1] if pooling == "lasttoken" else states.mean(0), embedding)
    assert (cosine > 0.9999, "Ollama" not in said) == (same, same)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "same"), [("roberta-masked", True), ("umt5-encoder", False)])
def test_an_encoder_embeds_as_transformers_does_or_is_said_not_to_run(name, same, ollama, llama, tmp_path):
    file, said = convert(folder := USUAL[name](tmp_path / "model"))
    with llama.load(file, vocab_only=True) as model:
        states = run_reference(load_reference(folder, "embedding"), model.tokenize(text := "The quick fox."))
    [embedding] = ollama.api("embed", {"model": ollama.create_plain(file), "input": text})["embeddings"]
    assert (cosines(states.mean(0), embedding) > 0.9999, "Ollama" not in said) == (same, same)
