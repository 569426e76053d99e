"""The functions that read or copy a finished GGUF file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ggufkit.api.errors import keyword_errors
from ggufkit.coreml.layout import is_anemll_folder
from ggufkit.edit.keys import Setting
from ggufkit.pipeline.fitting import FitComparison, FitQuestion
from ggufkit.pipeline.results import FileInfo, Modelfile, Shard, Token
from ggufkit.pipeline.specs import Destination, Source, StrPath
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import EventCallback, Reporter, each_note_once
from ggufkit.vocab.options import VocabOptions


@keyword_errors()
def inspect_file(
    file: StrPath,
    *,
    context: int | str | None = None,
    vram: int | str | None = None,
    cache_type: str = "f16",
    flash_attention: bool = True,
    slots: int = 1,
    on_event: EventCallback | None = None,
) -> FileInfo:
    """Describe a GGUF model, a split set, an importance matrix in either format, or a Core ML folder.

    With `context` (0 for the trained one) or `vram`, `summary["fit"]` estimates llama.cpp's memory.
    Of a model on the Hub, only the header is read.
    """
    from ggufkit.pipeline.inspect import inspect

    question = FitQuestion.of(context, vram, cache_type, flash_attention, slots)
    if not question and is_anemll_folder(folder := user_path(file)):
        from ggufkit.coreml.reading import inspect_folder

        return inspect_folder(folder)
    return inspect(file, question, Reporter(on_event))


@keyword_errors()
def compare_fit(
    models: StrPath | Sequence[StrPath],
    *,
    context: int | str | None = None,
    vram: int | str | None = None,
    cache_type: str = "f16",
    flash_attention: bool = True,
    slots: int = 1,
    on_event: EventCallback | None = None,
) -> FitComparison:
    """Tell which GGUF files fit in `vram`, and which to take. A folder or a repository stands for its files.

    For one checkpoint, the answer is about its presets. Of weights on the Hub, only the headers are read.
    """
    from ggufkit.pipeline import inspect_fit

    if not (question := FitQuestion.of(context, vram, cache_type, flash_attention, slots)):
        raise UsageError("Comparing several files needs --vram or --ctx.", "Or describe them one at a time.")
    if not (names := [models] if isinstance(models, str | os.PathLike) else list(models)):
        raise UsageError("There is no file to compare.")
    return inspect_fit.compare_fit(names, question, Reporter(each_note_once(on_event)))


@keyword_errors()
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
    from ggufkit.pipeline.source import open_model
    from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

    tokenizer = Tokenizer(open_model(Source(file, vocab_only=True), Reporter(on_event)).metadata)
    ids = tokenizer.encode(text, add_special=add_special, parse_special=parse_special)
    return [Token(token_id, tokenizer.tokens[token_id], tokenizer.text(token_id)) for token_id in ids]


@keyword_errors()
def make_modelfile(
    file: StrPath,
    output: StrPath | None = None,
    *,
    think: bool = False,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> Modelfile:
    """A Modelfile with which Ollama writes the prompts that the file's own chat template writes.

    It is saved if `output` names a file or a folder. `think` turns on thinking that the template leaves off.
    """
    from ggufkit.pipeline.modelfile import modelfile_for

    if output is None:
        return modelfile_for(file, None, think, Reporter(on_event))
    destination = Destination.of(output, [], force)
    with destination.created():
        return modelfile_for(file, destination, think, Reporter(on_event))


@keyword_errors()
def edit_file(
    file: StrPath,
    output: StrPath,
    *,
    set_keys: Mapping[str, Setting] | None = None,
    remove_keys: Sequence[str] = (),
    chat_template_file: StrPath | None = None,
    encoding: str | None = None,
    special_tokens: Mapping[str, str | int] | None = None,
    allow_unchecked: bool = False,
    vocab_from: StrPath | None = None,
    vocabulary: VocabOptions | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> Path:
    """Copy a GGUF file with other metadata. Tensors are not touched.

    The vocabulary of `vocab_from` comes first, and the other edits apply to the result.
    `special_tokens` maps a role, such as "eos", to a token's text or id.
    """
    from ggufkit.pipeline.edit import Edits, edit

    if not (set_keys or remove_keys or chat_template_file or special_tokens or vocab_from):
        raise UsageError("No edit was asked for.", "`gguf edit --help` lists them.")
    if not vocab_from and (revision or base or vocabulary not in (None, VocabOptions())):
        hint = "To change the pre-tokenizer alone, use --set tokenizer.ggml.pre=NAME."
        raise UsageError("The vocabulary's options need --vocab-from.", hint)
    source = Source(vocab_from, None, revision, base, vocabulary) if vocab_from else None
    edits = Edits(set_keys or {}, remove_keys, chat_template_file, encoding, special_tokens or {}, source)
    destination = Destination.of(output, [file, vocab_from, chat_template_file], force)
    with destination.checked():
        return edit(file, edits, allow_unchecked, destination, Reporter(on_event))


@keyword_errors()
def split_file(
    file: StrPath,
    output: StrPath | None = None,
    *,
    split_max_size: int | str | None = None,
    split_max_tensors: int | None = None,
    no_tensor_first_split: bool = False,
    dry_run: bool = False,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> tuple[Shard, ...]:
    """Copy a GGUF file, or a set, into shards. `output` is the start of their names, or a folder.

    Without a limit, each takes 128 tensors.
    """
    from ggufkit.pipeline.shards import execute, plan_split

    reporter = Reporter(on_event)
    destination = Destination.of(output, [], force, split_max_size, split_max_tensors, no_tensor_first_split)
    if dry_run:
        return plan_split(file, destination, reporter).shards
    with destination.created():
        return execute(plan_split(file, destination, reporter), reporter)


@keyword_errors()
def merge_shards(
    file: StrPath,
    output: StrPath | None = None,
    *,
    dry_run: bool = False,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> Shard:
    """Copy the set whose first shard is `file` into one file. The shards stay."""
    from ggufkit.pipeline.shards import execute, plan_merge

    reporter, destination = Reporter(on_event), Destination.of(output, [], force)
    if dry_run:
        return plan_merge(file, destination, reporter).shards[0]
    with destination.created():
        return execute(plan_merge(file, destination, reporter), reporter)[0]
