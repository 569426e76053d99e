"""Folders from before tokenizer.json, whose files hold a vocabulary and leave the rest to a class."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, normalizers, pre_tokenizers

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_json_object
from ggufkit.vocab.llama_cpp.pre_tokenizers import PRE_TOKENIZER_BY_NAME
from ggufkit.vocab.pieces import looks_special
from ggufkit.vocab.readers.config import TokenizerConfig, unicode_text
from ggufkit.vocab.readers.tokenizer_json import JsonSource, serialized

_PRE_BY_CLASS = {"qwen": "qwen2", "gpt2": "gpt-2", "codegen": "gpt-2", "roberta": "gpt-2", "bart": "gpt-2"}


def as_tokenizer_json(
    path: Path, config: TokenizerConfig, special: list[str], bos: str | None, eos: str | None, **parts: Any
) -> JsonSource:
    """`parts` are the model, normalizer and pre-tokenizer. `bos` and `eos` go around every text."""
    vocab = parts["model"]["vocab"]
    added = {text: AddedToken(text, special=True) for text in special if text in vocab}
    added |= {token.content: token for token in config.added_tokens().values() if token.content in vocab}
    parts["added_tokens"] = [{"id": vocab[text], **token.__getstate__()} for text, token in added.items()]
    before, after = ([{"SpecialToken": {"id": t, "type_id": 0}}] if t in vocab else [] for t in (bos, eos))
    single = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    # RoBERTa's BPE doubles the token between two texts.
    second = [*after * (parts["model"]["type"] == "BPE"), {"Sequence": {"id": "B", "type_id": 1}}, *after]
    tokens = {t: {"id": t, "ids": [vocab[t]], "tokens": [t]} for t in (bos, eos) if t in vocab}
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + second,
        "special_tokens": tokens,
    }
    document = parts | {"post_processor": template}
    return JsonSource(path, document, json.dumps(document, default=serialized), config, None)


def _read_merges(path: Path, reporter: Reporter) -> list[list[str]]:
    merges = []
    for number, line in enumerate(unicode_text(path, reporter).split("\n"), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise GgufkitError(f"Line {number:,} of {path} is {line[:60]!r}, and a merge is two tokens.")
            merges.append(pair)
    return merges


def read_vocab_json(
    path: Path, config: TokenizerConfig, asked_pre: str | None, reporter: Reporter
) -> JsonSource:
    vocab = read_json_object(path)
    merges = _read_merges(path.with_name("merges.txt"), reporter)
    if "Ġ" not in vocab or any(piece.endswith("</w>") for piece in vocab):
        raise GgufkitError(
            f"{path} is not a byte-level vocabulary, and its files do not say what else it is.",
            "Save the tokenizer with transformers, which writes a tokenizer.json.",
        )
    merged = sum(len(piece) > 1 and not looks_special(piece) for piece in vocab)
    if 2 * len(merges) < merged:
        raise GgufkitError(
            f"{path.with_name('merges.txt')} is cut short: {len(merges):,} merges for {merged:,} tokens.",
            "Fetch it again.",
        )
    family = next((name for name in _PRE_BY_CLASS if config.tokenizer_class.startswith(name)), "")
    if not family and not asked_pre:
        reporter.warn(f"{path} comes with no pre-tokenizer, so GPT-2's is assumed. --pre names another.")
    usual_pre = PRE_TOKENIZER_BY_NAME[_PRE_BY_CLASS.get(family, "gpt-2")]
    pre = PRE_TOKENIZER_BY_NAME.get(asked_pre or "", usual_pre)
    adds_space, is_roberta = config.flag("add_prefix_space"), family in ("roberta", "bart")
    bos = config.token_text("bos") or ("<s>" if is_roberta else "<|endoftext|>")
    eos = config.token_text("eos") or ("</s>" if is_roberta else "<|endoftext|>")
    return as_tokenizer_json(
        path,
        config,
        special=[bos, eos, "<unk>", "<pad>", "<mask>"] if is_roberta else [bos, eos],
        bos=bos if is_roberta or config.flag("add_bos_token") else None,
        eos=eos if is_roberta or config.flag("add_eos_token") else None,
        model={"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": pre.ignore_merges},
        normalizer=normalizers.NFC() if family == "qwen" else None,
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True) if adds_space else pre.build_original(),
    )


def read_vocab_txt(path: Path, config: TokenizerConfig, reporter: Reporter) -> JsonSource:
    lines = unicode_text(path, reporter).rstrip(" \t\n").split("\n")
    vocab = {line.rstrip(" \t"): token_id for token_id, line in enumerate(lines)}
    names = ("unk", "cls", "sep", "pad", "mask")
    unk, cls, sep, pad, mask = (config.token_text(name) or f"[{name.upper()}]" for name in names)
    if unk not in vocab:
        raise GgufkitError(f"{path} has no line {unk}, so it is not a WordPiece vocabulary.")
    model: dict[str, Any] = {"type": "WordPiece", "vocab": vocab, "unk_token": unk}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars") is not False,
        strip_accents=config.flag("strip_accents"),
        lowercase=config.flag("do_lower_case") is not False,
    )
    parts = {"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizers.BertPreTokenizer()}
    return as_tokenizer_json(path, config, [unk, cls, sep, pad, mask], cls, sep, **parts)
