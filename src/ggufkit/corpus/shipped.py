"""The default texts for calibration and for evaluation. Both are model-written."""

from importlib.resources import files

from ggufkit.corpus.json_records import json_records
from ggufkit.corpus.options import Columns
from ggufkit.corpus.records import read_samples
from ggufkit.corpus.samples import Sample, plain_text, without_images

NAME = "ggufkit-calibration-2"
EVALUATION_NAME = "ggufkit-evaluation-1"
_SEPARATOR = "\n%%\n"


def _read(name: str) -> str:
    return (files(__package__) / "text" / name).read_text(encoding="utf-8").rstrip("\n")


def calibration_samples() -> list[Sample]:
    """Each kind's samples are spread evenly over the whole, so that any first few chunks are varied."""
    kinds: list[list[Sample]] = [
        [*_read(f"{kind}.txt").split(_SEPARATOR)] for kind in ("prose", "code", "languages", "mathematics")
    ]
    records = json_records([_read("conversations.jsonl")], NAME)
    kinds.append([*map(without_images, read_samples(records, NAME, Columns()))])
    placed = [(index / len(samples), sample) for samples in kinds for index, sample in enumerate(samples)]
    return [sample for _, sample in sorted(placed, key=lambda pair: pair[0])]


def calibration_text() -> str:
    """With the conversations as plain transcripts, which is how a model without a chat template reads it."""
    return "\n\n".join(map(plain_text, calibration_samples()))


def evaluation_text() -> str:
    """Shares no sample with the calibration text, so that overfitting shows."""
    return _read("evaluation.txt").replace(_SEPARATOR, "\n\n")
