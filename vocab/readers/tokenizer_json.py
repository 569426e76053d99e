"""A tokenizer that the tokenizers library runs: tokenizer.json, or other files put into its form."""

import base64
import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, decoders, models

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.text import read_bytes, read_json_object
from ggufkit.vocab.llama_cpp.pre_tokenizers import PreTokenizer, nearest_pre_tokenizer
from ggufkit.vocab.options import VocabType
from ggufkit.vocab.pieces import SPACE, looks_special
from ggufkit.vocab.readers.config import TokenizerConfig
from ggufkit.vocab.readers.source import Source

_BATCH = 8192
Json = dict[str, Any]


def read_tokenizer_json(path: Path, config: TokenizerConfig, asked: VocabType | None) -> "JsonSource":
    document, data = read_json_object(path), read_bytes(path)
    return JsonSource(path, document, data.decode(json.detect_encoding(data), "replace"), config, asked)


def _load(path: Path, text: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library's panics are not Exceptions
        raise GgufkitError(
            f"{path} is not a tokenizer that the tokenizers library can load: {error}.",
            "Fetch the file again, or save the tokenizer anew with transformers.",
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    return_freed_memory()
    return tokenizer


class JsonSource(Source):
    """A BPE model serves as either "spm" or "bpe", so it takes the `asked` type over the detected one."""

    def __init__(
        self, path: Path, document: Json, text: str, config: TokenizerConfig, asked: VocabType | None
    ) -> None:
        self.path = path
        self.tokenizer = _load(path, text)
        self.pipeline = Pipeline(self.tokenizer)
        self.model: Json = document["model"]
        if isinstance(vocab := self.model["vocab"], list):
            self.pieces = {token_id: entry[0] for token_id, entry in enumerate(vocab)}
            unknown = self.pieces.get(self.model.get("unk_id", -1))
        else:
            self.pieces = {token_id: piece for piece, token_id in vocab.items()}
            unknown = self.model.get("unk_token")
        self.detected_type = self._detect()
        is_bpe = isinstance(self.tokenizer.model, models.BPE)
        if not (chosen := asked if is_bpe and asked in ("spm", "bpe") else self.detected_type):
            raise GgufkitError(
                f"{path} holds a {type(self.tokenizer.model).__name__} model that reads neither bytes nor "
                f"text with {SPACE} for spaces, and llama.cpp has no such tokenizer.",
                "--vocab-type with --allow-tokenizer-mismatch converts it as the nearest type." * is_bpe,
            )
        self.vocab_type = chosen
        self.added = self._add_tokens(config, unknown)
        self.named_ids = {"unk": self.ids[unknown]} if unknown in self.ids else {}
        self.prefix_ids, self.suffix_ids = self._post_processor_ids()
        self.space_prefix_varies = self.pipeline.space_prefix and not self.pipeline.prepends_space

    def _detect(self) -> VocabType | None:
        match self.tokenizer.model:
            case models.Unigram():
                return "unigram"
            case models.WordPiece():
                return "wordpiece"
            case models.BPE():
                return "bpe" if self.pipeline.byte_level else "spm" if self.pipeline.escapes_spaces else None
        return None

    def _add_tokens(self, config: TokenizerConfig, unknown: str | None) -> dict[int, AddedToken]:
        """The file's added tokens, with those that transformers would add from the config."""
        tokenizer, configured = self.tokenizer, config.added_tokens()
        special = {*config.special_texts(), *(t.content for t in configured.values() if t.special), unknown}
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        extra = [
            token
            for token_id, token in configured.items()
            if tokenizer.token_to_id(token.content) is None and tokenizer.id_to_token(token_id) is None
        ]
        # An ordinary word that stands in as the padding token stays an ordinary word.
        extra += [
            AddedToken(text, normalized=False)
            for text in special - known
            if text and looks_special(text) and tokenizer.token_to_id(text) is not None
        ]
        if extra:
            tokenizer.add_tokens(extra)
        added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        for token in added.values():
            token.special |= token.content in special
        return added

    def _post_processor_ids(self) -> tuple[list[int], list[int]]:
        """What it puts before and after a text of one token, whose id no real token has."""
        placeholder = Encoding()
        placeholder.pad(1, pad_id=self.size)
        ids = self.tokenizer.post_process(placeholder).ids
        at = ids.index(self.size) if self.size in ids else len(ids)
        return ids[:at], ids[at + 1 :]

    def encode(self, text: str) -> list[int]:
        try:
            ids: list[int] = self.tokenizer.encode(text).ids
        except Exception as error:
            raise GgufkitError(f"{self.path} cannot tokenize this text: {error}.") from error
        return ids[len(self.dropped_prefix_ids) : len(ids) - len(self.dropped_suffix_ids)]

    def drop_space_prefix(self) -> None:
        pre_tokenizer = self.tokenizer.pre_tokenizer
        state = re.sub(rb'("prepend_scheme": *)"\w+"', rb'\1"never"', pre_tokenizer.__getstate__())
        pre_tokenizer.__setstate__(state)
        self.tokenizer.pre_tokenizer = pre_tokenizer
        self.pipeline = Pipeline(self.tokenizer)

    def decode_piece(self, piece: str) -> str:
        if self.pipeline.byte_level:
            return str(decoders.ByteLevel().decode([piece]))
        return piece.removeprefix("##") if self.vocab_type == "wordpiece" else super().decode_piece(piece)

    @cached_property
    def nearest_pre_tokenizer(self) -> tuple[PreTokenizer, str | None]:
        return nearest_pre_tokenizer(self.tokenizer.pre_tokenizer, bool(self.model.get("ignore_merges")))

    def unmerged_pieces(self) -> list[str]:
        """The pieces of a BPE model that its merges do not build from their own text."""
        model, entries, unmerged = self.tokenizer.model, list(self.pieces.items()), []
        ignore_merges, model.ignore_merges = model.ignore_merges, False
        try:
            for start in range(0, len(entries), _BATCH):
                batch = entries[start : start + _BATCH]
                results = Tokenizer(model).encode_batch_fast([piece for _, piece in batch])
                unmerged += [piece for (n, piece), got in zip(batch, results, strict=True) if got.ids != [n]]
        finally:
            model.ignore_merges = ignore_merges
        return unmerged


def serialized(component: Any) -> Json:
    """The library's own description, in which old spellings and absent fields are already settled."""
    return dict(json.loads(component.__getstate__()))


def _flatten(step: Json) -> list[Json]:
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers", []) + step.get("pretokenizers", [])
    return [inner for child in children for inner in _flatten(child)]


def _escapes_spaces(step: Json) -> bool:
    return step.get("pattern") in ({"String": " "}, {"Regex": " "}) and step.get("content") == SPACE


def _merges_spaces(step: Json) -> bool:
    runs = step["type"] == "Replace" and step["pattern"].get("Regex") in (" {2,}", " +", r"\s+")
    return (runs and step["content"] in (" ", SPACE)) or step["type"] == "WhitespaceSplit"


class Pipeline:
    """The normalizers and pre-tokenizers that are applied to a text before the model sees it.

    To escape a space is to write it as ▁, which a Replace normalizer or Metaspace does.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        normalizers, pre_tokenizers = (
            [] if component is None else _flatten(serialized(component))
            for component in (tokenizer.normalizer, tokenizer.pre_tokenizer)
        )
        self._steps = normalizers + pre_tokenizers
        metaspace = self.step("Metaspace")
        self.byte_level = any(step["type"] == "ByteLevel" for step in pre_tokenizers)
        self.normalizer_escapes_spaces = any(map(_escapes_spaces, normalizers))
        self.escapes_spaces = self.normalizer_escapes_spaces or bool(metaspace)
        self.merges_spaces = any(map(_merges_spaces, self._steps))
        self.splits_at_spaces = bool(metaspace.get("split") or self.step("WhitespaceSplit"))
        self.prepends_space = self.step("Prepend").get("prepend") in (SPACE, " ")
        self.prepend_scheme: str = metaspace.get("prepend_scheme", "never")
        self.space_prefix = self.prepends_space or self.prepend_scheme != "never"
        self.charsmap = base64.b64decode(self.step("Precompiled").get("precompiled_charsmap") or "")
        self.lowercases = bool(self.step("BertNormalizer").get("lowercase") or self.step("Lowercase"))
        # These change the text itself, and do more than add or escape spaces.
        self.text_normalizers = [s for s in normalizers if s["type"] != "Prepend" and not _escapes_spaces(s)]

    def step(self, kind: str) -> Json:
        return next((step for step in self._steps if step["type"] == kind), {})

    def text_normalizer(self) -> Callable[[str], str]:
        normalizer = {"type": "Sequence", "normalizers": self.text_normalizers}
        document = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "normalizer": normalizer}
        normalize: Callable[[str], str] = Tokenizer.from_str(json.dumps(document)).normalizer.normalize_str
        return normalize
