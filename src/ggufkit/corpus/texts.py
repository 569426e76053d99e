"""Users' files, or a shipped text, as passages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.corpus import shipped
from ggufkit.corpus.records import Passage, looks_like_conversations, read_records
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import base_name
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_text

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Text:
    """A plain text file is a single passage."""

    name: str  # without folders: it is recorded in files that get published
    passages: Sequence[Passage]
    shipped: bool = False


def read_texts(
    paths: Sequence[Path],
    strings: Sequence[str],
    reporter: Reporter,
    encoding: str | None,
    *,
    for_evaluation: bool = False,
) -> list[Text]:
    """The given files and strings, or a shipped text if there are none."""
    if not paths and not strings and for_evaluation:
        return [Text(shipped.EVALUATION_NAME, [shipped.evaluation_text()], shipped=True)]
    if not paths and not strings:
        return [Text(shipped.NAME, shipped.calibration_passages(), shipped=True)]
    texts = []
    for path in paths:
        if not (passages := _passages(path, read_text(path, reporter, encoding), reporter)):
            raise GgufkitError(
                f"The {'evaluation' if for_evaluation else 'calibration'} text {path} is empty.",
                "Leave out -f to use the shipped text.",
            )
        texts.append(Text(base_name(path.name), passages))
    if strings:
        if not (passages := [passage for passage in strings if passage.strip()]):
            raise GgufkitError("The given strings are all empty.")
        texts.append(Text("strings", passages))
    return texts


def _passages(path: Path, content: str, reporter: Reporter) -> list[Passage]:
    suffix, conversations = path.suffix.lower(), looks_like_conversations(content)
    if suffix in _RECORD_SUFFIXES or (conversations and suffix != ".txt"):
        return read_records(content, str(path))
    if conversations:
        reporter.note(f"{path} is read as plain text. To use its conversations as such, name it .jsonl.")
    return [content.rstrip("\n")] if content.strip() else []
