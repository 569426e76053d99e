"""Copying a GGUF file with other metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.edit.chat_template import check_templates, read_template
from ggufkit.edit.keys import Setting, with_keys
from ggufkit.edit.loading import require_loadable
from ggufkit.edit.vocabulary import special_token_key, token_id, with_vocabulary
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model, Purpose
from ggufkit.format.reader import read_model
from ggufkit.format.rules import model_problems
from ggufkit.format.writer import write_unchanged
from ggufkit.pipeline.other_files import output_of
from ggufkit.pipeline.preflight import warn_of_faults
from ggufkit.pipeline.source import locate_file, read_gguf_model, tokenizer_folder
from ggufkit.pipeline.specs import Destination, Source, StrPath
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import checkpoint_files
from ggufkit.sources.location import Repository, locate
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.checks.metadata import generates
from ggufkit.vocab.export.metadata import vocabulary_metadata
from ggufkit.vocab.options import VocabOptions

_WITHOUT_TOKENIZER = {"adapter": ("a LoRA adapter", "base"), "projector": ("a projector", "text model")}


@dataclass(frozen=True)
class Edits:
    set_keys: Mapping[str, Setting]
    remove_keys: Sequence[str]
    chat_template_file: StrPath | None
    encoding: str | None  # of that file
    special_tokens: Mapping[str, str | int]
    vocab_from: Source | None


def edit(
    file: StrPath, edits: Edits, allow_unchecked: bool, destination: Destination, reporter: Reporter
) -> Path:
    settings = list(edits.set_keys.items())
    if edits.chat_template_file:
        template = read_template(user_path(edits.chat_template_file), edits.encoding, reporter)
        settings.append((TEMPLATE_KEY, f"str:{template}"))
    model = original = read_gguf_model(locate_file(file, reporter))
    sets_tokenizer = any(key.startswith("tokenizer.") for key, _ in settings)
    if model.purpose in _WITHOUT_TOKENIZER and (sets_tokenizer or edits.vocab_from or edits.special_tokens):
        kind, owner = _WITHOUT_TOKENIZER[model.purpose]
        raise GgufkitError(
            f"{file} is {kind}, and llama.cpp takes the tokenizer and the template from its {owner}.",
            f"Edit the {owner}'s file instead.",
        )
    if edits.vocab_from:
        model = _take_vocabulary(model, edits.vocab_from, reporter)
    for role, token in edits.special_tokens.items():
        settings.append((special_token_key(role), token_id(model.metadata, token)))
    edited = replace(model, metadata=with_keys(model.metadata, settings, edits.remove_keys))
    require_loadable(original, edited, allow_unchecked)
    check_templates(model.metadata, edited.metadata, reporter)
    warn_of_faults(edited, reporter, before=original)
    output = output_of(edited, "edited", destination)
    output.check()
    advance = reporter.task("Copying tensors", sum(tensor.byte_count for tensor in edited.tensors.values()))
    write_unchanged(
        edited, output, lambda written: model_problems(written.metadata, written.tensors.values()), advance
    )
    return output.path


def _take_vocabulary(model: Model, source: Source, reporter: Reporter) -> Model:
    """The model with the vocabulary of a checkpoint or a GGUF file, whose files join its own."""
    found, options = locate(source.model, reporter, source.revision), source.vocabulary or VocabOptions()
    if isinstance(found, Repository):
        inputs = checkpoint_files(found.folder)
        name = model.metadata.scalar("general.name", str, "")
        rows = model.embedding_rows or model.hparam("vocab_size") or None
        purpose: Purpose = "decoder" if generates(model.metadata) else "embedding"
        with tokenizer_folder(found, source.base) as folder:
            keys = vocabulary_metadata(
                folder, rows=rows, model_name=name, purpose=purpose, options=options, reporter=reporter
            )
    else:
        inputs = [found]
        keys = Metadata(
            (key, value) for key, value in read_model(found).metadata.items() if key.startswith("tokenizer.")
        )
    return replace(with_vocabulary(model, keys, reporter), files=(*model.files, *inputs))
