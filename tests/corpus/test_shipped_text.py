import re
import unicodedata
from importlib.resources import files
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from ggufkit.corpus.shipped import calibration_text, evaluation_text

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def scripts(text):
    return {unicodedata.name(letter).split()[0] for letter in text if letter.isalpha()}


def tokenizer_of(download, repository):
    return Tokenizer.from_file(str(Path(download(repository, "tokenizer.json")) / "tokenizer.json"))


def phrases(text, length):
    """Runs of words. A character of a script without spaces counts as half a word."""
    words = re.findall(r"[\u3040-\u9fff]{2}|[^\W\d]{2,}", text.lower())
    return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}


@pytest.mark.slow
def test_both_texts_are_long_under_a_vocabulary_of_250k_tokens(download):
    tokenizer = tokenizer_of(download, "FacebookAI/xlm-roberta-base")
    assert len(tokenizer.encode(calibration_text())) >= 256 * 512
    assert len(tokenizer.encode(evaluation_text())) >= 18 * 512


@pytest.mark.slow
@pytest.mark.parametrize("text", [calibration_text, evaluation_text])
def test_the_first_chunks_are_varied(download, text):
    tokenizer = tokenizer_of(download, SMOLLM2)
    start = tokenizer.decode(tokenizer.encode(text()[:30_000]).ids[: 8 * 512])
    assert len(scripts(start)) >= 3
    assert re.search(r"(?m)^ +return ", start) and "Assistant:" in start


@pytest.mark.parametrize("kind", ["prose", "code", "languages", "mathematics"])
def test_the_start_is_a_fair_sample_of_each_kind(kind):
    written = (files("ggufkit.corpus") / "text" / f"{kind}.txt").read_text("utf-8").rstrip("\n")
    whole, samples = calibration_text(), written.split("\n%%\n")
    start = whole[: len(whole) // 8]
    places = [place for place, sample in enumerate(samples) if sample in start]
    share = sum(len(samples[place]) for place in places) / len(start)
    assert share == pytest.approx(len(written) / len(whole), abs=0.03)
    assert min(places) < len(samples) / 2 < max(places)


def test_it_has_many_scripts_and_repeats_no_sample():
    text = calibration_text()
    assert {"HANGUL", "CJK", "HIRAGANA", "CYRILLIC", "ARABIC", "DEVANAGARI", "THAI", "GREEK"} <= scripts(text)
    assert {"BENGALI", "TAMIL", "GEORGIAN", "ARMENIAN", "ETHIOPIC"} <= scripts(text)
    lines = [line for line in text.split("\n") if len(line) > 100]
    assert len(set(lines)) == len(lines)


def test_the_evaluation_text_shares_no_phrase_with_the_calibration_text():
    assert phrases(evaluation_text(), 7) & phrases(calibration_text(), 7) == set()
