"""The keys with which llama-server joins a query and a document as the source does."""

from dataclasses import dataclass

from tokenizers import Encoding

from ggufkit.format.metadata import Metadata, boolean, string, strings, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.vocab.llama_cpp.pairs import DOCUMENT, DOCUMENT_TYPE_KEY, QUERY, RERANK_TEMPLATE_KEY, encode_pair
from ggufkit.vocab.llama_cpp.special_tokens import token_id_key
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer
from ggufkit.vocab.readers.config import TokenizerConfig, whole_number
from ggufkit.vocab.readers.source import Source
from ggufkit.vocab.readers.tokenizer_json import JsonSource

_TEMPLATES = "tokenizer.chat_templates"
_PROBE = "where is the river", "the river is in the north"


@dataclass(frozen=True)
class PairPrompt:
    """A `template` holds the whole input. Without one, the tokenizer joins the texts, after `prefix`."""

    template: str | None = None
    prefix: str = ""


def with_pair_keys(
    source: Source, config: TokenizerConfig, metadata: Metadata, prompt: PairPrompt
) -> Metadata:
    """Separator keys come first, because a template also reads special tokens in the texts."""
    metadata = Metadata(metadata)
    if prompt.template:
        return Metadata(metadata | _template_keys(prompt.template))
    if not isinstance(source, JsonSource):
        raise GgufkitError(
            f"{source.path} does not say how a query and a document are joined.",
            "Save the tokenizer with transformers, which writes tokenizer.json.",
        )
    before, between, after, document_type = _frame(source)
    inputs = config.tokenizer.get("model_input_names")
    has_types = (
        "token_type_ids" in inputs if isinstance(inputs, list) else "roberta" not in config.tokenizer_class
    )
    has_types &= document_type < (whole_number(config.model.get("type_vocab_size", 2)) or 0)
    if source.vocab_type == "wordpiece" or (document_type and has_types):
        metadata[DOCUMENT_TYPE_KEY] = u32(document_type * has_types)

    separator = between[len(after) :]
    fits = before == source.prefix_ids and after in ([], source.suffix_ids) and between[: len(after)] == after
    # Other vocabularies end a single text with EOS by the same key.
    fits &= source.vocab_type == "wordpiece" or after == source.suffix_ids
    if fits and len(separator) <= 1 and not prompt.prefix:
        for name, ids in (("eos", after), ("sep", separator)):
            metadata[f"tokenizer.ggml.add_{name}_token"] = boolean(bool(ids))
            metadata |= {token_id_key(name): u32(token) for token in ids}
        return metadata
    start, middle, end = ("".join(source.tokens[token] for token in ids) for ids in (before, between, after))
    metadata |= _template_keys(f"{start}{prompt.prefix}{QUERY}{middle}{DOCUMENT}{end}")
    wanted = source.tokenizer.encode(prompt.prefix + _PROBE[0], _PROBE[1]).ids
    if encode_pair(Tokenizer(metadata), *_PROBE) != wanted:
        raise GgufkitError(
            f"llama-server cannot join a query and a document as {source.path} does.",
            "It would give other scores, so nothing was written.",
        )
    return metadata


def _template_keys(template: str) -> Metadata:
    return Metadata({RERANK_TEMPLATE_KEY: string(template), _TEMPLATES: strings(["rerank"])})


def _frame(source: JsonSource) -> tuple[list[int], list[int], list[int], int]:
    """The ids before, between and after two texts of one token each, and the second's token type."""
    texts = Encoding(), Encoding()
    for index, text in enumerate(texts):
        text.pad(1, pad_id=source.size + index, pad_type_id=index)
    joined = source.tokenizer.post_process(*texts)
    ids: list[int] = joined.ids
    if [token for token in ids if token >= source.size] != [source.size, source.size + 1]:
        raise GgufkitError(f"The pair template of {source.path} does not hold a query and then a document.")
    first, second = ids.index(source.size), ids.index(source.size + 1)
    return ids[:first], ids[first + 1 : second], ids[second + 1 :], joined.type_ids[second]
