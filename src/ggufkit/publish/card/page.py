"""The Markdown of a model card, in which a model's or a user's text stays text."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from ggufkit.families.bert import segment_warning
from ggufkit.families.projectors import projector_types
from ggufkit.format.metadata import EFFORT_KEY, IMATRIX_PREFIX
from ggufkit.format.model import Model
from ggufkit.publish.card.front_matter import front_matter, one_line, source_repository, text_of
from ggufkit.publish.launch import Launch
from ggufkit.publish.ollama.support import model_obstacle, projector_obstacle
from ggufkit.runtime.units import human_size, plural

# An underscore inside a word is no markup. The rest also stops bare addresses, emoji codes and mathematics.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.I)
_INPUTS = {"vision": "images", "audio": "sounds"}


@dataclass(frozen=True)
class Row:
    """One file. `scores` are a model's cells under the measurement's headings, and `draft` its own draft."""

    name: str
    file_type: str
    size: int
    bits_per_weight: float
    shards: int
    purpose: str
    scores: Sequence[str] = ()
    draft: str | None = None


@dataclass(frozen=True)
class Measurement:
    metric: str
    headings: Sequence[str]
    meaning: str  # of the headings
    datasets: Sequence[str]
    tokens: int
    plot: str | None  # a file beside the card


def model_card(
    models: Sequence[Model],
    rows: Sequence[Row],
    checksums: Mapping[str, str],
    measured: Measurement | None,
    other_files: Collection[str],
    projector: Model | None = None,
) -> str:
    """`models` are the files as they were written, and `checksums` their SHA-256 by name.

    `rows` also has their projector and drafts. `other_files` names the small files that go with the card.
    """
    model, rows = models[0], sorted(rows, key=lambda row: row.size)
    parts = [row for row in rows if row.purpose != model.purpose]
    rows = [row for row in rows if row not in parts]
    name, source = _escaped(text_of(model.metadata, "general.name")), source_repository(model.metadata)
    origin = f"[{_escaped(source)}](https://huggingface.co/{source})" if source else name or "a model"
    blocks = [
        front_matter(model, other_files, projector),
        f"# {name or 'Model'} in GGUF",
        f"These are files of {origin} for llama.cpp, made with ggufkit. {_method(models)}".strip(),
        "## Files",
        _file_table(rows, measured.headings if measured else ()),
        *(_metrics(measured) if measured else ["The files' KL divergence from the source was not measured."]),
        *filter(None, [segment_warning(model) if model.purpose == "reranker" else None]),
        *_other_files(parts, projector),
        "## Running",
        *_running(model, rows, parts),
        *_in_ollama(model, rows, projector),
        "## Checksums",
        "SHA-256, as `sha256sum --check` reads them:",
        _code_block([f"{checksum}  {file}" for file, checksum in checksums.items()]),
    ]
    return "\n\n".join(blocks) + "\n"


def _method(models: Sequence[Model]) -> str:
    sentences = []
    if dataset := text_of(models[0].metadata, f"{IMATRIX_PREFIX}dataset"):
        sentences.append(f"They were calibrated on {_escaped(dataset)}.")
    if any(text_of(model.metadata, EFFORT_KEY) == "best" for model in models):
        sentences.append("They were rounded with GPTQ and YAQA (`--effort best`).")
    return " ".join(sentences)


def _file_table(rows: Sequence[Row], more_headings: Sequence[str]) -> str:
    def cells(row: Row) -> list[str]:
        link = f"[{_escaped(row.name)}]({quote(row.name, safe='', errors='surrogateescape')})"
        file = link + (f" ({row.shards} shards)" if row.shards > 1 else "")
        size = human_size(row.size), f"{row.size:,}", f"{row.bits_per_weight:.2f}"
        return [file, row.file_type, *size, *row.scores]

    headings = ["File", "Type", "Size", "Bytes", "Bits per weight", *more_headings]
    alignments = ["---"] * 2 + ["---:"] * len(headings[2:])
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, alignments, *map(cells, rows)))


def _metrics(measured: Measurement) -> list[str]:
    meaning = (
        f"{measured.meaning} These were measured by `gguf eval` on {plural(measured.tokens, 'token')} of "
        f"{_escaped(', '.join(measured.datasets))}."
    )
    return [meaning] + ([f"![{measured.metric} against file size]({measured.plot})"] if measured.plot else [])


def _other_files(parts: Sequence[Row], projector: Model | None) -> list[str]:
    sentences = []
    if projector:
        inputs = " and ".join(_INPUTS[modality] for modality in projector_types(projector))
        sentences.append(f"For {inputs}, download the projector (`mmproj`) too. It serves every type above.")
    if any(row.purpose == "draft" for row in parts):
        sentences.append(
            "A draft (`mtp`) is optional. With it llama-server proposes tokens and the model checks them, so "
            "the text is the same. Any draft works with any type."
        )
    return [" ".join(sentences), _file_table(parts, ())] if parts else []


def _running(model: Model, rows: Sequence[Row], parts: Sequence[Row]) -> list[str]:
    example = rows[(len(rows) - 1) // 2]
    projector = next((_word(row.name) for row in parts if row.purpose == "projector"), None)
    file, draft = _word(example.name), example.draft and _word(example.draft)
    if model.purpose in ("projector", "draft"):
        own = {model.purpose: file}
        launch = Launch("MODEL.gguf", projector=own.get("projector"), draft=own.get("draft"))
        return [f"A {model.purpose} runs only with its text model:", _code_block(launch.servers)]
    launch = Launch(file, model.purpose, model.hparam("context_length"), projector, draft)
    chats = model.purpose == "decoder" and "tokenizer.chat_template" in model.metadata
    program = "llama-embedding" if model.purpose == "embedding" else "llama-completion"
    lines = [f"llama-cli {launch.files}" if chats else f"{program} -m {file} -p 'Your text'", *launch.servers]
    if model.purpose == "reranker":
        blocks = [_code_block(lines[1:]), 'POST `{"query": ..., "documents": [...]}` to its `/v1/rerank`.']
    else:
        blocks = [_code_block(lines[:1] if model.purpose == "encoder-decoder" else lines)]
    blocks += launch.remarks
    if any(row.shards > 1 for row in rows):
        blocks.append("For a model in shards, download them all into one folder and name the first.")
    return blocks


def _in_ollama(model: Model, rows: Sequence[Row], projector: Model | None) -> list[str]:
    """Only where there is more to say than the Hub's own button does."""
    if model.purpose != "draft" and (obstacle := model_obstacle(model)):
        return [_escaped(obstacle)]
    whole = [row for row in rows if row.shards == 1]
    if not projector or not whole:
        return []
    advice = "For Ollama, put the model and the projector into one folder. The Modelfile then names both:"
    if obstacle := projector_obstacle(model, projector):
        advice = (
            f"{_escaped(obstacle)} So do not pull this repository with `ollama run hf.co/...`, which takes "
            "the projector too. Download the model's file, which runs there with text only:"
        )
    file = _word(whole[(len(whole) - 1) // 2].name)
    return [
        advice,
        _code_block([f"gguf modelfile {file} -o Modelfile", "ollama create my-model -f Modelfile"]),
    ]


def _word(name: str) -> str:
    return shlex.quote(f"./{name}")


def _escaped(text: str) -> str:
    """For use inside a line, not at its start."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _code_block(lines: Sequence[str]) -> str:
    """Indented, because no text can close such a block."""
    return "\n".join(f"    {one_line(line)}" for line in lines)
