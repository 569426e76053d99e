"""Faults that can be seen in anyone's vocabulary without its source."""

import re
from collections import Counter
from collections.abc import Callable

from gguf import TokenType

from ggufkit.format.metadata import Metadata
from ggufkit.runtime.checks import Check, Status
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.vocab import names
from ggufkit.vocab.chat import after_reply, sample_prompt
from ggufkit.vocab.draft import is_much_padding
from ggufkit.vocab.names import KEY, SPACE
from ggufkit.vocab.scores import UNREACHABLE
from ggufkit.vocab.split_rules import NOT_REBUILT, RULE_NAMED
from ggufkit.vocab.stored import StoredVocabulary

Verdict = tuple[Status, str]

_REPAIR = "`gguf edit FILE --vocab-from MODEL -o OUT` repairs it"
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def vocabulary_checks(metadata: Metadata, embedding_rows: int | None) -> list[Check]:
    """One result for each check, always in the same order."""
    checks: dict[str, Callable[[StoredVocabulary], Verdict]] = {
        "vocabulary size": lambda stored: _size(stored, embedding_rows),
        "vocabulary kind": lambda stored: _kind(stored, metadata),
        "SentencePiece scores": _scores,
        "pre-tokenizer": _pre,
        "single BOS": lambda stored: _single_bos(stored, metadata),
        "end of turn stops": lambda stored: _turn_stops(stored, metadata),
    }
    try:
        stored = StoredVocabulary(metadata)
    except GgufkitError as error:
        return [Check(name, "not run", error.message) for name in checks]
    results = []
    for name, check in checks.items():
        try:
            results.append(Check(name, *check(stored)))
        except GgufkitError as error:
            results.append(Check(name, "not run", error.message))
    return results


def _size(stored: StoredVocabulary, rows: int | None) -> Verdict:
    count = len(stored.tokens)
    if rows is None:
        return "not run", f"there are {count:,} tokens, and no embedding to compare with"
    if rows != count:
        return "failed", f"the vocabulary has {count:,} tokens and the embedding {rows:,} rows; {_REPAIR}"
    if is_much_padding(unused := stored.types.count(TokenType.UNUSED), rows):
        return (
            "warning",
            f"{unused:,} of {count:,} tokens are padding, as from a stale tokenizer",
        )
    return "passed", f"{count:,} tokens, and as many rows"


def _kind(stored: StoredVocabulary, metadata: Metadata) -> Verdict:
    marked = sum(token.startswith(SPACE) for token in stored.tokens)
    mapped = sum(token.startswith("Ġ") for token in stored.tokens)
    rule = RULE_NAMED.get(stored.pre)
    if stored.model == "gpt2" and marked > mapped and (rule.byte_level if rule else not stored.pre):
        cause = f"a SentencePiece vocabulary ({marked:,} pieces begin with {SPACE}) is labelled gpt2"
        return "failed", f"{cause}, so llama.cpp reads it as byte-level BPE; {_REPAIR}"
    if stored.model == "llama" and mapped > marked:
        cause = f"a byte-level vocabulary ({mapped:,} tokens begin with Ġ) is labelled llama"
        return "failed", f"{cause}, so llama.cpp reads it as SentencePiece; {_REPAIR}"
    absent = [text for text in names.PHI3_REQUIRED if text not in stored.ids]
    if absent and names.PHI3_NAME.search(metadata.scalar("general.name", str, "")):
        return (
            "failed",
            f"general.name makes llama.cpp expect Phi-3's tokens, and {listing(absent)} is missing",
        )
    if stored.model == "llama" and (lacking := sum(piece not in stored.ids for piece in names.BYTE_PIECES)):
        return "warning", f"{lacking} byte pieces are missing, and llama.cpp aborts on text that needs one"
    return "passed", f"labelled {stored.model}"


def _scores(stored: StoredVocabulary) -> Verdict:
    if stored.model not in ("llama", "t5"):
        return "not run", f"a {stored.model} vocabulary has no scores"
    # Single characters are never the result of a merge, and stored spaces never match.
    entries = zip(stored.tokens, stored.types, stored.scores(), strict=True)
    normal = int(TokenType.NORMAL)
    scores = Counter(
        score for token, kind, score in entries if kind == normal and len(token) > 1 and " " not in token
    )
    total = scores.total()
    if len(scores) > 1:  # pieces that are out of reach share a score by design
        del scores[UNREACHABLE]
    score, count = scores.most_common(1)[0] if scores else (0, 0)
    cause = f"{count:,} of {total:,} pieces have equal scores ({score:g})"
    if count > max(1, 0.9 * total):
        return "failed", f"{cause}, so llama.cpp joins them in the wrong order; {_REPAIR}"
    if stored.model == "llama" and count > max(100, total // 20):
        return "warning", f"{cause}; --source tells whether its tokenizer's do too"
    return "passed", f"{len(scores):,} different scores"


def _pre(stored: StoredVocabulary) -> Verdict:
    if stored.model not in ("gpt2", "gemma4"):
        return "not run", f"a {stored.model} vocabulary has no split rule"
    if not stored.pre:
        return "failed", f"{KEY}pre is missing, so llama.cpp splits text by a default rule; {_REPAIR}"
    if stored.pre == "default":
        return "warning", f"{KEY}pre is default, which is the rule of few tokenizers; try --source"
    if stored.pre not in RULE_NAMED and stored.pre not in NOT_REBUILT:
        return "failed", f"{KEY}pre is {stored.pre!r}, which llama.cpp build 9222 does not know and refuses"
    return "passed", stored.pre


def _visible_parts(stored: StoredVocabulary, text: str) -> list[str | int]:
    parts = stored.partition(text, parse_special=True)
    return [part for part in parts if (part if isinstance(part, str) else stored.tokens[part]).strip()]


def _single_bos(stored: StoredVocabulary, metadata: Metadata) -> Verdict:
    prompt, bos = sample_prompt(metadata), stored.roles.get("bos")
    if bos is None:
        return "passed", "the vocabulary has no BOS"
    # When it adds BOS itself, llama.cpp's chat code takes one off the very start of the rendered text.
    parts = _visible_parts(stored, prompt.removeprefix(stored.tokens[bos]) if stored.adds_bos else prompt)
    count = stored.adds_bos + next((n for n, part in enumerate(parts) if part != bos), len(parts))
    if count > 1:
        cause = (
            "add_bos_token adds one more than the template writes"
            if stored.adds_bos
            else "the template's own"
        )
        return "failed", f"BOS is doubled: a chat starts with {count} of {stored.tokens[bos]} ({cause})"
    return "passed", f"a chat starts with {'one' if count else 'no'} BOS"


def _turn_stops(stored: StoredVocabulary, metadata: Metadata) -> Verdict:
    parts = _visible_parts(stored, after_reply(metadata))
    texts = [part.strip() if isinstance(part, str) else stored.tokens[part] for part in parts]
    stops = [text for part, text in zip(parts, texts, strict=True) if part in stored.stop_ids]
    if stops:
        first = parts[0]
        if (
            isinstance(first, int)
            and stored.types[first] == TokenType.CONTROL
            and first not in stored.stop_ids
        ):
            return "warning", f"a turn ends with {texts[0]}, and generation stops only if {stops[0]} follows"
        return "passed", f"{stops[0]} ends a turn and stops generation"
    if parts and isinstance(parts[0], int):
        return "failed", f"the template's end-of-turn token {texts[0]} does not stop generation; {_REPAIR}"
    if parts and (marker := _MARKER.match(texts[0])):
        return (
            "failed",
            f"the end-of-turn marker {marker[0]} is not a special token, so it does not stop generation",
        )
    return "not run", "the template ends the assistant's turn with no token"
