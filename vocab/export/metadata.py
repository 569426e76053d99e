"""A checkpoint's tokenizer as GGUF metadata, checked against the tokenizer it came from."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ggufkit.format.metadata import Metadata, Value, boolean, string, u32
from ggufkit.format.model import POOLED, Purpose
from ggufkit.runtime.errors import GgufkitError, UsageError, listing, problems_error
from ggufkit.runtime.limits import TOKENS
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.chat.samples import ONE_TURN
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.checks.metadata import is_much_padding
from ggufkit.vocab.checks.parity import compare
from ggufkit.vocab.export.chat import (
    prepare_for_chat,
    template_metadata,
)
from ggufkit.vocab.export.pairs import PairPrompt, with_pair_keys
from ggufkit.vocab.export.special_tokens import (
    configured_stops,
    generation_metadata,
    special_token_metadata,
    stop_metadata,
)
from ggufkit.vocab.export.token_table import merges_value, token_table
from ggufkit.vocab.llama_cpp.pre_tokenizers import (
    PRE_TOKENIZER_BY_NAME,
    PRE_TOKENIZERS,
    UNSUPPORTED_PRE_TOKENIZERS,
)
from ggufkit.vocab.llama_cpp.special_tokens import PHI3_NAME, PHI3_REQUIRED, PHI3_UNSTRIPPED, token_id_key
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.options import TYPE_NAMES, VocabOptions
from ggufkit.vocab.readers.config import TokenizerConfig, whole_number
from ggufkit.vocab.readers.detect import open_source
from ggufkit.vocab.readers.source import Source
from ggufkit.vocab.readers.tokenizer_json import JsonSource


@contextmanager
def _gc_paused() -> Iterator[None]:
    """A vocabulary is up to a million small objects without a cycle, which the collector would walk often."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@_gc_paused()
def vocabulary_metadata(
    folder: Path,
    *,
    rows: int | None,
    model_name: str,
    options: VocabOptions,
    reporter: Reporter,
    purpose: Purpose | None = None,
    pairs: PairPrompt | None = None,
) -> Metadata:
    """Every `tokenizer.*` key, with exactly `rows` tokens if that is given.

    The result also holds `general.name` if llama.cpp would tokenize wrongly under `model_name`.
    A decoder's prompts get no EOS. For any other `purpose`, or none, the tokenizer decides.
    `pairs` is for a reranker.
    """
    _check_pre(options)
    config = TokenizerConfig(folder)
    source = _open(config, options, purpose, reporter)
    size = source.size if rows is None else rows
    templates = Metadata() if pairs else template_metadata(config, reporter)  # a reranker cannot chat
    if size < source.size:
        _check_droppable(source, config, templates, size, reporter)
    elif size > source.size:
        _check_padding(source, size, reporter)

    table = token_table(source, options, reporter)
    table.resize(size)
    if dropped := listing(table.drop_unloadable(source.added)):
        reporter.note(f"These tokens repeat another or hold a NUL, and are stored as unused: {dropped}.")
    metadata = table.metadata()
    metadata |= special_token_metadata(source, config, size, reporter) | templates
    metadata |= stop_metadata(source, config, metadata, size, reporter)
    if purpose not in POOLED:
        metadata |= generation_metadata(config, size, reporter)
    name = _model_name(source, model_name, templates, size, reporter)
    metadata["general.name"] = string(name)
    if purpose in (None, "decoder"):
        metadata = prepare_for_chat(source, metadata, reporter)
    if str(config.model.get("model_type")).startswith("gemma4"):
        metadata |= _gemma4_keys(source, metadata)
    if config.model.get("model_type") == "nomic_bert" and source.suffix_ids:
        metadata[token_id_key("eos")] = u32(source.suffix_ids[-1])  # Ollama ends its texts by this key
    _check_parity(source, metadata, options, reporter)
    if pairs:
        metadata = with_pair_keys(source, config, metadata, pairs)
    if name == model_name:
        del metadata["general.name"]
    return metadata


def _open(
    config: TokenizerConfig, options: VocabOptions, purpose: Purpose | None, reporter: Reporter
) -> Source:
    source = open_source(config, options, reporter)
    if options.pre and source.vocab_type != "bpe":
        kind = TYPE_NAMES[source.vocab_type]
        reporter.note(f"--pre is ignored: {source.path.name} is {kind}, with no pre-tokenizer.")
    if purpose == "decoder" and source.suffix_ids and source.vocab_type != "wordpiece":
        reporter.note(
            f"The tokenizer ends every text with {source.tokens.get(source.suffix_ids[-1], 'EOS')}, as for "
            "training. add_eos_token is set to false, so that the model can continue a prompt."
        )
        source.drop_eos()
    return source


def _check_pre(options: VocabOptions) -> None:
    if options.pre and options.pre not in PRE_TOKENIZER_BY_NAME and not options.allow_mismatch:
        is_known = options.pre in UNSUPPORTED_PRE_TOKENIZERS
        cause = "ggufkit does not implement it" if is_known else "llama.cpp build 9222 lacks it"
        raise UsageError(
            f"--pre {options.pre} cannot be checked, because {cause}.",
            f"Choose one of {', '.join(pre.name for pre in PRE_TOKENIZERS)}, "
            "or write it unchecked with --allow-tokenizer-mismatch.",
        )


def _check_padding(source: Source, rows: int, reporter: Reporter) -> None:
    if rows > TOKENS:
        raise GgufkitError(f"The model in {source.path.parent} claims {rows:,} tokens, which no model has.")
    message = f"The tokenizer has {source.size:,} tokens, and is padded to the model's {rows:,}."
    if is_much_padding(rows - source.size, rows):
        reporter.warn(f"{message} If the model's vocabulary was extended, {source.path.name} is the old one.")
    else:
        reporter.note(message)


def _check_droppable(
    source: Source, config: TokenizerConfig, templates: Metadata, rows: int, reporter: Reporter
) -> None:
    """Tokens without a row may go if they are added tokens that neither prompts nor generation use."""
    used = {*source.prefix_ids, *source.suffix_ids, *configured_stops(source, config)}
    written = "".join(value.data for value in templates.values() if value.item_type is None)
    if "bos_token" in written:
        used.add(source.ids.get(config.token_text("bos"), 0))
    beyond = {token_id: text for token_id, text in sorted(source.tokens.items()) if token_id >= rows}
    used |= beyond.keys() - source.added.keys()
    if needed := [repr(text) for token_id, text in beyond.items() if token_id in used or text in written]:
        vocab_size = whole_number(config.model.get("vocab_size"))
        configured = "no size" if vocab_size is None else f"{vocab_size:,}"
        raise GgufkitError(
            f"{source.path} has {source.size:,} tokens, config.json gives {configured}, and the embedding "
            f"has {rows:,} rows. These tokens have no row and are needed: {listing(needed)}.",
            "Use the tokenizer that the model was trained with, or resize the model's embedding to fit.",
        )
    reporter.note(
        f"The embedding has {rows:,} rows for {source.size:,} tokens. "
        f"Nothing needs the rest, which are left out: {listing([*beyond.values()])}."
    )


def _model_name(source: Source, name: str, templates: Metadata, size: int, reporter: Reporter) -> str:
    """llama.cpp strips whitespace after special tokens if, and only if, the model is named like Phi-3."""
    affected = [token for token in source.added.values() if token.content not in PHI3_UNSTRIPPED]
    # The tokens that chats hold decide, however many others were added.
    written = templates.scalar(TEMPLATE_KEY, str, "")
    affected = [token for token in affected if token.content in written] or affected
    loads = all(source.ids.get(text, size) < size for text in PHI3_REQUIRED)
    strips = loads and 2 * sum(token.rstrip for token in affected) > len(affected)
    if strips == bool(PHI3_NAME.search(name)):
        return name
    changed = f"{name} (phi3 tokenizer)".lstrip() if strips else PHI3_NAME.sub(r"\1 \2", name)
    reporter.note(
        f"The model is named {changed!r}: llama.cpp strips whitespace after special tokens when a name "
        f"holds phi-3 or phi3, and this tokenizer {'does too' if strips else 'does not'}."
    )
    return changed


def _check_parity(source: Source, metadata: Metadata, options: VocabOptions, reporter: Reporter) -> None:
    if source.vocab_type == "bpe" and options.pre and options.pre not in PRE_TOKENIZER_BY_NAME:
        reporter.warn(f"Token ids are not checked, because ggufkit does not implement --pre {options.pre}.")
        return
    return_freed_memory()
    tokenizer = Tokenizer(metadata)
    parity = compare(source, partial(tokenizer.encode, parse_special=True), len(tokenizer))
    if parity.mismatches:
        error = problems_error(
            f"llama.cpp would not tokenize as {source.path} does "
            f"({parity.differing} of {parity.compared} probes differ)",
            parity.mismatches,
            "--allow-tokenizer-mismatch converts it all the same.",
        )
        if not options.allow_mismatch:
            raise error
        reporter.warn(error.message)
    for warning in parity.warnings:
        reporter.warn(warning)


def _gemma4_keys(source: Source, metadata: Metadata) -> dict[str, Value]:
    """Ollama reads Gemma 4's merges and never its scores, whatever type the file names."""
    if not isinstance(source, JsonSource) or source.vocab_type != "spm" or source.pipeline.space_prefix:
        return {}
    keys = {"tokenizer.ggml.merges": merges_value(source)}
    # Ollama's renderer writes BOS, and add_bos_token would add another. For the type gemma4, llama.cpp adds
    # BOS without that key. It also splits the text at newlines, which no piece of Gemma's spans.
    if not source.prefix_ids or any("\n" in piece and piece.strip("\n") for piece in source.pieces.values()):
        return keys
    with suppress(GgufkitError):  # there is no template
        if ONE_TURN.text(metadata).startswith(source.tokens[source.prefix_ids[0]]):
            keys |= {"tokenizer.ggml.model": string("gemma4"), "tokenizer.ggml.add_bos_token": boolean(False)}
    return keys
