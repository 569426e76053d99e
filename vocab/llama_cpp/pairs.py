"""A query and a document as llama-server joins them for a reranker."""

from typing import TYPE_CHECKING

from ggufkit.format.metadata import Metadata
from ggufkit.vocab.llama_cpp.special_tokens import token_id_key

if TYPE_CHECKING:  # the families name these keys, and load no tokenizers
    from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
QUERY, DOCUMENT = "{query}", "{document}"  # in that template, which is not Jinja
# Our own key: the token type that the source gives a document's tokens. llama.cpp gives all tokens type 0.
DOCUMENT_TYPE_KEY = "tokenizer.document_token_type"
PAIR_KEYS = (
    *(f"tokenizer.ggml.add_{name}_token" for name in ("eos", "sep")),
    *(token_id_key(name) for name in ("eos", "sep")),
    RERANK_TEMPLATE_KEY,
    DOCUMENT_TYPE_KEY,
)


def filled(template: str, query: str, document: str) -> str:
    return template.replace(QUERY, query).replace(DOCUMENT, document)


def encode_pair(tokenizer: "Tokenizer", query: str, document: str, keys: Metadata | None = None) -> list[int]:
    """By the rerank template, or as BOS, the query, EOS, SEP, the document and EOS, if the keys add them.

    `keys` are those of another file with the same tokens.
    """
    keys = keys or tokenizer.metadata
    if template := keys.optional(RERANK_TEMPLATE_KEY, str):
        return tokenizer.encode(filled(template, query, document), add_special=False, parse_special=True)
    named = {
        name: keys.optional(token_id_key(name), int) if token_id_key(name) in keys else default
        for name, default in ((name, tokenizer.named_ids.get(name)) for name in ("bos", "eos", "sep"))
    }
    if named["eos"] is None:
        named["eos"] = named["sep"]
    # Without the keys, WordPiece has SEP between the texts and nothing after them.
    is_wordpiece = tokenizer.model == "bert"
    usual = {"bos": tokenizer.adds_bos, "eos": tokenizer.adds_eos and not is_wordpiece, "sep": is_wordpiece}
    bos, eos, sep = (
        [token]
        if token is not None and keys.scalar(f"tokenizer.ggml.add_{name}_token", bool, usual[name])
        else []
        for name, token in named.items()
    )
    first, second = (tokenizer.encode(text, add_special=False) for text in (query, document))
    return bos + first + eos + sep + second + eos
