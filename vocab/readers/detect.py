"""Choosing the file that is a folder's tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.options import TYPE_NAMES, VocabOptions
from ggufkit.vocab.readers.config import TokenizerConfig
from ggufkit.vocab.readers.legacy import read_vocab_json, read_vocab_txt
from ggufkit.vocab.readers.sentencepiece_model import SentencePieceSource, read_model_proto
from ggufkit.vocab.readers.source import Source
from ggufkit.vocab.readers.tekken import read_tekken
from ggufkit.vocab.readers.tiktoken import read_tiktoken
from ggufkit.vocab.readers.tokenizer_json import JsonSource, read_tokenizer_json

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")


def read_source(folder: Path) -> Source:
    return open_source(TokenizerConfig(folder), VocabOptions(), Reporter())


def open_source(config: TokenizerConfig, options: VocabOptions, reporter: Reporter) -> Source:
    """tokenizer.json as written, else SentencePiece's model, else a list of ranks, else the older files."""
    passed_over: list[Source] = []
    forced = None  # a tokenizer.json that can be read as the asked type, though it is of another
    for source in _sources(config, options, reporter):
        is_detected = not isinstance(source, JsonSource) or source.detected_type == source.vocab_type
        if options.kind in (None, source.vocab_type) and is_detected:
            if passed_over:
                reporter.note(f"--vocab-type chose {source.path.name} over {passed_over[0].path.name}.")
            elif source.path.name == "tokenizer.json" and source.vocab_type in ("spm", "unigram"):
                _compare_with_sentencepiece(source, reporter)
            return source
        forced = source if source.vocab_type == options.kind else forced
        passed_over.append(source)
    if forced:
        return forced
    if passed_over:
        raise UsageError(
            f"{passed_over[0].path} is {TYPE_NAMES[passed_over[0].vocab_type]}, "
            f"and cannot be converted as {options.vocab_type}.",
            "Leave --vocab-type out.",
        )
    raise GgufkitError(
        f"{config.folder} has no tokenizer: no tokenizer.json, tokenizer.model, spiece.model, "
        "tekken.json, tiktoken.model, vocab.json with merges.txt, or vocab.txt.",
        "Copy the tokenizer files of the model, or of the model it was trained from, into that folder.",
    )


def _sources(config: TokenizerConfig, options: VocabOptions, reporter: Reporter) -> Iterator[Source]:
    folder = config.folder
    if (path := folder / "tokenizer.json").exists():
        yield read_tokenizer_json(path, config, options.kind)
    for name in _SENTENCEPIECE_FILES:
        if (path := folder / name).exists():
            yield SentencePieceSource(path, config)
    if (path := folder / "tekken.json").exists():
        yield read_tekken(path, config)
    if (path := folder / "tiktoken.model").exists():
        yield read_tiktoken(path, config, options.pre, reporter)
    if (path := folder / "vocab.json").exists():
        yield read_vocab_json(path, config, options.pre, reporter)
    if (path := folder / "vocab.txt").exists():
        yield read_vocab_txt(path, config, reporter)


def _compare_with_sentencepiece(source: Source, reporter: Reporter) -> None:
    for path in filter(Path.exists, map(source.path.with_name, _SENTENCEPIECE_FILES)):
        try:
            pieces = {n: entry.piece for n, entry in enumerate(read_model_proto(path).pieces)}
        except GgufkitError as error:
            reporter.note(f"Using tokenizer.json. {error.message}")
            continue
        own = (n for n in source.pieces if n not in source.added)
        changed = sum(pieces.get(n) != source.pieces[n] for n in own)
        later = len(source.added.keys() - pieces.keys())
        if changed or later:
            lacks = f"{changed:,} of its pieces" if changed else f"{later:,} of its added tokens"
            state = "is stale: it lacks" if changed else "lacks"
            reporter.note(
                f"Using tokenizer.json, with {source.size:,} tokens. "
                f"{path.name}, with {len(pieces):,}, {state} {lacks}."
            )
