"""The default texts for calibration and for evaluation. Both are model-written."""

from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import accumulate

from ggufkit.corpus.json_records import json_records
from ggufkit.corpus.options import Columns
from ggufkit.corpus.records import read_samples
from ggufkit.corpus.samples import Sample, plain_text, without_images

NAME = "ggufkit-calibration-3"
EVALUATION_NAME = "ggufkit-evaluation-1"
_SEPARATOR = "\n%%\n"


def _read(name: str) -> str:
    return (files(__package__) / "text" / name).read_text(encoding="utf-8").rstrip("\n")


@cache
def calibration_samples() -> tuple[Sample, ...]:
    """Each kind is shuffled and spread evenly over the whole, so that any first few chunks are varied."""
    prose, code, languages, mathematics = (
        _read(f"{kind}.txt").split(_SEPARATOR) for kind in ("prose", "code", "languages", "mathematics")
    )
    latin, other_scripts = (
        [text for text in languages if _is_latin(text) == is_it] for is_it in (True, False)
    )
    records = json_records([_read("conversations.jsonl")], NAME)
    chats = [*map(without_images, read_samples(records, NAME, Columns()))]
    kinds = prose, other_scripts, code, chats, mathematics, latin
    placed = [pair for samples in kinds for pair in _placed(samples)]
    return tuple(sample for _, sample in sorted(placed, key=lambda pair: pair[0]))


def _is_latin(text: str) -> bool:
    return 2 * len(text.encode("ascii", "ignore")) > len(text)


def _placed(samples: Sequence[Sample]) -> Iterator[tuple[float, Sample]]:
    """In the order of their hashes, each with the share of the characters that come before it."""
    samples = sorted(samples, key=lambda sample: sha256(plain_text(sample).encode()).digest())
    *starts, total = accumulate((len(plain_text(sample)) for sample in samples), initial=0)
    return ((start / total, sample) for start, sample in zip(starts, samples, strict=True))


def calibration_text() -> str:
    """With the conversations as plain transcripts, which is how a model without a chat template reads it."""
    return "\n\n".join(map(plain_text, calibration_samples()))


def evaluation_text() -> str:
    """Shares no sample with the calibration text, so that overfitting shows."""
    return _read("evaluation.txt").replace(_SEPARATOR, "\n\n")
