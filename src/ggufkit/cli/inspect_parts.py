"""The rows of `gguf inspect` that say what a file goes with."""

from pathlib import Path
from typing import Any

from ggufkit.runtime.units import human_size, plural

Rows = list[tuple[str, str]]


def part_rows(summary: dict[str, Any]) -> Rows:
    rows = _owner_rows(summary["belongs_to"]) if summary["belongs_to"] else []
    rows += [(modality.capitalize(), _tower(each)) for modality, each in (summary["towers"] or {}).items()]
    if adapter := summary["adapter"]:
        count, ranks = adapter["matrices"], ", ".join(map(str, adapter["ranks"]))
        rows.append(("Adapts", f"{count:,} {'matrix' if count == 1 else 'matrices'}, at rank {ranks or 0}"))
    if (layers := summary["prediction_layers"]) and summary["purpose"] != "draft":
        rows.append(("MTP", f"it holds {plural(layers, 'prediction layer')}, for --spec-type draft-mtp"))
    rows += [(file["purpose"].capitalize(), _file(file)) for file in summary["other_files"] or ()]
    return [*rows, ("Warning", summary["warning"] or "")]


def _owner_rows(owner: dict[str, Any]) -> Rows:
    name = " ".join(filter(None, (owner["name"], owner["url"] and f"({owner['url']})")))
    lines = [*filter(None, [name]), *map(_file, owner["files"])] or ["a model that it does not name"]
    return [("" if index else "Belongs to", line) for index, line in enumerate(lines)]


def _file(file: dict[str, Any]) -> str:
    misfit = f", but they do not go together: {'; '.join(file['problems'])}" if file["problems"] else ""
    return f"{Path(file['path']).name} ({human_size(file['size'])}) is beside it{misfit}"


def _tower(tower: dict[str, Any]) -> str:
    phrases = {
        "type": "{}",
        "layers": "{} layers",
        "patch_size": "patches of {} pixels",
        "deepstack_layers": "deepstack from {} of the layers",
        "output_size": "for a text model of hidden size {}",
    }
    return ", ".join(phrase.format(tower[key]) for key, phrase in phrases.items() if tower[key])
