"""One imatrix serves a text model and its draft. The draft's entries are those of its prediction layer."""

from collections.abc import Iterable, Mapping

from ggufkit.format.model import Model
from ggufkit.imatrix.statistics import Entry


def prediction_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Such as `blk.24.`, for each prediction layer among these tensors."""
    return tuple({name.partition("nextn.")[0] for name in names if ".nextn." in name})


def own_entries(entries: Mapping[str, Entry], model: Model) -> dict[str, Entry]:
    """Without those that are for the other of the two files."""
    others = ("",) if model.purpose == "draft" else prediction_prefixes(entries)
    return {name: entries[name] for name in entries if name in model.tensors or not name.startswith(others)}
