import unicodedata
from pathlib import Path

from tokenizers import Tokenizer

from ggufkit.corpus.shipped import calibration_text


def scripts(text):
    return {unicodedata.name(letter).split()[0] for letter in text if letter.isalpha()}


def test_it_is_long_and_its_first_chunks_are_varied(download):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    ids = tokenizer.encode(calibration_text()).ids
    assert len(ids) >= 40_000
    start = tokenizer.decode(ids[: 4 * 512])
    assert {"LATIN", "HANGUL"} <= scripts(start)
    assert "def " in start and "Assistant:" in start


def test_it_has_many_scripts_and_repeats_no_passage():
    text = calibration_text()
    assert {"HANGUL", "CJK", "HIRAGANA", "CYRILLIC", "ARABIC", "DEVANAGARI", "THAI", "GREEK"} <= scripts(text)
    lines = [line for line in text.split("\n") if len(line) > 100]
    assert len(set(lines)) == len(lines)
