"""The default texts for calibration and for evaluation. All of both is model-written."""

import json
from importlib.resources import files

NAME = "ggufkit-calibration-1"
EVALUATION_NAME = "ggufkit-evaluation-1"
_SEPARATOR = "\n%%\n"


def _read(name: str) -> str:
    return (files(__package__) / "text" / name).read_text(encoding="utf-8").rstrip("\n")


def _transcript(line: str) -> str:
    return "\n".join(
        f"{turn['role'].capitalize()}: {turn['content']}" for turn in json.loads(line)["messages"]
    )


def calibration_text() -> str:
    """Each kind's passages are spread evenly over the whole, so that any first few chunks are varied."""
    kinds = [_read(f"{kind}.txt").split(_SEPARATOR) for kind in ("prose", "code", "languages", "mathematics")]
    kinds.append([_transcript(line) for line in _read("conversations.jsonl").split("\n")])
    placed = [
        (index / len(passages), passage) for passages in kinds for index, passage in enumerate(passages)
    ]
    return "\n\n".join(passage for _, passage in sorted(placed, key=lambda pair: pair[0]))


def evaluation_text() -> str:
    """Shares no passage with the calibration text, so that overfitting shows."""
    return _read("evaluation.txt").replace(_SEPARATOR, "\n\n")
