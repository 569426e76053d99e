"""Every decoder family in Ollama, which runs some in an engine of its own that reads other keys."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from fixtures.checkpoints import cosines, edit_config, load_reference, reference_logits, run_reference
from fixtures.comparison import FULL, NARROW, STRETCHED, convert
from fixtures.families import all_cases, case
from fixtures.families.bert import save_modules
from fixtures.families.gemma import GEMMA3
from fixtures.families.gpt_oss import save_gpt_oss
from fixtures.families.ministral import YARN
from fixtures.readers import metadata_of
from ggufkit.families import all_families

# Each letter is one token, whichever pre-tokenizer Ollama's engine has for the family.
TEXT = "".join(np.random.default_rng(1).choice(list("QXZJKVW"), 90))
CLOSE = 0.02  # its KV cache is F16
ONE_TOKEN_WIDER = ("gemma3", "gemma4", "gpt-oss")

USUAL = all_cases()
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
PLAIN_YARN = {key: value for key, value in YARN.items() if "mscale" not in key}
SIX_LAYERS = NARROW | GEMMA3 | {"num_hidden_layers": 6, "layer_types": None}
SAME = {
    "llama": USUAL["llama-llama3"],
    "qwen2": USUAL["qwen2-yarn"],
    "gemma2": USUAL["gemma2-plain"],
    "phi3": USUAL["phi3-long-partial"],
    "exaone4": USUAL["exaone4-plain"],
    "gpt2": partial(USUAL["gpt2-plain"], seed=1),
    "mistral3": case("ministral3", **NARROW, rope_parameters=YARN | {"mscale_all_dim": 1.0}),
    "mistral3-usual-factor": case("ministral3", **NARROW, rope_parameters=PLAIN_YARN),
    "qwen3": case("qwen3", **NARROW, rope_parameters=LINEAR),
    "qwen3moe": USUAL["qwen3_moe-plain"],
    "qwen2vl": USUAL["qwen2_vl-qwen2.5"],
    "qwen3vl": USUAL["qwen3_vl-deepstack"],
    "qwen3vlmoe": USUAL["qwen3_vl_moe-deepstack"],
    "qwen35": USUAL["qwen3_5_text-hybrid"],
    "qwen35moe": USUAL["qwen3_5_moe_text-hybrid"],
    "gemma3": case("gemma3_text", **SIX_LAYERS),
    "gemma3-no-window": case("gemma3_text", **NARROW, layer_types=[FULL] * 2),
    "gemma4": USUAL["gemma4_text-small"],
    "gpt-oss": USUAL["gpt_oss-floats"],
    "lfm2": USUAL["lfm2-hybrid"],
    "lfm2moe": partial(USUAL["lfm2_moe-hybrid"], seed=2, num_dense_layers=0),
}
OTHER = {
    "mistral3": (USUAL["ministral3-yarn"], "attention factor to be 1, not 1.08"),
    "qwen3": (case("qwen3", **NARROW, rope_parameters=STRETCHED), "attention factor to be 1, not 1.14"),
    "lfm2": (partial(USUAL["lfm2-hybrid"], rope_parameters=STRETCHED), "attention factor to be 1, not 1.14"),
    "gemma3": (USUAL["gemma3_text-plain"], "one layer in 6"),
    "gpt-oss": (partial(save_gpt_oss, rope_parameters=LINEAR), "linear rope scaling"),
}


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


def test_every_architecture_that_generates_has_a_case():
    assert {family.architecture for family in all_families()} - set(SAME) == {
        "bert",
        "modern-bert",
        "nomic-bert",
        "gemma-embedding",
        "t5",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME)
def test_log_probabilities_match_transformers(name, ollama, tmp_path):
    folder = SAME[name](tmp_path / "model")
    file, said = convert(folder)
    assert "Ollama" not in said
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
