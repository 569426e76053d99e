"""Records that a Python program holds: lists, a `Dataset`, an `IterableDataset` or a data frame."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from ggufkit.corpus.options import ReadOptions
from ggufkit.corpus.records import Records, is_message, read_samples, without_nulls
from ggufkit.corpus.samples import RawSample


def memory_samples(data: Any, name: str, options: ReadOptions) -> Iterator[RawSample]:
    return read_samples(_records(_rows(data, name, options)), name, options.columns)


def is_table(data: Any) -> bool:
    """A dataset, a data frame, or a mapping of splits or of columns."""
    if not isinstance(data, Mapping):
        return hasattr(data, "with_format") or hasattr(data, "itertuples")
    return all(
        not any(map(is_message, part[:1])) if isinstance(part, list) else hasattr(part, "with_format")
        for part in data.values()
    )


def is_record(item: Any) -> bool:
    """A record or a list of messages, and not a collection of them."""
    if isinstance(item, list):
        return any(map(is_message, item[:1]))
    return isinstance(item, Mapping) and not is_table(item)


def _rows(data: Any, name: str, options: ReadOptions) -> Any:
    """Iterating over a table of any of these kinds would give only the names of its columns or splits."""
    if isinstance(data, Mapping) and data and all(hasattr(split, "with_format") for split in data.values()):
        data = data[options.choose_split(map(str, data), None, name)]
    if hasattr(data, "with_format"):
        data = data.with_format(None)
        _leave_encoded(data.info.features if hasattr(data, "info") else None)
        return data.select_columns(options.columns.needed(data.column_names)) if data.column_names else data
    if hasattr(data, "itertuples"):
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False))
    if isinstance(data, Mapping):
        if not is_table(data):
            return [data]
        return (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=False))
    return iter(data)


def _leave_encoded(feature: Any) -> None:
    """Changes the features of a dataset's copy. To decode an image, `datasets` opens any path or URL."""
    if getattr(feature, "decode", None) is True:
        feature.decode = False
    inner = feature.values() if isinstance(feature, Mapping) else feature if isinstance(feature, list) else ()
    for item in [feature.feature] if hasattr(feature, "feature") else inner:
        _leave_encoded(item)


def _records(rows: Iterable[Any]) -> Records:
    rest = map(_plain, rows)
    for first in rest:
        if is_message(first) and first.keys() & {"content", "value"}:  # one conversation, not a list of them
            yield "record 1", without_nulls([first, *rest])
            return
        for number, row in enumerate(chain([first], rest), 1):
            # A column that is empty in this row still tells which shape the records have.
            columns = dict.fromkeys(row) if isinstance(row, dict) else None
            yield f"record {number}", columns | without_nulls(row) if columns else without_nulls(row)


def _plain(value: Any) -> Any:
    """With lists for arrays and tuples, and None for the NaN that pandas puts in an empty cell."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and value != value else value
