"""Kimi's tiktoken.model as the only tokenizer file."""

import pytest
from tokenizers import Tokenizer

from fixtures import tokenizers as make
from fixtures.split_patterns import KIMI
from ggufkit.runtime.errors import GgufkitError

TEXT = make.ENGLISH + "漢字と中文的 text文字, it's 12345。\n" * 9


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    make.save_byte_level_bpe(folder, splitter=make.split_by(KIMI), ignore_merges=True, text=TEXT)
    return folder / "tokenizer.json"


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n\r\n"])
def test_llama_cpp_cuts_text_as_the_tokenizer_that_it_was_made_from(line_end, trained, tmp_path, convert):
    size, path = make.save_tiktoken(tmp_path, trained), tmp_path / "tiktoken.model"
    path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    made, original = convert(tmp_path), Tokenizer.from_file(str(trained))
    tokens, first = made["tokens"], size - 256
    assert (len(tokens), made["pre"], made["bos_token_id"]) == (size, "kimi-k2", first)
    for line in (*TEXT.splitlines(), "tabs\tand\u00ad bytes 😀\n"):
        assert [tokens[n] for n in made.llama.tokenize(line)] == original.encode(line).tokens
    assert made.llama.tokenize("<|im_end|>a<|tool_calls_section_begin|>") == [first + 2, ord("a"), first + 11]
    assert tokens[first + 3] == f"<|reserved_token_{first + 3}|>"
    assert made.llama.stops_at(first + 2)


def test_the_same_pattern_is_found_in_a_tokenizer_json(trained, convert):
    assert convert(trained.parent)["pre"] == "kimi-k2"


def test_another_class_needs_its_pre_tokenizer_named(trained, tmp_path, convert):
    make.save_tiktoken(tmp_path, trained)
    make.update_json(tmp_path / "tokenizer_config.json", tokenizer_class="OtherTokenizer")
    with pytest.raises(GgufkitError, match="--pre"):
        convert(tmp_path)
    assert convert(tmp_path, pre="qwen2")["pre"] == "qwen2"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: [], "one token for each rank"),
        (lambda lines: lines[1:], "one token for each rank"),
        (lambda lines: lines[:300], "cut short"),
        (lambda lines: [*lines[:3], b"<html>"], "Line 4"),
    ],
)
def test_a_damaged_file_is_named(damage, cause, trained, tmp_path, convert):
    make.save_tiktoken(tmp_path, trained)
    path = tmp_path / "tiktoken.model"
    path.write_bytes(b"\n".join(damage(path.read_bytes().splitlines())))
    with pytest.raises(GgufkitError, match=cause):
        convert(tmp_path)
