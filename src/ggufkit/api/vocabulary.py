"""Showing how a file tokenizes text, and replacing its vocabulary."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.api.naming import Destination
from ggufkit.api.opening import StrPath, locate_file, open_model, read_gguf_model
from ggufkit.edit.vocabulary import with_vocabulary
from ggufkit.format.metadata import Metadata
from ggufkit.format.reader import read_model
from ggufkit.format.rules import model_problems
from ggufkit.format.writer import write_unchanged
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.sources.checkpoint import read_checkpoint
from ggufkit.sources.location import Repository, locate
from ggufkit.vocab.build import vocabulary_metadata
from ggufkit.vocab.options import TOKENIZER_FILES, VocabOptions
from ggufkit.vocab.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Token:
    """`piece` is the token as the file stores it, and `text` as it reads."""

    id: int
    piece: str
    text: str


def tokenize_text(
    file: StrPath,
    text: str,
    *,
    add_special: bool = True,
    parse_special: bool = True,
    on_event: EventCallback | None = None,
) -> list[Token]:
    """The tokens that llama.cpp reads in `text`, from the file's metadata alone.

    `add_special` adds BOS and EOS where the file asks for them. `parse_special` reads the text of
    control tokens as those tokens.
    """
    tokenizer = load_tokenizer(open_model(file, Reporter(on_event), vocab_only=True).metadata)
    ids = tokenizer.encode(text, add_special=add_special, parse_special=parse_special)
    return [Token(token_id, tokenizer.piece(token_id), tokenizer.text(token_id)) for token_id in ids]


@contextmanager
def tokenizer_folder(repository: Repository, base: StrPath | None) -> Iterator[Path]:
    """The tokenizer's files: a checkpoint's, an adapter's over its base's, or a bare folder's."""
    if any((repository.folder / name).exists() for name in ("config.json", "adapter_config.json")):
        with read_checkpoint(repository, base).tokenizer_folder(TOKENIZER_FILES) as folder:
            yield folder
    else:
        repository.fetch(TOKENIZER_FILES)
        yield repository.folder


def edit_file(
    file: StrPath,
    output: StrPath,
    *,
    vocab_from: StrPath,
    vocabulary: VocabOptions | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> Path:
    """Copy a GGUF file with the vocabulary of `vocab_from` in place of its own. Tensors are not touched."""
    reporter = Reporter(on_event)
    destination = Destination(output, [file, vocab_from], force, dry_run=False)
    model = read_gguf_model(locate_file(file, reporter))
    source = locate(vocab_from, reporter, revision)
    if isinstance(source, Repository):
        inputs = [path for path in source.folder.iterdir() if path.suffix.lower() != ".gguf"]
        name = model.metadata.scalar("general.name", str, "")
        rows = model.embedding_rows or model.layer_setting("vocab_size") or None
        with tokenizer_folder(source, base) as folder:
            keys = vocabulary_metadata(
                folder, rows=rows, model_name=name, options=vocabulary or VocabOptions(), reporter=reporter
            )
    else:
        inputs = [source]
        keys = Metadata(
            (key, value) for key, value in read_model(source).metadata.items() if key.startswith("tokenizer.")
        )
    edited = replace(with_vocabulary(model, keys, reporter), files=(*model.files, *inputs))
    target = destination.output(edited, "edited")
    advance = reporter.task("Copying tensors", sum(tensor.byte_count for tensor in edited.tensors.values()))
    write_unchanged(
        edited, target, lambda written: model_problems(written.metadata, written.tensors.values()), advance
    )
    return target.path
