"""The benchmarks' scorers against the programs whose figures they stand for."""

import re

import numpy as np
import pytest

import ggufkit
from benchmarks import engine_scores, greedy, perplexity, ratios


@pytest.fixture(scope="module")
def quantized(tiny_gguf, tmp_path_factory):
    return ggufkit.quantize_model(tiny_gguf, "Q4_0", tmp_path_factory.mktemp("quantized")).path


@pytest.mark.slow
def test_each_chunk_scores_as_with_llama_perplexitys_own_base_logits(
    llama, tiny_gguf, quantized, text_file, tmp_path
):
    common = ["--kl-divergence-base", base := tmp_path / "base.bin", "-c", 256, "-b", 256, "-t", 1]
    stock = []
    for count in (1, 2):
        llama.run("llama-perplexity", "-m", tiny_gguf, "-f", text_file, "--chunks", count, *common)
        stock.append(
            float(re.search(r"Mean +KLD: +(\S+)", llama.divergence_report("-m", quantized, *common))[1])
        )
    expected = [stock[0], 2 * stock[1] - stock[0]]
    chunks = np.fromfile(base, "<i4", 512, offset=20).reshape(2, 256).tolist()
    bases = {tmp_path / f"{index}.npz": chunk for index, chunk in enumerate(chunks)}
    perplexity.write_bases(llama, tiny_gguf, bases, 1)
    assert expected[0] != pytest.approx(expected[1], rel=0.005)
    assert perplexity.divergences(llama, quantized, chunks, [*bases], 1) == pytest.approx(expected, rel=0.002)
    for _ in ("running the reference", "reading its kept states"):
        found = engine_scores.divergences(quantized, tiny_gguf, chunks, tmp_path / "states", False, 1)
        assert found == pytest.approx(expected, rel=0.03)  # without BLAS, llama.cpp rounds activations


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "t5-flan-deep-encoder"])
def test_one_pass_over_a_greedy_reply_finds_its_first_other_token(
    case, converted_case, tiny_llama, tiny_gguf
):
    checkpoint, file = (tiny_llama, tiny_gguf) if case == "llama" else converted_case(case)
    prompts = [[*range(5, 45)], [*range(60, 25, -1)]]
    replies = greedy.source_replies(checkpoint, prompts, 1)
    replies[1][7] += 1
    found = engine_scores.top_tokens(file, [*zip(prompts, replies, strict=True)], 1)
    assert [*map(greedy.common_prefix, replies, found)] == [greedy.TOKENS, 7]


def test_the_interval_is_paired_and_holds_the_true_ratio_19_times_in_20(monkeypatch):
    monkeypatch.setattr(ratios, "_RESAMPLES", 400)
    generator, intervals = np.random.default_rng(0), []
    for _ in range(300):
        hardness = generator.lognormal(0, 0.3, (8, 4)) * generator.lognormal(0, 1, (8, 1))
        ours, theirs = (scale * hardness * generator.lognormal(0, 0.05, (8, 4)) for scale in (0.8, 1))
        intervals.append(ratios.ratio(dict(enumerate(ours)), dict(enumerate(theirs))).interval)
    assert 0.9 < np.mean([low < 0.8 < high for low, high in intervals]) < 0.98
    assert max(high / low for low, high in intervals) < 1.1
