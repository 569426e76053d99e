"""The tokenizer's files: the source's own, or else ones that are built from its GGUF vocabulary."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from ggufkit.format.metadata import Metadata, ValueType
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_json_object
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.checks.probes import PROBES
from ggufkit.vocab.llama_cpp import tokenizer as llama_cpp
from ggufkit.vocab.pieces import SPACE

_ANY_CLASS = "PreTrainedTokenizerFast"
_OPAQUE_CLASS = "TokenizersBackend"  # transformers 5's name for it, which earlier versions and Swift lack
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def tokenizer_files(model: Model, folder: Path | None, allow_mismatch: bool) -> dict[str, str]:
    """By name. `folder` has the source's files, if it is a checkpoint."""
    vocab = llama_cpp.Tokenizer(model.metadata)
    named = {name: vocab.named_ids[name] for name in ("bos", "eos", "unk") if name in vocab.named_ids}
    config: dict[str, Any] = {f"{name}_token": vocab.tokens[token] for name, token in named.items()}
    if folder and (folder / "tokenizer.json").exists():
        tokenizer = json.dumps(read_json_object(folder / "tokenizer.json"), ensure_ascii=False)
        if (path := folder / "tokenizer_config.json").exists():
            config |= read_json_object(path)
        config.pop("auto_map", None)  # the code that it names is not copied
    else:
        tokenizer = _built(vocab, model.metadata, allow_mismatch).to_str()
        config |= {"clean_up_tokenization_spaces": False}
    if config.get("tokenizer_class", _OPAQUE_CLASS) == _OPAQUE_CLASS:
        config["tokenizer_class"] = _ANY_CLASS
    # Swift's tokenizer reads the template only from here.
    if template := model.metadata.optional(TEMPLATE_KEY, str):
        config["chat_template"] = template
    general = {"model_type": model.architecture, "tokenizer_class": config["tokenizer_class"]}
    general |= {f"{name}_token_id": named[name] for name in ("bos", "eos") if name in named}
    documents = {"tokenizer_config.json": config, "config.json": general}
    return {"tokenizer.json": tokenizer} | {
        name: json.dumps(each, indent=2) for name, each in documents.items()
    }


def differing_probe(tokenizer: Tokenizer, encode: Callable[[str], list[int]]) -> str | None:
    return next((text for text in PROBES if tokenizer.encode(text).ids != encode(text)), None)


def _built(vocab: llama_cpp.Tokenizer, metadata: Metadata, allow_mismatch: bool) -> Tokenizer:
    if vocab.model == "llama":
        tokenizer = _sentencepiece(vocab)
    elif vocab.byte_level and (pre := vocab.pre_tokenizer):
        listed = dict.fromkeys(metadata.array("tokenizer.ggml.merges", ValueType.STRING))
        pairs = (merge.partition(" ")[::2] for merge in listed)
        merges = [pair for pair in pairs if all(part in vocab.ids for part in (*pair, "".join(pair)))]
        tokenizer = Tokenizer(models.BPE(vocab.ids, merges, ignore_merges=pre.ignore_merges))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre.build(), decoders.ByteLevel()
    else:
        raise GgufkitError(
            f"No tokenizer.json can be built from a vocabulary of the type {vocab.model!r}.",
            "Start from a checkpoint that has one.",
        )
    added = ((token, kind) for token, kind in zip(vocab.tokens, vocab.types, strict=True) if kind in _ADDED)
    tokenizer.add_tokens(
        [AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False) for token, kind in added]
    )
    ends = {"first": vocab.prefix_ids(), "last": vocab.suffix_ids()}
    if special := [
        {"id": end, "ids": ids, "tokens": [vocab.tokens[ids[0]]]} for end, ids in ends.items() if ids
    ]:
        single = ["first"] * len(ends["first"]) + ["$A"] + ["last"] * len(ends["last"])
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    probe = differing_probe(tokenizer, lambda text: vocab.encode(text, parse_special=True))
    if probe is not None and not allow_mismatch:
        raise GgufkitError(
            f"The tokenizer.json that was built from this vocabulary reads {probe!r:.60} differently.",
            "Start from a checkpoint that has one, or accept that with --allow-tokenizer-mismatch.",
        )
    return tokenizer


def _sentencepiece(vocab: llama_cpp.Tokenizer) -> Tokenizer:
    """As BPE, in which every way to join two pieces has the rank of their result's score."""
    ids, scores = vocab.ids, vocab.scores()
    normal = (piece for piece, token in ids.items() if vocab.types[token] == TokenType.NORMAL)
    splits = (
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: -scores[ids[piece]])
        for cut in range(len(piece) - 1, 0, -1)
    )
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    unknown = vocab.tokens[vocab.named_ids["unk"]] if "unk" in vocab.named_ids else None
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefixes = int(vocab.flag("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * prefixes + [normalizers.Replace(" ", SPACE)]
    )
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1)] * prefixes)
    return tokenizer
