"""A folder's chat templates as GGUF metadata, and the changes to a vocabulary that its chats need."""

import re
from collections import Counter
from contextlib import suppress
from functools import partial

from ggufkit.format.metadata import Metadata, boolean, string, strings
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.chat.jinja_support import describe_rare, unsupported_constructs
from ggufkit.vocab.chat.markers import with_visible_markers
from ggufkit.vocab.chat.samples import PLAIN_CHATS
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.checks.metadata import gains_bos
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.llama_cpp.vocab import LlamaVocab
from ggufkit.vocab.readers.config import TokenizerConfig, optional_json, unicode_text
from ggufkit.vocab.readers.source import Source

SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
NO_LEADING_SPACE = (
    "Token ids differ for the first word of a text outside a chat, which lacks the source's leading space. "
    "add_space_prefix is false, because llama.cpp would otherwise put a space after every marker of a chat."
)


def _named_templates(field: object) -> dict[str, str]:
    """A `chat_template` field is one template, a list of named ones, or a table of them."""
    if isinstance(field, list):
        field = {entry.get("name"): entry.get("template") for entry in field if isinstance(entry, dict)}
    table = field if isinstance(field, dict) else {"default": field}
    return {
        name: text for name, text in table.items() if isinstance(name, str) and isinstance(text, str) and text
    }


def template_metadata(config: TokenizerConfig, reporter: Reporter) -> Metadata:
    """As in transformers, template files replace whatever tokenizer_config.json holds."""
    folder = config.folder
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    configured = _named_templates(config.tokenizer.get("chat_template"))
    templates = _named_templates({name: unicode_text(path, reporter) for name, path in files.items()})
    for name in sorted(files.keys() - templates.keys()):
        reporter.warn(f"{files[name]} is empty, so it is not used.")
    if templates and configured and templates != configured:
        reporter.note(
            "Using the chat template files, as transformers does, not tokenizer_config.json's template."
        )
    if not (templates := templates or configured):
        templates = _named_templates(optional_json(folder / "chat_template.json").get("chat_template"))
    metadata = Metadata()
    if default := templates.pop("default", None):
        metadata[TEMPLATE_KEY] = string(default)
    elif templates:
        reporter.warn(f"No chat template in {folder} is named default, so llama.cpp will use one of its own.")
    if named := {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}:
        metadata |= {f"{TEMPLATE_KEY}.{name}": string(text) for name, text in named.items()}
        metadata["tokenizer.chat_templates"] = strings(named)
    return metadata


def prepare_for_chat(source: Source, metadata: Metadata, reporter: Reporter) -> Metadata:
    metadata, _ = with_visible_markers(metadata)
    if TEMPLATE_KEY not in metadata:
        if source.path.name == "tekken.json":
            reporter.warn(
                "tekken.json holds no chat template, so llama-server will chat in a format of its own. "
                "For a chat model, put its chat_template.jinja in the folder."
            )
        return metadata
    if warning := drop_prefix_of_chats(source, metadata):
        metadata["tokenizer.ggml.add_bos_token"] = boolean(False)
        reporter.warn(warning)
    if chats_need_no_prefix(source, metadata):
        source.drop_space_prefix()
        metadata[SPACE_PREFIX] = boolean(False)
        reporter.warn(NO_LEADING_SPACE)
    with suppress(GgufkitError):  # a template that cannot be rendered has had its warning
        _, rare = unsupported_constructs(metadata)
        if rare:
            reporter.note(f"In the chat template, {describe_rare(rare)}.")
        if source.prefix_ids and gains_bos(LlamaVocab(metadata)):
            reporter.note(
                f"The tokenizer adds BOS ({source.tokens[source.prefix_ids[0]]}) and the chat template "
                "writes none, so a chat starts with BOS in llama.cpp and without it in transformers. If the "
                "model was trained without, `gguf edit --set tokenizer.ggml.add_bos_token=false` removes it."
            )
    return metadata


def drop_prefix_of_chats(source: Source, metadata: Metadata) -> str | None:
    """GGUF has one BOS. Where a tokenizer adds more, as GLM's does, the chat template may write them all.

    Then the source is made to add none, and the result is the warning for that.
    """
    prefix = "".join(source.tokens.get(token_id, "") for token_id in source.prefix_ids)
    with suppress(GgufkitError):
        if len(source.prefix_ids) > 1 and all(chat.text(metadata).startswith(prefix) for chat in PLAIN_CHATS):
            source.drop_prefix()
            return (
                f"The tokenizer starts every text with {prefix}, and llama.cpp can add only one token, so it "
                "adds none. The chat template writes them. Start a plain prompt with them yourself."
            )
    return None


def chats_need_no_prefix(source: Source, metadata: Metadata) -> bool:
    """llama.cpp puts a space at the start and after every special token, or nowhere.

    Many SentencePiece tokenizers do so at the start alone, and then only one of a plain text and a chat
    can have the source's ids. A chat model's chats come first.
    """
    if source.vocab_type != "spm" or not source.space_prefix_varies:
        return False
    chats = {}
    for chat in PLAIN_CHATS:
        with suppress(GgufkitError):
            text = chat.text(metadata)
            chats[text] = source.chat_ids(text)

    def errors(prefix: bool) -> tuple[int, int]:
        """How many chats differ, and by how many tokens."""
        tokenizer = Tokenizer(Metadata(metadata | {SPACE_PREFIX: boolean(prefix)}))
        encode = partial(tokenizer.encode, add_special=False, parse_special=True)
        pairs = [(encode(text), ids) for text, ids in chats.items()]
        unshared = ((Counter(a) - Counter(b)) + (Counter(b) - Counter(a)) for a, b in pairs)
        return sum(ours != theirs for ours, theirs in pairs), sum(map(Counter.total, unshared))

    try:
        return bool(chats) and any(with_prefix := errors(True)) and errors(False) < with_prefix
    except GgufkitError:  # missing byte pieces, which parity reports
        return False
