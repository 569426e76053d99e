"""The sections of a model card, in their order."""

from collections.abc import Collection, Mapping, Sequence

from ggufkit.families.bert import segment_warning
from ggufkit.families.projectors import projector_types
from ggufkit.format.metadata import EFFORT_KEY, IMATRIX_PREFIX
from ggufkit.format.model import Model
from ggufkit.publish.card.files import Measurement, Row, file_table, memory_meaning, scores_meaning
from ggufkit.publish.card.front_matter import front_matter, source_repository, text_of
from ggufkit.publish.card.markdown import code_block, escaped
from ggufkit.publish.card.prompt import prompt_format
from ggufkit.publish.card.running import Commands
from ggufkit.publish.hub_commands import Repository
from ggufkit.runtime.errors import listing

_INPUTS = {"vision": "images", "audio": "sounds"}
_EFFORTS = {"best": "rounded with GPTQ and YAQA", "fast": "quantized without GPTQ"}
_UNSCORED = (
    "The files were not scored, so none is recommended. As a rule, take the largest that fits your memory."
)


def model_card(
    models: Mapping[str, Model],
    rows: Sequence[Row],
    checksums: Mapping[str, str],
    measured: Measurement | None,
    other_files: Collection[str],
    projector: Model | None = None,
    repository: str | None = None,
) -> str:
    """`models` are the files as they were written, and `checksums` their SHA-256, both by name.

    `rows` also has their projector and drafts. `other_files` names the small files that go with the card.
    """
    model, rows = next(iter(models.values())), sorted(rows, key=lambda row: row.size)
    projector_name = next((row.name for row in rows if projector and row.purpose == "projector"), None)
    commands = Commands(model, Repository(repository, [row.name for row in rows]), projector, projector_name)
    parts = [row for row in rows if row.purpose != model.purpose]
    rows = [row for row in rows if row not in parts]
    example = next(row for row in rows if row.is_example)
    name, source = escaped(text_of(model.metadata, "general.name")), source_repository(model.metadata)
    origin = f"[{escaped(source)}](https://huggingface.co/{source})" if source else name or "a model"
    blocks = [
        front_matter(model, other_files, projector),
        f"# {name or 'Model'} in GGUF",
        *_opening(rows, measured),
        f"These are files of {origin} for llama.cpp, made with ggufkit. {_method(models, rows)}".strip(),
        "## Files",
        file_table(rows, measured.headings if measured else ()),
        *([f"![{measured.metric} against file size]({measured.plot})"] if measured and measured.plot else []),
        *scores_meaning(measured),
        *filter(None, [segment_warning(model) if model.purpose == "reranker" else None]),
        memory_meaning(example, bool(projector)),
        *_other_files(parts, projector),
        "## Running",
        *commands.for_example(example),
        *_shards(rows),
        *commands.for_others([row for row in rows if row is not example and row.finite]),
        *prompt_format(model),
        "## Checksums",
        "SHA-256, as `sha256sum --check` reads them:",
        code_block([f"{checksum}  {file}" for file, checksum in checksums.items()]),
    ]
    return "\n\n".join(blocks) + "\n"


def _opening(rows: Sequence[Row], measured: Measurement | None) -> list[str]:
    if not measured:
        return [_UNSCORED if len(rows) > 1 else "There is one file, which was not scored."]
    first, *steps = measured.recommendation
    blocks = [f"**{first}**" if len(rows) > 1 else first]
    return [*blocks, "\n".join(f"- {step}" for step in steps)] if steps else blocks


def _method(models: Mapping[str, Model], rows: Sequence[Row]) -> str:
    def which(chosen: Sequence[Row]) -> str:
        return listing([escaped(row.name) for row in chosen], len(chosen))

    def by_value(key: str) -> dict[str, str]:
        """For each of the key's values, a subject with its verb."""
        groups: dict[str, list[Row]] = {}
        for row in rows:
            groups.setdefault(text_of(models[row.name].metadata, key), []).append(row)
        return {value: subject(group) for value, group in groups.items() if value}

    def subject(group: Sequence[Row]) -> str:
        if len(group) == len(rows):
            return "They were"
        if 2 * len(group) > len(rows):
            return f"All but {which([row for row in rows if row not in group])} were"
        return f"Of them, {which(group)} {'were' if len(group) > 1 else 'was'}"

    datasets, efforts = by_value(f"{IMATRIX_PREFIX}dataset"), by_value(EFFORT_KEY)
    sentences = [f"{files} calibrated on {escaped(dataset)}." for dataset, files in datasets.items()]
    sentences += [
        f"{efforts[name]} {how} (`--effort {name}`)." for name, how in _EFFORTS.items() if name in efforts
    ]
    if chosen := [row for row in rows if row.measured_types]:
        where = "" if len(chosen) == len(rows) else f" in {which(chosen)}"
        sentences.append(
            f"Each tensor's type{where} was chosen by measurement. So a preset's name, such as "
            f"{chosen[0].file_type}, stands for a size there, and not for `llama-quantize`'s mix of types."
        )
    return " ".join(sentences)


def _other_files(parts: Sequence[Row], projector: Model | None) -> list[str]:
    sentences = []
    if projector:
        inputs = " and ".join(_INPUTS[modality] for modality in projector_types(projector))
        sentences.append(f"For {inputs}, download the projector (`mmproj`) too. It serves every type above.")
    if any(row.purpose == "draft" for row in parts):
        sentences.append(
            "A draft (`mtp`) is optional, and needs memory of its own. With it llama-server proposes tokens "
            "and the model checks them, so the text is the same. Any draft works with any type."
        )
    return [" ".join(sentences), file_table(parts)] if parts else []


def _shards(rows: Sequence[Row]) -> list[str]:
    advice = "For a model in shards, keep them all in one folder and name the first. Ollama cannot pull one."
    return [advice] if any(row.shards > 1 for row in rows) else []
